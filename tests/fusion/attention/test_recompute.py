"""The backward pass's arithmetic keeps its values, and gets as short as FlashAttention's."""

import collections
import math

import numpy as np
import pytest

from tests.fusion.attention.tiles import HEAD, KEY, QUERY, SPACE, Attention
from xla_ws.dtypes import F32
from xla_ws.fusion.attention import masks, recompute, vectors
from xla_ws.fusion.ir.instructions import Pointwise, Probability

SCALE = 0.125


class Backward(Attention):
    """A backward kernel as it is cut out: m and l are loads, and `p` is `(P / l) * l`."""

    def __init__(self, score=lambda a: a.s, size=1.0):
        super().__init__()
        self.inputs[self.q.input] *= size
        score = score(self)
        self.m = self.saved(self.row_max(score))
        self.l = self.saved(self.row_sum(self.probability(score, scale=SCALE)))
        self.t = self.load(HEAD, QUERY)
        normalized = Probability((score, self.m, self.l), F32, scale=SCALE, is_moderate=True)
        self.p = self.apply("multiply", self.add(normalized), self.l)
        self.dp_over_l = self.apply("divide", self.dp(), self.l)


def ds_as_a_product(a):
    return a.times(a.apply("multiply", a.apply("subtract", a.dp_over_l, a.t), a.p), SCALE)


def ds_as_a_sum(a):
    first = a.apply("multiply", a.p, a.dp_over_l)
    second = a.apply("multiply", a.p, a.apply("negate", a.t))
    return a.times(a.apply("add", first, second), SCALE)


def ds_under_a_mask(a):
    ds = a.apply("multiply", a.apply("subtract", a.dp_over_l, a.t), a.p)
    return a.times(a.where(a.causal(), ds, 0.0), SCALE)


def shortened(a, result):
    written = a.expression([result]).pruned()
    mask = masks.find(written)
    unmasked = masks.unmasked(written, mask) if mask else written
    return recompute.shortened(written, unmasked, (KEY,), (QUERY,))


def ops_on_tiles(expression, result):
    expression = expression.giving([result])
    tiles = (x for i, x in expression.of_type(Pointwise).items() if KEY in expression.axes[i])
    return collections.Counter(x.op for x in tiles)


TILES = {
    "dS as a product": ds_as_a_product,
    "dS as a sum": ds_as_a_sum,
    "dS under a mask": ds_under_a_mask,
    "P / l": lambda a: a.apply("divide", a.p, a.l),
    "a row less a tile": lambda a: a.apply("subtract", a.t, a.dp_over_l),
    "tiles with other factors": lambda a: a.apply("add", a.dp_over_l, a.p),
    "a quotient of tiles": lambda a: a.apply("divide", a.dp_over_l, a.p),
    "a select of tiles": lambda a: a.times(a.where(a.causal(), a.dp_over_l, a.p), 3),
    "a zero first": lambda a: a.where(a.causal(), 0.0, a.times(a.dp_over_l, 3)),
}


@pytest.mark.parametrize("name", TILES)
def test_both_variants_keep_the_value(name):
    a = Backward()
    tile = TILES[name](a)
    written = a.expression([tile])
    careful, fast, *_ = SPACE.evaluate(
        recompute.shortened(written, written, (KEY,), (QUERY,)), a.inputs
    )
    np.testing.assert_allclose(careful, a.value(tile), rtol=1e-10)
    np.testing.assert_allclose(fast, a.value(tile), rtol=1e-10)


@pytest.mark.parametrize("ds", [ds_as_a_product, ds_as_a_sum])
def test_ds_takes_two_fmas_an_exp2_and_a_product(ds):
    a = Backward()
    expression = shortened(a, ds(a))
    careful, fast, _ = expression.results
    expected = collections.Counter(multiply=3, add=2, fast_exp2=1)
    assert ops_on_tiles(expression, fast) == expected
    assert ops_on_tiles(expression, careful) == expected + collections.Counter(difference=1)


def test_a_constant_passes_through_a_mask_into_the_fma():
    a = Backward()
    expression = shortened(a, ds_under_a_mask(a))
    assert ops_on_tiles(expression, expression.results[1])["multiply"] == 3


@pytest.mark.parametrize("has_common_tile", [False, True])
def test_a_factor_that_may_be_zero_is_not_divided_by(has_common_tile):
    a = Backward()
    gate = a.load(HEAD, QUERY, values=0 * a.value(a.t))
    terms = [a.apply("multiply", a.dp(), gate), a.t]
    if has_common_tile:
        terms = [a.apply("multiply", x, a.p) for x in terms]
    tile = a.apply("add", *terms)
    np.testing.assert_allclose(SPACE.evaluate(shortened(a, tile), a.inputs)[0], a.value(tile))


def test_a_cleared_element_stays_zero_beside_an_infinite_row_value():
    a = Backward()
    infinite = a.load(HEAD, QUERY, values=math.inf * a.value(a.l))
    tile = a.where(a.causal(), a.apply("multiply", a.p, infinite), 0.0)
    np.testing.assert_array_equal(SPACE.evaluate(shortened(a, tile), a.inputs)[0], a.value(tile))


def test_only_a_head_with_large_scores_is_flagged():
    sizes = np.ones((HEAD.size, 1, 1, 1))
    sizes[3] = 1e5
    a = Backward(size=sizes)
    *_, flags = SPACE.evaluate(shortened(a, ds_as_a_product(a)), a.inputs)
    assert np.flatnonzero(flags).tolist() == [3]


@pytest.mark.parametrize(
    "fill, is_flagged", [(-math.inf, False), (-(2.0**40), False), (-3e3, True)]
)
def test_a_row_of_fills_is_flagged_only_if_it_can_lie_in_an_unmasked_block(fill, is_flagged):
    """The first row is masked whole. -3e3 is too near to count as a mask."""
    a = Backward(lambda a: a.where(a.compare(a.position(KEY), "<", a.position(QUERY)), a.s, fill))
    *_, flags = SPACE.evaluate(shortened(a, ds_as_a_product(a)), a.inputs)
    assert (flags == is_flagged).all()


def test_xla_prepares_two_vectors_and_the_kernel_computes_no_row_value():
    a = Backward()
    ds = ds_as_a_product(a)
    source = shortened(a, ds)
    source = source.giving([source.results[1]])
    kernel, loads = vectors.prepared(source, (KEY,), (QUERY,), first_input=len(a.inputs))

    assert len(loads) == 2
    assert all(x.index.stride(QUERY) == 1 for x in loads)
    assert all(x.index.stride(HEAD) % vectors.VECTOR_PITCH == 0 for x in loads)
    assert not any(kernel.axes[i] == {HEAD, QUERY} for i in kernel.of_type(Pointwise))
    prepared = {x.input: SPACE.evaluate(source.giving([i]), a.inputs)[0] for x, i in loads.items()}
    np.testing.assert_allclose(
        SPACE.evaluate(kernel, a.inputs | prepared)[0], a.value(ds), rtol=1e-10
    )
