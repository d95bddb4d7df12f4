"""The tile program of attention: a block keeps a tile of queries, and the keys stream past it.

Each step issues this block's `q @ k` and the last block's `p @ v`, so that the softmax can run
under the second. Blocks of keys that need the mask come first.
"""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws.dtypes import F16
from xla_ws.emitters.attention import split_operands
from xla_ws.emitters.attention.kv_loop import (
    COLUMN,
    STEP,
    AttentionTiling,
    Sweep,
    along_features,
    padded,
)
from xla_ws.emitters.hopper.register_tiles import (
    as_operand,
    converted,
    piece_of,
    relabelled,
    row_maximum,
    split_columns,
)
from xla_ws.emitters.ir.program import Block, Let, Loop, MmaWait, Program
from xla_ws.emitters.ir.terms import Buffer, Fragment, Read, Value, Var, Window, Zeros, call
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.parts import placement, pointwise
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.epilogue import Epilogue
from xla_ws.emitters.parts.evaluator import PIECE, Evaluator, quote
from xla_ws.emitters.parts.placement import tiled_run
from xla_ws.emitters.parts.scheduler import opaque
from xla_ws.emitters.parts.softmax import Softmax
from xla_ws.fusion.attention import masks
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
)

_LAST_KEY = Var("last_column")
_SCORES, _ACC, _TOTAL = map(Var, ("scores", "acc", "total"))
_NARROWEST = 8
"""Columns of an MMA."""
_SHORT_MMA = 64
"""Up to this many features, the tensor cores have time to spare."""
_F16_SCALE = 2.0**13
"""Moves probabilities that the program has in f32 towards the top of the range of f16."""


@dataclass(frozen=True)
class _WeightedSum:
    """`acc += weights @ values`, over the blocks of keys."""

    acc: Var
    values: list[Window]
    fragment: Fragment
    is_split: bool

    @property
    def weights(self) -> list[Var]:
        """Their parts, in the layout that this MMA takes."""
        return list(map(Var, split_operands.part_names(f"{self.acc.name}_weights", self.is_split)))


@functools.lru_cache(maxsize=256)
def layout(spec: AttentionSpec) -> AttentionTiling:
    m = tiled_run(spec.rows, [spec.dots[0].lhs.index, spec.output_indices[0]])
    outer = spec.batch + tuple(axis for axis in spec.rows if axis not in m)
    return AttentionTiling(outer, m, spec.columns, masks.find(spec.expression), parts=spec.parts)


def emit(spec: AttentionSpec, p: BlockLevelParameters, sms: int) -> tuple[Program, Arguments]:
    plan, arguments, (product,) = layout(spec), Arguments(), spec.dots
    sweep = Sweep(spec, plan, p, arguments, sms, starts_masked=True)
    rows, keys, outer = sweep.rows, sweep.columns, sweep.outer

    load_q, q = sweep.operand("queries", product.lhs, rows, spec.contracted)
    copy_k, k = sweep.operand("keys", product.rhs, keys, spec.contracted)
    tile, output = Fragment(p.tile_m, p.tile_n), Fragment(p.tile_m, padded(spec.features))
    lhs: list[Window] | list[Var] = q
    if p.resident:
        lhs = held = [Var(f"held_{part.buffer.name}") for part in q]
        queries = Fragment(p.tile_m, padded(spec.contracted))
        load_q += tuple(
            Let(x, as_operand(Read(part, queries), tile)) for x, part in zip(held, q, strict=True)
        )
    scores = split_operands.dot(
        _SCORES, lhs, split_operands.transposed(k), Zeros(tile), quote(product.source)
    )
    first_dot = *copy_k, *scores
    # The weights times a column of ones are their sum, for which the threads then add nothing.
    divisor = spec.divisor if spec.saves_mean or output.columns <= _SHORT_MMA else None
    second_dot: Block = ()
    sums: list[_WeightedSum] = []
    is_split = spec.chained_dot is not None and split_operands.splits_tile(
        spec.chained_dot, spec.operand_type
    )
    narrow = list(map(Var, split_operands.part_names("narrow", is_split)))
    if spec.chained_dot:
        last_keys = dataclasses.replace(keys, start=_LAST_KEY)
        copy_v, v = sweep.operand("values", spec.chained_dot.values, last_keys, spec.features)
        second_dot += copy_v
        sums.append(_WeightedSum(_ACC, v, output, is_split))
    if divisor is not None:
        ones = Buffer("ones", spec.operand_type, (_NARROWEST, p.tile_n), fill=1.0)
        sums.append(_WeightedSum(_TOTAL, [ones.whole.T], Fragment(p.tile_m, _NARROWEST), is_split))
    for x in sums:
        parts = zip(x.weights, narrow, strict=True)
        second_dot += tuple(Let(operand, as_operand(part, x.fragment)) for operand, part in parts)
    second_mmas = [mma for x in sums for mma in split_operands.dot(x.acc, x.weights, x.values)]
    second_dot += tuple(second_mmas)
    in_flight = *(x.acc for x in sums), *(part for x in sums for part in x.weights)
    second_wait: Block = (MmaWait(0, in_flight),) if sums else ()

    unmasked = masks.unmasked(spec.expression, plan.mask) if plan.mask else spec.expression

    def folds(expression: Expression, inside: Value | None, prefix: str) -> Softmax:
        evaluator = Evaluator(expression, arguments, outer, rows, keys, p.tile_n, prefix)
        evaluator.bind(min(expression.of_type(Dot)), _SCORES)
        return Softmax(expression, evaluator, inside, divisor)

    partial, full = folds(spec.expression, keys.inside, "v"), folds(unmasked, None, "u")

    def pack(softmax: Softmax) -> Block:
        if not spec.chained_dot:
            return ()
        return split_operands.narrow(
            narrow, _scaled(softmax.weights, _scale(spec)), spec.operand_type
        )

    def steps(softmax: Softmax, start: Value, stop: Value, key_block: Value) -> Block:
        body = (
            Let(_LAST_KEY, COLUMN),
            Let(COLUMN, key_block * p.tile_n),
            *first_dot,
            *second_dot,
            MmaWait(len(second_mmas), (_SCORES,)),
            *softmax.step,
            *second_wait,
            *pack(softmax),
            *(s for x in sums for s in softmax.rescale(x.acc, x.fragment)),
        )
        return (Loop(STEP, start, stop, 1, body),) if start != stop else ()

    full_low, full_high = sweep.full
    if len(sums) > 1 and isinstance(full_high, int) and full_high != full_low:
        # In a loop that is sure to run, ptxas would copy the weights for the MMAs after it.
        full_high = opaque(full_high)
    zeros = (Let(x.acc, Zeros(x.fragment)) for x in sums)
    start = *dict.fromkeys((*partial.start, *full.start)), *zeros
    keys_pass = (
        *load_q,
        Let(COLUMN, sweep.masked_block(0) * p.tile_n),
        *first_dot,
        MmaWait(0, (_SCORES,)),
        *partial.step,
        *pack(partial),
        *steps(partial, 1, sweep.masked, sweep.masked_block(STEP)),
        *steps(full, full_low, full_high, STEP),
        Let(_LAST_KEY, COLUMN),
        *second_dot,
        *second_wait,
    )
    finish = _finish(spec, p, arguments, sweep, partial, divisor)
    return sweep.program((*start, *sweep.unless_idle(keys_pass), *finish)), arguments


