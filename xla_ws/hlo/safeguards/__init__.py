"""Edits that keep XLA's later optimizations from breaking what a spliced kernel relies on."""
