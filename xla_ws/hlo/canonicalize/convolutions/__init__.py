"""Rewrites of convolutions, and of the norms between them."""
