"""A kernel in scaled f16 as a JAX function, with its conversions and its fallback.

    a kernel for each operand converts it to f16, under a power of two
    the kernel multiplies those, and records how large the lines of its result are
    XLA finds from the records whether f16 had the range
    if not:
        a kernel for each operand splits it into two parts of bf16
        the fallback multiplies those, and overwrites the results

The last two are always launched, and return at once unless a flag is set. So the host never waits
for the device, and a CUDA graph can hold it all.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from xla_ws.dtypes import BF16, F32, I32
from xla_ws.emitters import kernel
from xla_ws.emitters.kernel import BoundKernel, Emitter, Kernel
from xla_ws.emitters.matmul import program
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.parts.arguments import CONDITION, SCALES
from xla_ws.emitters.scaled import conversion
from xla_ws.emitters.scaled.conversion import EARLIER, MAGNITUDES, STEP, SUMMARY, Step
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.host.code import HostCode
from xla_ws.launch.host.dispatch import Call, Launcher
from xla_ws.launch.host.wrappers import Function
from xla_ws.launch.kinds import family_of
from xla_ws.launch.scaled import passes
from xla_ws.launch.scaled.guard import Scaled

type Build = Callable[[Kernel], Launcher]

_WORTH_SAMPLING = 2**21
"""An operand with fewer elements is read a second time from L2, which costs less than a launch."""


def with_fallback(fast: Call, build: Build) -> Function:
    bound = fast.host.bound
    family = family_of(bound.spec)
    guard = family.range_guard(bound)
    operands = {n: _Operand(bound, n, build) for n in bound.spec.converted_inputs}
    in_two_parts = family.bind(_in_two_parts(bound.spec), guard.fallback_parameters(), bound.card)
    fallback = Call(family.host_code(in_two_parts), build(in_two_parts.kernel))

    def fusion(*inputs: Array) -> list[Array]:
        scaled = {n: operand.scaled(inputs) for n, operand in operands.items()}
        in_f16 = {n: [x.elements] for n, x in scaled.items()}
        first = fast.launch(inputs, in_f16, {SCALES: guard.scales(scaled)})

        flag = jnp.asarray(~guard.is_in_range(scaled, first.records), I32)
        parts = {n: operands[n].parts(inputs, flag) for n in in_two_parts.spec.converted_inputs}
        return fallback.finish(fallback.launch(inputs, parts, {CONDITION: flag}, amending=first))

    return fusion


class _Operand:
    """One of a kernel's converted inputs, in either form."""

    def __init__(self, bound: BoundKernel, number: int, build: Build) -> None:
        self._spec, self._card, self._build = bound.spec, bound.card, build
        self._prologue = passes.prologue_of(bound.spec, number)

    def scaled(self, inputs: Sequence[Array]) -> Scaled:
        spec = passes.conversion(self._spec, self._prologue)
        call, sources = self._call(conversion.emit, spec), self._sources(inputs)
        grid = call.host.bound.kernel.program.grid
        magnitudes, launched = jnp.zeros(SUMMARY + 2 * grid, F32), None
        for step in Step:
            if step != Step.SAMPLE or spec.size >= _WORTH_SAMPLING:
                tables = {STEP: jnp.asarray(np.int32(step)), EARLIER: magnitudes}
                launched = call.launch(sources, tables=tables, amending=launched)
                magnitudes = launched.records[MAGNITUDES].reshape(-1)
        assert launched
        return Scaled(*call.finish(launched), *magnitudes[:SUMMARY])

    def parts(self, inputs: Sequence[Array], flag: Array) -> list[Array]:
        """They hold nothing unless the flag is set."""
        call = self._call(program.emit, passes.split(self._spec, self._prologue))
        return call.finish(call.launch(self._sources(inputs), tables={CONDITION: flag}))

    def _sources(self, inputs: Sequence[Array]) -> list[Array]:
        return [inputs[n] for n in self._prologue.sources]

    def _call(self, emit: Emitter[MatmulSpec, MatmulParameters], spec: MatmulSpec) -> Call:
        bound = kernel.bind(emit, spec, passes.parameters(spec, self._card), self._card)
        return Call(HostCode(bound), self._build(bound.kernel))


def _in_two_parts(spec: KernelSpec) -> KernelSpec:
    def split(load: Load) -> Load:
        if not load.is_converted or load.dtype == BF16:
            return dataclasses.replace(load, is_converted=False)
        return dataclasses.replace(load, parts=2)

    expression = spec.expression.with_loads(split)
    return dataclasses.replace(spec, expression=expression, operand_type=BF16, is_conditional=True)
