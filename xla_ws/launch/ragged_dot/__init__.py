"""The family of ragged dots: their tables, their cost and their keys."""
