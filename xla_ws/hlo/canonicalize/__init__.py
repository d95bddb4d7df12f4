"""Rewrites that give fusion one spelling of each thing, before a block is read."""
