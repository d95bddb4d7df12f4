"""From an MLIR location to the user's line of Python."""

import functools
import linecache
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from jax.extend.mlir import ir

_LIBRARIES = PurePath(sysconfig.get_path("stdlib")), PurePath(__file__).parents[1]
_MAX_PARTS = 4096


@dataclass(frozen=True)
class Source:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


UNKNOWN = Source("unknown", 0)


def user_source(location: ir.Location) -> Source:
    """The innermost frame outside installed libraries, or failing that the innermost of all."""
    own = (frame for frame in _frames(location) if not _is_library(frame.file))
    return next(own, None) or next(_frames(location), UNKNOWN)


def names(location: ir.Location) -> Iterator[str]:
    """JAX's names for an operation, each of which ends in that of a primitive or a function."""
    return (part.name_str for part in _parts(location) if isinstance(part, ir.NameLoc))


def _frames(location: ir.Location) -> Iterator[Source]:
    lines = (part for part in _parts(location) if isinstance(part, ir.FileLineColLoc))
    return (Source(part.filename, part.start_line) for part in lines)


def _parts(location: ir.Location) -> Iterator[ir.Location]:
    """Goes innermost first, and only so far, since shared parts can spell a vast tree."""
    pending = [location]
    for _ in range(_MAX_PARTS):
        if not pending:
            return
        yield (part := pending.pop())
        if isinstance(part, ir.NameLoc):
            pending.append(part.child_loc)
        elif isinstance(part, ir.CallSiteLoc):
            pending += part.caller, part.callee
        elif isinstance(part, ir.FusedLoc):
            pending += reversed(part.locations)


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    path = PurePath(file)
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or any(map(path.is_relative_to, _LIBRARIES)) or file.startswith("<frozen")
