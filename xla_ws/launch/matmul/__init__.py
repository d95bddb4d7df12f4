"""The family of kernels that have a matmul's main loop and an epilogue."""
