"""What XLA computes beside a backward kernel: all that has one value to a query, or to a head."""

import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import F32
from xla_ws.emitters.attention import backward
from xla_ws.fusion.attention.numerics.ranges import Scaling
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.attention.vectors import VECTOR_PITCH
from xla_ws.fusion.ir.indexing import Axes, Index, extent, row_major
from xla_ws.fusion.ir.instructions import ChainedDot, Id, Load
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.attention.tiling import tiling_of
from xla_ws.launch.host.code import Prepared
from xla_ws.launch.host.evaluate import evaluated, finite_abs
from xla_ws.launch.host.packing import as_tf32, bf16_parts, laid_out, resized, strided
from xla_ws.utils.integers import round_up

_SCALED_TO = 2.0**14
"""The greatest element comes to within half of this, well short of f16's 65504."""
_MAGNITUDES = 2.0**-40, 2.0**126
"""Beyond these, a scale, or its quotient by an empty row's sum, could leave the range of f32."""


def prepare(
    spec: AttentionBackwardSpec, inputs: Sequence[Array], known: Mapping[Id, tuple[Array, Index]]
) -> Prepared:
    """The kernel's further inputs are the scaled operands with their scales, then the vectors.

    The vectors start from the `known` instructions, which another kernel has computed.
    """
    arithmetic, queries = backward.arithmetic(spec), tiling_of(spec).queries
    operands = {load.input: load for load in spec.expression.operands}
    inputs = [
        _as_multiplied(x, operands[n], spec) if n in operands else x for n, x in enumerate(inputs)
    ]
    scaling = arithmetic.scaling
    scaled = _scaled(spec, scaling, inputs) if isinstance(scaling, Scaling) else []
    wanted = {i: load.index for load, i in arithmetic.vectors.items()}
    arrays, loads = [*inputs, *scaled], {}
    for i, (array, index) in known.items():
        loads[i] = Load(len(arrays), index, F32)
        arrays.append(array)
    values = evaluated(arithmetic.source.with_instructions(loads), wanted, arrays)
    vectors = [
        _pitched(x, load, queries) for load, x in zip(arithmetic.vectors, values, strict=True)
    ]
    outputs = {}
    for y in spec.results[len(arithmetic.live_outs) :]:  # These follow from no dot.
        (flat,) = evaluated(spec.expression, {y.id: y.index}, inputs)
        outputs[y.output] = flat.reshape(spec.outputs[y.output].shape)
    return Prepared([*scaled, *vectors], outputs)


def _pitched(vector: Array, load: Load, queries: Axes) -> Array:
    """Pads each run of queries, so that TMA can start at any of them."""
    if set(queries).isdisjoint(load.index.axes):
        return vector
    return resized(vector.reshape(-1, extent(queries)), round_up(extent(queries), VECTOR_PITCH))


def _scaled(spec: AttentionBackwardSpec, scaling: Scaling, inputs: Sequence[Array]) -> list[Array]:
    """The inputs that `scaling` adds, in order."""
    arrays = {}
    for operand, scaled in scaling.operands.items():
        x = strided(inputs[operand.input], operand.index, operand.index.nesting)
        factors, arrays[scaled.scales] = _scales(x, operand.index.nesting, scaled.scales)
        arrays[scaled.copy] = x * factors
    axes = spec.batch + spec.queries
    dot_of = {load: spec.expression.of_type(ChainedDot)[i] for i, load in scaling.tiles.items()}
    for load, dot in dot_of.items():
        (bound,) = evaluated(spec.expression, {dot.args[1]: row_major(axes)}, inputs)
        bound = bound.reshape([axis.size for axis in axes])
        if undone := scaling.operands.get(dot.values):  # The tile takes over its operand's scales.
            bound /= strided(arrays[undone.scales], undone.scales.index, axes)
        _, arrays[load] = _scales(bound, axes, load)
    return [arrays[load] for load in sorted(arrays, key=lambda load: load.input)]


def _scales(x: Array, axes: Axes, load: Load) -> tuple[Array, Array]:
    """Powers of two for `x`: once with a dimension for each of `axes`, and as `load` reads them.

    A greatest magnitude of 5 is rounded to 4, so its scale is `2**14 / 4`.
    """
    within = [d for d, axis in enumerate(axes) if axis not in load.index.axes]
    greatest = finite_abs(x).max(within, keepdims=True).clip(*_MAGNITUDES)
    scales = _SCALED_TO / lax.reduce_precision(greatest, jnp.finfo(F32).nexp, 0)
    return scales, laid_out(scales, axes, load.index, (-1,))


def _as_multiplied(x: Array, operand: Load, spec: KernelSpec) -> Array:
    """`rowsum(dO * O)` has to cancel against `dO @ v`, so it needs the very dO that the MMA gets.

    A conversion would not do: XLA drops those, and may compute even a 16-bit dO afresh in f32.
    """
    if operand.is_converted:  # Its fallback's parts have the same ten bits.
        return as_tf32(x)
    if operand.parts > 1:
        return functools.reduce(jnp.add, bf16_parts(x, operand.parts))
    bits = jnp.finfo(F32).nexp, jnp.finfo(spec.operand_type).nmant
    return lax.reduce_precision(x.astype(F32), *bits)
