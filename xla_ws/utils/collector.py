"""Keeps Python's cycle collector from walking a large graph again and again while it grows."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_ALLOCATIONS = 500_000
"""The new objects between two collections. Python's own figure is 2,000 at most."""

_raised = threading.Lock()


@contextlib.contextmanager
def seldom() -> Iterator[None]:
    """The threshold is the whole process's, so only the first of several threads raises it."""
    if not _raised.acquire(blocking=False):
        yield
        return
    usual, *_ = gc.get_threshold()
    try:
        if usual:  # Zero turns the collector off.
            gc.set_threshold(max(usual, _ALLOCATIONS))
        yield
    finally:
        gc.set_threshold(usual)
        _raised.release()
