"""Fused GPU kernels for plain JAX programs."""

import jax

try:
    from xla_ws.backend import enabled, register, unregister
    from xla_ws.inspection import inspect
except (ImportError, AttributeError) as error:
    if "'jax" not in str(error):
        raise
    advice = "Install the version in its constraints.txt, or a newer xla_ws."
    message = f"xla_ws does not work with jax {jax.__version__}: {error}. {advice}"
    raise ImportError(message) from error

__version__ = "0.2.0.dev0"
__all__ = ["enabled", "inspect", "register", "unregister"]
