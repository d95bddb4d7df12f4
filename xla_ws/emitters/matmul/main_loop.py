"""One step of a matmul's main loop, which copies the operands' next tiles and multiplies them."""

from collections.abc import Mapping, Sequence

from xla_ws.dtypes import DType
from xla_ws.emitters.ir.program import Block, Copy, Mma, MmaWait
from xla_ws.emitters.ir.terms import Buffer, Value, Var, Window
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Phase
from xla_ws.emitters.parts.addressing import Positions, delinearize, tma_coordinates
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import quote
from xla_ws.emitters.parts.placement import Placement
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Dot, Id, Load

K = Var("k")
"""The variable of the main loop."""


def accumulators(phase: Phase, p: MatmulParameters) -> dict[Var, dict[Id, Dot]]:
    """The dots that each accumulator holds side by side.

    Dots with one left operand run as one wide MMA, which reads it from shared memory only once.
    """
    dots = phase.dots
    forms = {(dot.lhs, phase.rhs[dot.rhs].transposed) for dot in dots.values()}
    fit_one_mma = len(dots) in (2, 4) and 64 <= p.tile_n <= phase.atom.max_columns // len(dots)
    if len(forms) == 1 and fit_one_mma:
        return {Var("acc0"): dots}
    return {Var(f"acc{n}"): {i: dot} for n, (i, dot) in enumerate(dots.items())}


def step(phase: Phase, p: MatmulParameters, arguments: Arguments, tile: Tile) -> Block:
    """Step `K` of a tile's main loop. Its MMAs stay in flight into the next step."""
    inner_steps = phase.steps(p) // extent(phase.outer_k)
    outer = {**tile.outer, **delinearize(K // inner_steps, phase.outer_k)}
    depth = (K % inner_steps if phase.outer_k else K) * p.tile_k

    shared = _SharedOperands(arguments, phase.atom.operand_type, outer)
    mmas = []
    for acc, group in accumulators(phase, p).items():
        dots = list(group.values())
        lhs_start, rhs_start = (tile.rows.start, depth), (depth, tile.columns.start)
        lhs = shared.window("lhs", [dots[0].lhs], phase.lhs, lhs_start, (p.tile_m, p.tile_k))
        rhs = shared.window(
            "rhs", [x.rhs for x in dots], phase.rhs, rhs_start, (p.tile_k, p.tile_n)
        )
        mmas.append(Mma(acc, lhs, rhs, acc, note=quote(dots[0].source)))
    previous_step_done = MmaWait(len(mmas), tuple(mma.target for mma in mmas))
    return (*shared.copies, *mmas, previous_step_done)


class _SharedOperands:
    """The operands' tiles in shared memory. A tile that two MMAs read is copied once."""

    def __init__(self, arguments: Arguments, dtype: DType, outer: Positions) -> None:
        self.copies: list[Copy] = []
        self._arguments, self._dtype, self._outer = arguments, dtype, outer
        self._windows: dict[str, dict[tuple[Load, ...], Window]] = {"lhs": {}, "rhs": {}}

    def window(
        self,
        side: str,
        loads: Sequence[Load],
        placements: Mapping[Load, Placement],
        start: tuple[Value, Value],
        shape: tuple[int, int],
    ) -> Window:
        """A window that holds a tile of each of the `loads`, side by side."""
        known = self._windows[side]
        if tuple(loads) in known:
            return known[tuple(loads)]
        name = f"{side}{len(known)}" if known else side
        rows, columns = shape[0], shape[1] * len(loads)
        transposed = placements[loads[0]].transposed
        if transposed:
            window = Buffer(f"{name}_t", self._dtype, (columns, rows)).whole.T
        else:
            window = Buffer(name, self._dtype, (rows, columns)).whole
        for n, load in enumerate(loads):
            tensor = self._arguments.tensor(load, self._dtype, placements[load], side)
            coordinates = tma_coordinates(placements[load], self._outer, *start)
            part = window.part(1, n, len(loads))
            self.copies.append(Copy(tensor, coordinates, part.T if transposed else part))
        known[tuple(loads)] = window
        return window
