"""The main loop of a skinny matmul, which streams some panels of weights past the activations.

    for k in range(first, last):
        for panel, lane:
            acc[panel, lane] += weights[panel, k][lane] @ activations[k].T

Weights with a prologue are decoded in registers, under the MMA before.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xla_ws.dtypes import F32
from xla_ws.emitters.ir.program import Block, Copy, Let, Loop, Mma, MmaWait, Statement
from xla_ws.emitters.ir.register_tiles import as_operand
from xla_ws.emitters.ir.terms import Fragment, Value, Var, Window, Zeros
from xla_ws.emitters.parts import pairs, split_operands
from xla_ws.emitters.parts.evaluator import quote
from xla_ws.emitters.parts.prologue import PrologueEvaluator, SourceTile
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.emitters.skinny_matmul import operands
from xla_ws.emitters.skinny_matmul.activations import Activations
from xla_ws.emitters.skinny_matmul.steps import K, Prefetches, TileAt
from xla_ws.emitters.skinny_matmul.tiling import Tiling, Weights
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Dot, Load
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec


@dataclass(frozen=True)
class Accumulator:
    """The products of one lane of one panel, with a row for each word."""

    variable: Var
    panel: int
    lane: int


def adds_by_threads(spec: SkinnySpec) -> bool:
    """The tensor cores truncate as they add, which would show in a long sum that stays in f32."""
    return any(dot.dtype == F32 for dot in spec.dots)


class MainLoop:
    def __init__(self, activations: Activations, tiling: Tiling, prefix: str) -> None:
        self._spec, self._p, self._steps = activations.spec, activations.p, activations.steps
        self._tiling, self._arguments, self._prefix = tiling, activations.arguments, prefix
        self.fragment = Fragment(self._p.tile_m, activations.rows.size)
        self.accumulators: list[Accumulator] = []
        self._prefetches = Prefetches(self._steps, self._arguments)
        self.activations = activations.staged(self._prefetches, f"{prefix}a")
        self._copies: list[Statement] = list(self.activations.copies)
        self._work: list[Statement] = list(self.activations.each_step)
        self._in_flight: list[Mma] = []

    def multiply(self, dot: Dot, weights: Weights, first_column: Value) -> None:
        """Adds a panel."""
        panel = len(self.accumulators) // self._tiling.lanes
        first = first_column // self._tiling.lanes  # It need not be a multiple of the tile.
        words = Side(weights.words, first, self._p.tile_m, Var("words"), extent(weights.words))

        def tile_at(lane: int, step: Value) -> Tile:
            tile = self._steps.tile(words, step)
            return dataclasses.replace(tile, outer={**tile.outer, weights.lanes: lane})

        source = SourceTile(f"weights{panel}", dot.rhs.source, self._arguments, tile_at(0, K))
        self._copies += map(self._with_its_policy, source.copies)
        read = Var(f"{self._prefix}words{panel}")
        is_decoded = operands.is_decoded(dot.rhs, self._spec)
        if is_decoded:
            self._work.append(Let(read, source.read(Fragment(self._p.tile_m, self._p.tile_k))))
        for lane in range(self._tiling.lanes):
            name = f"{self._prefix}acc{len(self.accumulators)}"
            self.accumulators.append(Accumulator(Var(name), panel, lane))
            lhs: Sequence[Window | Var] = [source.window]
            if is_decoded:
                lhs = self._decoded(dot.rhs, read, functools.partial(tile_at, lane), f"{name}_")
            self._start(Var(name), lhs, quote(dot.source))

    @property
    def statements(self) -> Block:
        """What `activations` need before must have run."""
        variables = [x.variable for x in self.accumulators]
        targets = tuple(map(self._target, variables))
        wait = MmaWait(0, (*targets, *_registers(self._in_flight)))
        additions = (Let(x, x + own) for x, own in zip(variables, targets, strict=True) if own != x)
        body = (*self._copies, *self._prefetches.each_step, *self._work, wait, *additions)
        first, stop = self._steps.first, self._steps.stop
        return (
            *(Let(x, Zeros(self.fragment)) for x in variables),
            *self._prefetches.before,
            Loop(K, first, stop, 1, body, is_never_empty=True, note="The main loop."),
        )

    def _with_its_policy(self, copy: Copy) -> Copy:
        """L2 then keeps the code, the gains and the scales from one token to the next."""
        has_all_rows = self.fragment.columns >= extent(self._spec.rows)
        is_read_once = has_all_rows and not self._tiling.depth.revisited
        return dataclasses.replace(copy, evicts_first=is_read_once)

    def _decoded(self, operand: Load, read: Var, tile_at: TileAt, prefix: str) -> list[Var]:
        """The parts of one lane of a panel, as the MMA's left operand."""
        fragment, dtype = Fragment(self._p.tile_m, self._p.tile_k), self._spec.operand_type
        others = [load for load in operand.sources if load != operand.source]
        loaded = {operand.source: read, **self._prefetches.add(others, tile_at, fragment, prefix)}
        evaluator = PrologueEvaluator(operand, loaded, self._arguments, tile_at(K), prefix)
        narrow: Sequence[Value]
        if pairs.applies(operand, dtype):
            narrow = [pairs.decoded(evaluator, dtype)]
            self._work += evaluator.statements
        else:
            computing, narrow = operands.narrowed(operand, evaluator, dtype)
            self._work += computing
        parts = split_operands.part_variables(f"{prefix}lhs", operand.parts)
        self._work += (
            Let(x, as_operand(y, self.fragment)) for x, y in zip(parts, narrow, strict=True)
        )
        return parts

    def _target(self, acc: Var) -> Var:
        return Var(f"{acc.name}_step") if adds_by_threads(self._spec) else acc

    def _start(self, acc: Var, lhs: Sequence[Window | Var], note: str) -> None:
        """Starts an accumulator's MMAs, and frees the registers that those before have read."""
        zeros = Zeros(self.fragment) if adds_by_threads(self._spec) else None
        mmas = split_operands.dot(self._target(acc), lhs, self.activations.windows, zeros, note)
        self._work += mmas
        if registers := _registers(self._in_flight):
            self._work.append(MmaWait(len(mmas), (self._in_flight[0].target, *registers)))
        self._in_flight = mmas


def _registers(mmas: Sequence[Mma]) -> tuple[Var, ...]:
    return tuple(dict.fromkeys(mma.lhs for mma in mmas if isinstance(mma.lhs, Var)))
