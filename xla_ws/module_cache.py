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
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging
from jax.extend.mlir import ir

from xla_ws import jax_internals
from xla_ws.hlo.canonicalize import constants, normalize
from xla_ws.jax_internals import Lowering
from xla_ws.launch.cuda import compiler
from xla_ws.launch.kinds import KINDS
from xla_ws.options import Options
from xla_ws.targets.cards import Card

_PACKAGES = "jax", "jaxlib", "jax-triton"
_IMPORTED_AT = time.time()


@dataclass(frozen=True)
class Slot:
    """One module's place in the cache."""

    cache: Any
    key: str
    original: ir.Module
    opened_at: float = field(default_factory=time.monotonic)

    def read(self) -> ir.Module | None:
        """An empty entry means that nothing fused. Only simulated kernels add host callbacks."""
        with _trouble_as_a_miss(f"read {self.key} from"):
            if (stored := self.cache.get(self.key)) is None:
                return None
            bytecode = zlib.decompress(stored)
            return ir.Module.parse(bytecode, self.original.context) if bytecode else self.original
        return None

    def write(self, module: ir.Module) -> None:
        """As in JAX, only the first process writes, and only an entry that is worth its room."""
        settings, seconds = jax.config.values, time.monotonic() - self.opened_at
        if jax.process_index() or seconds < settings["jax_persistent_cache_min_compile_time_secs"]:
            return
        with _trouble_as_a_miss("write to"):
            bytecode = b"" if module is self.original else jax_internals.module_to_bytecode(module)
            entry = zlib.compress(bytecode, 1)
            if len(entry) >= settings["jax_persistent_cache_min_entry_size_bytes"]:
                self.cache.put(self.key, entry)


def slot_for(lowering: Lowering, options: Options, card: Card) -> Slot | None:
    """Simulating, tuning and dumping have effects beside the module, so they get none."""
    if options.simulate or options.tune or options.dump_to:
        return None
    with _trouble_as_a_miss("use"):
        cache = jax_internals.persistent_cache(lowering.device)
        hoisted = jax_internals.constant_arguments(lowering.module)
        arrays = list(filter(constants.can_fetch, hoisted))
        if cache and _installation() and sum(x.nbytes for x in arrays) <= constants.MAX_BYTES:
            elements = (np.asarray(x).tobytes() for x in arrays)
            parts = map(hashlib.sha256, chain(_all_that_decides(lowering, options, card), elements))
            digest = hashlib.sha256(b"".join(part.digest() for part in parts)).hexdigest()
            return Slot(cache, f"xla_ws-{digest}", lowering.module)
    return None


def _all_that_decides(lowering: Lowering, options: Options, card: Card) -> Iterator[bytes]:
    settings = vars(options) | {"kinds": [x for x in KINDS if x in options.kinds], "configs": None}
    yield repr((settings, lowering.flags, list(lowering.platforms), card)).encode()
    yield options.configs.read_bytes() if options.configs else b""
    yield repr(compiler.toolchain()).encode()
    yield _installation()
    yield _program(lowering.module)


def _program(module: ir.Module) -> bytes:
    """Its source locations count only if they do in JAX's own key."""
    if not jax.config.values["jax_compilation_cache_include_metadata_in_key"]:
        with module.context:
            module = normalize.copy(module)
            normalize.run_passes(module, "strip-debuginfo")
    return bytes(jax_internals.module_to_bytecode(module))


@functools.cache
def _installation() -> bytes:
    """Our source stands for our version. It is empty if that is no longer the code that runs."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    sources = [path.read_bytes() for path in paths]
    if any(path.stat().st_ctime > _IMPORTED_AT for path in paths):
        return b""
    versions = (importlib.metadata.version(name).encode() for name in _PACKAGES)
    return hashlib.sha256(b"\0".join((*versions, *sources))).digest()


@contextlib.contextmanager
def _trouble_as_a_miss(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logging.log_first_n(logging.WARNING, "xla_ws cannot %s JAX's cache: %r", 1, action, error)
