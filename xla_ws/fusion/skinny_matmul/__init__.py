"""Matmuls of a few rows, whose time is that of reading their weights."""
