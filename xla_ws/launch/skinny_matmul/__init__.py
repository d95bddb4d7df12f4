"""The family of matmuls of a few rows."""
