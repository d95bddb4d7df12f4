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

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from xla_ws.dtypes import F32, I32
from xla_ws.emitters import kernel
from xla_ws.emitters.kernel import BoundKernel, Emitter
from xla_ws.emitters.matmul import program
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.parts.arguments import CONDITION, SCALES, Binding
from xla_ws.emitters.scaled import clearing, conversion
from xla_ws.emitters.scaled.conversion import EARLIER, MAGNITUDES, STEP, SUMMARY, Step
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import ArrayType
from xla_ws.launch.choice import best_parameters
from xla_ws.launch.host.code import Build, HostCode
from xla_ws.launch.host.dispatch import Call
from xla_ws.launch.kinds import family_of
from xla_ws.launch.scaled import passes
from xla_ws.launch.scaled.guard import Flags, Operands, Scaled

_WORTH_SAMPLING = 2**21
"""An operand with fewer elements is read a second time from L2, which costs less than a launch."""


def fallback_of(bound: BoundKernel) -> BoundKernel:
    """The kernel on two parts of bf16."""
    family, spec, card = family_of(bound.spec), bound.spec.fallback, bound.card
    parameters = family.range_guard(bound).fallback_parameters(lambda: best_parameters(spec, card))
    return family.bind(spec, parameters, card)


class WithFallback:
    def __init__(self, fast: Call) -> None:
        bound, build = fast.host.bound, fast.build
        family = family_of(bound.spec)
        self._fast, self._bound, self._build = fast, bound, build
        self._guard = family.range_guard(bound)
        self._fallback = Call.of(family.host_code(fallback_of(bound)), build)

    def __call__(self, *inputs: Array) -> list[Array]:
        numbers = self._bound.spec.converted_inputs
        return self.run(inputs, {n: self.scaled(n, inputs) for n in numbers})

    def scaled(self, number: int, inputs: Sequence[Array]) -> Scaled:
        return _Operand(self._bound, number, self._build).scaled(inputs)

    def run(self, inputs: Sequence[Array], scaled: Operands) -> list[Array]:
        guard, fallback = self._guard, self._fallback
        in_f16 = {n: [x.elements] for n, x in scaled.items()}
        first = self._fast.launch(inputs, in_f16, {SCALES: guard.scales(scaled)})

        flags = self._table(guard.flags(scaled, first.records, first.inputs))
        parts = {
            n: _Operand(self._bound, n, self._build).parts(inputs, flags)
            for n in fallback.host.bound.spec.converted_inputs
        }
        raw = dict(first.raw)
        for n, (array, binding) in first.raw.items():
            if any(x.zeroed and x.array == n for x in fallback.host.bound.outputs):
                raw[n] = self._cleared(array, binding, flags), binding
        return fallback.finish(fallback.launch(inputs, parts, {CONDITION: flags}, amending=raw))

    @functools.cached_property
    def _keeps_heads_apart(self) -> bool:
        """Whether the fallback can do some heads again and leave the others, which no sum mixes."""
        heads = self._bound.spec.batch
        return all(
            set(heads) <= set(x.index.axes) and (not x.zeroed or self._clearing_by_heads(x))
            for x in self._fallback.host.bound.outputs
        )

    def _table(self, flags: Flags) -> Array:
        """The table that `emitters/scaled/flags` describes.

        A fallback that had to take smaller tiles than the kernel does all of them.
        """
        count = self._guard.flag_count(self._fallback.host.bound)
        is_selective = self._keeps_heads_apart and flags.each.shape == (count,)
        each = flags.each if is_selective else jnp.full(count, flags.anywhere)
        return jnp.append(flags.anywhere, each).astype(I32)

    def _clearing_by_heads(self, binding: Binding) -> MatmulSpec | None:
        if binding.packing or binding.array is None:
            return None
        spec = self._bound.spec
        array = ArrayType(spec.outputs[binding.array].shape, binding.argument.dtype)
        return passes.clearing_by_heads(array, binding.index, spec.batch)

    def _cleared(self, array: Array, binding: Binding, flags: Array) -> Array:
        """Zeros in the place of what the flagged heads have added."""
        spec = self._clearing_by_heads(binding) if self._keeps_heads_apart else None
        spec, card = spec or passes.clearing(ArrayType(array.shape, array.dtype)), self._bound.card
        bound = kernel.bind(clearing.emit, spec, passes.parameters(spec, card), card)
        (cleared,) = self._build(bound.kernel)([flags], [array], [])
        return cleared


class _Operand:
    """One of a kernel's converted inputs, in either form."""

    def __init__(self, bound: BoundKernel, number: int, build: Build) -> None:
        self._spec, self._card, self._build = bound.spec, bound.card, build
        self._prologue = passes.prologue_of(bound.spec, number)

    def scaled(self, inputs: Sequence[Array]) -> Scaled:
        spec = passes.conversion(self._spec, self._prologue)
        call, sources = self._call(conversion.emit, spec), self._sources(inputs)
        grid = call.host.bound.kernel.program.grid
        magnitudes, launched = jnp.zeros(conversion.record_size(grid), F32), None
        for step in Step:
            if step != Step.SAMPLE or spec.size >= _WORTH_SAMPLING:
                tables = {STEP: jnp.asarray(np.int32(step)), EARLIER: magnitudes}
                launched = call.launch(
                    sources, tables=tables, amending=launched.raw if launched else None
                )
                magnitudes = launched.records[MAGNITUDES].reshape(-1)
        assert launched
        return Scaled(*call.finish(launched), *magnitudes[:SUMMARY])

    def parts(self, inputs: Sequence[Array], flags: Array) -> list[Array]:
        """They hold nothing unless a flag is set."""
        call = self._call(program.emit, passes.split(self._spec, self._prologue))
        return call.finish(call.launch(self._sources(inputs), tables={CONDITION: flags}))

    def _sources(self, inputs: Sequence[Array]) -> list[Array]:
        return [inputs[n] for n in self._prologue.sources]

    def _call(self, emit: Emitter[MatmulSpec, MatmulParameters], spec: MatmulSpec) -> Call:
        bound = kernel.bind(emit, spec, passes.parameters(spec, self._card), self._card)
        return Call.of(HostCode(bound), self._build)
