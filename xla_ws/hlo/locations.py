"""From an MLIR location to the user's line of Python, and to its place in a library's model."""

import functools
import linecache
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from jax.extend.mlir import ir

_LIBRARIES = PurePath(sysconfig.get_path("stdlib")), PurePath(__file__).parents[1]
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_MAX_PARTS = 4096
_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap)\(([^()]*)\)")
_JAXS_OWN = re.compile(
    r"jit\(.*\)|.*->.*|while|body|cond|branch_\d+_fun|closed_call|checkpoint|rematted_computation"
    r"|shard_map|eval_jaxpr|"
)
"""The parts of a name stack that say nothing of the model. An einsum adds its subscripts."""


@dataclass(frozen=True)
class Source:
    file: str
    line: int

    @classmethod
    def parse(cls, text: str) -> "Source":
        file, _, line = text.rpartition(":")
        return cls(file, int(line)) if file and line.isdecimal() else cls(text, 0)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


UNKNOWN = Source("unknown", 0)


@dataclass(frozen=True)
class Place:
    """Where an operation is written. In an installed model, all share the user's line."""

    source: Source
    library: str | None
    """The frame of the installed code that the user's line calls, with its function's name."""
    scope: str | None
    """The name stack, as in `decoder/layer_0/attention`."""


def place(location: ir.Location) -> Place:
    stack = next((name for name in names(location) if "/" in name), "")
    return Place(user_source(location), _library_frame(location), _scope(stack))


def user_source(location: ir.Location) -> Source:
    """The innermost frame outside installed libraries, or failing that the innermost of all."""
    own = (frame for frame in _frames(location) if not _is_library(frame.file))
    return next(own, None) or next(_frames(location), UNKNOWN)


class UserSources:
    """Remembers each `user_source`, since the layers of a model come from the same lines."""

    def __init__(self) -> None:
        self._known: dict[ir.Attribute, Source] = {}

    def at(self, location: ir.Location) -> Source:
        key = location.attr  # A location itself is hashed by its Python wrapper's identity.
        if key not in self._known:
            self._known[key] = user_source(location)
        return self._known[key]


def names(location: ir.Location) -> Iterator[str]:
    """JAX's names for an operation, each of which ends in that of a primitive or a function."""
    return (part.name_str for part in _parts(location) if isinstance(part, ir.NameLoc))


def has_its_own_frame(location: ir.Location) -> bool:
    """An operation that one of JAX's lowering rules adds has none, or repeats its caller's."""
    named = next((part for part in _parts(location) if isinstance(part, ir.NameLoc)), location)
    frames = [part.attr for part in _parts(named) if isinstance(part, ir.FileLineColLoc)]
    return bool(frames) and frames[0] not in frames[1:]


def _scope(stack: str) -> str | None:
    """`jit(step)/transpose(jvp(model))/dense/dot_general` gives `model/dense`."""
    changes = 1
    while changes:
        stack, changes = _TRANSFORM.subn(r"\1", stack)
    *scopes, _ = stack.split("/")
    return "/".join(x for x in scopes if not _JAXS_OWN.fullmatch(x)) or None


def _library_frame(location: ir.Location) -> str | None:
    """The innermost method, since layers are classes, and functions inside them only wrap JAX's."""
    frames = []
    for part in _parts(location):
        if not isinstance(part, ir.NameLoc) or not isinstance(part.child_loc, ir.FileLineColLoc):
            continue
        file, line = part.child_loc.filename, part.child_loc.start_line
        if not _is_library(file):
            break
        if installed := _INSTALLED.match(file):
            frames.append((Source(file[installed.end() :], line), part.name_str))
    methods = [(source, name) for source, name in frames if "." in name and "<" not in name]
    return next((f"{source} in {name}" for source, name in methods or frames), None)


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
