"""For each tile of rows, the blocks of columns to visit and those of them that need no mask.

A block is live if any of its scores can count, and full if the mask changes none of them. A tile
visits the blocks from `low` to `high`, and those from `full_low` to `full_high` go without the
mask. Under a causal mask with square blocks, the third tile of queries has `[0, 0, 2, 3]`: it
visits three blocks, and masks only the last.

A mask made of indices and constants is worked out when the kernel is built. XLA works out any
other at run time.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xla_ws import options
from xla_ws.emitters.attention.tiling import AttentionTiling
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Id
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.attention import score_bound
from xla_ws.launch.attention.tiling import tiling_of
from xla_ws.launch.host.evaluate import evaluate
from xla_ws.utils.integers import ceil_div

_AT_ONCE = 2**30
"""Elements of a mask that XLA is given at a time. A larger one it may write to memory, whole."""
_SAMPLED_QUERIES = 16
_SAMPLED_BLOCK = 256
"""The keys that are taken to be visited together. No tile has more rows or columns."""


def block_map(spec: KernelSpec, p: BlockLevelParameters, inputs: Sequence[Array]) -> Array:
    """i32[map, tile, 4]: `low`, `full_low`, `full_high` and `high`."""
    if tiling_of(spec).keys_are_stationary:
        return _Mapper(spec, p.tile_n, p.tile_m).map(inputs)
    return _Mapper(spec, p.tile_m, p.tile_n).map(inputs)


@functools.lru_cache(maxsize=256)
def skipped_share(spec: KernelSpec) -> float:
    """The share of the keys that a constant mask lets a kernel skip, by a sample of the queries."""
    tiling = tiling_of(spec)
    if tiling.mask is None or extent(tiling.keys) <= _SAMPLED_BLOCK:
        return 0
    return _Mapper(spec, 1, _SAMPLED_BLOCK).skipped_share()


class _Mapper:
    """A `margin` is how far a score must lie below its row's greatest for it not to count."""

    def __init__(self, spec: KernelSpec, tile_q: int, tile_k: int) -> None:
        self._spec, self._tile_q, self._tile_k = spec, tile_q, tile_k
        self._tiling = tiling = tiling_of(spec)
        assert tiling.mask
        self._mask = tiling.mask
        self._queries = extent(tiling.queries)
        self._query_tiles = ceil_div(self._queries, self._tile_q)
        self._checks_scores = bool(score_bound.operands_read(spec, tiling))
        self._margins = np.array([self._mask.margin, self._mask.safe_margin], np.float32)

    def map(self, inputs: Sequence[Array]) -> Array:
        if (constants := self._constants()) is not None:
            return self._for_these_scores(inputs, *self._constant_maps(constants))
        margin = self._for_these_scores(inputs, *self._margins)
        parts = ceil_div(extent(self._mask.axes), _AT_ONCE)
        if parts == 1:
            return self._bounds(self._classes(inputs, margin))
        return self._tile_by_tile(inputs, margin, ceil_div(self._query_tiles, parts))

    def skipped_share(self) -> float:
        if (constants := self._constants()) is None:
            return 0
        queries = np.linspace(0, self._queries - 1, _SAMPLED_QUERIES).astype(np.int32)
        with jax.core.eval_context(), jax.default_device(_host()), options.own_settings():
            live, _ = np.asarray(jax.jit(self._classes)(constants, self._margins[0], queries))
        return float(np.mean(live.argmax(-1) + live[..., ::-1].argmax(-1)) / live.shape[-1])

    def _constants(self) -> list[np.ndarray | None] | None:
        """The inputs that the mask reads, each in its place, if all of them are constants."""
        read = {load.input for load in self._mask.loads(self._spec.expression)}
        if any(self._spec.inputs[n].elements is None for n in read):
            return None
        return [
            np.frombuffer(x.elements, x.dtype).reshape(x.shape)
            if x.elements and n in read
            else None
            for n, x in enumerate(self._spec.inputs)
        ]

    def _for_these_scores(
        self, inputs: Sequence[Array], if_moderate: ArrayLike, if_any: ArrayLike
    ) -> Array:
        """The narrower margin holds only if `score_bound` finds the scores moderate."""
        if not self._checks_scores:
            return jnp.asarray(if_any)
        return jnp.where(score_bound.holds(self._spec, self._tiling, inputs), if_moderate, if_any)

    def _constant_maps(self, constants: list[np.ndarray | None]) -> tuple[np.ndarray, np.ndarray]:
        """The maps for moderate scores and for any, computed now and not traced."""
        margin, safe_margin = self._margins
        with jax.core.eval_context(), jax.default_device(_host()):
            compute = jax.jit(self._tile_by_tile)
            safe = np.asarray(compute(constants, safe_margin))
            moderate = np.asarray(compute(constants, margin)) if self._checks_scores else safe
        return moderate, safe

    def _tile_by_tile(
        self, inputs: Sequence[Array], margin: Array, tiles_at_once: int | None = None
    ) -> Array:
        def one_tile(tile: Array) -> Array:
            queries = tile * self._tile_q + jnp.arange(self._tile_q, dtype=jnp.int32)
            queries = jnp.minimum(queries, self._queries - 1)
            return self._classes(inputs, margin, queries)[:, :, 0]

        tiles = jnp.arange(self._query_tiles, dtype=jnp.int32)
        classes = lax.map(one_tile, tiles, batch_size=tiles_at_once)
        return self._bounds(jnp.moveaxis(classes, 0, 2))

    def _classes(
        self, inputs: Sequence[Array], margin: Array, queries: Array | None = None
    ) -> Array:
        """bool[2, map, tile of queries, tile of keys]: which blocks are live, and which full."""
        score, kept = self._without_dot(inputs, queries)
        live, full = _classified(self._tiling, (self._tile_q, self._tile_k), score, kept, margin)
        tiles = self._query_tiles if queries is None else ceil_div(len(queries), self._tile_q)
        shape = (*(axis.size for axis in self._tiling.map_axes), tiles, live.shape[-1])
        classes = jnp.stack([jnp.broadcast_to(x, shape) for x in (live, full)])
        return classes.reshape(2, -1, *shape[-2:])

    def _without_dot(self, inputs: Sequence[Array], queries: Array | None) -> tuple[Array, Array]:
        """The scores if the dot were zero, and where the mask keeps them."""
        tiling, mask = self._tiling, self._mask
        positions = {} if queries is None else {len(tiling.map_axes): queries}
        groups = score_bound.mask_dimensions(tiling)
        values = evaluate(self._spec.expression, mask.roots, inputs, groups, positions)

        def keeps_where(condition: Id, keeps: bool) -> Array:
            return values[condition] if keeps else ~values[condition]

        conditions = [keeps_where(*condition) for condition in mask.conditions]
        kept = functools.reduce(operator.and_, conditions or [jnp.array(True)])
        score = jnp.where(kept, 0.0, -np.inf) if mask.score is None else values[mask.score]
        return score, kept

    def _bounds(self, classes: Array) -> Array:
        live, full = classes
        if self._tiling.keys_are_stationary:
            if self._queries % self._tile_q:  # A ragged last block of columns needs its mask.
                full = full.at[:, -1].set(False)
            live, full = live.swapaxes(1, 2), full.swapaxes(1, 2)
        return _bounds(live, full, starts_masked=isinstance(self._spec, AttentionSpec))


