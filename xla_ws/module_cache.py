"""Keeps rewritten modules in JAX's persistent compilation cache, if the user has turned that on.

JAX finds an executable by the rewritten module. So without this, a process that is spared all of
XLA's work would still repeat all of ours. Any trouble with the cache is a miss.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from absl import logging
from jax.extend.mlir import ir

from xla_ws import jax_internals
from xla_ws.hlo.canonicalize import constants
from xla_ws.jax_internals import Lowering
from xla_ws.launch.cuda import compiler
from xla_ws.launch.kinds import KINDS
from xla_ws.options import Options
from xla_ws.targets.cards import Card

_PACKAGES = "jax", "jaxlib", "jax-triton"


@dataclass(frozen=True)
class Slot:
    """One module's place in the cache."""

    cache: Any
    key: str
    original: ir.Module
    opened_at: float = field(default_factory=time.monotonic)

    def read(self) -> ir.Module | None:
        """No bytes stand for the original, in which nothing fused."""
        with _trouble_as_a_miss():
            if (stored := self.cache.get(self.key)) is None:
                return None
            bytecode = zlib.decompress(stored)
            return ir.Module.parse(bytecode, self.original.context) if bytecode else self.original
        return None

    def write(self, module: ir.Module) -> None:
        """As in JAX, only the first process writes, and only what took long enough to make."""
        least = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
        if jax.process_index() == 0 and time.monotonic() - self.opened_at >= least:
            with _trouble_as_a_miss():
                is_unchanged = module is self.original
                bytecode = b"" if is_unchanged else jax_internals.module_to_bytecode(module)
                self.cache.put(self.key, zlib.compress(bytecode, 1))


def slot_for(lowering: Lowering, options: Options, card: Card) -> Slot | None:
    """There is none if rewriting does more than give a module, or needs large constants read."""
    if options.simulate or options.tune or options.dump_to:
        return None
    if (
        sum(x.nbytes for x in jax_internals.constant_arguments(lowering.module))
        > constants.MAX_BYTES
    ):
        return None
    with _trouble_as_a_miss():
        if cache := jax_internals.persistent_cache(lowering.device):
            parts = map(hashlib.sha256, _all_that_decides(lowering, options, card))
            digest = hashlib.sha256(b"".join(part.digest() for part in parts)).hexdigest()
            return Slot(cache, f"xla_ws-{digest}", lowering.module)
    return None


def _all_that_decides(lowering: Lowering, options: Options, card: Card) -> Iterator[bytes]:
    settings = vars(options) | {"kinds": [x for x in KINDS if x in options.kinds], "configs": None}
    yield repr((settings, lowering.flags, list(lowering.platforms), card)).encode()
    yield options.configs.read_bytes() if options.configs else b""
    yield repr(compiler.toolchain()).encode()
    yield _installation()
    yield jax_internals.module_to_bytecode(lowering.module)
    yield from (
        x.tobytes() for x in jax.device_get(jax_internals.constant_arguments(lowering.module))
    )


@functools.cache
def _installation() -> bytes:
    """Our source stands for our version, which an edited checkout does not change."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    versions = (importlib.metadata.version(name).encode() for name in _PACKAGES)
    return hashlib.sha256(b"\0".join((*versions, *sources))).digest()


@contextlib.contextmanager
def _trouble_as_a_miss() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logging.log_first_n(logging.WARNING, "xla_ws cannot use JAX's cache: %r", 1, error)
