"""Modules outside a `jax.jit`: read from files, cut out of a program, or called from JAX."""
