"""Reads a select between a value and a constant as a mask."""

from collections.abc import Iterator
from typing import NamedTuple

from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Constant, Id, Pointwise


class Predicate(NamedTuple):
    """An element is kept where `condition == keeps`."""

    condition: Id
    keeps: bool


class MaskedValue(NamedTuple):
    """The value `kept` where `condition == keeps`, and `fill` elsewhere."""

    condition: Id
    keeps: bool
    kept: Id
    fill: Constant

    @property
    def predicate(self) -> Predicate:
        return Predicate(self.condition, self.keeps)


def as_masked(expression: Expression, i: Id) -> Iterator[MaskedValue]:
    """Each way to read an instruction as a `MaskedValue`. A select of two constants has two."""
    select = expression[i]
    if isinstance(select, Pointwise) and select.op == "select":
        condition, if_true, if_false = select.args
        for keeps, kept, other in ((True, if_true, if_false), (False, if_false, if_true)):
            if isinstance(fill := expression[other], Constant):
                yield MaskedValue(condition, keeps, kept, fill)
