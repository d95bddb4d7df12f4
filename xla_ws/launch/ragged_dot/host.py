"""Makes a scheduler's table from the sizes of the groups, on the device.

Kernels with the same sizes and the same tile ask for the same table, and XLA makes it once.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import I32
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import tiling_of
from xla_ws.emitters.ragged_dot import rows
from xla_ws.fusion.ir.indexing import extent, row_major
from xla_ws.fusion.ragged_dot.spec import RaggedDotSpec
from xla_ws.launch.host.packing import strided
from xla_ws.launch.matmul.host import MatmulHostCode

_MOST_COMPARISONS = 2**24
"""Up to here, comparing each slot with each group in one kernel beats a binary search."""


class RaggedDotHostCode(MatmulHostCode):
    def table(self, inputs: Sequence[Array]) -> Array:
        spec, p = self.bound.spec, self.bound.parameters
        assert isinstance(spec, RaggedDotSpec) and isinstance(p, MatmulParameters)
        groups, tiling = spec.groups, tiling_of(spec)
        others = tuple(axis for axis in tiling.outer if axis not in groups.axes)
        sizes = strided(inputs[groups.sizes.input], groups.sizes.index, others + groups.axes)
        starts, ends = _bounds(sizes.reshape(extent(others), -1), extent(groups.ragged))
        if groups.are_contracted:
            index = row_major(others + groups.axes)
            return jnp.stack([strided(x, index, tiling.outer).ravel() for x in (starts, ends)], 1)
        return _schedule(starts, ends, extent(groups.ragged), p.tile_m, rows.most_slots(tiling, p))


def _bounds(sizes: Array, length: int) -> tuple[Array, Array]:
    """A negative size counts as zero, and the groups stop at `length`, whatever they add up to."""
    sizes = sizes.clip(0, min(length, jnp.iinfo(sizes.dtype).max)).astype(I32)
    if sizes.shape[1] * length <= jnp.iinfo(I32).max:
        ends = jnp.minimum(jnp.cumsum(sizes, 1, I32), length)
    else:
        ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, length), sizes, axis=1)
    return jnp.pad(ends[:, :-1], ((0, 0), (1, 0))), ends


def _schedule(starts: Array, ends: Array, length: int, tile_m: int, slots: int) -> Array:
    """The table that `emitters/ragged_dot/rows` describes."""
    matrices = jnp.arange(starts.size, dtype=I32).reshape(starts.shape)
    # The rows past each last group come after all the groups, as further ones.
    matrix = jnp.append(matrices, matrices[:, -1])
    start = jnp.append(starts, ends[:, -1])
    end = jnp.append(ends, jnp.full(len(ends), length, I32))
    counts = (end - start + tile_m - 1) // tile_m
    last_slot = jnp.cumsum(counts, dtype=I32)
    entries = jnp.stack(rows.Entry(matrix, last_slot - counts, start, end), 1)

    method = "compare_all" if slots * len(counts) <= _MOST_COMPARISONS else "scan_unrolled"
    owner = jnp.searchsorted(last_slot, jnp.arange(slots, dtype=I32), "right", method=method)
    header = jnp.stack([last_slot[-1], last_slot[starts.size - 1]])
    padded = jnp.pad(header, (0, rows.HEADER - len(header)))
    return jnp.append(padded, entries.at[owner].get(mode="clip"))
