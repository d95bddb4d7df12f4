"""The tile schedulers that make a convolution of a matmul's tile program."""
