"""The tile program of attention's forward pass, in FlashAttention-3's order.

A CTA holds a tile of queries, and the keys and values stream past it. Each step starts this block's
`q @ k` and the previous block's `p @ v`, so that the softmax runs under the second:

    scores = q @ k[0];  p = softmax(scores)
    for j in range(1, blocks):
        start scores = q @ k[j]
        start acc += p @ v[j - 1]
        wait for scores;  next_p = softmax(scores)
        wait for acc;     p = next_p;  acc *= correction
    acc += p @ v[-1]

The blocks that need the mask come first. If all operands are split, each `p @ v` starts from zero
and the threads add it to `acc`: see `adds_by_threads`.
"""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws.dtypes import F16, F32
from xla_ws.emitters.attention import cache
from xla_ws.emitters.attention.kv_loop import COLUMN, PREVIOUS_COLUMN, STEP, BlockRange, KvLoop
from xla_ws.emitters.attention.merge import Merge
from xla_ws.emitters.attention.parameters import ForwardParameters
from xla_ws.emitters.attention.row_records import RowRecords
from xla_ws.emitters.attention.tiling import AttentionTiling, along_features, in_pieces, padded
from xla_ws.emitters.ir.program import Block, If, Let, Loop, Mma, MmaWait, Program
from xla_ws.emitters.ir.register_tiles import (
    as_operand,
    converted,
    relabelled,
    row_maximum,
    split_columns,
    subtile_of,
)
from xla_ws.emitters.ir.terms import Buffer, Fragment, Read, Value, Var, Window, Zeros, all_of, call
from xla_ws.emitters.parts import placement, pointwise, split_operands
from xla_ws.emitters.parts.arguments import SCALES, Arguments
from xla_ws.emitters.parts.epilogue import Epilogue
from xla_ws.emitters.parts.evaluator import SUBTILE, Evaluator, quote
from xla_ws.emitters.parts.placement import tiled_run
from xla_ws.emitters.parts.reductions import MINUS_INFINITY
from xla_ws.emitters.parts.scheduler import opaque
from xla_ws.emitters.parts.softmax import OnlineSoftmax, ScaledScores
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.attention import key_range, masks
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import ChainedDot, Dot, Id, Probability
from xla_ws.targets.limits import WIDEST_PAIRED_ACCUMULATOR
from xla_ws.utils.integers import ceil_div

_SCORES, ACC, _ACC_SUBTILES = Var("scores"), Var("acc"), Var("acc_subtiles")
_SCORE_UNIT, _VALUE_UNIT = Var("score_unit"), Var("value_unit")
"""The `scales` of a kernel in scaled f16."""
_HIDDEN, _HIDDEN_COLUMN = Var("hidden"), Var("hidden_column")
_ROW_SUMS = Var("row_sums")
"""The accumulator of `p @ ones`, every column of which holds the row sums."""

_NARROWEST_MMA = 8
"""The fewest columns that an MMA can have."""
_SHORT_MMA = 64
"""Up to this many features, the tensor cores have time to spare."""
F16_SCALE = 2.0**13
"""This moves probabilities that the program has in f32 towards the top of the range of f16."""


@functools.lru_cache(maxsize=256)
def tiling_of(spec: AttentionSpec) -> AttentionTiling:
    queries = tiled_run(spec.rows, [spec.dots[0].lhs.index, spec.output_indices[0]])
    outer = spec.batch + tuple(axis for axis in spec.rows if axis not in queries)
    mask = masks.find(spec.expression)
    kept = key_range.find(spec, mask) if mask else None
    return AttentionTiling(outer, queries, spec.columns, mask, parts=spec.parts, key_range=kept)


def adds_by_threads(spec: AttentionSpec) -> bool:
    """Whether the threads add up the blocks' `p @ v`, which takes registers for two outputs.

    The tensor cores truncate as they add, so a long sum of theirs drifts towards zero. That would
    cost three parts their accuracy. With two, it would give the row term of dS a bias.
    """
    return spec.arithmetic.splits_all and padded(spec.features) <= WIDEST_PAIRED_ACCUMULATOR


