"""One step of a matmul's main loop, which copies the operands' next tiles and multiplies them."""

from collections.abc import Mapping, Sequence

from xla_ws.dtypes import DType
from xla_ws.emitters.ir.program import Block, Copy, MmaWait
from xla_ws.emitters.ir.terms import Buffer, Value, Var, Window
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Phase
from xla_ws.emitters.parts import split_operands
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
        lhs = shared.parts("lhs", [dots[0].lhs], phase.lhs, lhs_start, (p.tile_m, p.tile_k))
        rhs = shared.parts("rhs", [x.rhs for x in dots], phase.rhs, rhs_start, (p.tile_k, p.tile_n))
        note = quote(dots[0].source)
        mmas += split_operands.dot(acc, lhs, rhs, note=note, mirrored=phase.is_transposed)
    previous_step_done = MmaWait(len(mmas), tuple(accumulators(phase, p)))
    return (*shared.copies, *mmas, previous_step_done)


class _SharedOperands:
    """The operands' tiles in shared memory. A tile that two MMAs read is copied once."""

    def __init__(self, arguments: Arguments, dtype: DType, outer: Positions) -> None:
        self.copies: list[Copy] = []
        self._arguments, self._dtype, self._outer = arguments, dtype, outer
        self._windows: dict[str, dict[tuple[Load, ...], list[Window]]] = {"lhs": {}, "rhs": {}}

    def parts(
        self,
        side: str,
        loads: Sequence[Load],
        placements: Mapping[Load, Placement],
        start: tuple[Value, Value],
        shape: tuple[int, int],
    ) -> list[Window]:
        """For each part of the `loads`, a window that holds a tile of each, side by side."""
        known = self._windows[side]
        if tuple(loads) in known:
            return known[tuple(loads)]
        parts, transposed = loads[0].parts, placements[loads[0]].transposed
        names = split_operands.part_names(f"{side}{len(known)}" if known else side, parts)
        windows = [self._window(x, shape[0], shape[1] * len(loads), transposed) for x in names]
        for part, use in enumerate(split_operands.part_names(side, parts)):
            for n, load in enumerate(loads):
                placed, number = placements[load], part if parts > 1 else None
                tensor = self._arguments.tensor(load, self._dtype, placed, use, number)
                coordinates = tma_coordinates(placed, self._outer, *start)
                own = windows[part].part(1, n, len(loads))
                self.copies.append(Copy(tensor, coordinates, own.T if transposed else own))
        known[tuple(loads)] = windows
        return windows

    def _window(self, name: str, rows: int, columns: int, transposed: bool) -> Window:
        if transposed:
            return Buffer(f"{name}_t", self._dtype, (columns, rows)).whole.T
        return Buffer(name, self._dtype, (rows, columns)).whole
