"""Finds the program that a command line names."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from xla_ws import inspection
from xla_ws.errors import InputError
from xla_ws.hlo.module import Module
from xla_ws.hlo.standalone import files
from xla_ws.options import Options
from xla_ws.report.report import Report

HELP = (
    "a StableHLO file (text or bytecode), an HLO text dump from before XLA's optimizations, or "
    "file.py:name or module:name giving (function, arguments)"
)
_FORM = "a (function, arguments) pair, or a function of no arguments that returns one"


def load(target: str) -> Any:
    """The StableHLO module of a file, of `file.py:name` or of `module:name`."""
    if target.endswith(".py") and os.path.isfile(target):
        raise InputError(f"{target}: say what to inspect, as in {target}:name, which is {_FORM}")
    return files.load(Path(target)) if is_file(target) else with_example(target, inspection.lower)


def preview(target: str, options: Options) -> tuple[Report, Module]:
    """A function brings its compiler options and its devices, which a file does not hold."""
    if is_file(target):
        return inspection.preview(load(target), options)
    return inspection.preview_lowered(with_example(target, inspection.lowered), options)


def is_file(target: str) -> bool:
    where, _, name = target.rpartition(":")
    return not where or os.path.exists(target) or not all(p.isidentifier() for p in name.split("."))


def is_read_from(path: Path, target: str) -> bool:
    names = target, target.rpartition(":")[0]
    return os.path.isfile(path) and any(os.path.isfile(x) and path.samefile(x) for x in names)


def with_example[T](target: str, use: Callable[..., T]) -> T:
    """Gives `use` the function, arguments and keywords of `file.py:name` or `module:name`."""
    where, _, name = target.rpartition(":")
    with _as_input_error(target), contextlib.redirect_stdout(sys.stderr):
        return use(*_example(target, _attribute(_module(where), where, name)))


def _module(where: str) -> ModuleType:
    if not where.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(where)
    path = Path(where)
    check_script(path)
    sys.path.insert(0, str(path.resolve().parent))
    name = path.stem if path.stem not in sys.modules else "__xla_ws_target__"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def check_script(path: Path) -> None:
    source = files.read(path)
    try:
        compile(source, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        line = f"line {error.lineno}: " if error.lineno else ""
        if not _is_decodable(source):
            raise InputError(f"{path}: {line}not UTF-8 text; save the file as UTF-8") from None
        raise InputError(f"{path}: not valid Python: {line}{error.msg}") from None


def _is_decodable(source: bytes) -> bool:
    """Whether it is UTF-8, or is in the encoding that it declares."""
    try:
        return "\0" not in importlib.util.decode_source(source)[:4]
    except (SyntaxError, UnicodeDecodeError):
        return False


def _attribute(module: ModuleType, where: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{where}: it defines no {name!r}") from None


def _example(
    target: str, found: Any
) -> tuple[Callable[..., Any], tuple[Any, ...], Mapping[str, Any]]:
    if callable(found):
        try:
            inspect.signature(found).bind()
        except TypeError:
            raise InputError(f"{target}: it needs example arguments; name {_FORM}") from None
        found = found()
    match found:
        case (function, tuple() | list() as args) if callable(function):
            return function, tuple(args), {}
        case (function, tuple() | list() as args, Mapping() as kwargs) if callable(function):
            return function, tuple(args), kwargs
        case (function, *args) if callable(function):
            return function, tuple(args), {}
    raise InputError(f"{target}: expected {_FORM}, not {type(found).__name__}")


@contextlib.contextmanager
def _as_input_error(target: str) -> Iterator[None]:
    """The user's own code runs inside, and can raise anything."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        own = target.rpartition(":")[0]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == Path(own).resolve()]
        line = f"line {lines[-1]}: " if lines else ""
        raise InputError(f"{target}: {line}{type(error).__name__}: {cause}") from None
