"""Finds a projection onto a vocabulary with its loss, and their gradient."""
