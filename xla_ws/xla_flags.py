"""Reads the flags of XLA that kernels must obey or allow for, in the way that XLA reads them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

type CompilerOptions = Iterable[tuple[str, Any]]
"""The items of `jax.jit`'s `compiler_options`, followed by those of `compile`."""

_FLAG = re.compile(
    r"""
    \s* (?P<name> -[\w-]* )
    (?: = " (?P<double> (?: \\. | [^"] )* ) "?
      | = ' (?P<single> [^']* ) '?
      | (?P<bare> \S* )
    )
    """,
    re.VERBOSE | re.ASCII | re.DOTALL,
)


@dataclass(frozen=True)
class XlaFlags:
    is_deterministic: bool
    allows_excess_precision: bool
    has_own_gemms: bool = True


def read(compiler_options: CompilerOptions = ()) -> XlaFlags:
    """The flags of one compilation. Its own options win over `XLA_FLAGS`."""
    try:
        settings = _switches(_flags_text())
    except OSError:
        # XLA does not start without its file. So the file has gone since, and may have held these.
        settings = {"xla_gpu_deterministic_ops": True, "xla_allow_excess_precision": False}
    for name, value in compiler_options:
        settings[name] = value in (True, "True")
    return XlaFlags(
        is_deterministic=settings.get("xla_gpu_deterministic_ops", False)
        or settings.get("xla_gpu_exclude_nondeterministic_ops", False),
        allows_excess_precision=settings.get("xla_allow_excess_precision", True),
        has_own_gemms=settings.get("xla_gpu_enable_triton_gemm", True),
    )


def _flags_text() -> str:
    """`XLA_FLAGS` holds flags if it starts with a dash, and otherwise names a file of them."""
    value = os.environ.get("XLA_FLAGS", "")
    if not value or value.lstrip().startswith("-"):
        return value
    return os.fsdecode(Path(value).read_bytes())


def _switches(text: str) -> dict[str, bool]:
    """Whether the last setting of each flag turns it on."""
    settings = {}
    for argument in _arguments(text):
        name, equals, value = argument.removeprefix("--").partition("=")
        settings[name] = not equals or value.lower() in ("true", "1")
    return settings


def _arguments(text: str) -> list[str]:
    """The flags without their quotes. XLA stops at the first word that is not a flag."""
    arguments, position = [], 0
    while flag := _FLAG.match(text, position):
        if flag["double"] is not None:
            rest = "=" + re.sub(r"(?s)\\(.)", r"\1", flag["double"])
        elif flag["single"] is not None:
            rest = "=" + flag["single"]
        else:
            rest = flag["bare"]
        arguments.append(flag["name"] + rest)
        position = flag.end()
    return arguments
