"""Modules from files: StableHLO as text, bytecode or a portable artifact, and HLO text."""

import codecs
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import jax
from jax.extend import mlir
from jax.extend.mlir import ir

from xla_ws import jax_internals
from xla_ws.errors import InputError, LimitError
from xla_ws.hlo import limits, walk
from xla_ws.hlo.canonicalize import normalize

_BYTECODE = b"ML\xefR"
_OPTIMIZED = re.compile(r"is_scheduled=true|\bfusion\(|__cublas\$")
_KEYWORD = re.compile(rb"module|func\.func|HloModule|ENTRY")
_SHALLOW_BYTES = 64 * 2**10
"""A file this small has no room to overflow the stack, except by brackets."""
_REHEARSAL_STACK = 2**20


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None
    if len(data) > limits.FILE_BYTES:
        raise LimitError(f"{path}: it is over {limits.FILE_BYTES >> 20} MiB, which is the limit")
    if not data.removeprefix(codecs.BOM_UTF8).strip():
        raise InputError(f"{path}: the file is empty")
    return data


def load(path: Path) -> ir.Module:
    data = read(path)
    try:
        if not data.startswith(_BYTECODE):
            limits.check_brackets(_text(data))
        if len(data) > _SHALLOW_BYTES:
            _rehearse(data)
        module = _parse(data)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    if not data.startswith(_BYTECODE):
        _locate(module, path)
    return module


def as_text(module: ir.Module) -> str:
    return module.operation.get_asm(enable_debug_info=True)


def _parse(data: bytes) -> ir.Module:
    try:
        with jax_internals.make_ir_context():
            module = _from_bytecode(data) if data.startswith(_BYTECODE) else _from_text(_text(data))
    except ir.MLIRError as error:
        raise InputError(f"not valid StableHLO: {_diagnosis(error)}") from None
    except jax.errors.JaxRuntimeError as error:
        lines = " ".join(str(error).splitlines()[:2])
        raise InputError(f"XLA cannot read it: {lines}") from None
    limits.check_module(module)
    if all(map(walk.is_private, walk.functions(module))):
        raise InputError("the module has no public function")
    return module


def _rehearse(data: bytes) -> None:
    """Parses in another process first, where an overflow of the stack kills nothing of ours.

    Bytecode, chains of aliases and HLO's calls all nest in ways that no scan of brackets sees.
    """
    done = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as files; files._rehearsal()"],
        input=data,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=False,
    )
    if done.returncode < 0:
        raise LimitError(
            f"it crashes the parser: it is damaged, or nests far past the limit of {limits.DEPTH}"
        )
    if done.returncode and done.stdout:
        raise InputError(done.stdout.decode(errors="replace"))


def _rehearsal() -> None:
    """Parses with less stack than the real parse has, and visits every attribute by a pass."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_STACK, (_REHEARSAL_STACK, _REHEARSAL_STACK))
    try:
        with (module := _parse(sys.stdin.buffer.read())).context:
            normalize.run_passes(module, "symbol-dce")
    except InputError as error:
        print(error, end="", flush=True)
        os._exit(1)


def _from_bytecode(data: bytes) -> ir.Module:
    module = ir.Module.parse(data)
    if any(op.name.startswith("vhlo.") for op in walk.operations(module.body)):
        return mlir.deserialize_portable_artifact(data, module.context)
    return module


def _text(data: bytes) -> str:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(_why_unreadable(error.object, error.start)) from None
    if "\0" in text[:4]:  # That is how UTF-32 decodes, and UTF-16 with no byte order mark.
        raise InputError(_why_unreadable(data, data.index(0)))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _why_unreadable(data: bytes, offset: int) -> str:
    """Text in any encoding spells some of its keywords in ASCII, perhaps with zeros between."""
    if not _KEYWORD.search(data.replace(b"\0", b"")):
        return "neither text nor MLIR bytecode"
    line = data.count(b"\n", 0, offset) + 1
    return f"line {line}: not UTF-8 text, at the byte {data[offset]:#04x}; save the file as UTF-8"


def _from_text(text: str) -> ir.Module:
    if not re.match(r"(?:\s*+(?://.*\n|/\*.*?\*/))*+\s*(HloModule|ENTRY)\b", text):
        return ir.Module.parse(text)
    if _OPTIMIZED.search(text):
        raise InputError("XLA has already optimized this HLO; use the `before_optimizations` dump")
    return ir.Module.parse(mlir.hlo_to_stablehlo(jax_internals.hlo_text_to_proto(text)))


def _locate(module: ir.Module, path: Path) -> None:
    """An operation of MLIR text that has no location gets its own line in the file."""
    for op in walk.nested(module.operation):
        if isinstance(op.location, ir.FileLineColLoc) and op.location.filename == "-":
            op.location = ir.Location.file(str(path), op.location.start_line, 0, context=op.context)


def _diagnosis(error: ir.MLIRError) -> str:
    if not error.error_diagnostics:
        return str(error).splitlines()[0]
    first = error.error_diagnostics[0]
    location = ir.Location.from_attr(first.location.attr, first.location.context)
    line = location.start_line if isinstance(location, ir.FileLineColLoc) else 0
    return (f"line {line}: " if line else "") + str(first.message).splitlines()[0]
