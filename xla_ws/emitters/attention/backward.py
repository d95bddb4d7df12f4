"""The tile program of attention's backward pass.

Each step multiplies out a tile of scores and one of their gradient, evaluates the expression, and
sends each result on its way. One that sums over the columns grows in registers. One that sums over
the rows goes through shared memory into another MMA, and is added to global memory. That one is a
step late, so that no consumer waits for another's part of the tile, and they can fall out of step.
"""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws.emitters.attention import split_operands
from xla_ws.emitters.attention.gradient_stores import Outlets
from xla_ws.emitters.attention.kv_loop import COLUMN, AttentionTiling, Sweep, along_features, padded
from xla_ws.emitters.hopper.register_tiles import as_operand, column_of, row_sum
from xla_ws.emitters.ir.program import Block, Let, Mma, MmaWait, Program, Statement, Write
from xla_ws.emitters.ir.terms import Buffer, Fragment, Value, Var, Window, Zeros, all_of, call
from xla_ws.emitters.parameters import MMA_ROWS, BlockLevelParameters
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import Evaluator, Side, quote
from xla_ws.emitters.parts.placement import tiled_run
from xla_ws.emitters.parts.pointwise import narrowed
from xla_ws.errors import ParameterError
from xla_ws.fusion.attention import masks, recompute
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.ranges import Scaling
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Load,
    Operation,
    Reduction,
)
from xla_ws.fusion.spec import Result
from xla_ws.utils.integers import round_up

_LAST_COLUMN = Var("last_column")


@functools.lru_cache(maxsize=256)
def layout(spec: AttentionBackwardSpec) -> AttentionTiling:
    operands = [(p.rhs if spec.keys_are_stationary else p.lhs).index for p in spec.dots]
    queries = tiled_run(spec.queries, operands)
    outer = spec.batch + tuple(axis for axis in spec.queries if axis not in queries)
    return AttentionTiling(
        outer, queries, spec.keys, masks.find(spec.expression), spec.keys_are_stationary
    )


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """`expression` has a result for each exit under the mask, and then for each without it."""

    exits: list[Result]
    expression: Expression
    scaling: Scaling
    source: Expression
    vectors: dict[Load, int]
    """What XLA prepares after the scales, as steps of `source`."""

    @property
    def has_large_scores(self) -> Load | None:
        """One for a head that must take every block as a masked one."""
        flags = (
            self.expression.instructions[i] for i in self.expression.results[2 * len(self.exits) :]
        )
        return next((x for x in flags if isinstance(x, Load)), None)


@functools.lru_cache(maxsize=256)
def arithmetic(spec: AttentionBackwardSpec) -> Arithmetic:
    plan, written = layout(spec), spec.expression
    exits = [y for y in spec.results if y.id in written.downstream(written.of_type(Dot))]
    written = Expression(written.instructions, tuple(y.id for y in exits))
    unmasked = masks.unmasked(written, plan.mask) if plan.mask else written
    scaling = Scaling.of(spec)
    written, unmasked = scaling.applied(written), scaling.applied(unmasked)
    source = recompute.shortened(written, unmasked, plan.keys, plan.queries)
    expression, vectors = recompute.prepared(source, plan.keys, plan.queries, scaling.inputs)
    return Arithmetic(exits, expression, scaling, source, vectors)


def emit(
    spec: AttentionBackwardSpec, p: BlockLevelParameters, sms: int
) -> tuple[Program, Arguments]:
    emitter = _Emitter(spec, p, sms)
    return emitter.program(), emitter.arguments


@dataclass(frozen=True)
class _Across:
    """The sum of a tile over its rows."""

    exchange: list[Window]
    mmas: list[Mma]
    store: Block
    is_late: bool
    """It is of the last step's tile."""


