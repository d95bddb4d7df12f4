"""The tile program of a row-wise kernel."""
