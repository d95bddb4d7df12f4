"""Convolutions, as matmuls whose one operand is the patches of an array."""