def _scale(spec: AttentionSpec) -> float:
    """What the probabilities are multiplied by before they are rounded."""
    is_wide = spec.chained_dot is not None and spec.chained_dot.is_wide
    return _F16_SCALE if is_wide and spec.operand_type == F16 else 1.0


def _scaled(value: Value, scale: float) -> Value:
    return value if scale == 1 else call(f"{{0}} * {scale!r}", value)


def _finish(
    spec: AttentionSpec,
    p: BlockLevelParameters,
    arguments: Arguments,
    sweep: Sweep,
    softmax: Softmax,
    divisor: int | None,
) -> Block:
    features = along_features(spec.features)
    epilogue = Epilogue(spec.expression, arguments, sweep.outer, sweep.rows, features, p.piece)

    def normalized(number: int, total: Value, is_rounded: bool = False) -> Value:
        """A sum as it is when the row's maximum has a weight of one."""
        if (weight := softmax.greatest_weight(number)) is None:
            return total
        weight = relabelled(weight, epilogue.fragment)
        weight = pointwise.rounded(weight, spec.operand_type) if is_rounded else weight
        return call("{0} * (1.0 / {1})", total, weight)

    # A row that is one-hot must give its value exactly, whatever its weight was rounded to.
    rounds = spec.chained_dot and not split_operands.splits_tile(
        spec.chained_dot, spec.operand_type
    )
    for number, running in softmax.running.items():
        total = normalized(number, relabelled(running, epilogue.fragment))
        epilogue.bind(number, total, varies=False)
    if divisor is not None:
        total = converted(row_maximum(_TOTAL), epilogue.fragment)
        total = normalized(divisor, _scaled(total, 1 / _scale(spec)), bool(rounds))
        epilogue.bind(divisor, total, varies=False)
    pieces, contractions = Var("acc_pieces"), spec.expression.of_type(ChainedDot)
    for number in contractions:
        total = _scaled(piece_of(pieces, PIECE, epilogue.fragment), 1 / _scale(spec))
        epilogue.bind(number, normalized(number, total, bool(rounds)))

    matrices = spec.expression.downstream(contractions)
    for y in spec.results:
        if y.id in matrices:
            epilogue.store(y, placement.of_output(y.index, y.dtype, sweep.rows.axes, spec.features))
        else:
            epilogue.store_rows(y)
    split = Let(pieces, split_columns(_ACC, epilogue.pieces))
    return (*epilogue.preamble, split, *epilogue.run(range(epilogue.pieces)))