def _host() -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]


def _classified(
    tiling: AttentionTiling, block: tuple[int, int], score: Array, kept: Array, margin: Array
) -> tuple[Array, Array]:
    """For blocks of so many queries by so many keys, which are live and which are full."""
    assert tiling.mask
    tile_q, tile_k = block

    def by_keys(x: Array, edge: float) -> Array:
        x = jnp.broadcast_to(x, (*score.shape[:-1], extent(tiling.keys)))
        return _blocks(x, x.ndim - 1, tile_k, edge)

    def by_queries(x: Array, edge: bool) -> Array:
        if x.shape[-2] == 1:  # Each reduction that is saved is a launch less.
            return x[..., None, :]
        return _blocks(x, x.ndim - 2, tile_q, edge)

    # One reduction for both: a plain one XLA may hand to Triton. Where a bias and a mask are
    # broadcast against each other, it then tries so large a tile that compiling takes minutes.
    block_max, all_kept = lax.reduce(
        (by_keys(score.astype(jnp.float32), -np.inf), by_keys(kept, False)),
        (np.float32(-np.inf), np.True_),
        lambda a, b: (lax.max(a[0], b[0]), a[1] & b[1]),
        [score.ndim],
    )
    row_max = 0.0 if tiling.mask.score is None else block_max.max(-1, keepdims=True)
    live = by_queries(~(block_max < row_max - margin), False).any(-2)
    return live, by_queries(all_kept, True).all(-2) & live


def _bounds(live: Array, full: Array, starts_masked: bool) -> Array:
    """If a kernel `starts_masked`, every tile must have a block to visit with the mask."""
    block = jnp.arange(live.shape[2], dtype=jnp.int32)
    fewest = 1 if starts_masked else 0

    def first(where: Array, otherwise: Array | int) -> Array:
        return jnp.minimum(jnp.where(where, block, len(block)).min(2), otherwise)

    high = jnp.where(live, block + 1, fewest).max(2)
    low = first(live, high - fewest)
    full_low = first(full, high)
    full_high = first(~full & (block >= full_low[..., None]), high)
    if starts_masked:
        are_all_full = full_high - full_low == high - low
        full_high -= are_all_full.astype(jnp.int32)
    return jnp.stack([low, full_low, full_high, high], -1).astype(jnp.int32)


def _blocks(x: Array, axis: int, size: int, edge: float) -> Array:
    """Splits an axis into blocks, and fills the last with `edge`."""
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = 0, -x.shape[axis] % size, 0
    x = lax.pad(x, np.asarray(edge, x.dtype), padding)
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
