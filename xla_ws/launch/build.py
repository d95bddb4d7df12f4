"""Builds distinct kernels in parallel, each into a function that can be spliced into a module."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax

from xla_ws import jax_internals, options
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.hlo.module import Replacement
from xla_ws.launch import compiler, dispatch
from xla_ws.launch.choice import Choice
from xla_ws.launch.compiler import Binary


@dataclass(frozen=True)
class Built:
    bound: BoundKernel
    replacement: Replacement
    binary: Binary | None
    """None on the simulator."""


def build_all(choices: Iterable[Choice], platform: str, simulate: bool) -> list[Future[Built]]:
    """One finished future for each choice. Equal fusions get the same one.

    The workers are new threads, which also keeps the user's mesh and other thread-local settings
    out of the replacements.
    """
    futures: dict[object, Future[Built]] = {}
    result = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "xla_ws") as pool:
        for choice in choices:
            if (key := (choice.fusion.work, choice.parameters)) not in futures:
                futures[key] = pool.submit(lambda c: _build(c.bound, platform, simulate), choice)
            result.append(futures[key])
    return result


@functools.lru_cache(maxsize=256)
def _build(bound: BoundKernel, platform: str, simulate: bool) -> Built:
    kernel = bound.kernel
    binary = None if simulate else compiler.compile_kernel(kernel)
    launcher = dispatch.on_gpu(kernel, binary) if binary else dispatch.on_simulator(kernel)
    function = jax.jit(dispatch.as_function(bound, launcher), keep_unused=True)
    with options.active(None), jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in bound.work.inputs]
        lowered = function.trace(*arguments).lower(lowering_platforms=(platform,))
    bytecode = jax_internals.module_to_bytecode(lowered.compiler_ir())
    name = f"xla_ws_{bound.work.kind}"
    return Built(bound, Replacement(name, bytecode, jax_internals.host_callbacks(lowered)), binary)
