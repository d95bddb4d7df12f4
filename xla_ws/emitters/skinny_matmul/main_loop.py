"""The main loop of a skinny matmul, which streams some panels of weights past the activations.

    for k in range(first, last):
        x = activations[k]                       by TMA, or computed by the threads
        for panel, lane:
            acc[panel, lane] += weights[panel, k][lane] @ x.T

Weights with a prologue are decoded in registers, under the MMA before. Whatever the threads load
for themselves they load a step ahead.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xla_ws.dtypes import F32
from xla_ws.emitters.hopper.register_tiles import as_operand
from xla_ws.emitters.ir.program import Block, Let, Loop, Mma, MmaWait, Statement, Write
from xla_ws.emitters.ir.terms import Buffer, Fragment, Value, Var, Window, Zeros, call
from xla_ws.emitters.parts import pointwise, prologue, split_operands
from xla_ws.emitters.parts.addressing import delinearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import quote
from xla_ws.emitters.parts.prologue import PrologueEvaluator, SourceTile
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.emitters.skinny_matmul import tiling
from xla_ws.emitters.skinny_matmul.parameters import SkinnyParameters
from xla_ws.emitters.skinny_matmul.statistics import RowStatistics
from xla_ws.emitters.skinny_matmul.tiling import Tiling
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Axis, extent
from xla_ws.fusion.ir.instructions import Dot, Load
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec
from xla_ws.utils.integers import ceil_div

K = Var("k")

type _TileAt = Callable[[Value], Tile]
"""An operand's tile in a given step."""


@dataclass(frozen=True)
class Accumulator:
    """The products of one lane of one panel, with a row for each word."""

    variable: Var
    panel: int
    lane: int


def is_decoded(operand: Load, spec: SkinnySpec) -> bool:
    """Whether the threads must work on an operand before an MMA can read it."""
    return operand.is_computed or operand.source.dtype != spec.operand_type


def copies_activations(spec: SkinnySpec, depth: tiling.Depth) -> bool:
    """Whether TMA brings them as the MMA takes them."""
    x = spec.activations
    sides = (prologue.innermost_run(x, side) == side for side in (spec.rows, depth.run))
    placed = prologue.placement_of(x, spec.rows, depth.run)
    return not is_decoded(x, spec) and all(sides) and placed is not None and not placed.transposed


def adds_by_threads(spec: SkinnySpec) -> bool:
    """The tensor cores truncate as they add, which would show in a long sum that stays in f32."""
    return any(dot.dtype == F32 for dot in spec.dots)


