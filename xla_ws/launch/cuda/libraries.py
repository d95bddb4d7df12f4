"""Keeps the side effects of Triton and jax-triton from the user."""

import os
import sys
import threading
from types import ModuleType

_lock = threading.Lock()


def jax_triton() -> ModuleType:
    """Imports jax-triton and Triton, which is slow. Call it before importing any part of Triton.

    Triton's modules import each other in circles, and fail if two threads start on them at once.
    """
    with _lock:
        cache = os.environ.get("TRITON_CACHE_DIR")
        try:
            import jax_triton.triton_lib  # Deletes TRITON_CACHE_DIR from the environment.
        finally:
            if cache is not None:
                os.environ["TRITON_CACHE_DIR"] = cache
    return jax_triton


def prevent_leak_report() -> None:
    """Keeps Triton from printing `nanobind: leaked` at exit.

    Its C++ holds Gluon's layout classes for ever, and through them the globals of its modules.
    Python empties the globals of every module that is still alive at exit, so keep them alive.
    """
    jax_triton()
    from triton.experimental.gluon import language as gl

    modules = [module for name, module in sys.modules.copy().items() if name.startswith("triton.")]
    gl.BlockedLayout._xla_ws_modules = modules
