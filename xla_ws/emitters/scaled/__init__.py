"""What kernels in scaled f16 need: the conversion of an operand, and a check of their range."""
