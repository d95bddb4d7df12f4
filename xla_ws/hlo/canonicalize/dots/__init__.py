"""Dots that are better read as one, or as plain arithmetic."""
