"""Warp-specialized Hopper kernels for plain JAX programs."""

from xla_ws.backend import enabled, register, unregister
from xla_ws.inspection import inspect

__all__ = ["enabled", "inspect", "register", "unregister"]
