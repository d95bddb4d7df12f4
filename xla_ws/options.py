"""The options of `register`, `enabled` and `inspect`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from xla_ws import xla_flags
from xla_ws.errors import OptionError, advice
from xla_ws.targets.cards import CARDS
from xla_ws.xla_flags import XlaFlags


@dataclass(frozen=True)
class _EveryKind:
    """The default of `kinds`. Their names are in `launch/kinds.py`, which comes later."""

    def __contains__(self, name: object) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Options:
    """Part of `jax.jit`'s cache key. `docs/usage.md` gives the meanings.

    Every call hashes and compares it, so that goes by identity, and `parse` makes one of each.
    """

    target: str | None = None
    simulate: bool = False
    force: bool = False
    strict: bool = False
    kinds: Container[str] = _EveryKind()
    warp_specialize: bool = True
    deterministic: bool | None = None
    narrow_float32: bool = False
    configs: Path | None = None
    tune: bool = False
    dump_to: Path | None = None

    @property
    def is_deterministic(self) -> bool:
        if self.deterministic is not None:
            return self.deterministic
        return self._xla_flags().is_deterministic

    @property
    def allows_excess_precision(self) -> bool:
        """Whether XLA may leave out a rounding that the program writes."""
        return self._xla_flags().allows_excess_precision

    @property
    def xla_has_own_gemms(self) -> bool:
        """Whether XLA offers each dot to its own GEMMs before it does to cuBLAS."""
        return self._xla_flags().has_own_gemms

    def under(self, flags: XlaFlags) -> "Options":
        """These options, for a compilation that has flags of its own."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}
        return _CompilationOptions(**values, flags=flags)

    def _xla_flags(self) -> XlaFlags:
        return xla_flags.read()


@dataclass(frozen=True, eq=False, kw_only=True)
class _CompilationOptions(Options):
    flags: XlaFlags

    def _xla_flags(self) -> XlaFlags:
        return self.flags


active: Any = jax.make_user_context(None)
"""The options in force, or None when the backend is off: global, with an override per thread."""


def is_simulating() -> bool:
    return active.value is not None and active.value.simulate


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """For xla_ws's own JAX code, which the user's global settings must not reach."""
    with (
        active(None),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.check_tracer_leaks(False),
        jax.disable_jit(False),
    ):
        yield


def parse(given: Mapping[str, Any], known_kinds: Collection[str] = ()) -> Options:
    """Raises `OptionError`. `backend.parse_options` supplies the kinds that are registered."""
    defaults = vars(Options())
    checked = {}
    for name, value in given.items():
        if name not in defaults:
            raise OptionError(f"unknown option {name!r}: {advice(name, defaults)}")
        if value is None and (defaults[name] is None or name == "kinds"):
            continue
        if name == "target":
            checked[name] = _one_of("target", value, CARDS)
        elif name == "kinds":
            checked[name] = _kinds(value, known_kinds)
        elif name == "configs":
            checked[name] = _path(value, "configs must be the path of a file")
        elif name == "dump_to":
            checked[name] = _path(value, "dump_to must be the path of a folder")
        elif isinstance(value, bool):
            checked[name] = value
        else:
            raise OptionError(f"{name} must be True or False, not {value!r}")
    return _unique(_stamp(checked.get("configs")), *(defaults | checked).values())


@functools.cache
def _unique(stamp: object, *values: Any) -> Options:
    """With a new `stamp` they are new options, under which programs are compiled again."""
    return Options(*values)


def _stamp(path: Path | None) -> object:
    """A value that changes when the config file does."""
    if path is None:
        return None
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _path(value: Any, rule: str) -> Path:
    name = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    if not name or "\0" in name:
        raise OptionError(f"{rule}, not {value!r}")
    return Path(os.path.expanduser(name)).absolute()


def _kinds(value: Any, known: Collection[str]) -> frozenset[str]:
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    return frozenset(_one_of("kind in kinds", name, known) for name in names)


def _one_of(what: str, value: Any, known: Collection[str]) -> Any:
    if not isinstance(value, str) or value.lower() not in known:
        raise OptionError(f"unknown {what} {value!r}: {advice(str(value), known)}")
    return value.lower()
