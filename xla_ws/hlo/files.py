"""Modules from files: StableHLO as text, bytecode or a portable artifact, and HLO text."""

import codecs
import re
from pathlib import Path

import jax
from jax.extend import mlir
from jax.extend.mlir import ir

from xla_ws import jax_internals
from xla_ws.errors import InputError
from xla_ws.hlo import walk

_BYTECODE = b"ML\xefR"
_OPTIMIZED = re.compile(r"is_scheduled=true|\bfusion\(|__cublas\$")


def read(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None
    if not data.removeprefix(codecs.BOM_UTF8).strip():
        raise InputError(f"{path}: the file is empty")
    return data


def load(path: Path) -> ir.Module:
    data = read(path)
    try:
        with jax_internals.make_ir_context():
            module = _from_bytecode(data) if data.startswith(_BYTECODE) else _from_text(data, path)
    except ir.MLIRError as error:
        raise InputError(f"{path}: not valid StableHLO: {_diagnosis(error)}") from None
    except jax.errors.JaxRuntimeError as error:
        lines = " ".join(str(error).splitlines()[:2])
        raise InputError(f"{path}: XLA cannot read it: {lines}") from None
    functions = (op for op in walk.operations(module.body) if op.name == "func.func")
    if all(map(walk.is_private, functions)):
        raise InputError(f"{path}: the module has no public function")
    return module


def _from_bytecode(data: bytes) -> ir.Module:
    module = ir.Module.parse(data)
    if any(op.name.startswith("vhlo.") for op in walk.operations(module.body)):
        return mlir.deserialize_portable_artifact(data, module.context)
    return module


def _from_text(data: bytes, path: Path) -> ir.Module:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: neither text nor MLIR bytecode") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not re.match(r"(\s*(//.*\n|/\*.*?\*/))*\s*(HloModule|ENTRY)\b", text):
        return _located(text, path)
    if _OPTIMIZED.search(text):
        raise InputError(
            f"{path}: XLA has already optimized this HLO; use the `before_optimizations` dump"
        )
    return ir.Module.parse(mlir.hlo_to_stablehlo(jax_internals.hlo_text_to_proto(text)))


def _located(text: str, path: Path) -> ir.Module:
    """Parses MLIR text. An operation that has no location gets its own line in the file."""
    module = ir.Module.parse(text)
    for op in walk.nested(module.operation):
        if isinstance(op.location, ir.FileLineColLoc) and op.location.filename == "-":
            op.location = ir.Location.file(str(path), op.location.start_line, 0)
    return module


def _diagnosis(error: ir.MLIRError) -> str:
    if not error.error_diagnostics:
        return str(error).splitlines()[0]
    first = error.error_diagnostics[0]
    location = ir.Location.from_attr(first.location.attr, first.location.context)
    line = location.start_line if isinstance(location, ir.FileLineColLoc) else 0
    return (f"line {line}: " if line else "") + str(first.message).splitlines()[0]