def emit(spec: AttentionSpec, p: ForwardParameters, sms: int) -> tuple[Program, Arguments]:
    loop = KvLoop(spec, tiling_of(spec), p, sms, starts_masked=True)
    return loop.program(_Emitter(spec, p, loop).one_tile()), loop.arguments


@dataclass(frozen=True)
class _Accumulation:
    """`acc += p @ rhs`, over the blocks of keys."""

    acc: Var
    fragment: Fragment
    lhs: list[Var]
    """The parts of the probabilities, in the layout that this MMA takes."""
    rhs: list[Window]
    by_threads: bool

    @property
    def target(self) -> Var:
        """What the MMAs write."""
        return Var(f"{self.acc.name}_block") if self.by_threads else self.acc

    @property
    def mmas(self) -> list[Mma]:
        zeros = Zeros(self.fragment) if self.by_threads else None
        return split_operands.dot(self.target, self.lhs, self.rhs, zeros)


class _Emitter:
    def __init__(self, spec: AttentionSpec, p: ForwardParameters, loop: KvLoop) -> None:
        self._spec, self._p, self._loop = spec, p, loop
        dot, dtype = spec.chained_dot, spec.operand_type
        self._parts = 1 if dot is None else dot.tile_parts(dtype)
        self._probabilities = split_operands.part_variables("probabilities", self._parts)
        self._scale = F16_SCALE if dot is not None and dot.is_wide and dtype == F16 else 1.0
        """What the probabilities are multiplied by before they are rounded to 16 bits."""
        self._lift = 1.0
        """The same, if their exponent can take it."""
        if spec.is_scaled and all(
            x.is_moderate for x in spec.expression.of_type(Probability).values()
        ):
            self._scale, self._lift = 1.0, self._scale
        sums_by_mma = spec.saves_mean or padded(spec.features) <= _SHORT_MMA
        self._sum_by_mma = spec.divisor if sums_by_mma and not adds_by_threads(spec) else None
        """The row sum that the tensor cores take as `p @ ones`, so that the threads add nothing."""

        self._records = RowRecords(loop) if spec.is_scaled and dot is not None else None
        self._watches_tile = dot is not None and dot.args[0] != spec.expression.probability
        """Whether a row of the tile can be all zeros though it has scores, as under dropout."""

        self._merge = Merge(spec, loop, p.consumers) if spec.merge else None
        self._load_queries, self._start_qk = self._first_dot()
        self._copy_values, self._accumulations = self._second_dots()

    def one_tile(self) -> Block:
        spec, loop, bounds = self._spec, self._loop, self._loop.bounds
        mask = loop.tiling.mask
        unmasked = masks.unmasked(spec.expression, mask) if mask else spec.expression
        masked = self._softmax(spec.expression, loop.columns.in_bounds, prefix="v")
        full = self._softmax(unmasked, None, prefix="u")

        start = (
            *([self._merge.start] if self._merge else []),
            *self._load_units(),
            *([self._records.reset()] if self._records else []),
            *dict.fromkeys((*masked.start, *full.start)),
            *(Let(x.acc, Zeros(x.fragment)) for x in self._accumulations),
        )
        later_masked = BlockRange(True, 1, bounds.masked_count, bounds.masked_block(STEP))
        full_blocks = BlockRange(False, bounds.full_low, self._end_of_full_blocks(), STEP)
        over_keys = (
            *self._load_queries,
            *self._first_step(masked, bounds.masked_block(0)),
            *self._steps(masked, later_masked),
            *self._steps(full, full_blocks),
            Let(PREVIOUS_COLUMN, COLUMN),
            *self._start_pv(),
            *self._wait_for_pv(),
            *self._hidden_blocks(masked),
        )
        merge = self._merge.finish() if self._merge else ()
        return (*start, *loop.unless_idle(over_keys), *self._epilogue(masked), *merge)

    def _hidden_blocks(self, visited: OnlineSoftmax) -> Block:
        """Visits the skipped blocks after all, if no score has outweighed the mask's finite fill.

        Their scores do not depend on the keys. It is for the CTA that has the first kept key.
        """
        spec, loop, p, whole = self._spec, self._loop, self._p, self._loop.shared_bounds
        if loop.key_range is None or loop.key_range.doubt is None:
            return ()
        keys = dataclasses.replace(loop.columns, start=_HIDDEN_COLUMN)
        tile = dataclasses.replace(loop.tile, columns=keys)
        evaluator = Evaluator(spec.expression, loop.arguments, tile, p.tile_n, "h", by_tma=False)
        evaluator.bind(min(spec.expression.of_type(Dot)), Zeros(evaluator.fragment))
        softmax = OnlineSoftmax(evaluator, keys.in_bounds, self._sum_by_mma)
        _, values = spec.cache
        tile = Tile(tile.outer, keys, along_features(spec.features))
        name = "values" if values.is_computed else "hidden_values"
        loading, window = cache.by_threads(name, values, loop.arguments, tile, spec.operand_type)
        first, *others = self._accumulations
        skipped = whole.high - whole.low
        block = _HIDDEN + call("gl.where({0} < {1}, 0, {2})", _HIDDEN, whole.low, skipped)
        body = (
            Let(_HIDDEN_COLUMN, block * p.tile_n),
            *loading,
            *softmax.step,
            *self._narrow(softmax),
            *(s for x in self._accumulations for s in softmax.rescale(x.acc, x.fragment)),
            *self._multiply([dataclasses.replace(first, rhs=[window]), *others]),
            *self._wait_for_pv(),
        )
        blocks = Loop(_HIDDEN, 0, ceil_div(extent(spec.columns), p.tile_n) - skipped, 1, body)

        (probability,) = spec.expression.of_type(Probability).values()
        is_low = call(f"{{0}} < {loop.key_range.doubt!r}", visited.running[probability.args[1]])
        is_low = call("gl.max({0}.to(gl.int32)) > 0", all_of(is_low, loop.rows.in_bounds) or is_low)
        is_first = call("{0} == {1}", loop.bounds.low, whole.low)
        note = "The hidden keys count only if every kept score of a row is as low as theirs."
        return (If(call("{0} & {1}", is_low, is_first), (*evaluator.preamble, blocks), note=note),)

    def _load_units(self) -> Block:
        if not self._spec.is_scaled:
            return ()
        scales = self._loop.arguments.table(SCALES, F32)
        units = (_SCORE_UNIT, _VALUE_UNIT) if self._spec.chained_dot else (_SCORE_UNIT,)
        return tuple(Let(unit, call("gl.load({0})", scales + n)) for n, unit in enumerate(units))

    def _first_step(self, softmax: OnlineSoftmax, block: Value) -> Block:
        return (
            Let(COLUMN, block * self._p.tile_n, note="The first block, which has no p @ v yet."),
            *self._start_qk,
            MmaWait(0, (_SCORES,)),
            *softmax.step,
            *self._narrow(softmax),
        )

    def _steps(self, softmax: OnlineSoftmax, blocks: BlockRange) -> Block:
        if blocks.start == blocks.stop:
            return ()
        pv_mmas = sum(len(x.mmas) for x in self._accumulations)
        body = (
            Let(PREVIOUS_COLUMN, COLUMN),
            Let(COLUMN, blocks.block * self._p.tile_n),
            *self._start_qk,
            *self._start_pv(),
            MmaWait(pv_mmas, (_SCORES,)),
            *softmax.step,
            *self._wait_for_pv(),
            *self._narrow(softmax),
            *(s for x in self._accumulations for s in softmax.rescale(x.acc, x.fragment)),
        )
        return (Loop(STEP, blocks.start, blocks.stop, 1, body, note=blocks.note),)

    def _end_of_full_blocks(self) -> Value:
        low, high = self._loop.bounds.full_low, self._loop.bounds.full_high
        if len(self._accumulations) > 1 and isinstance(high, int) and high != low:
            # If the loop were sure to run, ptxas would copy `p` for the MMAs after it.
            return opaque(high)
        return high

    def _first_dot(self) -> tuple[Block, Block]:
        """The statements that load the queries, and those that start `q @ k` for one block."""
        spec, p, loop = self._spec, self._p, self._loop
        (dot,) = spec.dots
        scores = Fragment(p.tile_m, p.tile_n)
        load: Block = ()
        copies: Block = ()
        mmas: list[Mma] = []
        for n, features in enumerate(in_pieces(spec.contracted)):
            queries = loop.operand(f"queries{n or ''}", dot.lhs, loop.rows, features)
            keys = loop.operand(f"keys{n or ''}", dot.rhs, loop.columns, features)
            load, copies = load + queries.copies, copies + keys.copies
            lhs: list[Window] | list[Var] = loop.readdressed(queries.parts)
            if p.resident:
                lhs = resident = [Var(f"resident_{part.buffer.name}") for part in queries.parts]
                fragment = Fragment(p.tile_m, features.size)
                for variable, part in zip(resident, queries.parts, strict=True):
                    load += (Let(variable, as_operand(Read(part, fragment), scores)),)
            rhs, zeros = split_operands.transposed(keys.parts), None if mmas else Zeros(scores)
            mmas += split_operands.dot(_SCORES, lhs, rhs, zeros, quote(dot.source))
        return load, (*copies, *mmas)

    def _second_dots(self) -> tuple[Block, list[_Accumulation]]:
        """The copies of the previous block's values, and any `p @ v` and `p @ ones`."""
        spec, p = self._spec, self._p
        copies: Block = ()
        accumulations = []
        if spec.chained_dot is not None:
            keys = dataclasses.replace(self._loop.columns, start=PREVIOUS_COLUMN)
            features = along_features(spec.features)
            values = self._loop.operand("values", spec.chained_dot.values, keys, features)
            copies = values.copies
            accumulations.append(self._accumulation(ACC, padded(spec.features), values.parts))
        if self._sum_by_mma is not None:
            ones = Buffer("ones", spec.operand_type, (_NARROWEST_MMA, p.tile_n), fill=1.0)
            accumulations.append(self._accumulation(_ROW_SUMS, _NARROWEST_MMA, [ones.whole.T]))
        return copies, accumulations

    def _accumulation(self, acc: Var, columns: int, rhs: list[Window]) -> _Accumulation:
        lhs = split_operands.part_variables(f"{acc.name}_lhs", self._parts)
        fragment = Fragment(self._p.tile_m, columns)
        return _Accumulation(acc, fragment, lhs, rhs, adds_by_threads(self._spec))

    def _start_pv(self) -> Block:
        return (*self._copy_values, *self._multiply(self._accumulations))

    def _multiply(self, accumulations: list[_Accumulation]) -> Block:
        operands = (
            Let(lhs, as_operand(part, x.fragment))
            for x in accumulations
            for lhs, part in zip(x.lhs, self._probabilities, strict=True)
        )
        return (*operands, *(mma for x in accumulations for mma in x.mmas))

    def _wait_for_pv(self) -> Block:
        if not self._accumulations:
            return ()
        accumulators = (x.target for x in self._accumulations)
        operands = (part for x in self._accumulations for part in x.lhs)
        additions = (Let(x.acc, x.acc + x.target) for x in self._accumulations if x.by_threads)
        return (MmaWait(0, (*accumulators, *operands)), *additions)

    def _softmax(
        self, expression: Expression, in_bounds: Value | None, prefix: str
    ) -> OnlineSoftmax:
        loop = self._loop
        evaluator = Evaluator(expression, loop.arguments, loop.tile, self._p.tile_n, prefix)
        dot, is_scaled = min(expression.of_type(Dot)), self._spec.is_scaled
        evaluator.bind(dot, _SCORES * _SCORE_UNIT if is_scaled else _SCORES)
        scaled = ScaledScores(dot, _SCORES, _SCORE_UNIT, self._lift) if is_scaled else None
        return OnlineSoftmax(evaluator, in_bounds, self._sum_by_mma, scaled)

    def _narrow(self, softmax: OnlineSoftmax) -> Block:
        """Rounds the probabilities to 16 bits for the next step's `p @ v`."""
        if softmax.chained_tile is None:
            return ()
        scaled = _scaled(softmax.chained_tile, self._scale)
        narrow = split_operands.narrow(self._probabilities, scaled, self._spec.operand_type)
        if self._records and self._watches_tile:
            return *narrow, self._records.watch(softmax.chained_tile)
        return narrow

    def _record_rows(self, softmax: OnlineSoftmax) -> Block:
        if self._records is None:
            return ()
        if self._watches_tile:
            return self._records.store(ACC, self._records.has_nonzero)
        (probability,) = self._spec.expression.of_type(Probability).values()
        has_scores = call(f"{{0}} != {MINUS_INFINITY}", softmax.running[probability.args[1]])
        return self._records.store(ACC, has_scores)

    def _epilogue(self, softmax: OnlineSoftmax) -> Block:
        spec, loop = self._spec, self._loop
        tile = dataclasses.replace(loop.tile, columns=along_features(spec.features))
        epilogue = Epilogue(spec.expression, loop.arguments, tile, self._p.piece)
        self._bind_totals(epilogue, softmax)

        matrices = spec.expression.downstream(spec.expression.of_type(ChainedDot))
        for y in spec.results:
            if self._merge:
                epilogue.put(y, self._merge.partials[y.output], is_matrix=y.id in matrices)
            elif y.id in matrices:
                placed = placement.of_output(y.index, y.dtype, loop.rows.axes, spec.features)
                epilogue.store(y, placed)
            else:
                epilogue.store_rows(y)
        split = Let(_ACC_SUBTILES, split_columns(ACC, epilogue.subtiles))
        stores = epilogue.run(range(epilogue.subtiles))
        return (*epilogue.preamble, split, *stores, *self._record_rows(softmax))

    def _bind_totals(self, epilogue: Epilogue, softmax: OnlineSoftmax) -> None:
        """Gives each reduction the value that it has if the row max's probability is one."""
        fragment = epilogue.fragment

        def normalized(i: Id, total: Value, by_mma: bool) -> Value:
            probability = softmax.probability_of_max(i)
            if probability is None:
                return total
            probability = relabelled(probability, fragment)
            if by_mma and self._parts == 1:
                # A one-hot row must give its value exactly, however its probability was rounded.
                probability = pointwise.rounded(probability, self._spec.operand_type)
            return call("{0} * (1.0 / {1})", total, probability)

        for i, running in softmax.running.items():
            total = relabelled(running, fragment)
            epilogue.bind(i, normalized(i, total, by_mma=False), varies=False)
        if (row_sum := self._sum_by_mma) is not None:
            total = _scaled(converted(row_maximum(_ROW_SUMS), fragment), 1 / self._scale)
            epilogue.bind(row_sum, normalized(row_sum, total, by_mma=True), varies=False)
        for i in self._spec.expression.of_type(ChainedDot):
            total = _scaled(subtile_of(_ACC_SUBTILES, SUBTILE, fragment), 1 / self._scale)
            total = normalized(i, total, by_mma=True)
            epilogue.bind(i, total * _VALUE_UNIT if self._spec.is_scaled else total)


def _scaled(value: Value, scale: float) -> Value:
    return value if scale == 1 else call(f"{{0}} * {scale!r}", value)
