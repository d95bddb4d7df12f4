"""Finds attention, and cuts its forward and backward passes into kernels."""
