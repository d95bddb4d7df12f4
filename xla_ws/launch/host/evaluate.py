"""Hands steps of an expression back to XLA, as a JAX computation."""

from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Index, extent, in_order, row_major
from xla_ws.fusion.ir.instructions import (
    Constant,
    Iota,
    Load,
    Operation,
    Reduction,
)
from xla_ws.launch.host.packing import laid_out, strided
from xla_ws.pointwise import ALL_OPS

_RELATIONS = {"==": lax.eq, "!=": lax.ne, "<": lax.lt, "<=": lax.le, ">": lax.gt, ">=": lax.ge}


def evaluate(
    expression: Expression,
    roots: Iterable[int],
    inputs: Sequence[Array],
    groups: Sequence[Axes],
    positions: Mapping[int, Array] = {},
) -> dict[int, Array]:
    """The steps up to `roots`, with any product as zero, and rounded where a kernel would round.

    A value has a dimension for each group of axes, of size one if it does not vary along it.
    `positions` may narrow a dimension.
    """
    values: dict[int, Array] = {}
    for i in sorted(expression.upstream(roots)):
        step = expression.instructions[i]
        if isinstance(step, Load):
            used = [axes if set(axes) & set(step.index.axes) else () for axes in groups]
            value = strided(inputs[step.input], step.index, sum(used, ()))
            value = value.reshape([extent(axes) for axes in used])
            for d, at in positions.items():
                value = value.take(at, d, mode="clip") if used[d] else value
        elif isinstance(step, Iota):
            value = _iota(step.index, groups, positions)
        elif isinstance(step, Reduction):
            summed = [d for d, axes in enumerate(groups) if set(axes) & set(step.over)]
            value = values[step.args[0]]
            shape = [extent(groups[d]) if d in summed else n for d, n in enumerate(value.shape)]
            fold = jnp.sum if step.op == "add" else jnp.max
            value = fold(jnp.broadcast_to(value, shape), summed, keepdims=True)
        elif isinstance(step, Operation):
            value = _applied(step, jnp.broadcast_arrays(*(values[arg] for arg in step.args)))
        else:
            value = jnp.full(
                [1] * len(groups), step.value if isinstance(step, Constant) else 0, step.dtype
            )
        if i in expression.rounded or not isinstance(step, Operation) or step.op == "convert":
            value = _rounded(value, step.dtype)
        values[i] = value.astype(dtypes.in_registers(step.dtype))
    return values


def evaluated(
    expression: Expression, wanted: dict[int, Index], inputs: Sequence[Array]
) -> list[Array]:
    """Flat, with the axes in the order of each index's strides."""
    needed = expression.upstream(wanted)
    summed = (fold.over for i, fold in expression.of_type(Reduction).items() if i in needed)
    used = (*(expression.axes[i] for i in needed), *(x.axes for x in wanted.values()), *summed)
    axes = in_order(set().union(*used))
    values = evaluate(expression, wanted, inputs, [(axis,) for axis in axes])
    results = []
    for step, index in wanted.items():
        shape = [axis.size if axis in index.axes else 1 for axis in axes]
        results.append(laid_out(jnp.broadcast_to(values[step], shape), axes, index, (-1,)))
    return results


def finite_abs(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), abs(x), 0)


def _rounded(x: Array, dtype: dtypes.DType) -> Array:
    """XLA would drop a conversion to bf16 that another to f32 follows."""
    if (x.dtype, dtype) == (dtypes.F32, dtypes.BF16):
        x = lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return x.astype(dtype)


def _iota(index: Index, groups: Sequence[Axes], positions: Mapping[int, Array]) -> Array:
    value = jnp.full([1] * len(groups), index.offset, jnp.int32)
    for d, axes in enumerate(groups):
        for axis in (axis for axis in axes if axis in index.axes):
            at = positions[d] if d in positions else jnp.arange(extent(axes), dtype=jnp.int32)
            digit = at // row_major(axes).stride(axis) % axis.size * index.stride(axis)
            value += lax.expand_dims(digit, [other for other in range(len(groups)) if other != d])
    return value


def _applied(step: Operation, args: Sequence[Array]) -> Array:
    if step.op == "compare":
        return _RELATIONS[dict(step.attributes)["relation"]](*args)
    if step.op in ("convert", "as_written"):
        return args[0]
    if step.op == "finite_abs":
        return finite_abs(*args)
    name = ALL_OPS[step.op].lax
    assert name
    return getattr(lax, name)(*args)
