"""The tile program of attention: a block keeps a tile of queries, and the keys stream past it.

Each step issues this block's `q @ k` and the last block's `p @ v`, so that the softmax can run
under the second. Blocks of keys that need the mask come first.
"""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws.emitters import placement
from xla_ws.emitters.arguments import Arguments
from xla_ws.emitters.epilogue import Epilogue
from xla_ws.emitters.evaluator import PIECE, Evaluator, quote
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.placement import tiled_run
from xla_ws.emitters.pointwise import packed
from xla_ws.emitters.program import Block, Let, Loop, Mma, MmaWait, Program
from xla_ws.emitters.registers import (
    as_operand,
    converted,
    piece_of,
    relabelled,
    row_maximum,
    split_columns,
)
from xla_ws.emitters.softmax import Softmax
from xla_ws.emitters.sweep import COLUMN, STEP, Layout, Sweep, along_features, padded
from xla_ws.emitters.terms import Buffer, Fragment, Read, Value, Var, Window, Zeros
from xla_ws.fusion import masks
from xla_ws.fusion.attention import Attention
from xla_ws.fusion.expression import Contraction, Expression, Product

_LAST_KEY = Var("last_column")
_SCORES, _NARROW, _ACC, _TOTAL = map(Var, ("scores", "narrow", "acc", "total"))
_NARROWEST = 8
"""Columns of an MMA."""
_SHORT_MMA = 64
"""Up to this many features, the tensor cores have time to spare."""


@dataclass(frozen=True)
class _WeightedSum:
    """`acc += weights @ values`, over the blocks of keys."""

    acc: Var
    values: Window
    fragment: Fragment

    @property
    def weights(self) -> Var:
        """In the layout that this MMA takes."""
        return Var(f"{self.acc.name}_weights")


@functools.lru_cache(maxsize=256)
def layout(work: Attention) -> Layout:
    m = tiled_run(work.rows, [work.products[0].lhs.index, work.output_indices[0]])
    outer = work.batch + tuple(axis for axis in work.rows if axis not in m)
    return Layout(outer, m, work.columns, masks.find(work.expression), parts=work.parts)


def emit(
    work: Attention, p: BlockLevelParameters, multiprocessors: int
) -> tuple[Program, Arguments]:
    plan, arguments, (product,) = layout(work), Arguments(), work.products
    sweep = Sweep(work, plan, p, arguments, multiprocessors, starts_masked=True)
    rows, keys, outer = sweep.rows, sweep.columns, sweep.outer

    copy_q, q = sweep.operand("queries", product.lhs, rows, work.contracted)
    copy_k, k = sweep.operand("keys", product.rhs, keys, work.contracted)
    tile, wide = Fragment(p.tile_m, p.tile_n), Fragment(p.tile_m, padded(work.features))
    lhs: Window | Var = q
    load_q: Block = (copy_q,)
    if p.resident:
        lhs = Var("held_queries")
        load_q += (
            Let(lhs, as_operand(Read(q, Fragment(p.tile_m, padded(work.contracted))), tile)),
        )
    first_dot = copy_k, Mma(_SCORES, lhs, k.T, Zeros(tile), False, note=quote(product.source))
    # The weights times a column of ones are their sum, for which the threads then add nothing.
    divisor = work.divisor if work.saves_mean or wide.columns <= _SHORT_MMA else None
    second_dot: Block = ()
    sums: list[_WeightedSum] = []
    if work.contraction:
        last_keys = dataclasses.replace(keys, start=_LAST_KEY)
        copy_v, v = sweep.operand("values", work.contraction.values, last_keys, work.features)
        second_dot += (copy_v,)
        sums.append(_WeightedSum(_ACC, v, wide))
    if divisor is not None:
        ones = Buffer("ones", work.operand_type, (_NARROWEST, p.tile_n), fill=1.0)
        sums.append(_WeightedSum(_TOTAL, ones.whole.T, Fragment(p.tile_m, _NARROWEST)))
    second_dot += (
        *(Let(x.weights, as_operand(_NARROW, x.fragment)) for x in sums),
        *(Mma(x.acc, x.weights, x.values, x.acc) for x in sums),
    )
    in_flight = *(x.acc for x in sums), *(x.weights for x in sums)
    second_wait: Block = (MmaWait(0, in_flight),) if sums else ()

    unmasked = masks.unmasked(work.expression, plan.mask) if plan.mask else work.expression

    def folds(expression: Expression, inside: Value | None, prefix: str) -> Softmax:
        evaluator = Evaluator(expression, arguments, outer, rows, keys, p.tile_n, prefix)
        evaluator.bind(min(expression.of_type(Product)), _SCORES)
        return Softmax(expression, evaluator, inside, divisor)

    partial, full = folds(work.expression, keys.inside, "v"), folds(unmasked, None, "u")

    def pack(softmax: Softmax) -> Block:
        if not work.contraction:
            return ()
        return (Let(_NARROW, packed(softmax.weights, work.operand_type)),)

    def steps(softmax: Softmax, start: Value, stop: Value, key_block: Value) -> Block:
        body = (
            Let(_LAST_KEY, COLUMN),
            Let(COLUMN, key_block * p.tile_n),
            *first_dot,
            *second_dot,
            MmaWait(len(sums), (_SCORES,)),
            *softmax.step,
            *second_wait,
            *pack(softmax),
            *(s for x in sums for s in softmax.rescale(x.acc, x.fragment)),
        )
        return (Loop(STEP, start, stop, 1, body),) if start != stop else ()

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
        *steps(full, *sweep.full, STEP),
        Let(_LAST_KEY, COLUMN),
        *second_dot,
        *second_wait,
    )
    finish = _finish(work, p, arguments, sweep, partial, divisor)
    return sweep.program((*start, *sweep.unless_idle(keys_pass), *finish)), arguments


def _finish(
    work: Attention,
    p: BlockLevelParameters,
    arguments: Arguments,
    sweep: Sweep,
    softmax: Softmax,
    divisor: int | None,
) -> Block:
    features = along_features(work.features)
    epilogue = Epilogue(work.expression, arguments, sweep.outer, sweep.rows, features, p.piece)
    for number, running in softmax.running.items():
        epilogue.bind(number, relabelled(running, epilogue.fragment), varies=False)
    if divisor is not None:
        total = converted(row_maximum(_TOTAL), epilogue.fragment)
        epilogue.bind(divisor, total, varies=False)
    pieces, contractions = Var("acc_pieces"), work.expression.of_type(Contraction)
    for number in contractions:
        epilogue.bind(number, piece_of(pieces, PIECE, epilogue.fragment))

    matrices = work.expression.downstream(contractions)
    for y in work.results:
        if y.step in matrices:
            epilogue.store(y, placement.of_output(y.index, y.dtype, sweep.rows.axes, work.features))
        else:
            epilogue.store_rows(y)
    split = Let(pieces, split_columns(_ACC, epilogue.pieces))
    return (*epilogue.preamble, split, *epilogue.run(range(epilogue.pieces)))
