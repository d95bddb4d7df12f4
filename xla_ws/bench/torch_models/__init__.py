"""The models of `bench/models/` as a PyTorch user writes them. These modules need PyTorch.

Each model's module has `inference` and `training`. They take the JAX model's config and arguments,
and return a call of no arguments, whose results are in the order of the JAX function's.
"""
