"""Whether the installed JAX and Triton are ones that xla_ws can trust."""

import functools
import importlib.metadata
import re
import warnings

import jax

from xla_ws import jax_internals
from xla_ws.errors import CompatibilityError, XlaWsWarning

TESTED = {
    "jax": ("0.11.2", "0.12.2"),
    "triton": ("3.9.0", "3.9.0"),
    "jax-triton": ("0.4.1", "0.4.1"),
}
"""The oldest and the newest version of each."""


@functools.cache
def check() -> None:
    """Raises if the hook cannot work, and else warns once of any untested versions."""
    if causes := "; ".join(jax_internals.incompatibilities()):
        raise CompatibilityError(
            f"xla_ws cannot hook into jax {jax.__version__}: {causes}. "
            f"Install {_tested('jax')}, or a newer xla_ws."
        )
    if untested := [name for name in TESTED if not _is_tested(name)]:
        found = " and ".join(f"{name} {_version(name)}" for name in untested)
        warnings.warn(
            f"xla_ws is not tested with {found}, only with {' and '.join(map(_tested, untested))}. "
            "Check your results against plain jax.jit.",
            XlaWsWarning,
            skip_file_prefixes=(__file__.removesuffix("compatibility.py"),),
        )


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _is_tested(name: str) -> bool:
    oldest, newest = map(_release, TESTED[name])
    return oldest <= _release(_version(name)) <= newest


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _tested(name: str) -> str:
    return f"{name} {' to '.join(dict.fromkeys(TESTED[name]))}"
