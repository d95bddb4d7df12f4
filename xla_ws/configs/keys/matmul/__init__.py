"""What is particular to the keys of a matmul."""
