"""The tile program of attention's backward pass.

Each step multiplies out a tile of scores and one of dP, and evaluates the expression on them. Every
result then takes one of four ways. With stationary keys:

    a dot over the columns (dV, dK)     accumulates in registers, and is stored after the loop
    a dot over the rows (dQ)            goes through an `Exchange`, and is added to global memory
    a sum over the columns              accumulates in registers, and is stored after the loop
    anything else (a bias's gradient)   is stored in each step

The tensor cores truncate as they add, so a long sum of theirs lacks the accuracy of f32. With three
parts, each step's dV and dK therefore start from zero, and the threads add them up.
"""

import functools
from dataclasses import dataclass, field

from xla_ws.emitters.attention.exchange import Exchange
from xla_ws.emitters.attention.gradient_stores import GradientStores
from xla_ws.emitters.attention.kv_loop import COLUMN, PREVIOUS_COLUMN, KvLoop, Operand
from xla_ws.emitters.attention.parameters import AttentionParameters
from xla_ws.emitters.attention.row_records import RowRecords
from xla_ws.emitters.attention.tiling import AttentionTiling, along_features
from xla_ws.emitters.ir.program import Block, Let, Mma, MmaWait, Program, Statement, wait_for
from xla_ws.emitters.ir.register_tiles import as_operand, column_of, row_sum
from xla_ws.emitters.ir.terms import Fragment, Value, Var, Window, Zeros, all_of
from xla_ws.emitters.parts import split_operands
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import Evaluator, quote
from xla_ws.emitters.parts.placement import tiled_run
from xla_ws.emitters.parts.tile import Side
from xla_ws.fusion.attention import masks, recompute, vectors
from xla_ws.fusion.attention.numerics.arithmetic import Arithmetic
from xla_ws.fusion.attention.numerics.ranges import Scaling
from xla_ws.fusion.attention.numerics.units import Units
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import ChainedDot, Dot, Id, Load, Pointwise, Reduction
from xla_ws.fusion.spec import Result

_SCORES, _DP = Var("scores"), Var("dp")


@functools.lru_cache(maxsize=256)
def tiling_of(spec: AttentionBackwardSpec) -> AttentionTiling:
    operands = [dot.rhs if spec.keys_are_stationary else dot.lhs for dot in spec.dots]
    queries = tiled_run(spec.queries, [load.index for load in operands])
    outer = spec.batch + tuple(axis for axis in spec.queries if axis not in queries)
    mask = masks.find(spec.expression)
    return AttentionTiling(outer, queries, spec.keys, mask, spec.keys_are_stationary)


@dataclass(frozen=True, eq=False)
class BackwardArithmetic:
    """A spec's expression as the kernel evaluates it, and what the host prepares for that."""

    live_outs: list[Result]
    """The live-outs: those of the spec's results that follow from a dot, and so need the kernel."""
    expression: Expression
    """It gives each live-out under the mask, then each without it, then `has_large_scores`."""
    scaling: Scaling | Units
    source: Expression
    vectors: dict[Load, Id]
    """What XLA prepares after the scales, as instructions of `source`."""

    def results(self, is_masked: bool) -> dict[Result, Id]:
        count = len(self.live_outs)
        first = 0 if is_masked else count
        return dict(
            zip(self.live_outs, self.expression.results[first : first + count], strict=True)
        )

    @property
    def has_large_scores(self) -> Load | None:
        """A flag that is one for a head that must take every block as a masked one."""
        flags = (self.expression[i] for i in self.expression.results[2 * len(self.live_outs) :])
        return next((flag for flag in flags if isinstance(flag, Load)), None)


