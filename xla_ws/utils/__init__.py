"""Small helpers that know nothing of JAX or of kernels."""
