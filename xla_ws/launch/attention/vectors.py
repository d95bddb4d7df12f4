"""What XLA computes beside a backward kernel: all that has one value to a query, or to a head."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import F32
from xla_ws.emitters.attention import backward
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.ranges import Scaling
from xla_ws.fusion.attention.recompute import VECTOR_PITCH
from xla_ws.fusion.ir.indexing import Axes, extent, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Load,
)
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.host.evaluate import evaluated, finite_abs
from xla_ws.launch.host.packing import high_and_low, laid_out, resized, strided
from xla_ws.utils.integers import round_up

_SCALED_TO = 2.0**14
"""The greatest element comes to within half of this, well short of f16's 65504."""
_MAGNITUDES = 2.0**-40, 2.0**126
"""Beyond these, a scale, or its quotient by an empty row's sum, could leave the range of f32."""


def prepare(spec: KernelSpec, inputs: Sequence[Array]) -> tuple[list[Array], dict[int, Array]]:
    """The kernel's further inputs, and the outputs that need no kernel, by number."""
    if not isinstance(spec, AttentionBackwardSpec):
        return [], {}
    plan, queries = backward.arithmetic(spec), backward.layout(spec).queries
    operands = {load.input: load for load in spec.expression.operands}
    inputs = [
        _as_multiplied(x, operands[n], spec) if n in operands else x for n, x in enumerate(inputs)
    ]
    scaled, vectors = _scaled(spec, plan.scaling, inputs), []
    wanted = {i: load.index for load, i in plan.vectors.items()}
    values = evaluated(plan.source, wanted, [*inputs, *scaled])
    for load, x in zip(plan.vectors, values, strict=True):
        if not set(queries).isdisjoint(load.index.axes):
            x = resized(x.reshape(-1, extent(queries)), round_up(extent(queries), VECTOR_PITCH))
        vectors.append(x)
    results = {
        y.output: evaluated(spec.expression, {y.id: y.index}, inputs)[0].reshape(
            spec.outputs[y.output].shape
        )
        for y in spec.results[len(plan.exits) :]
    }
    return [*scaled, *vectors], results


def _scaled(spec: AttentionBackwardSpec, scaling: Scaling, inputs: Sequence[Array]) -> list[Array]:
    """The inputs that `scaling` adds, in order."""

    def scales(x: Array, axes: Axes, load: Load) -> tuple[Array, Array]:
        """With a dimension for each of `axes`, and as `load` reads them."""
        within = [d for d, axis in enumerate(axes) if axis not in load.index.axes]
        top = finite_abs(x).max(within, keepdims=True).clip(*_MAGNITUDES)
        found = _SCALED_TO / lax.reduce_precision(top, jnp.finfo(F32).nexp, 0)
        return found, laid_out(found, axes, load.index, (-1,))

    arrays = {}
    for operand, scaled in scaling.operands.items():
        x = strided(inputs[operand.input], operand.index, operand.index.nesting)
        factors, arrays[scaled.scales] = scales(x, operand.index.nesting, scaled.scales)
        arrays[scaled.copy] = x * factors
    for load, step in {load: step for step, load in scaling.tiles.items()}.items():
        contraction = spec.expression.of_type(ChainedDot)[step]
        axes, bound = spec.batch + spec.queries, contraction.args[1]
        (x,) = evaluated(spec.expression, {bound: row_major(axes)}, inputs)
        x = x.reshape([axis.size for axis in axes])
        if undone := scaling.operands.get(contraction.values):
            x /= strided(arrays[undone.scales], undone.scales.index, axes)
        _, arrays[load] = scales(x, axes, load)
    return [arrays[load] for load in sorted(arrays, key=lambda load: load.input)]


def _as_multiplied(x: Array, operand: Load, spec: KernelSpec) -> Array:
    """`rowsum(dO * O)` has to cancel against `dO @ v`, so it needs the very dO that the MMA gets.

    A conversion would not do: XLA drops those, and may compute even a 16-bit dO afresh in f32.
    """
    if operand.is_split:
        return jnp.add(*high_and_low(x))
    bits = jnp.finfo(F32).nexp, jnp.finfo(spec.operand_type).nmant
    return lax.reduce_precision(x.astype(F32), *bits)
