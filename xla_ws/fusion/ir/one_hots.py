"""Finds terms that are zero in all columns but one, such as a logit that its label picks."""

from typing import NamedTuple

from xla_ws.dtypes import I32
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.ir.instructions import Id, Iota, Pointwise
from xla_ws.fusion.ir.selects import as_masked

_ZERO_FOR_ZERO = "convert", "negate", "as_written"


class OneHot(NamedTuple):
    """A term is zero unless `position == label`."""

    position: Id
    """It grows by one from each column to the next."""
    label: Id
    """It is the same in all columns."""


def find(expression: Expression, term: Id, columns: Axes) -> OneHot | None:
    x = expression[term]
    if isinstance(x, Pointwise) and x.op in _ZERO_FOR_ZERO:
        return find(expression, x.args[0], columns)
    for masked in as_masked(expression, term):
        test = expression[masked.condition]
        relation = ("relation", "==" if masked.keeps else "!=")
        if masked.fill.value != 0 or not isinstance(test, Pointwise):
            continue
        if test.op != "compare" or relation not in test.attributes:
            continue
        for position, label in (test.args, test.args[::-1]):
            is_per_row = expression.axes[label].isdisjoint(columns)
            if is_per_row and _counts(expression, position, columns):
                return OneHot(position, label)
    return None


def _counts(expression: Expression, i: Id, columns: Axes) -> bool:
    """Whether it is the column's number, plus something that is the same in all columns."""
    x = expression[i]
    if x.dtype != I32:
        return False
    if isinstance(x, Iota):
        return all(x.index.stride(axis) == stride for axis, stride in row_major(columns).terms)
    if not isinstance(x, Pointwise) or x.op not in ("add", "subtract", "convert"):
        return False
    varying = [arg for arg in x.args if not expression.axes[arg].isdisjoint(columns)]
    if len(varying) != 1 or (x.op == "subtract" and varying[0] != x.args[0]):
        return False
    return _counts(expression, varying[0], columns)
