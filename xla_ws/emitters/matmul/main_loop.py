"""One step of a matmul's main loop: copy the operands' next tiles, and multiply them."""

from collections.abc import Sequence

from xla_ws.dtypes import DType
from xla_ws.emitters.ir.program import Block, Copy, Mma, MmaWait, Statement
from xla_ws.emitters.ir.terms import Buffer, Value, Var, Window
from xla_ws.emitters.matmul.tiling import Phase
from xla_ws.emitters.parameters import MMA_MAX_COLUMNS, BlockLevelParameters
from xla_ws.emitters.parts.arguments import Arguments, Positions, block_start, digits
from xla_ws.emitters.parts.evaluator import quote
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import (
    Dot,
    Load,
)

K = Var("k")


def accumulators(phase: Phase, p: BlockLevelParameters) -> dict[Var, dict[int, Dot]]:
    """The products that each accumulator holds side by side, by step number.

    Products with one left operand run as one wide MMA, which reads it from shared memory once.
    """
    products = phase.dots
    sides = {(x.lhs, phase.rhs[x.rhs].transposed) for x in products.values()}
    fits = len(products) in (2, 4) and 64 <= p.tile_n <= MMA_MAX_COLUMNS // len(products)
    groups = [products] if len(sides) == 1 and fits else [{i: x} for i, x in products.items()]
    return {Var(f"acc{n}"): group for n, group in enumerate(groups)}


def step(
    phase: Phase,
    dtype: DType,
    p: BlockLevelParameters,
    arguments: Arguments,
    outer: Positions,
    at: Sequence[Var],
) -> Block:
    """Step `K` of the tile at a row and a column. Its MMAs stay in flight into the next step."""
    per_run = phase.steps(p) // extent(phase.outer_k)
    positions: dict[Axes, Value] = {**outer, **digits(K // per_run, phase.outer_k)}
    depth = (K % per_run if phase.outer_k else K) * p.tile_k
    sides = {
        "lhs": (phase.lhs, (at[0], depth), (p.tile_m, p.tile_k)),
        "rhs": (phase.rhs, (depth, at[1]), (p.tile_k, p.tile_n)),
    }
    copies: list[Statement] = []
    windows: dict[tuple[str, tuple[Load, ...]], Window] = {}

    def operand(side: str, *loads: Load) -> Window:
        """A window that holds the tiles of `loads` side by side."""
        if (side, loads) in windows:
            return windows[side, loads]
        placements, start, (rows, columns) = sides[side]
        name = f"{side}{sum(other == side for other, _ in windows) or ''}"
        if transposed := placements[loads[0]].transposed:
            window = Buffer(f"{name}_t", dtype, (columns * len(loads), rows)).whole.T
        else:
            window = Buffer(name, dtype, (rows, columns * len(loads))).whole
        for n, load in enumerate(loads):
            tensor = arguments.tensor(load, dtype, placements[load], side)
            part = window.part(1, n, len(loads))
            origin = block_start(placements[load], positions, *start)
            copies.append(Copy(tensor, origin, part.T if transposed else part))
        return windows.setdefault((side, loads), window)

    mmas = []
    for acc, group in accumulators(phase, p).items():
        first, *_ = products = list(group.values())
        lhs, rhs = operand("lhs", first.lhs), operand("rhs", *(x.rhs for x in products))
        mmas.append(Mma(acc, lhs, rhs, acc, note=quote(first.source)))
    return (*copies, *mmas, MmaWait(len(mmas), tuple(mma.target for mma in mmas)))