class MainLoop:
    def __init__(
        self,
        spec: SkinnySpec,
        tiles: Tiling,
        p: SkinnyParameters,
        arguments: Arguments,
        statistics: RowStatistics,
        rows: Side,
        steps: tuple[Value, Value],
        prefix: str,
    ) -> None:
        """It runs from the first of the `steps` to before the second."""
        self._spec, self._tiling, self._p, self._arguments = spec, tiles, p, arguments
        self._rows, (self._first, self._stop), self._prefix = rows, steps, prefix
        self.fragment = Fragment(p.tile_m, rows.size)
        self.accumulators: list[Accumulator] = []
        self._before: list[Statement] = []
        self._copies: list[Statement] = []
        self._fetches: list[Statement] = []
        self._work: list[Statement] = []
        self._in_flight: list[Mma] = []
        self._activations = self._load_activations(statistics)

    def multiply(self, dot: Dot, weights: tiling.Weights, first_column: Value) -> None:
        """Adds a panel."""
        panel = len(self.accumulators) // self._tiling.lanes
        first = first_column // self._tiling.lanes  # It need not be a multiple of the tile.
        words = Side(weights.words, first, self._p.tile_m, Var("words"), extent(weights.words))

        def tile_at(lane: int, step: Value) -> Tile:
            tile = self._tile(words, step)
            return dataclasses.replace(tile, outer={**tile.outer, weights.lanes: lane})

        source = SourceTile(f"weights{panel}", dot.rhs.source, self._arguments, tile_at(0, K))
        self._copies += source.copies
        read = Var(f"{self._prefix}words{panel}")
        if is_decoded(dot.rhs, self._spec):
            self._work.append(Let(read, source.read(Fragment(self._p.tile_m, self._p.tile_k))))
        for lane in range(self._tiling.lanes):
            name = f"{self._prefix}acc{len(self.accumulators)}"
            self.accumulators.append(Accumulator(Var(name), panel, lane))
            lhs: Sequence[Window | Var] = [source.window]
            if is_decoded(dot.rhs, self._spec):
                lhs = self._decoded(dot.rhs, read, functools.partial(tile_at, lane), f"{name}_")
            self._start(Var(name), lhs, quote(dot.source))

    @property
    def statements(self) -> Block:
        variables = [x.variable for x in self.accumulators]
        targets = tuple(map(self._target, variables))
        wait = MmaWait(0, (*targets, *_registers(self._in_flight)))
        additions = (Let(x, x + own) for x, own in zip(variables, targets, strict=True) if own != x)
        body = (*self._copies, *self._fetches, *self._work, wait, *additions)
        return (
            *(Let(x, Zeros(self.fragment)) for x in variables),
            *self._before,
            Loop(K, self._first, self._stop, 1, body, is_never_empty=True, note="The main loop."),
        )

    def _tile(self, rows: Side, step: Value) -> Tile:
        depth, tile_k = self._tiling.depth, self._p.tile_k
        within: Axes = (Axis("step", 1, ceil_div(extent(depth.run), tile_k)),)
        # Steps that read the same words follow each other, so that L2 serves all but the first.
        outer = delinearize(step, depth.outer + within + depth.revisited)
        return Tile(outer, rows, Side(depth.run, outer[within] * tile_k, tile_k, Var("terms")))

    def _load_activations(self, statistics: RowStatistics) -> list[Window]:
        """Each of their parts, as the MMA's right operand."""
        spec, x = self._spec, self._spec.activations
        if copies_activations(spec, self._tiling.depth):
            tile = SourceTile("activations", x, self._arguments, self._tile(self._rows, K))
            self._copies += tile.copies
            return [tile.window.T]

        prefix, fragment = f"{self._prefix}a", statistics.fragment
        tile_at = functools.partial(self._tile, self._rows)
        expression = Expression.of_prologue(x)
        needed = expression.upstream(expression.results, stop=statistics.values)
        loads = [load for i, load in expression.of_type(Load).items() if i in needed]
        loaded = self._prefetched(loads, tile_at, fragment, prefix)
        evaluator = PrologueEvaluator(
            x, loaded, self._arguments, tile_at(K), prefix, fragment.vector
        )
        statistics.bind(evaluator)
        parts = self._narrowed(x, evaluator)
        shape = fragment.rows, fragment.columns
        names = split_operands.part_names("activations", x.parts)
        windows = [Buffer(name, spec.operand_type, shape).whole for name in names]
        self._work += map(Write, windows, parts)
        return split_operands.transposed(windows)

    def _decoded(self, operand: Load, read: Var, tile_at: _TileAt, prefix: str) -> list[Var]:
        """The parts of one lane of a panel, as the MMA's left operand."""
        fragment = Fragment(self._p.tile_m, self._p.tile_k)
        others = [load for load in operand.sources if load != operand.source]
        loaded = {operand.source: read, **self._prefetched(others, tile_at, fragment, prefix)}
        evaluator = PrologueEvaluator(operand, loaded, self._arguments, tile_at(K), prefix)
        parts = split_operands.part_variables(f"{prefix}lhs", operand.parts)
        for part, narrow in zip(parts, self._narrowed(operand, evaluator), strict=True):
            self._work.append(Let(part, as_operand(narrow, self.fragment)))
        return parts

    def _narrowed(self, operand: Load, evaluator: PrologueEvaluator) -> list[Var]:
        """Past the end of the sum a prologue need not give zeros, or anything finite."""
        result = evaluator.result_for(self._spec.operand_type if operand.parts == 1 else F32)
        in_bounds = evaluator.tile.columns.in_bounds if operand.is_computed else None
        value = evaluator.whole(result, in_bounds)
        if operand.parts > 1 and operand.is_computed:
            value = pointwise.rounded(value, operand.dtype)
        whole = Var(f"{evaluator.prefix}value")
        parts = split_operands.part_variables(f"{evaluator.prefix}narrow", operand.parts)
        narrow = split_operands.narrow(parts, whole, self._spec.operand_type)
        self._work += (*evaluator.statements, Let(whole, value), *narrow)
        return parts

    def _prefetched(
        self, loads: Sequence[Load], tile_at: _TileAt, fragment: Fragment, prefix: str
    ) -> dict[Load, Value]:
        """The variables that hold the loads' values in each step."""
        found: dict[Load, Value] = {}
        following = call("gl.minimum({0}, {1})", K + 1, self._stop - 1)
        for n, load in enumerate(loads):
            found[load] = current = Var(f"{prefix}load{n}")
            varies = not set(self._spec.contracted).isdisjoint(load.axes)
            first, coming = (Var(f"{current.name}_{word}") for word in ("first", "next"))
            self._before += prologue.fetched(
                load, first, self._arguments, tile_at(self._first), fragment
            )
            self._before.append(Let(coming if varies else current, first))
            if varies:
                self._fetches.append(Let(current, coming))
                self._fetches += prologue.fetched(
                    load, coming, self._arguments, tile_at(following), fragment
                )
        return found

    def _target(self, acc: Var) -> Var:
        return Var(f"{acc.name}_step") if adds_by_threads(self._spec) else acc

    def _start(self, acc: Var, lhs: Sequence[Window | Var], note: str) -> None:
        """Starts an accumulator's MMAs, and frees the registers that those before have read."""
        zeros = Zeros(self.fragment) if adds_by_threads(self._spec) else None
        mmas = split_operands.dot(self._target(acc), lhs, self._activations, zeros, note)
        self._work += mmas
        if registers := _registers(self._in_flight):
            self._work.append(MmaWait(len(mmas), (self._in_flight[0].target, *registers)))
        self._in_flight = mmas


def _registers(mmas: Sequence[Mma]) -> tuple[Var, ...]:
    return tuple(dict.fromkeys(mma.lhs for mma in mmas if isinstance(mma.lhs, Var)))
