"""Host wrappers: the JAX code that XLA runs around a kernel."""
