"""The online softmax gives the program's values, from sums that one KV loop can take."""

import numpy as np
import pytest

from tests.fusion.ir.programs import FEATURES, KEYS, QUERIES, Program
from xla_ws.dtypes import BF16, BOOL, F32
from xla_ws.fusion.ir.instructions import ChainedDot, Max, Probability, Reduction, ShiftedScore, Sum
from xla_ws.fusion.softmax.online import online
from xla_ws.fusion.softmax.softmax_scale import factored

CAUSAL = np.tri(QUERIES.size, KEYS.size, dtype=bool)
FIRST_ROW_EMPTY = np.tri(QUERIES.size, KEYS.size, -1, dtype=bool)


def mask(p, values):
    return p.load(QUERIES, KEYS, dtype=BOOL, values=values)


def exponentials(p, s):
    return p.apply("exponential", p.apply("subtract", s, p.max(s)))


def softmax(p, s):
    e = exponentials(p, s)
    return p.apply("divide", e, p.sum(e))


def log_softmax(p, s):
    return p.apply(
        "subtract", p.apply("subtract", s, p.max(s)), p.apply("log", p.sum(exponentials(p, s)))
    )


def rewritten(p, *results, **options):
    """The online form, which must give the same values."""
    before = p.expression(results).pruned()
    after = online(before, (KEYS,), **options)
    p.assert_same(after, before)
    return after


def takes_one_loop(expression):
    """Whether no reduction over the keys reads another, but through a running maximum."""
    running = {*expression.of_type(Probability), *expression.of_type(ShiftedScore)}
    over_keys = {i: x for i, x in expression.of_type(Reduction).items() if KEYS in x.over}
    tiles = [x.args[0] for x in over_keys.values()]
    return expression.upstream(tiles, stop=running).isdisjoint(over_keys)


def with_a_sink(p, s):
    sink = p.apply("exponential", p.apply("subtract", p.load(QUERIES), p.max(s)))
    e = exponentials(p, s)
    return p.apply("divide", e, p.apply("add", p.sum(e), sink))


def by_logsumexp(p, s):
    total = p.apply("add", p.max(s), p.apply("log", p.sum(exponentials(p, s))))
    return p.apply("exponential", p.apply("subtract", s, total))


def masked_twice(p, s):
    """The exponential reads the scores from before the mask that the maximum has."""
    causal = mask(p, CAUSAL)
    row_max = p.max(p.masked(s, causal, True, p.constant(-np.inf)))
    e = p.apply("exponential", p.apply("subtract", s, row_max))
    e = p.masked(e, causal, True, p.constant(0))
    return p.apply("divide", e, p.sum(e))


def with_dropout(p, s):
    kept = p.apply("divide", softmax(p, s), p.constant(0.9))
    return p.masked(kept, mask(p, CAUSAL), False, p.constant(0))


def renormalized(p, s):
    gated = p.apply("multiply", softmax(p, s), p.load(QUERIES, KEYS))
    return p.apply("divide", gated, p.sum(gated))


def with_empty_rows(p, s):
    """The first row's probabilities are NaN until they are cleared."""
    allowed = mask(p, FIRST_ROW_EMPTY)
    probabilities = softmax(p, p.masked(s, allowed, True, p.constant(-np.inf)))
    return p.masked(probabilities, allowed, True, p.constant(0))


def with_padded_queries(p, s):
    is_padding = p.load(QUERIES, dtype=BOOL, values=[False, False, True, True])
    return p.masked(softmax(p, s), is_padding, False, p.constant(0))


