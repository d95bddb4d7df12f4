"""The tile program of a matmul with an epilogue."""
