"""Scalar statements that find the blocks of keys to visit, from the ends of a `KeyRange`."""

import functools
from collections.abc import Iterable

from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Value, Var, all_of, call
from xla_ws.emitters.parts.evaluator import Evaluator
from xla_ws.fusion.attention.key_range import LARGEST_TERM, Affine, KeyRange
from xla_ws.fusion.ir.indexing import extent
from xla_ws.utils.integers import ceil_div

_START, _STOP, _IS_RANGE = Var("first_key"), Var("end_of_keys"), Var("is_range")


def finding(
    kept: KeyRange, evaluator: Evaluator, low: Var, full_low: Var, full_high: Var, high: Var
) -> Block:
    """If the range is empty or its arithmetic may overflow, all blocks are visited and masked."""
    keys, size = extent(evaluator.tile.columns.axes), evaluator.tile.columns.size

    def value(limit: Affine) -> Value:
        terms = (call("{0}.to(gl.int32)", evaluator.value(i)) * sign for i, sign in limit.terms)
        return sum(terms, limit.offset)

    def extremum(name: str, first: int, limits: Iterable[Affine]) -> Value:
        combine = functools.partial(call, f"gl.{name}({{0}}, {{1}})")
        start: Value = call("gl.to_tensor({0})", first)
        return functools.reduce(combine, map(value, limits), start)

    terms = dict.fromkeys(i for limit in (*kept.starts, *kept.stops) for i, _ in limit.terms)
    are_small = (
        call("({0} > -{1}) & ({0} < {1})", evaluator.value(i), LARGEST_TERM) for i in terms
    )
    others = (call("{0}" if keeps else "~{0}", evaluator.value(i)) for i, keeps in kept.others)
    is_range = all_of(call("{0} < {1}", _START, _STOP), *are_small, *others)
    assert is_range is not None
    start, stop = extremum("maximum", 0, kept.starts), extremum("minimum", keys, kept.stops)

    def if_range(bound: Value, otherwise: int) -> Value:
        return call("gl.where({0}, {1}, {2})", _IS_RANGE, bound, otherwise)

    first_full = (_START + (size - 1)) // size
    # A tile starts with a masked block.
    last_full = call("gl.minimum({0}, {1})", _STOP // size, full_low + high - low - 1)
    return (
        *evaluator.preamble,
        Let(_START, start, note="The keys that the mask keeps."),
        Let(_STOP, stop),
        Let(_IS_RANGE, is_range),
        Let(low, if_range(_START // size, 0)),
        Let(high, if_range((_STOP + (size - 1)) // size, ceil_div(keys, size))),
        Let(full_low, if_range(first_full, 0)),
        Let(full_high, if_range(call("gl.maximum({0}, {1})", last_full, full_low), 0)),
    )
