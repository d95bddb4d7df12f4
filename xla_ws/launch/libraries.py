"""Imports jax-triton without its side effect. It is slow to import, so do that only when needed."""

import os
import threading
from types import ModuleType

_lock = threading.Lock()


def jax_triton() -> ModuleType:
    with _lock:
        cache = os.environ.get("TRITON_CACHE_DIR")
        try:
            import jax_triton.triton_lib  # Deletes TRITON_CACHE_DIR from the environment.
        finally:
            if cache is not None:
                os.environ["TRITON_CACHE_DIR"] = cache
    return jax_triton
