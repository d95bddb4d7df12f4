"""A folder of JSON records, keyed by hash. Any trouble with it is a miss, and costs only time."""

import contextlib
import dataclasses
import hashlib
import json
import os
import threading
from pathlib import Path
from typing import Any

from absl import logging

from xla_ws.utils import atomic

_FORMAT = 1
_locks: dict[str, threading.Lock] = {}


def folder() -> Path:
    if chosen := os.environ.get("XLA_WS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xla_ws")


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, content], sort_keys=True).encode()).hexdigest()


def lock(key: str) -> threading.Lock:
    """Hold it from a read to the write, so that two threads do not make the same record."""
    return _locks.setdefault(key, threading.Lock())


def read[T](key: str, kind: type[T]) -> T | None:
    """The dataclass under `key`. One that another version wrote with other fields is a miss."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        stored = json.loads((folder() / f"{key}.json").read_bytes())
        if stored["checksum"] == _checksum(key, kind, stored["record"]):
            return kind(**stored["record"])
    return None


def write(key: str, value: Any) -> None:
    record = dataclasses.asdict(value)
    stored = {"format": _FORMAT, "checksum": _checksum(key, type(value), record), "record": record}
    try:
        folder().mkdir(parents=True, exist_ok=True)
        atomic.write(folder() / f"{key}.json", json.dumps(stored).encode())
    except OSError as error:
        logging.log_first_n(logging.WARNING, "xla_ws cannot cache kernels: %s", 1, error)


def _checksum(key: str, kind: type, record: Any) -> str:
    types = {field.name: str(field.type) for field in dataclasses.fields(kind)}
    return digest([key, types, record])
