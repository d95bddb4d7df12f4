"""Decides which fusions run as kernels, by stored configs or by the cost model."""
