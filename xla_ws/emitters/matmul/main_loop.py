"""One step of a matmul's main loop, which copies the operands' next tiles and multiplies them."""

from collections.abc import Mapping, Sequence

from xla_ws.emitters.ir.program import Block, Copy, MmaWait
from xla_ws.emitters.ir.terms import Buffer, Value, Var, Window
from xla_ws.emitters.matmul import patches
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.promotion import Product, Promotion
from xla_ws.emitters.matmul.scheduler import TileScheduler
from xla_ws.emitters.matmul.thread_copies import RowOffsets, Span, ThreadCopied
from xla_ws.emitters.matmul.tiling import Phase
from xla_ws.emitters.parts import split_operands
from xla_ws.emitters.parts.addressing import tma_coordinates
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import quote
from xla_ws.emitters.parts.placement import Placement
from xla_ws.fusion.ir.instructions import Dot, Id, Load

K = Var("k")
"""The variable of the main loop."""


def accumulators(phase: Phase, p: MatmulParameters) -> dict[Var, dict[Id, Dot]]:
    """The dots that each accumulator holds side by side.

    Dots with one left operand run as one wide MMA, which reads it from shared memory only once.
    """
    dots = phase.dots
    if phase.interleaved:
        return {Var("acc0"): dots}
    forms = {(dot.lhs, phase.rhs[dot.rhs].transposed) for dot in dots.values()}
    fit_one_mma = len(dots) in (2, 4) and 64 <= p.tile_n <= phase.atom.max_columns // len(dots)
    if len(forms) == 1 and fit_one_mma and not phase.is_promoted:
        return {Var("acc0"): dots}
    return {Var(f"acc{n}"): {i: dot} for n, (i, dot) in enumerate(dots.items())}


class Step:
    """Step `K` of a tile's main loop. Unless they are promoted, its MMAs stay in flight."""

    def __init__(
        self,
        phase: Phase,
        number: int,
        p: MatmulParameters,
        arguments: Arguments,
        scheduler: TileScheduler,
        shifts: Mapping[Var, Var],
    ) -> None:
        """`number` tells the phases of one kernel apart. `shifts` are `Shifts.variables`."""
        self._phase, self._p, self._arguments, self._scheduler = phase, p, arguments, scheduler
        self._tile = scheduler.tile(lambda x: x)
        self._offsets = RowOffsets(arguments, prefix=f"offsets{number}")
        self._copies: list[Copy] = []
        self._windows: dict[str, dict[tuple[Load, ...], list[Window]]] = {"lhs": {}, "rhs": {}}

        mmas, promoted = [], []
        promotion = Promotion(phase, p, arguments, scheduler, shifts)
        for acc, group in accumulators(phase, p).items():
            dots = list(group.values())
            lhs = self._operand("lhs", [dots[0].lhs], phase.lhs, (p.tile_m, p.tile_k))
            loads = list(phase.rhs) if phase.interleaved else [x.rhs for x in dots]
            width = p.tile_n * len(dots) // len(loads)
            rhs = self._operand("rhs", loads, phase.rhs, (p.tile_k, width))
            if phase.is_promoted:
                promoted.append(Product(acc, dots[0], lhs[0], rhs[0]))
            else:
                note = quote(dots[0].source)
                mmas += split_operands.dot(acc, lhs, rhs, note=note, mirrored=phase.is_transposed)
        previous_step_done = MmaWait(len(mmas), tuple(accumulators(phase, p)))
        work = promotion.step(K, promoted) if promoted else (*mmas, previous_step_done)
        copies = sorted(self._copies, key=lambda copy: copy.gathers)  # TMA's are soon issued.
        self.before: Block = (*self._offsets.before, *promotion.before_loop())
        """What comes before a tile's first step."""
        self.body: Block = (*self._offsets.each_step, *copies, *work)

    def _operand(
        self,
        side: str,
        loads: Sequence[Load],
        placements: Mapping[Load, Placement],
        shape: tuple[int, int],
    ) -> list[Window]:
        """For each part of the `loads`, a window that holds a tile of each, side by side.

        A tile that two MMAs read is copied once.
        """
        known = self._windows[side]
        if tuple(loads) in known:
            return known[tuple(loads)]
        parts, transposed = loads[0].parts, placements[loads[0]].transposed
        names = split_operands.part_names(f"{side}{len(known)}" if known else side, parts)
        windows = [
            self._window(x, side, shape[0], shape[1] * len(loads), transposed) for x in names
        ]
        for part, use in enumerate(split_operands.part_names(side, parts)):
            for n, load in enumerate(loads):
                own = windows[part].part(1, n, len(loads))
                window, number = own.T if transposed else own, part if parts > 1 else None
                if box := self._phase.box(load, self._p):
                    self._copies.append(self._in_a_box(side, load, box, number, window))
                elif placements[load].vector:
                    self._copies.append(self._by_threads(side, load, number, window))
                else:
                    self._copies.append(self._by_tma(side, load, use, number, window))
        known[tuple(loads)] = windows
        return windows

    def _by_tma(self, side: str, load: Load, use: str, part: int | None, window: Window) -> Copy:
        phase, tile, depth = self._phase, self._tile, self._scheduler.depth(self._phase, K)
        if side == "lhs":
            placed, row, column = phase.lhs[load], tile.rows.start, depth.start
        else:
            placed, row, column = (
                phase.rhs[load],
                depth.start,
                tile.columns.start * phase.column_step,
            )
        tensor = self._arguments.tensor(load, window.dtype, placed, use, part)
        end = tile.rows.end if depth.end is None else depth.end
        at = tma_coordinates(placed, {**tile.outer, **depth.outer}, row, column, end)
        return Copy(tensor, at, window)

    def _in_a_box(
        self, side: str, load: Load, box: tuple[int, ...], part: int | None, window: Window
    ) -> Copy:
        assert load.patches
        own = self._tile.rows if side == "lhs" else self._tile.columns
        depth = self._scheduler.depth(self._phase, K)
        pixels = self._phase.operands[load].dimensions[0].axes
        first, channel = (
            (depth.start, own.start) if pixels == self._phase.k else (own.start, depth.start)
        )
        corner = patches.corner(load.patches, {**self._tile.outer, **depth.outer}, pixels, first)
        return Copy(
            self._arguments.image(load, window.dtype, box, part), (*corner, channel), window
        )

    def _by_threads(self, side: str, load: Load, part: int | None, window: Window) -> Copy:
        own = self._tile.rows if side == "lhs" else self._tile.columns
        placed = (self._phase.lhs if side == "lhs" else self._phase.rhs)[load]
        depth = self._scheduler.depth(self._phase, K)
        operand = ThreadCopied(load, part, placed, window, {**self._tile.outer, **depth.outer})
        is_k_major = placed.dimensions[-1].axes == self._phase.k
        if is_k_major:
            return Copy(
                self._offsets.of_tile(operand, Span(own.start, own.end)), (depth.start,), window
            )
        return Copy(self._offsets.of_each_step(operand, self._terms, K), (own.start,), window)

    def _terms(self, step: Value) -> Span:
        depth = self._scheduler.depth(self._phase, step)
        return Span(depth.start, depth.end)

    def _window(self, name: str, side: str, rows: int, columns: int, transposed: bool) -> Window:
        atom = self._phase.atom
        dtype = atom.operand_types[side == "rhs"]
        if transposed:
            return Buffer(
                f"{name}_t", dtype, (columns, rows), has_whole_rows=atom.needs_k_major
            ).whole.T
        return Buffer(name, dtype, (rows, columns), has_whole_rows=atom.needs_k_major).whole