@functools.lru_cache(maxsize=256)
def arithmetic(spec: AttentionBackwardSpec) -> BackwardArithmetic:
    tiling = tiling_of(spec)
    after_dots = spec.expression.downstream(spec.expression.of_type(Dot))
    live_outs = [y for y in spec.results if y.id in after_dots]
    masked = Expression(spec.expression.instructions, tuple(y.id for y in live_outs))
    unmasked = masks.unmasked(masked, tiling.mask) if tiling.mask else masked
    scaling = Units.of(spec) if spec.is_scaled else Scaling.of(spec)
    masked, unmasked = scaling.applied(masked), scaling.applied(unmasked)
    lift = Units.PROBABILITY_SCALE if spec.is_scaled else 1
    source = recompute.shortened(masked, unmasked, tiling.keys, tiling.queries, lift)
    expression, prepared = vectors.prepared(source, tiling.keys, tiling.queries, scaling.inputs)
    return BackwardArithmetic(live_outs, expression, scaling, source, prepared)


def accumulator_of(y: Result) -> Var:
    return Var(f"acc{y.output}")


def emit(
    spec: AttentionBackwardSpec, p: AttentionParameters, sms: int
) -> tuple[Program, Arguments]:
    loop = KvLoop(spec, tiling_of(spec), p, sms, masks_all=arithmetic(spec).has_large_scores)
    return loop.program(_Emitter(spec, p, loop).one_tile()), loop.arguments


@dataclass(frozen=True)
class _Accumulator:
    """A result that grows in registers. With no `features` it has one value to a row."""

    variable: Var
    features: Side | None = None


@dataclass
class _Outgoing:
    """What one step does with the tiles that it has evaluated."""

    statements: list[Statement] = field(default_factory=list)
    mmas: list[Mma] = field(default_factory=list)
    """Those that add to an accumulator."""
    exchanged: list[Var] = field(default_factory=list)
    """The parts of the tile that goes through the exchange."""


