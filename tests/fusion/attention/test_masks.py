"""Which expressions have a mask, and that what it calls dead does not count."""

import math

import numpy as np
import pytest

from tests.fusion.attention.tiles import HEAD, KEY, QUERY, SPACE, Attention
from xla_ws.fusion.attention import masks, reach


def forward(a, score, **fields):
    p = a.probability(score, **fields)
    return a.expression([a.apply("divide", a.chained(p, a.v), a.row_sum(p))])


def dead_elements(a, mask):
    """As the block map finds them: from the scores with the dot set to zero."""
    without_dot = a.inputs | {a.q.input: 0 * a.inputs[a.q.input]}
    (score,) = SPACE.evaluate(a.expression(mask.roots), without_dot)
    return (score < score.max(2, keepdims=True) - mask.margin)[0, :, :, 0]


def is_future(a):
    return a.compare(a.position(KEY), ">", a.position(QUERY))


def loaded_penalty(a):
    return a.load(QUERY, KEY, values=np.where(a.value(a.causal()), 0, -1e9))


CAUSAL = {
    "a fill": lambda a: a.where(a.causal(), a.s, -1e9),
    "an infinite fill": lambda a: a.where(a.causal(), a.s, -math.inf),
    "a mild fill": lambda a: a.where(a.causal(), a.s, -1e4),
    "the fill first": lambda a: a.where(is_future(a), -1e9, a.s),
    "a cap": lambda a: a.where(a.causal(), a.times(a.apply("tanh", a.s), 30), -1e9),
    "an added penalty": lambda a: a.apply("add", a.s, a.where(a.causal(), 0.0, -1e9)),
    "a subtracted penalty": lambda a: a.apply("subtract", a.s, a.where(a.causal(), 0.0, 1e9)),
    "a loaded penalty": lambda a: a.apply("add", a.s, loaded_penalty(a)),
}


@pytest.mark.parametrize("spelling", CAUSAL)
def test_the_dead_elements_are_those_with_no_probability(spelling):
    a = Attention()
    score = CAUSAL[spelling](a)
    mask = masks.find(forward(a, score))
    assert mask.axes == {QUERY, KEY}
    has_no_probability = (a.value(a.probability(score)) == 0).all(0)[..., 0]
    np.testing.assert_array_equal(dead_elements(a, mask), has_no_probability)
    np.testing.assert_array_equal(has_no_probability, ~np.tri(QUERY.size, KEY.size, dtype=bool))


def test_nothing_is_dead_in_a_row_that_is_masked_whole():
    a = Attention()
    before = a.compare(a.position(KEY), "<", a.position(QUERY))
    dead = dead_elements(a, masks.find(forward(a, a.where(before, a.s, -1e9))))
    assert not dead[0].any() and dead[1, 1:].all()


NO_MASK = {
    "plain scores": lambda a: a.s,
    "a fill that a score could outweigh": lambda a: a.where(a.causal(), a.s, -100.0),
    "a positive fill": lambda a: a.where(a.causal(), a.s, 1e9),
    "a bias as large as the scores": lambda a: a.apply("add", a.s, a.load(HEAD, QUERY, KEY)),
    "a condition on the dot": lambda a: a.where(a.compare(a.s, ">", a.constant(0)), a.s, -1e9),
    "a fill times the dot": lambda a: a.apply("multiply", CAUSAL["a fill"](a), a.s),
    "a quotient of the dot": lambda a: a.where(a.causal(), a.apply("divide", a.s, a.s), -1e9),
    "a function that XLA is not handed": lambda a: a.apply(
        "add", CAUSAL["a fill"](a), a.apply("sine", a.position(KEY))
    ),
}


@pytest.mark.parametrize("name", NO_MASK)
def test_scores_in_which_nothing_can_be_shown_to_be_dead(name):
    a = Attention()
    assert masks.find(forward(a, NO_MASK[name](a))) is None


def test_a_fill_is_judged_after_the_softmaxs_scale():
    a = Attention()
    score = CAUSAL["a fill"](a)
    assert masks.find(forward(a, score, scale=0.5)).margin == 2 * masks.FAR
    assert masks.find(forward(a, score, scale=1e-3).pruned()).margin < 1e9
    assert masks.find(forward(a, score, scale=1e-6).pruned()) is None


@pytest.mark.parametrize(
    "spelling, needs_check, only_replaces",
    [
        ("an infinite fill", False, True),
        ("a cap", False, False),
        ("a fill", True, True),
        ("an added penalty", True, False),
        ("a loaded penalty", True, False),
    ],
)
def test_a_penalty_within_the_dots_reach_needs_a_check(spelling, needs_check, only_replaces):
    a = Attention()
    mask = masks.find(forward(a, CAUSAL[spelling](a)))
    assert (mask.margin < mask.safe_margin, mask.only_replaces) == (needs_check, only_replaces)


@pytest.mark.parametrize("op, has_mask", [("multiply", True), ("add", False)])
def test_every_result_must_be_zero_where_the_probability_is(op, has_mask):
    a = Attention()
    tile = a.apply(op, a.probability(CAUSAL["a fill"](a)), a.dp())
    assert (masks.find(a.expression([a.chained(tile, a.k)])) is not None) == has_mask


def test_without_a_softmax_the_mask_is_the_condition_that_clears_every_result():
    a = Attention()
    tile = a.where(is_future(a), 0.0, a.apply("tanh", a.s))
    output = a.chained(tile, a.v)
    mask = masks.find(a.expression([output]))
    assert (mask.score, mask.conditions) == (None, ((is_future(a), False),))
    assert masks.find(a.expression([output, a.s])) is None
    assert masks.find(a.expression([output, a.row_max(tile)])) is None


@pytest.mark.parametrize("spelling", ["a fill", "the fill first", "an added penalty"])
def test_the_unmasked_score_is_the_dot_alone(spelling):
    a = Attention()
    score = CAUSAL[spelling](a)
    output = forward(a, score).results[0]
    mask = masks.find(a.expression([output]))
    (unmasked,) = SPACE.evaluate(masks.unmasked(a.expression([score]), mask), a.inputs)
    np.testing.assert_array_equal(unmasked, a.value(a.s))


@pytest.mark.parametrize(
    "score, expected",
    [
        (lambda a: a.apply("add", a.times(a.s, 0.125), a.position(KEY)), 125),
        (lambda a: a.times(a.apply("tanh", a.s), 30), 60),
        (lambda a: a.apply("multiply", a.s, a.apply("add", a.s, a.constant(2))), 1000 * 1002),
    ],
)
def test_the_reach_of_a_dot_of_at_most_1000(score, expected):
    a = Attention()
    root = score(a)
    without_dot = a.inputs | {a.q.input: 0 * a.inputs[a.q.input]}
    magnitude = lambda i: abs(SPACE.evaluate(a.expression([i]), without_dot)[0]).max()
    assert reach.reach(a.expression(), root, 1000, magnitude) == expected
