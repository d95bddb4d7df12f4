"""Writes a file so that a reader, or a crash, finds all of the old one or all of the new."""

import os
import shutil
import tempfile
from pathlib import Path


def write(path: Path, data: bytes) -> None:
    """A link is followed, and permissions are kept. A pipe or a device is just written to."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(prefix=".xla_ws", dir=target.parent) as scratch:
        with (draft := Path(scratch, "draft")).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