class _Emitter:
    def __init__(self, spec: AttentionBackwardSpec, p: AttentionParameters, loop: KvLoop) -> None:
        self._spec, self._p, self._loop = spec, p, loop
        self._arithmetic = arithmetic(spec)
        self._expression = self._arithmetic.expression
        self._stores = GradientStores(spec, loop, p.piece)
        # The masked and the unmasked step share these. Whichever needs one first makes it.
        self._operands: dict[tuple[Load, Side], Operand] = {}
        self._accumulators: dict[Result, _Accumulator] = {}
        self._exchange: Exchange | None = None
        self._records, self._watched = RowRecords(loop), _watched_result(spec)

    def one_tile(self) -> Block:
        loop = self._loop
        evaluators, steps = [], {}
        for blocks in loop.ranges():
            prefix = "v" if blocks.is_masked else "u"
            evaluator = Evaluator(
                self._expression, loop.arguments, loop.tile, self._p.tile_n, prefix
            )
            evaluators.append(evaluator)
            steps[blocks] = self._step(evaluator, blocks.is_masked)

        # Both loops copy the vectors of either, so that one barrier serves all of a step's copies.
        vector_copies = dict.fromkeys(copy for x in evaluators for copy in x.vector_copies)
        streaming = (*self._copies(loop.columns), *vector_copies)
        return (
            *self._copies(loop.rows),
            *dict.fromkeys(statement for x in evaluators for statement in x.preamble),
            *(self._clear(accumulator) for accumulator in self._accumulators.values()),
            *([self._records.reset()] if self._watched else []),
            *(self._exchange.before_loop() if self._exchange else ()),
            *(blocks.loop(loop.columns, (*streaming, *step)) for blocks, step in steps.items()),
            *(self._exchange.after_loop() if self._exchange else ()),
            *(statement for y in self._accumulators for statement in self._store_accumulator(y)),
            *self._record_rows(),
        )

    def _record_rows(self) -> Block:
        if self._watched is None:
            return ()
        statements: Block = ()
        for y, accumulator in self._accumulators.items():
            if accumulator.features is not None:
                has_terms = self._records.has_nonzero if y == self._watched else None
                statements += self._records.store(accumulator.variable, has_terms)
        return statements

    def _step(self, evaluator: Evaluator, is_masked: bool) -> Block:
        results = self._arithmetic.results(is_masked)
        tiles = [self._tile_of(i) for i in results.values()]
        first_mmas = self._start_dots(evaluator, [] if is_masked else self._exponentials(tiles))
        in_bounds = self._in_bounds() if is_masked else None
        values = {i: evaluator.masked(i, in_bounds) for i in dict.fromkeys(tiles)}

        outgoing = _Outgoing()
        for y, i in results.items():
            instruction, value = self._expression[i], values[self._tile_of(i)]
            if isinstance(instruction, ChainedDot):
                self._multiply(y, instruction, value, evaluator, outgoing)
            elif isinstance(instruction, Reduction) and _sums_over(instruction, self._loop.columns):
                outgoing.statements.append(self._add_to_row_sum(y, value))
            else:
                rows, columns = self._loop.rows, self._loop.columns
                outgoing.statements += self._stores.store(y, value, rows, columns, may_skip=True)

        if self._exchange is None:
            second_mmas: Block = (*outgoing.mmas, *wait_for(outgoing.mmas))
        else:
            second_mmas = self._exchange.step(outgoing.exchanged, outgoing.mmas)
        return (
            *first_mmas,
            *evaluator.per_subtile,
            *dict.fromkeys(outgoing.statements),  # A tile that two dots read is narrowed once.
            *second_mmas,
            Let(PREVIOUS_COLUMN, COLUMN),
        )

    def _tile_of(self, result: Id) -> Id:
        """The tile that a result is, or that it reduces."""
        instruction = self._expression[result]
        return instruction.args[0] if isinstance(instruction, Reduction) else result

    def _in_bounds(self) -> Value | None:
        """Keys past the edge must be masked on either side, and queries only as columns."""
        rows = self._loop.rows.in_bounds if self._spec.keys_are_stationary else None
        return all_of(rows, self._loop.columns.in_bounds)

    def _exponentials(self, tiles: list[Id]) -> list[Id]:
        needed, pointwise = self._expression.upstream(tiles), self._expression.of_type(Pointwise)
        return [i for i, x in pointwise.items() if x.op == "fast_exp2" and i in needed]

    def _start_dots(self, evaluator: Evaluator, early: list[Id]) -> list[Mma]:
        """The MMAs of the scores and of any dP. The evaluator gets their waits and their values.

        The instructions `early` run between the two waits, under the MMAs of dP. A masked step has
        no registers for that, since it would have to hold its conditions meanwhile.
        """
        loop, dots = self._loop, {}
        for target, (i, dot) in zip(
            (_SCORES, _DP), self._expression.of_type(Dot).items(), strict=False
        ):
            lhs = loop.readdressed(self._operand(dot.lhs, loop.rows, dot.over))
            rhs = split_operands.transposed(self._operand(dot.rhs, loop.columns, dot.over))
            zeros = Zeros(evaluator.fragment)
            # Whichever side a kernel holds, its scores must be the forward kernel's to the bit.
            mirrored = self._spec.keys_are_stationary
            dots[i] = split_operands.dot(target, lhs, rhs, zeros, quote(dot.source), mirrored)

        issued = [mma for mmas in dots.values() for mma in mmas]
        pending = len(issued)
        for i, mmas in dots.items():
            pending -= len(mmas)
            evaluator.per_subtile.append(MmaWait(pending, (mmas[0].target,)))
            evaluator.bind(i, mmas[0].target)
            for exponential in early:
                evaluator.value(exponential)
        return issued

    def _multiply(
        self, y: Result, dot: ChainedDot, tile: Value, evaluator: Evaluator, outgoing: _Outgoing
    ) -> None:
        """Rounds a tile to 16 bits, and sends it to its dot."""
        loop, dtype = self._loop, self._spec.operand_type
        if len(dot.args) > 1 and y not in self._stores.scales:
            self._stores.scales[y] = evaluator.value(dot.args[1])
        name = f"{evaluator.prefix}{dot.args[0]}_narrow"
        parts = split_operands.part_variables(name, dot.tile_parts(dtype))
        outgoing.statements += split_operands.narrow(parts, tile, dtype)
        if y == self._watched:
            outgoing.statements.append(self._records.watch(tile))

        if not _sums_over(dot, loop.rows):
            self._accumulate(y, dot, parts, outgoing)
            return
        if self._exchange is None:
            values = self._operand(dot.values, loop.rows, dot.along)
            self._exchange = Exchange(y, dot, values, dtype, self._p, loop, self._stores)
        outgoing.exchanged = parts

    def _accumulate(
        self, y: Result, dot: ChainedDot, parts: list[Var], outgoing: _Outgoing
    ) -> None:
        acc, features = accumulator_of(y), along_features(dot.along)
        self._accumulators[y] = _Accumulator(acc, features)
        fragment = Fragment(self._p.tile_m, features.size)
        lhs = [Var(f"{part.name}_lhs{y.output}") for part in parts]
        for operand, part in zip(lhs, parts, strict=True):
            outgoing.statements.append(Let(operand, as_operand(part, fragment)))
        rhs = self._operand(dot.values, self._loop.columns, dot.along)
        if self._spec.arithmetic is not Arithmetic.THREE_PARTS:
            outgoing.mmas += split_operands.dot(acc, lhs, rhs, note=quote(dot.source))
            return
        # There are registers for only one such block, so each is added before the next starts.
        # The last wait keeps LLVM from putting that off.
        block = Var(f"{acc.name}_block")
        mmas = split_operands.dot(block, lhs, rhs, Zeros(fragment), quote(dot.source))
        outgoing.statements += [*mmas, *wait_for(mmas), Let(acc, acc + block), MmaWait(0, (acc,))]

    def _add_to_row_sum(self, y: Result, tile: Value) -> Let:
        total = Var(f"row_sum{y.output}")
        self._accumulators[y] = _Accumulator(total)
        return Let(total, total + row_sum(tile))

    def _clear(self, accumulator: _Accumulator) -> Let:
        if accumulator.features is None:
            zeros = column_of("0.0", Fragment(self._p.tile_m, self._p.tile_n))
        else:
            zeros = Zeros(Fragment(self._p.tile_m, accumulator.features.size))
        return Let(accumulator.variable, zeros)

    def _store_accumulator(self, y: Result) -> Block:
        accumulator = self._accumulators[y]
        if accumulator.features is None:
            return self._stores.store_rows(y, accumulator.variable)
        return self._stores.store(y, accumulator.variable, self._loop.rows, accumulator.features)

    def _operand(self, load: Load, side: Side, features: Axes) -> list[Window]:
        if (load, side) not in self._operands:
            role = "stationary" if side == self._loop.rows else "streaming"
            name, columns = f"{role}{len(self._operands)}", along_features(features)
            self._operands[load, side] = self._loop.operand(name, load, side, columns)
        return self._operands[load, side].parts

    def _copies(self, side: Side) -> Block:
        operands = (operand for (_, along), operand in self._operands.items() if along == side)
        return tuple(copy for operand in operands for copy in operand.copies)


def _watched_result(spec: AttentionBackwardSpec) -> Result | None:
    """In scaled f16, the sum over the queries whose tile tells which keys have a gradient at all.

    That is dK if there is one. A key whose P is lost has lost its dS too.
    """
    if not spec.is_scaled or not spec.keys_are_stationary:
        return None
    chained_dots, after_dp = spec.expression.of_type(ChainedDot), Units.of(spec).after_dp
    sums = (
        y for y in spec.results if y.id in chained_dots and chained_dots[y.id].over != spec.keys
    )
    return max(sums, key=lambda y: y.id in after_dp, default=None)


def _sums_over(reduction: Reduction, side: Side) -> bool:
    return not set(side.axes).isdisjoint(reduction.over)
