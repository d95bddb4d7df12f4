"""Reads config files and attributes of version 1."""
