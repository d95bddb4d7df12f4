"""Gluon that is particular to Hopper's registers and instructions."""
