"""Which of a matmul's axes are tiled, and where that puts its operands and outputs."""

import functools
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters import placement
from xla_ws.emitters.parameters import MMA_ROWS, BlockLevelParameters
from xla_ws.emitters.placement import Placement
from xla_ws.fusion.expression import Load
from xla_ws.fusion.indexing import Axes, Index, extent
from xla_ws.fusion.matmul import Matmul

_MOST_PADDING = 1.5


@dataclass(frozen=True)
class Tiling:
    """`m`, `n` and `k` are each cut into tiles as one dimension. The other axes are looped over."""

    outer: Axes
    m: Axes
    n: Axes
    outer_k: Axes
    k: Axes
    lhs: dict[Load, Placement]
    rhs: dict[Load, Placement]
    outputs: tuple[Placement, ...]


@dataclass(frozen=True)
class Counts:
    """Tiles along each tiled dimension, tiles in all, and steps of the main loop."""

    m: int
    n: int
    k: int
    tiles: int
    steps: int

    @classmethod
    def of(cls, tiling: Tiling, p: BlockLevelParameters) -> "Counts":
        sizes = (tiling.m, p.tile_m), (tiling.n, p.tile_n), (tiling.k, p.tile_k)
        m, n, k = (-(-extent(axes) // size) for axes, size in sizes)
        return cls(m, n, k, extent(tiling.outer) * m * n, extent(tiling.outer_k) * k)

    def deferred_pieces(self, p: BlockLevelParameters, blocks: int) -> int:
        """Each needs a step of a next tile to run under."""
        wanted = min(p.deferred, p.tile_n) // p.piece
        return min(wanted, self.steps) if self.tiles > blocks else 0


@functools.lru_cache(maxsize=256)
def tile(work: Matmul) -> Tiling:
    left = [product.lhs.index for product in work.products]
    right = [product.rhs.index for product in work.products]
    stored = work.output_indices[0]
    m = tiled_run(work.rows, [*left, stored])
    n = tiled_run(work.columns, [*right, stored])
    k = tiled_run(tuple(sorted(work.contracted, key=left[0].stride, reverse=True)), left + right)

    def operand(load: Load, rows: Axes, columns: Axes) -> Placement:
        return placement.of_input(load.index, load.dtype, work.operand_type, rows, columns)

    return Tiling(
        outer=work.batch + tuple(a for a in work.rows + work.columns if a not in m + n),
        m=m,
        n=n,
        outer_k=tuple(axis for axis in work.contracted if axis not in k),
        k=k,
        lhs={p.lhs: operand(p.lhs, m, k) for p in work.products},
        rhs={p.rhs: operand(p.rhs, k, n) for p in work.products},
        outputs=tuple(
            placement.of_output(index, dtypes.in_memory(array.dtype), m, n)
            for index, array in zip(work.output_indices, work.outputs, strict=True)
        ),
    )


def tiled_run(axes: Axes, indices: list[Index]) -> Axes:
    """The run of `axes` that keeps every array in place; or all, if that fills tiles badly."""

    def merit(run: Axes) -> tuple[int, int]:
        return sum(index.stride(run[-1]) == 1 for index in indices), extent(run)

    best = max(placement.runs(axes, indices), key=merit, default=())
    padded = -(-extent(best) // MMA_ROWS) * MMA_ROWS
    return best if padded <= _MOST_PADDING * extent(best) else axes
