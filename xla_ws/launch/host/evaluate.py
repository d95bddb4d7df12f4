"""Hands instructions of an expression back to XLA, as a JAX computation."""

from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Index, extent, in_order, row_major
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Id,
    Iota,
    Load,
    Operation,
    Pointwise,
    Reduction,
    Sum,
)
from xla_ws.launch.host.packing import laid_out, strided
from xla_ws.pointwise import ALL_OPS

_RELATIONS = {"==": lax.eq, "!=": lax.ne, "<": lax.lt, "<=": lax.le, ">": lax.gt, ">=": lax.ge}


def evaluate(
    expression: Expression,
    roots: Iterable[Id],
    inputs: Sequence[Array],
    groups: Sequence[Axes],
    positions: Mapping[int, Array] = {},
) -> dict[Id, Array]:
    """The instructions up to `roots`, with any dot as zero, and rounded where a kernel rounds.

    A value has a dimension for each group of axes, of size one if it does not vary along it.
    `positions` may narrow a dimension.
    """
    values: dict[Id, Array] = {}
    for i in sorted(expression.upstream(roots)):
        match instruction := expression[i]:
            case Load():
                value = _loaded(inputs[instruction.input], instruction.index, groups, positions)
            case Iota():
                value = _iota(instruction.index, groups, positions)
            case Constant():
                value = jnp.full([1] * len(groups), instruction.value, instruction.dtype)
            case Dot():
                value = jnp.full([1] * len(groups), 0, instruction.dtype)
            case Reduction():
                value = _reduced(instruction, values[instruction.args[0]], groups)
            case _:
                assert isinstance(instruction, Pointwise)
                args = jnp.broadcast_arrays(*(values[arg] for arg in instruction.args))
                value = _applied(instruction, args)
        stays_wide = isinstance(instruction, Operation) and not _is_convert(instruction)
        if i in expression.rounded or not stays_wide:
            value = _rounded(value, instruction.dtype)
        values[i] = value.astype(dtypes.in_registers(instruction.dtype))
    return values


def evaluated(
    expression: Expression, wanted: Mapping[Id, Index], inputs: Sequence[Array]
) -> list[Array]:
    """Each wanted instruction as a flat array, with its axes in the order of its index."""
    needed = expression.upstream(wanted)
    reduced = (x.over for i, x in expression.of_type(Reduction).items() if i in needed)
    used = (*(expression.axes[i] for i in needed), *(x.axes for x in wanted.values()), *reduced)
    axes = in_order(set().union(*used))
    values = evaluate(expression, wanted, inputs, [(axis,) for axis in axes])
    results = []
    for i, index in wanted.items():
        shape = [axis.size if axis in index.axes else 1 for axis in axes]
        results.append(laid_out(jnp.broadcast_to(values[i], shape), axes, index, (-1,)))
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


def _loaded(
    x: Array, index: Index, groups: Sequence[Axes], positions: Mapping[int, Array]
) -> Array:
    used = [axes if set(axes) & set(index.axes) else () for axes in groups]
    value = strided(x, index, tuple(axis for axes in used for axis in axes))
    value = value.reshape([extent(axes) for axes in used])
    for d, at in positions.items():
        if used[d]:
            value = value.take(at, d, mode="clip")
    return value


def _reduced(reduction: Reduction, x: Array, groups: Sequence[Axes]) -> Array:
    """`x` is broadcast first, since a sum also counts the terms that do not vary."""
    dimensions = [d for d, axes in enumerate(groups) if set(axes) & set(reduction.over)]
    shape = [extent(groups[d]) if d in dimensions else n for d, n in enumerate(x.shape)]
    reduce = jnp.sum if isinstance(reduction, Sum) else jnp.max
    return reduce(jnp.broadcast_to(x, shape), dimensions, keepdims=True)


def _is_convert(operation: Operation) -> bool:
    return isinstance(operation, Pointwise) and operation.op == "convert"


def _applied(operation: Pointwise, args: Sequence[Array]) -> Array:
    if operation.op == "compare":
        return _RELATIONS[dict(operation.attributes)["relation"]](*args)
    if operation.op in ("convert", "as_written"):
        return args[0]
    if operation.op == "finite_abs":
        return finite_abs(*args)
    name = ALL_OPS[operation.op].lax
    assert name
    return getattr(lax, name)(*args)
