"""Looking through widenings, constant factors and masks."""

from tests.fusion.ir.programs import KEYS, Program
from xla_ws.dtypes import BF16, BOOL, F32, HALVES
from xla_ws.fusion.ir.multiples import factor
from xla_ws.fusion.ir.selects import as_masked
from xla_ws.fusion.ir.widening import unwidened


def test_a_widening_is_looked_through_and_a_narrowing_is_not():
    p = Program()
    narrow = p.typed("convert", BF16, p.dot())
    assert unwidened(p, p.typed("convert", F32, narrow)) == unwidened(p, narrow) == narrow


def test_a_widening_can_be_limited_to_some_types():
    p = Program()
    mask = p.load(KEYS, dtype=BOOL)
    flags = p.typed("convert", F32, mask)
    assert unwidened(p, flags) == mask
    assert unwidened(p, flags, only=HALVES) == flags


def test_positive_factors_multiply():
    p = Program()
    x = p.dot()
    doubled = p.apply("convert", p.apply("multiply", p.constant(2), x))
    y = p.apply("multiply", p.apply("add", doubled, p.constant(0)), p.constant(0.25))
    negative = p.apply("multiply", y, p.constant(-1))
    expression = p.expression([negative])
    assert factor(expression, y, of=x) == 0.5
    assert factor(expression, negative, of=x) is None


def test_a_rounded_product_is_no_multiple():
    p = Program()
    x = p.dot()
    y = p.apply("multiply", x, p.constant(3))
    assert factor(p.expression([p.apply("as_written", y)]), y, of=x) is None


def test_a_mask_is_read_as_it_was_written():
    p = Program()
    x, mask, fill = p.dot(), p.load(KEYS, dtype=BOOL), p.constant(-1e9)
    for keeps in (True, False):
        masked = p.masked(x, mask, keeps, fill)
        assert list(as_masked(p.expression(), masked)) == [(mask, keeps, x, p[fill])]
