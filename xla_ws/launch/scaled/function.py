"""A kernel in scaled f16 as a JAX function, with its conversions and its fallback.

    XLA         converts each operand to f16, under a power of two
    the kernel  multiplies those, and records how large the lines of its result are
    XLA         finds from the records whether f16 had the range
    if not:     a kernel for each operand splits it into two parts of bf16
                the fallback multiplies those, and overwrites the results

The last two are always launched, and return at once unless a flag is set. So the host never waits
for the device, and a CUDA graph can hold it all.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from xla_ws.dtypes import BF16, I32
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.parts.arguments import CONDITION, SCALES
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.host.dispatch import Call
from xla_ws.launch.host.wrappers import Function
from xla_ws.launch.kinds import family_of
from xla_ws.launch.matmul.candidates import MEMORY_PASS
from xla_ws.launch.scaled import splitting
from xla_ws.launch.scaled.conversion import Scaled

type Build = Callable[[KernelSpec, BlockLevelParameters], Call]


def with_fallback(fast: Call, build: Build) -> Function:
    bound = fast.host.bound
    spec, guard = bound.spec, family_of(bound.spec).range_guard(bound)
    fallback = build(_in_two_parts(spec), guard.fallback_parameters())
    splits = {
        n: build(splitting.spec_for(spec, n), MEMORY_PASS)
        for n in fallback.host.bound.spec.converted_inputs
    }

    def fusion(*inputs: Array) -> list[Array]:
        scaled = {n: Scaled.of(inputs[n]) for n in spec.converted_inputs}
        in_f16 = {n: [x.elements] for n, x in scaled.items()}
        first = fast.launch(inputs, in_f16, {SCALES: guard.scales(scaled)})

        flag = {CONDITION: jnp.asarray(~guard.is_in_range(scaled, first.records), I32)}
        parts = {n: x.finish(x.launch(inputs, tables=flag)) for n, x in splits.items()}
        return fallback.finish(fallback.launch(inputs, parts, flag, amending=first))

    return fusion


def _in_two_parts(spec: KernelSpec) -> KernelSpec:
    def split(load: Load) -> Load:
        if not load.is_converted or load.dtype == BF16:
            return dataclasses.replace(load, is_converted=False)
        return dataclasses.replace(load, parts=2)

    expression = spec.expression.with_loads(split)
    return dataclasses.replace(spec, expression=expression, operand_type=BF16, is_conditional=True)
