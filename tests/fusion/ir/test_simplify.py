"""Simplifying keeps each value, and leaves alone what must be rounded as written."""

import numpy as np
import pytest

from tests.fusion.ir.programs import KEYS, Program, ops
from xla_ws.dtypes import BF16, F32, I32
from xla_ws.fusion.ir.instructions import Constant
from xla_ws.fusion.ir.simplify import simplified

EDGES = [-np.inf, -3.0, 0.0, 0.7, np.inf, np.nan]


def simplify(build):
    """Simplifies `build(p, x)`, and checks it for an `x` that holds infinities and NaN."""
    p = Program()
    before = p.expression([build(p, p.load(KEYS, values=EDGES))])
    after = simplified(before)
    p.assert_same(after, before)
    return after


def sigmoid(p, x, numerator=1, commuted=False):
    one, power = p.constant(1), p.apply("exponential", p.apply("negate", x))
    total = p.apply("add", power, one) if commuted else p.apply("add", one, power)
    return p.apply("divide", p.constant(numerator), total)


@pytest.mark.parametrize("commuted", [False, True])
def test_a_sigmoid_becomes_one_operation(commuted):
    assert ops(simplify(lambda p, x: sigmoid(p, x, commuted=commuted))) == ["logistic"]


def test_a_sigmoid_of_a_sigmoid():
    assert ops(simplify(lambda p, x: sigmoid(p, sigmoid(p, x)))) == ["logistic", "logistic"]


def test_another_constant_is_no_sigmoid():
    assert "logistic" not in ops(simplify(lambda p, x: sigmoid(p, x, numerator=2)))


def test_a_constant_divisor_is_folded_and_inverted():
    after = simplify(lambda p, x: p.apply("divide", x, p.apply("sqrt", p.constant(64))))
    assert ops(after) == ["multiply"]
    assert [x.value for x in after.of_type(Constant).values()] == [0.125]


@pytest.mark.parametrize("divisor", [0, 1e-39, 1e38, np.inf, np.nan])
def test_a_divisor_whose_reciprocal_is_no_normal_number_stays(divisor):
    assert ops(simplify(lambda p, x: p.apply("divide", x, p.constant(divisor)))) == ["divide"]


def test_what_leads_to_a_jump_keeps_its_operations():
    def build(p, x):
        return p.apply("floor", p.apply("divide", sigmoid(p, x), p.constant(0.3)))

    assert ops(simplify(build)) == ["negate", "exponential", "add", "divide", "divide", "floor"]


def test_a_folded_constant_is_rounded_to_its_type():
    p = Program()
    third = p.typed("convert", BF16, p.constant(1 / 3))
    after = simplified(p.expression([p.typed("convert", F32, third)]))
    assert after.instructions == (Constant("0.333984375", F32),)


def test_a_division_of_integers_stays():
    p = Program()
    before = p.expression([p.typed("divide", I32, *(p.add(Constant(x, I32)) for x in "72"))])
    assert simplified(before) == before
