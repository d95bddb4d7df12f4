"""A tile's share of a variance: the moments of each of its rows about a pivot.

The pivot is the mean of the first subtile, and so is never far from the others in relation to their
spread. The deviations from it keep their digits, however large the mean is. The host moves each
tile's moments to the mean of the whole.
"""

from typing import NamedTuple

from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.register_tiles import column_of, row_sum
from xla_ws.emitters.ir.terms import Value, Var, call
from xla_ws.emitters.parts.evaluator import Evaluator
from xla_ws.fusion.ir.indexing import Axis, extent
from xla_ws.fusion.ir.instructions import Id


class Moments[T](NamedTuple):
    pivot: T
    first: T
    """The sum of the deviations from the pivot."""
    second: T
    """The sum of their squares."""


MOMENTS = Axis("moments", 1, len(Moments._fields))


def variables(i: Id) -> Moments[Var]:
    return Moments(*(Var(f"{name}{i}") for name in ("pivot", "first_moment", "second_moment")))


def reset(i: Id, evaluator: Evaluator) -> Block:
    return tuple(Let(x, column_of("0.0", evaluator.fragment)) for x in variables(i))


def update(i: Id, terms: Value, evaluator: Evaluator, in_bounds: Value | None) -> Block:
    """Has a subtile join them. Its `terms` are zero where they are not `in_bounds`."""
    columns, (pivot, first, second) = evaluator.tile.columns, variables(i)
    count: Value = evaluator.fragment.columns
    deviations, difference = Var(f"deviations{i}"), terms - pivot
    if in_bounds is not None:
        count = call("gl.minimum({0}, {1})", extent(columns.axes) - columns.start, count)
        difference = call("gl.where({0}, {1}, 0.0)", in_bounds, difference)
    is_first = call("{0} == {1}", evaluator.first_column, columns.start)
    mean = row_sum(terms) * call("1.0 / {0}", count)
    return (
        Let(pivot, call("gl.where({0}, {1}, {2})", is_first, mean, pivot)),
        Let(deviations, difference),
        Let(first, first + row_sum(deviations)),
        Let(second, second + row_sum(deviations * deviations)),
    )
