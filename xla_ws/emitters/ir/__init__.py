"""Tile programs: their values, their statements, and what the passes add to them."""
