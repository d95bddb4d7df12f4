"""The tile program of a matmul of a few rows."""
