"""Which of a matmul's axes are tiled, and where that puts its operands and outputs."""

import functools
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.parts import placement
from xla_ws.emitters.parts.placement import Placement, tiled_run
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import (
    Dot,
    Load,
)
from xla_ws.fusion.matmul.matcher import MatmulSpec
from xla_ws.fusion.spec import Result
from xla_ws.utils.integers import ceil_div


@dataclass(frozen=True)
class Phase:
    """One main loop. `k` is cut into steps as one dimension, within a loop over `outer_k`."""

    dots: dict[int, Dot]
    outer_k: Axes
    k: Axes
    lhs: dict[Load, Placement]
    rhs: dict[Load, Placement]

    def steps(self, p: BlockLevelParameters) -> int:
        return extent(self.outer_k) * ceil_div(extent(self.k), p.tile_k)


@dataclass(frozen=True)
class Tiling:
    """`m` and `n` are each cut into tiles as one dimension. The other axes are looped over."""

    outer: Axes
    m: Axes
    n: Axes
    phases: tuple[Phase, ...]
    outputs: dict[Result, Placement]


@dataclass(frozen=True)
class Counts:
    """Tiles along each tiled dimension, tiles in all, and the steps of each main loop."""

    m: int
    n: int
    tiles: int
    steps: tuple[int, ...]

    @classmethod
    def of(cls, tiling: Tiling, p: BlockLevelParameters) -> "Counts":
        m, n = ceil_div(extent(tiling.m), p.tile_m), ceil_div(extent(tiling.n), p.tile_n)
        return cls(m, n, extent(tiling.outer) * m * n, tuple(x.steps(p) for x in tiling.phases))

    def deferred_pieces(self, p: BlockLevelParameters, blocks: int) -> int:
        """Each needs a step of a next tile to run under."""
        wanted = min(p.deferred, p.tile_n) // p.piece
        return min(wanted, self.steps[0]) if self.steps and self.tiles > blocks else 0


@functools.lru_cache(maxsize=256)
def tile(spec: MatmulSpec) -> Tiling:
    stored = [y.index for y in spec.stored[:1]]
    m = tiled_run(spec.rows, [*(product.lhs.index for product in spec.dots), *stored])
    n = tiled_run(spec.columns, [*(product.rhs.index for product in spec.dots), *stored])

    def operand(load: Load, rows: Axes, columns: Axes) -> Placement:
        return placement.of_input(load.index, load.dtype, spec.operand_type, rows, columns)

    def phase(products: dict[int, Dot]) -> Phase:
        first, *_ = each = list(products.values())
        over = first.lhs.index.nested(first.over)
        k = tiled_run(over, [load.index for x in each for load in (x.lhs, x.rhs)])
        return Phase(
            products,
            outer_k=tuple(axis for axis in first.over if axis not in k),
            k=k,
            lhs={x.lhs: operand(x.lhs, m, k) for x in each},
            rhs={x.rhs: operand(x.rhs, k, n) for x in each},
        )

    return Tiling(
        outer=spec.batch + tuple(a for a in spec.rows + spec.columns if a not in m + n),
        m=m,
        n=n,
        phases=tuple(map(phase, spec.phases)),
        outputs={
            y: placement.of_output(y.index, dtypes.in_memory(y.dtype), m, n) for y in spec.stored
        },
    )