class _Emitter:
    def __init__(self, spec: AttentionBackwardSpec, p: BlockLevelParameters, sms: int) -> None:
        self._spec, self._p, self.arguments = spec, p, Arguments()
        self._exits, self._expression = arithmetic(spec).exits, arithmetic(spec).expression
        flag = arithmetic(spec).has_large_scores
        self._sweep = Sweep(spec, layout(spec), p, self.arguments, sms, masks_all=flag)
        self._outlets = Outlets(spec, layout(spec), self._sweep, self.arguments, p.piece)
        self._operands: dict[tuple[Load, Side], tuple[Block, list[Window]]] = {}
        self._accumulators: dict[Result, tuple[Var, Side | None]] = {}
        self._scales: dict[Result, Value] = {}
        self._across: _Across | None = None

    def program(self) -> Program:
        sweep, rows, columns = self._sweep, self._sweep.rows, self._sweep.columns
        evaluators, steps = [], {}
        for blocks in sweep.ranges():
            evaluators.append(evaluator := self._evaluator(blocks.is_masked))
            steps[blocks] = self._step(evaluator, blocks.is_masked)
        # Both loops copy the vectors of either, so that one barrier serves all of a step's copies.
        streamed = (
            *self._copies(columns),
            *dict.fromkeys(c for e in evaluators for c in e.vectors),
        )
        late = self._across if self._across and self._across.is_late else None
        body = (
            *self._copies(rows),
            *dict.fromkeys(s for e in evaluators for s in e.preamble),
            *(Let(acc, self._zeros(features)) for acc, features in self._accumulators.values()),
            *(self._nothing_yet(late) if late else ()),
            *(blocks.loop(columns, (*streamed, *step)) for blocks, step in steps.items()),
            *(self._contractions([]) if late else ()),
            *(s for y, kept in self._accumulators.items() for s in self._finish(y, *kept)),
        )
        return sweep.program(body)

    def _evaluator(self, is_masked: bool) -> Evaluator:
        sweep, prefix = self._sweep, "v" if is_masked else "u"
        place = sweep.outer, sweep.rows, sweep.columns
        return Evaluator(self._expression, self.arguments, *place, sweep.columns.size, prefix)

    def _step(self, evaluator: Evaluator, is_masked: bool) -> Block:
        steps, sweep, count = self._expression.instructions, self._sweep, len(self._exits)
        if is_masked:
            keys_inside = sweep.rows.inside if self._spec.keys_are_stationary else None
            results = self._expression.results[:count]
            inside = all_of(keys_inside, sweep.columns.inside)
        else:
            results, inside = self._expression.results[count : 2 * count], None
        exits = dict(zip(self._exits, (steps[i] for i in results), strict=True))
        tiles = [x.args[0] if isinstance(x := steps[i], Reduction) else i for i in results]
        issued = self._evaluate(evaluator, [] if is_masked else tiles)
        values = {i: evaluator.tile(i, inside) for i in dict.fromkeys(tiles)}

        sent: list[Statement] = []
        kept: list[Mma] = []
        write: Block = ()
        for (y, exit), tile in zip(exits.items(), tiles, strict=True):
            if isinstance(exit, ChainedDot):
                if exit.args[1:] and y not in self._scales:
                    self._scales[y] = evaluator.value(exit.args[1])
                narrow = list(map(Var, self._parts(f"{evaluator.prefix}{tile}_narrow", exit)))
                sent += split_operands.narrow(narrow, values[tile], self._spec.operand_type)
                if set(sweep.rows.axes) & set(exit.over):
                    self._across = self._across or self._sum_across(y, exit)
                    write = tuple(map(Write, self._across.exchange, narrow))
                else:
                    operands = [Var(f"{part.name}_operand{y.output}") for part in narrow]
                    kept += self._kept(y, exit, operands)
                    result = Fragment(sweep.rows.size, padded(exit.along))
                    sent += map(Let, operands, (as_operand(part, result) for part in narrow))
            elif isinstance(exit, Reduction) and set(sweep.columns.axes) & set(exit.over):
                total, _ = self._accumulators.setdefault(y, (Var(f"sum{y.output}"), None))
                sent.append(Let(total, total + row_sum(values[tile])))
            else:
                sent += self._outlets.store(
                    y, values[tile], sweep.rows, sweep.columns, may_skip=True
                )
        contractions = self._contractions(kept, write)
        return (
            *issued,
            *evaluator.each,
            *dict.fromkeys(sent),
            *contractions,
            Let(_LAST_COLUMN, COLUMN),
        )

    def _evaluate(self, evaluator: Evaluator, tiles: list[int]) -> Block:
        """Starts the products. The exponential of `tiles` runs under the second.

        A masked step has no registers for that: it would have to hold its conditions meanwhile.
        """
        expression, sweep = self._expression, self._sweep
        products, needed = expression.of_type(Dot), expression.upstream(tiles)
        dots = [
            split_operands.dot(
                Var(name),
                self._operand(x.lhs, sweep.rows, x.over),
                split_operands.transposed(self._operand(x.rhs, sweep.columns, x.over)),
                Zeros(evaluator.fragment),
                quote(x.source),
            )
            for name, x in zip(("scores", "gradient"), products.values(), strict=False)
        ]
        early = (
            i
            for i, x in expression.of_type(Operation).items()
            if x.op == "fast_exp2" and i in needed
        )
        for n, (number, mmas) in enumerate(zip(products, dots, strict=True)):
            evaluator.each.append(MmaWait(sum(map(len, dots[n + 1 :])), (mmas[0].target,)))
            evaluator.bind(number, mmas[0].target)
            for i in early:
                evaluator.value(i)
        return tuple(mma for mmas in dots for mma in mmas)

    def _contractions(self, kept: list[Mma], write: Block = ()) -> Block:
        """The sum across is not the last MMA, so that it is stored under another."""
        if (across := self._across) is None:
            return *kept, *_wait(0, kept)
        if not across.is_late:
            issued = *write, *kept[:-1], *across.mmas, *kept[-1:]
            return *issued, *_wait(len(kept[-1:]), across.mmas), *across.store, *_wait(0, kept)
        early, late = (write, ()) if self._p.exchange_stages > 1 else ((), write)
        issued = *across.mmas, *kept[:-1], *early, *kept[-1:]
        return *issued, *_wait(len(kept), across.mmas), *across.store, *late, *_wait(0, kept)

    def _kept(self, y: Result, exit: ChainedDot, operands: list[Var]) -> list[Mma]:
        acc, _ = self._accumulators.setdefault(
            y, (Var(f"acc{y.output}"), along_features(exit.along))
        )
        values = self._operand(exit.values, self._sweep.columns, exit.along)
        return split_operands.dot(acc, operands, values, note=quote(exit.source))

    def _parts(self, name: str, exit: ChainedDot) -> list[str]:
        return split_operands.part_names(
            name, split_operands.splits_tile(exit, self._spec.operand_type)
        )

    def _sum_across(self, y: Result, exit: ChainedDot) -> _Across:
        """The consumers share out the columns of the tile, or else the features.

        Two parts of a tile that wait for a single slot would not fit in registers, so they are
        multiplied in their own step.
        """
        is_split = split_operands.splits_tile(exit, self._spec.operand_type)
        is_late = not is_split or self._p.exchange_stages > 1
        rows, features = self._sweep.rows, along_features(exit.along)
        columns = dataclasses.replace(
            self._sweep.columns, start=_LAST_COLUMN if is_late else COLUMN
        )
        dtype, shape = self._spec.operand_type, (rows.size, columns.size)
        shared = [Buffer(name, dtype, shape).whole for name in self._parts("exchange", exit)]
        values = self._operand(exit.values, rows, exit.along)
        least = MMA_ROWS * self._p.warpgroups
        if columns.size >= least:
            lhs, rhs, sides = split_operands.transposed(shared), values, (columns, features)
        elif features.size >= least:
            lhs, rhs, sides = split_operands.transposed(values), shared, (features, columns)
        else:
            message = f"{self._p.warpgroups} warpgroups cannot share tile_n={columns.size}"
            raise ParameterError("tile_n", message)
        part, zeros = Var(f"part{y.output}"), Zeros(Fragment(sides[0].size, sides[1].size))
        mmas = split_operands.dot(part, lhs, rhs, zeros, quote(exit.source))
        store = self._outlets.store(y, self._unscaled(y, part), *sides, is_part=True)
        return _Across(shared, mmas, store, is_late)

    def _nothing_yet(self, across: _Across) -> Block:
        """What the first step finds. It is stored past the edge, and so nowhere."""
        edge = round_up(extent(self._sweep.columns.axes), self._p.tile_n)
        blank = narrowed(Zeros(Fragment(*across.exchange[0].shape)), self._spec.operand_type)
        return *(Write(part, blank) for part in across.exchange), Let(_LAST_COLUMN, edge)

    def _operand(self, load: Load, side: Side, inner: Axes) -> list[Window]:
        if (load, side) not in self._operands:
            name = f"{'kept' if side == self._sweep.rows else 'streamed'}{len(self._operands)}"
            self._operands[load, side] = self._sweep.operand(name, load, side, inner)
        return self._operands[load, side][1]

    def _copies(self, side: Side) -> Block:
        each = (copies for (_, along), (copies, _) in self._operands.items() if along == side)
        return tuple(copy for copies in each for copy in copies)

    def _zeros(self, features: Side | None) -> Value:
        if features:
            return Zeros(Fragment(self._p.tile_m, features.size))
        return column_of("0.0", Fragment(self._p.tile_m, self._p.tile_n))

    def _finish(self, y: Result, acc: Var, features: Side | None) -> Block:
        if features:
            return self._outlets.store(y, self._unscaled(y, acc), self._sweep.rows, features)
        return self._outlets.store_rows(y, acc)

    def _unscaled(self, y: Result, total: Value) -> Value:
        return call("{0} * (1.0 / {1})", total, self._scales[y]) if y in self._scales else total


def _wait(pending: int, mmas: list[Mma]) -> Block:
    registers = [x for mma in mmas for x in (mma.target, mma.lhs) if isinstance(x, Var)]
    return (MmaWait(pending, tuple(dict.fromkeys(registers))),) if mmas else ()
