"""Chooses a kernel's parameters, compiles it, and calls it from JAX."""
