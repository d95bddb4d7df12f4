"""The tile program of a matmul, and the loops on which other kinds of kernel build."""
