"""Benchmarks against plain XLA."""
