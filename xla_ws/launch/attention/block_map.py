"""For each tile of rows, the blocks of columns to visit and those of them that need no mask.

A mask made of indices and constants is worked out when the kernel is built. Any other, XLA works
out at run time.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ws.emitters.attention.kv_loop import AttentionTiling
from xla_ws.emitters.kernel import layout
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.attention import score_bound
from xla_ws.launch.host.evaluate import evaluate
from xla_ws.utils.integers import ceil_div

_AT_ONCE = 2**30
"""Elements of a mask that XLA is given at a time. A larger one it may write to memory, whole."""


def block_map(spec: KernelSpec, p: BlockLevelParameters, inputs: Sequence[Array]) -> Array:
    """i32[map, tile, 4]: `low`, `full_low`, `full_high` and `high`."""
    assert isinstance(spec, AttentionSpec | AttentionBackwardSpec)
    is_forward = isinstance(spec, AttentionSpec)
    plan = layout(spec)
    assert plan.mask
    tile_q, tile_k = (p.tile_n, p.tile_m) if plan.keys_are_stationary else (p.tile_m, p.tile_n)
    queries = extent(plan.queries)
    tiles = ceil_div(queries, tile_q)

    def classified(arrays: Sequence[Array], margin: Array, at: Array | None = None) -> Array:
        return _classified(spec.expression, plan, tile_q, tile_k, arrays, margin, at)

    def bounds(kinds: Array) -> Array:
        live, full = kinds
        if plan.keys_are_stationary:
            full = full.at[:, -1].set(False) if queries % tile_q else full
            live, full = live.swapaxes(1, 2), full.swapaxes(1, 2)
        return _bounds(live, full, starts_masked=is_forward)

    def in_turn(arrays: Sequence[Array], margin: Array, at_once: int | None = None) -> Array:
        def one_tile(tile: Array) -> Array:
            at = jnp.minimum(tile * tile_q + jnp.arange(tile_q, dtype=jnp.int32), queries - 1)
            return classified(arrays, margin, at)[:, :, 0]

        kinds = lax.map(one_tile, jnp.arange(tiles, dtype=jnp.int32), batch_size=at_once)
        return bounds(jnp.moveaxis(kinds, 0, 2))

    margins = np.array([plan.mask.margin, plan.mask.safe_margin], np.float32)
    is_checked = bool(score_bound.operands_read(spec, plan))

    def for_these_inputs(moderate: Any, safe: Any) -> Array:
        if not is_checked:
            return jnp.asarray(safe)
        return jnp.where(score_bound.holds(spec, plan, inputs), moderate, safe)

    read = {load.input for load in plan.mask.loads(spec.expression)}
    if any(spec.inputs[n].elements is None for n in read):
        margin, parts = for_these_inputs(*margins), ceil_div(extent(plan.mask.axes), _AT_ONCE)
        if parts == 1:
            return bounds(classified(inputs, margin))
        return in_turn(inputs, margin, ceil_div(tiles, parts))
    constants = [
        np.frombuffer(x.elements, x.dtype).reshape(x.shape) if x.elements and n in read else None
        for n, x in enumerate(spec.inputs)
    ]
    with jax.core.eval_context(), jax.default_device(_host()):
        table = jax.jit(in_turn)
        safe = np.asarray(table(constants, margins[1]))
        moderate = np.asarray(table(constants, margins[0])) if is_checked else safe
    return for_these_inputs(moderate, safe)


def _host() -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]


def _classified(
    expression: Expression,
    plan: AttentionTiling,
    tile_q: int,
    tile_k: int,
    inputs: Sequence[Array],
    margin: Array,
    queries: Array | None,
) -> Array:
    """bool[2, map, tile of queries, tile of keys]: which blocks are live, and which are full."""
    mask, maps = plan.mask, [axis.size for axis in plan.map_axes]
    assert mask
    groups = (*((axis,) for axis in plan.map_axes), plan.queries, plan.keys)
    values = evaluate(
        expression, mask.roots, inputs, groups, {} if queries is None else {len(maps): queries}
    )
    rows = extent(plan.queries) if queries is None else len(queries)
    conditions = [values[step] if keeps else ~values[step] for step, keeps in mask.conditions]
    kept = functools.reduce(operator.and_, conditions or [jnp.array(True)])
    score = jnp.where(kept, 0.0, -np.inf) if mask.score is None else values[mask.score]

    def by_keys(x: Array, edge: float) -> Array:
        x = jnp.broadcast_to(x, (*score.shape[:-1], extent(plan.keys)))
        return _blocks(x, x.ndim - 1, tile_k, edge)

    def by_rows(x: Array, edge: bool) -> Array:
        if x.shape[-2] == 1:  # Each reduction that is saved is a launch less.
            return x[..., None, :]
        return _blocks(x, x.ndim - 2, tile_q, edge)

    # One reduction for both: a plain one XLA may hand to Triton. Where a bias and a mask are
    # broadcast against each other, it then tries so large a tile that compiling takes minutes.
    peaks, full = lax.reduce(
        (by_keys(score.astype(jnp.float32), -np.inf), by_keys(kept, False)),
        (np.float32(-np.inf), np.True_),
        lambda a, b: (lax.max(a[0], b[0]), a[1] & b[1]),
        [score.ndim],
    )
    top = 0.0 if mask.score is None else peaks.max(-1, keepdims=True)
    live = by_rows(~(peaks < top - margin), False).any(-2)
    full = by_rows(full, True).all(-2) & live
    shape = (*maps, ceil_div(rows, tile_q), live.shape[-1])
    kinds = jnp.stack([jnp.broadcast_to(x, shape) for x in (live, full)])
    return kinds.reshape(2, -1, *shape[-2:])


def _bounds(live: Array, full: Array, starts_masked: bool) -> Array:
    block = jnp.arange(live.shape[2], dtype=jnp.int32)

    def first(where: Array, otherwise: Array | int) -> Array:
        return jnp.minimum(jnp.where(where, block, len(block)).min(2), otherwise)

    high = jnp.where(live, block + 1, int(starts_masked)).max(2)
    low = first(live, high - int(starts_masked))
    full_low = first(full, high)
    full_high = first(~full & (block >= full_low[..., None]), high)
    if starts_masked:
        full_high -= (full_high - full_low == high - low).astype(jnp.int32)
    return jnp.stack([low, full_low, full_high, high], -1).astype(jnp.int32)


def _blocks(x: Array, axis: int, size: int, edge: float) -> Array:
    """Splits an axis into blocks, and fills the last with `edge`."""
    padding = [(0, -x.shape[axis] % size * (d == axis), 0) for d in range(x.ndim)]
    x = lax.pad(x, np.asarray(edge, x.dtype), padding)
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
