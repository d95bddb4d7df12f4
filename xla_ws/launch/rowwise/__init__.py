"""The family of row-wise kernels."""
