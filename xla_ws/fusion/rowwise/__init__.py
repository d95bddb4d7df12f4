"""Sums along rows with the arithmetic around them, such as norms and their gradients."""
