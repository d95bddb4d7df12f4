"""The family of cross-entropy's kernels."""
