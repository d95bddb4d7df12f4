"""Each rule of the IR, and the message for breaking it."""

import re

import pytest

from tests.fusion.ir.programs import FEATURES, KEYS, QUERIES
from xla_ws.dtypes import BF16, BOOL, F32, I32
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axis, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Constant,
    Id,
    Load,
    Max,
    Pointwise,
    Probability,
    Stack,
    Sum,
)
from xla_ws.fusion.ir.verify import MalformedExpression, verify
from xla_ws.pointwise import OPS

LOADS = [Load(n, row_major((QUERIES, KEYS)), x) for n, x in enumerate((F32, BF16, I32, BOOL))]
X, HALF, COUNT, MASK, ROW, LAST = map(Id, range(6))
VALUES = Load(4, row_major((KEYS, FEATURES)), BF16)
PAIR = Axis("part", 1, 2)
LESS = (("relation", "<"),)


def ending_in(instruction, results=(LAST,)):
    return Expression((*LOADS, Max((X,), F32, (KEYS,)), instruction), results)


WELL_FORMED = {
    "mixed widths": Pointwise("add", (X, HALF), F32),
    "conversion": Pointwise("convert", (MASK,), F32),
    "comparison": Pointwise("compare", (COUNT, COUNT), BOOL, LESS),
    "select": Pointwise("select", (MASK, X, ROW), F32),
    "sum of a row's value": Sum((ROW,), F32, (KEYS,)),
    "corrected sum": Sum((X, ROW), F32, (KEYS,)),
    "probability": Probability((X, ROW), F32),
    "chained dot": ChainedDot((X,), F32, (KEYS,), values=VALUES, along=(FEATURES,)),
    "stack": Stack((X, HALF), F32, PAIR),
}
MALFORMED = {
    "uses %5, which does not come before it": Pointwise("negate", (LAST,), F32),
    "uses %-1": Pointwise("negate", (Id(-1),), F32),
    "argument 0, which is not an `Id`": Pointwise("negate", (0,), F32),
    "names no row": Pointwise("softplus", (X,), F32),
    "arguments: 1, and not 2": Pointwise("add", (X,), F32),
    "arguments: 2, and not 1": Max((X, X), F32, (KEYS,)),
    "arguments: 1, and not 2 or 3": Probability((X,), F32),
    "arguments: 3, and not 2": Stack((X, X, X), F32, PAIR),
    "mixes float and integer operands": Pointwise("add", (X, COUNT), F32),
    "not defined for integer operands": Pointwise("tanh", (COUNT,), I32),
    "result that is float": Pointwise("negate", (X,), I32),
    "result that is boolean": Pointwise("compare", (X, X), F32, LESS),
    "needs a `relation`": Pointwise("compare", (X, X), BOOL),
    "condition in f32": Pointwise("select", (X, X, X), F32),
    "no literal of its type": Constant("0.5", I32),
    "must give a float": Probability((X, ROW), I32),
    "argument that is not float": Stack((X, MASK), F32, PAIR),
    "reduces an axis twice": Sum((X,), F32, (KEYS, KEYS)),
    "may reduce none": Probability((X, ROW), F32, (KEYS,)),
    "correction that varies": Sum((X, X), F32, (KEYS,)),
    "its tile already has": ChainedDot((X,), F32, (KEYS,), values=VALUES, along=(QUERIES,)),
    "an argument already has": Stack((X,) * QUERIES.size, F32, QUERIES),
}


@pytest.mark.parametrize("name", WELL_FORMED)
def test_well_formed(name):
    verify(ending_in(WELL_FORMED[name]))


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed(message):
    with pytest.raises(MalformedExpression, match=rf"^%5 = .*{re.escape(message)}"):
        verify(ending_in(MALFORMED[message]))


@pytest.mark.parametrize("result", [Id(6), Id(-1), 0])
def test_a_result_must_be_an_instruction(result):
    with pytest.raises(MalformedExpression, match=r"^the result"):
        verify(ending_in(Constant("1", I32), (result,)))


def test_what_no_result_needs_may_have_any_types_but_not_any_arguments():
    verify(ending_in(Pointwise("add", (X, COUNT), F32), (ROW,)))
    with pytest.raises(MalformedExpression):
        verify(ending_in(Pointwise("negate", (LAST,), F32), (ROW,)))


def test_the_message_lists_the_expression():
    with pytest.raises(MalformedExpression) as caught:
        verify(ending_in(Pointwise("add", (ROW, COUNT), F32)))
    first, *_, row_max, last, results = str(caught.value).splitlines()
    assert first == "%5 = add(%4, %2): f32 mixes float and integer operands"
    assert (row_max, last, results) == ("%4 = Max(%0): f32", "%5 = add(%4, %2): f32", "return %5")


def test_arities_come_from_the_templates():
    arities = {"square": 1, "popcnt": 1, "compare": 2, "atan2": 2, "and": 2, "clamp": 3}
    assert {op: OPS[op].arity for op in arities} == arities
    assert all(op.arity in (1, 2, 3) for op in OPS.values())
