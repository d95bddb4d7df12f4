"""For each tile of queries, the blocks of keys to visit and those of them that need no mask.

A mask made of indices is worked out when the kernel is built. Any other, XLA works out at run time.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ws.emitters.attention import layout
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.fusion import masks
from xla_ws.fusion.attention import Attention
from xla_ws.fusion.expression import Apply, Constant, Iota, Load
from xla_ws.fusion.indexing import extent, row_major
from xla_ws.launch.packing import strided

_RELATIONS = {"==": lax.eq, "!=": lax.ne, "<": lax.lt, "<=": lax.le, ">": lax.gt, ">=": lax.ge}


def block_map(work: Attention, p: BlockLevelParameters, inputs: Sequence[Array]) -> Array:
    """i32[map, tile, 4]: `low`, `full_low`, `full_high` and `high`."""
    mask, rows = layout(work).mask, extent(layout(work).m)
    assert mask
    tiles = -(-rows // p.tile_m)
    if not work.expression.upstream([mask.score]).isdisjoint(work.expression.of_type(Load)):
        return _bounds(work, p, mask, inputs, jnp.arange(rows, dtype=jnp.int32))

    def one_tile(tile: Array) -> Array:
        at = jnp.minimum(tile * p.tile_m + jnp.arange(p.tile_m, dtype=jnp.int32), rows - 1)
        return _bounds(work, p, mask, (), at)[:, 0]

    every_tile = jax.jit(lambda numbers: lax.map(one_tile, numbers).swapaxes(0, 1))
    with jax.core.eval_context(), jax.default_device(_host()):
        table = np.asarray(every_tile(np.arange(tiles, dtype=np.int32)))
    return jnp.asarray(table)


def _host() -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]


def _bounds(
    work: Attention, p: BlockLevelParameters, mask: masks.Mask, inputs: Sequence[Array], rows: Array
) -> Array:
    values = _evaluate(work, mask.score, inputs, rows)
    shape = (extent(layout(work).map_axes), len(rows), extent(work.columns))
    score = values[mask.score].astype(jnp.float32)
    kept = functools.reduce(
        operator.and_, (values[step] if keeps else ~values[step] for step, keeps in mask.conditions)
    )

    def by_keys(x: Array, edge: float) -> Array:
        return _blocks(jnp.broadcast_to(x, (*x.shape[:2], shape[2])), 2, p.tile_n, edge)

    def by_rows(x: Array, edge: bool) -> Array:
        return _blocks(jnp.broadcast_to(x, (*shape[:2], x.shape[2])), 1, p.tile_m, edge)

    peaks = by_keys(score, -np.inf).max(3)
    live = by_rows(~(peaks < peaks.max(2, keepdims=True) - masks.FAR), False).any(2)
    full = by_rows(by_keys(kept, False).all(3), True).all(2) & live

    block = jnp.arange(live.shape[2], dtype=jnp.int32)

    def first(where: Array, otherwise: Array | int) -> Array:
        return jnp.minimum(jnp.where(where, block, len(block)).min(2), otherwise)

    low, high = first(live, len(block)), jnp.where(live, block + 1, 0).max(2)
    full_low = first(full, high)
    full_high = first(~full & (block >= full_low[..., None]), high)
    # The kernel starts with a masked block, so leave it one.
    full_high -= (full_high - full_low == high - low).astype(jnp.int32)
    return jnp.stack([low, full_low, full_high, high], -1).astype(jnp.int32)


def _blocks(x: Array, axis: int, size: int, edge: float) -> Array:
    """Splits an axis into blocks, and fills the last with `edge`."""
    padding = [(0, -x.shape[axis] % size * (d == axis), 0) for d in range(x.ndim)]
    x = lax.pad(x, np.asarray(edge, x.dtype), padding)
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _evaluate(work: Attention, root: int, inputs: Sequence[Array], rows: Array) -> dict[int, Array]:
    """The steps up to `root`, with the product as zero. Each broadcasts to [map, row, key]."""
    groups = layout(work).map_axes, layout(work).m, work.columns
    positions = [jnp.arange(extent(axes), dtype=jnp.int32) for axes in groups]
    positions[1] = rows
    values: dict[int, Array] = {}
    for i in sorted(work.expression.upstream([root])):
        step = work.expression.steps[i]
        if isinstance(step, Load):
            used = [axes if set(axes) & set(step.index.axes) else () for axes in groups]
            value = strided(inputs[step.input], step.index, sum(used, ()))
            value = value.reshape([extent(axes) for axes in used])
        elif isinstance(step, Iota):
            value = jnp.full((1, 1, 1), step.index.offset, jnp.int32)
            for d, (axes, at) in enumerate(zip(groups, positions, strict=True)):
                for axis in set(axes) & set(step.index.axes):
                    digit = at // row_major(axes).stride(axis) % axis.size * step.index.stride(axis)
                    value += lax.expand_dims(digit, [other for other in range(3) if other != d])
        elif isinstance(step, Apply):
            value = _applied(step, jnp.broadcast_arrays(*(values[arg] for arg in step.args)))
        else:
            value = jnp.full((1, 1, 1), step.value if isinstance(step, Constant) else 0, step.dtype)
        values[i] = value.astype(step.dtype)
    return values


def _applied(step: Apply, args: Sequence[Array]) -> Array:
    if step.op == "compare":
        return _RELATIONS[dict(step.attributes)["relation"]](*args)
    if step.op == "multiply":  # By a reciprocal, which is kept in f32.
        args = [arg.astype(step.dtype) for arg in args]
    return args[0] if step.op == "convert" else getattr(lax, masks.LAX_NAMES[step.op])(*args)
