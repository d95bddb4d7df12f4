"""f32 programs keep TF32's accuracy in every row and column, on data that needs f32's range."""

import functools

import jax
import jax.numpy as jnp
import pytest

from tests.support.hard_data import ATTENTION_CASES, attention_data, valid_length
from tests.support.harness import compiled
from tests.support.lines import SLACK, LineJudge

SHAPE = 2, 184, 2, 16


@functools.cache
def prepared(program, types):
    executable, report = compiled(program, *types)
    return executable, report, LineJudge(program, *types)


def check_fused(program, args, kinds, **judging):
    """Every dot fuses, into kernels of these kinds, and every line meets the contract."""
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args)
    executable, report, judge = prepared(program, types)
    assert not report["skipped"]
    assert {fusion["kind"] for fusion in report["fusions"]} == kinds
    judge.check(executable(*args), args, **judging)


def with_backward(function):
    """The last argument is the gradient of the result."""

    @functools.wraps(function)
    def both(*args):
        y, pullback = jax.vjp(function, *args[:-1])
        return y, pullback(args[-1])

    return both


def attend(q, k, v, precision=None):
    length = q.shape[1]
    is_seen = jnp.tri(length, dtype=bool) & (jnp.arange(length) < valid_length(length))
    with jax.default_matmul_precision(precision):
        return jax.nn.dot_product_attention(q, k, v, mask=is_seen[None, None])


ATTENTIONS = {
    precision: with_backward(functools.partial(attend, precision=precision))
    for precision in ("default", "highest")
}


@pytest.mark.parametrize("case", ATTENTION_CASES)
@pytest.mark.parametrize("precision", ATTENTIONS)
def test_attention(precision, case):
    args = attention_data(case, SHAPE)
    kinds = {"attention", "attention_backward"}
    slack = SLACK / 10 if precision == "highest" else SLACK
    check_fused(ATTENTIONS[precision], args, kinds, slack=slack, may_vanish="NaN" in case)