SPELLINGS = {
    "softmax": softmax,
    "shifted twice": lambda p, s: softmax(p, p.apply("subtract", s, p.max(s))),
    "exp of log_softmax": lambda p, s: p.apply("exponential", log_softmax(p, s)),
    "negated": lambda p, s: p.apply("negate", softmax(p, s)),
    "divided by a tile": lambda p, s: p.apply("divide", softmax(p, s), p.load(QUERIES, KEYS)),
    "sink": with_a_sink,
    "logsumexp": by_logsumexp,
    "masked twice": masked_twice,
    "dropout": with_dropout,
    "renormalized": renormalized,
    "empty rows": with_empty_rows,
    "padded queries": with_padded_queries,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_takes_one_loop(name):
    p = Program()
    output = p.chained_dot(SPELLINGS[name](p, p.dot()))
    assert not takes_one_loop(p.expression([output]))
    after = rewritten(p, output, has_output=True)
    assert takes_one_loop(after)
    assert len(after.of_type(Max)) == len(after.of_type(Probability)) == 1


NOT_LINEAR = {
    "tanh": lambda p, x: p.apply("tanh", x),
    "squared": lambda p, x: p.apply("multiply", x, x),
    "thresholded": lambda p, x: p.masked(
        x, p.compare(x, ">", p.constant(0.1)), True, p.constant(0)
    ),
}


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_sum_that_is_not_linear_in_the_probabilities_stays(name):
    p = Program()
    assert not takes_one_loop(rewritten(p, p.sum(NOT_LINEAR[name](p, softmax(p, p.dot())))))


def test_a_maximum_under_a_mask_does_not_serve_the_scores_outside_it():
    p = Program()
    s = p.dot()
    row_max = p.max(p.masked(s, mask(p, CAUSAL), True, p.constant(-np.inf)))
    total = p.sum(p.apply("exponential", p.apply("subtract", s, row_max)))
    assert not takes_one_loop(rewritten(p, total))


def test_a_row_whose_sum_alone_is_masked_gives_nan():
    p = Program()
    e = exponentials(p, p.dot())
    total = p.sum(p.masked(e, mask(p, FIRST_ROW_EMPTY), True, p.constant(0)))
    values = p.array(KEYS, FEATURES, values=np.repeat([1.0, -1.0], 9))
    after = rewritten(p, p.chained_dot(p.apply("divide", e, total), values), has_output=True)
    assert np.isnan(p.evaluate(after)[0][0]).all()


def test_maxima_before_and_after_a_widening_are_one():
    p = Program()
    s = p.dot(BF16)
    wide = p.typed("convert", F32, s)
    after = rewritten(p, p.sum(exponentials(p, wide)), p.max(s))
    assert len(after.of_type(Max)) == 1


def backward_row_sum(p, same_values=True):
    """Attention's output, and `sum(dP * P)`."""
    probabilities, values = softmax(p, p.dot()), p.array(KEYS, FEATURES)
    gradient = p.dot(rhs=values if same_values else None)
    return p.chained_dot(probabilities, values), p.sum(p.apply("multiply", gradient, probabilities))


def test_the_backward_row_sum_is_taken_over_the_features_of_the_output():
    p = Program()
    after = rewritten(p, *backward_row_sum(p), has_output=True)
    assert takes_one_loop(after)
    assert len(after.of_type(ChainedDot)) == 1
    assert [x.over for x in after.of_type(Sum).values()] == [(KEYS,), (FEATURES,)]


@pytest.mark.parametrize(("exact", "same_values"), [(True, True), (False, False)])
def test_the_backward_row_sum_stays_if_it_must_be_exact_or_needs_another_dot(exact, same_values):
    p = Program()
    after = rewritten(p, *backward_row_sum(p, same_values), has_output=True, exact=exact)
    assert {x.over for x in after.of_type(Sum).values()} == {(KEYS,)}


@pytest.mark.parametrize("linear", [True, False])
def test_a_loss_takes_one_loop_if_shifted_scores_may_be_summed(linear):
    p = Program()
    logs = log_softmax(p, p.dot())
    cross_entropy = p.sum(p.apply("multiply", p.load(QUERIES, KEYS), logs))
    entropy = p.sum(p.apply("multiply", p.apply("exponential", logs), logs))
    assert takes_one_loop(rewritten(p, cross_entropy, entropy, linear=linear)) == linear


def test_a_sum_of_shifted_scores_carries_the_sum_of_their_coefficients():
    p = Program()
    labels = p.load(QUERIES, KEYS)
    after = rewritten(p, p.sum(p.apply("multiply", labels, log_softmax(p, p.dot()))), linear=True)
    (corrected,) = (x for x in after.of_type(Sum).values() if len(x.args) == 2)
    p.assert_same(after.giving(corrected.args[1:]), p.expression([p.sum(labels)]))


@pytest.mark.parametrize("fill", [-1e9, -3e38, -np.inf])
def test_the_scale_moves_into_the_exponent_and_the_maximum_stays_the_programs(fill):
    p = Program()
    scaled = p.apply("multiply", p.dot(), p.constant(0.125))
    allowed = mask(p, CAUSAL if np.isinf(fill) else FIRST_ROW_EMPTY)
    s = p.masked(scaled, allowed, True, p.constant(np.float32(fill)))
    before = rewritten(p, p.chained_dot(softmax(p, s)), p.max(s), has_output=True)
    after = factored(before)
    assert [(x.scale, x.is_moderate) for x in after.of_type(Probability).values()] == [
        (0.125, True)
    ]
    p.assert_same(after, before)
