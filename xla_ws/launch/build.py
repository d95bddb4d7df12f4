"""Builds distinct kernels in parallel, each into a function that can be spliced into a module."""

import contextlib
import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax
from jax.interpreters import mlir

from xla_ws import jax_internals, options
from xla_ws.emitters.kernel import BoundKernel, Kernel
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.errors import BuildError
from xla_ws.fusion.spec import Computation, KernelSpec
from xla_ws.hlo.module import Replacement
from xla_ws.launch.choice import Choice
from xla_ws.launch.cuda import compiler
from xla_ws.launch.cuda.compiler import Binary
from xla_ws.launch.host import dispatch, wrappers
from xla_ws.launch.host.chunks import Chunks
from xla_ws.launch.host.code import Function, Launcher
from xla_ws.launch.kinds import family_of
from xla_ws.launch.scaled.chunks import ScaledChunks
from xla_ws.launch.scaled.function import WithFallback
from xla_ws.targets.cards import Card
from xla_ws.utils import progress

_SELF_CONTAINED = mlir.LoweringParameters(hoist_constants_as_args=False)
"""JAX would turn a large constant, such as a block map, into an argument that no call passes."""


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
            key = choice.launched.spec, choice.launched.wrapper, choice.parameters, choice.card
            if key not in futures:
                futures[key] = pool.submit(_build, *key, platform, simulate)
            result.append(futures[key])
        progress.wait(futures.values(), "xla_ws is building kernels")
    return result


def compiled(
    spec: KernelSpec, parameters: BlockLevelParameters, card: Card
) -> tuple[BoundKernel, Binary]:
    """Tries leaner parameters when registers are short or ptxas leaves a race."""
    bound = family_of(spec).bind(spec, parameters, card)
    binary = compiler.compile_kernel(bound.kernel)
    leaner = parameters.with_fewer_registers()
    spills = binary.spilled_bytes > family_of(spec).harmless_spill(spec, parameters)
    if leaner and (spills or binary.warnings or binary.hazard):
        return compiled(spec, leaner, card)
    return bound, _checked(binary, card)


def _checked(binary: Binary, card: Card) -> Binary:
    if binary.hazard:
        raise BuildError(f"ptxas lets `{binary.hazard}` run before the MMA that it needs is done")
    if binary.shared_memory > card.shared_memory:  # Triton may add scratch memory of its own.
        raise BuildError(f"it needs {binary.shared_memory} bytes of shared memory")
    return binary


def as_function(bound: BoundKernel, binary: Binary | None, wrapper: Computation | None) -> Function:
    """The kernel with its host code and wrapper. With no `binary`, it runs on the simulator."""
    kernel = bound.kernel
    launcher = dispatch.on_gpu(kernel, binary) if binary else dispatch.on_simulator(kernel)
    build = functools.partial(_on_gpu, bound.card) if binary else dispatch.on_simulator
    call = dispatch.Call(family_of(bound.spec).host_code(bound), launcher, build)
    function: Function = call
    chunks: type[Chunks] = Chunks
    if bound.spec.is_scaled:
        function = WithFallback(call)
        chunks = ScaledChunks
    return wrappers.around(wrapper, function, chunks) if wrapper else function


@functools.lru_cache(maxsize=256)
def _on_gpu(card: Card, kernel: Kernel) -> Launcher:
    """For the small kernels that run around a fusion's own."""
    return dispatch.on_gpu(kernel, _checked(compiler.compile_kernel(kernel), card))


@functools.lru_cache(maxsize=256)
def _build(
    spec: KernelSpec,
    wrapper: Computation | None,
    parameters: BlockLevelParameters,
    card: Card,
    platform: str,
    simulate: bool,
) -> Built:
    if simulate:
        bound, binary = family_of(spec).bind(spec, parameters, card), None
    else:
        bound, binary = compiled(spec, parameters, card)
    fusion = as_function(bound, binary, wrapper)
    function = jax.jit(lambda *inputs: fusion(*inputs), keep_unused=True)
    # A callback is lowered for the default device, which on a GPU's host is not the CPU.
    device = jax.default_device("cpu") if platform == "cpu" else contextlib.nullcontext()
    with options.own_settings(), device:
        arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (wrapper or spec).inputs]
        lowered = function.trace(*arguments).lower(
            lowering_platforms=(platform,), _private_parameters=_SELF_CONTAINED
        )
    bytecode = jax_internals.module_to_bytecode(lowered.compiler_ir())
    name = f"xla_ws_{bound.spec.kind}"
    return Built(bound, Replacement(name, bytecode, jax_internals.host_callbacks(lowered)), binary)
