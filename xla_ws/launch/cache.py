"""A folder of JSON records, keyed by hash. Any trouble with it is a miss, and costs only time."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from absl import logging

_FORMAT = 1


def folder() -> Path:
    if chosen := os.environ.get("XLA_WS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xla_ws")


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, content], sort_keys=True).encode()).hexdigest()


def read(key: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((folder() / f"{key}.json").read_bytes())
        if stored["checksum"] == digest([key, stored["record"]]):
            return stored["record"]
    return None


def write(key: str, record: dict[str, Any]) -> None:
    """Atomic, so that another process sees the whole record or none."""
    stored = {"format": _FORMAT, "checksum": digest([key, record]), "record": record}
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            draft = Path(scratch, "record")
            draft.write_text(json.dumps(stored))
            draft.replace(folder() / f"{key}.json")
    except OSError as error:
        logging.log_first_n(logging.WARNING, "xla_ws cannot cache kernels: %s", 1, error)
