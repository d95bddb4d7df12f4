"""f32 programs keep TF32's accuracy in every row and column, on data that needs f32's range."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.fuzz.references import as_written
from tests.support.hard_data import (
    ATTENTION_CASES,
    DOT_CASES,
    attention_data,
    dot_data,
    valid_length,
)
from tests.support.harness import BF16, F32, assert_close, compiled, normal
from tests.support.lines import SLACK, LineJudge
from tests.support.reference import exact

M, K, N = 136, 72, 200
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


@with_backward
def scaled_dot(x, w):
    return 0.3 * (x @ w)


@with_backward
def swish(x, w):
    return jax.nn.silu(x @ w)


@pytest.mark.parametrize("case", DOT_CASES)
@pytest.mark.parametrize("program", [scaled_dot, swish], ids=lambda f: f.__name__)
def test_a_matmul_with_an_epilogue(program, case):
    check_fused(program, dot_data(case, M, K, N), {"matmul"})


@pytest.mark.parametrize("case", DOT_CASES)
@pytest.mark.parametrize("narrow", ["x", "w"])
def test_a_dot_of_f32_and_bf16(narrow, case):
    x, w, dy = dot_data(case, M, K, N)
    x, w = (x.astype(BF16), w) if narrow == "x" else (x, w.astype(BF16))
    check_fused(scaled_dot, (x, w, dy), {"matmul"})


@with_backward
def mlp(x, w, v):
    return jax.nn.silu(x @ w) @ v


@pytest.mark.parametrize("case", DOT_CASES)
def test_an_mlp(case):
    x, w, dy = dot_data(case, M, K, N, dy_shape=(M, K))
    check_fused(mlp, (x, w, normal(0, N, K, scale=N**-0.5, dtype=F32), dy), {"matmul"})


def check_elements(program, args, part=...):
    """The caller takes the logarithm of a part's magnitudes, so each element of that counts."""
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args)
    executable, report, _ = prepared(program, types)
    assert [fusion["scaled_f16"] for fusion in report["fusions"]] == [True]
    ours, true = (np.asarray(y)[part] for y in (executable(*args), exact(program, *args)))
    xla = np.asarray(as_written(program)(*args))[part]
    assert_close(*(np.log(abs(y)) for y in (ours, xla, true)))


@pytest.mark.parametrize("deviation", [2, 5, 6, 7, 8, 10, 15])
def test_a_product_of_probabilities(deviation):
    """A step of a hidden Markov model, or of a conditional random field."""
    a, b, _ = dot_data("normal", M, K, N)
    a, b = deviation * a, deviation * K**0.5 * b
    check_elements(jnp.matmul, (np.exp(a - a.max(1)[:, None]), np.exp(b - b.max(0))))


def one_hot(rows, classes):
    return np.eye(classes, dtype=F32)[np.arange(rows) % classes]


def test_one_tiny_probability_in_a_table():
    table = abs(dot_data("normal", M, K, N)[1])
    table[5, 7] = 1e-20
    check_elements(jnp.matmul, (one_hot(M, K), table))


@pytest.mark.parametrize("terms", [1, 3])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_sparse_operand_picks_tiny_elements_from_a_signed_table(side, terms):
    sparse = sum(np.roll(one_hot(M, K), n, 1) for n in range(terms))
    table = dot_data("normal", M, K, N)[1]
    table[5 : 5 + terms, 7] = 1e-20
    check_elements(jnp.matmul, (sparse, table) if side == "left" else (table.T, sparse.T))


def table_with_probabilities(count):
    """Its first columns have one sign, and the last of those has one tiny element."""
    table = dot_data("normal", M, K, N)[1]
    table[:, :count] = abs(table[:, :count])
    table[5, count - 1] = 1e-20
    return table


@pytest.mark.parametrize("count", [1, N // 2])
def test_columns_of_probabilities_beside_signed_ones(count):
    check_elements(jnp.matmul, (one_hot(M, K), table_with_probabilities(count)), np.s_[:, :count])


@pytest.mark.parametrize("count", [1, N // 2])
def test_rows_of_probabilities_beside_signed_ones(count):
    check_elements(jnp.matmul, (table_with_probabilities(count).T, one_hot(M, K).T), np.s_[:count])


def test_tiny_lines_among_more_tiles_than_ctas():
    """A CTA of the fallback then passes over some of its tiles, and takes others."""
    x, w, _ = dot_data("normal", 2304, K, 2304)
    x[[300, 2300]] *= 1e-12
    w[:, [5, 2100]] *= 1e-12
    check_fused(relu_of_product, (x, w), {"matmul"})


def relu_of_product(x, w):
    return jax.nn.relu(x @ w)


@pytest.mark.parametrize("penalty", [1e9, 1e12, 1e30])
def test_a_mask_that_rides_in_extra_channels(penalty):
    x, w, _ = dot_data("normal", M, K, N)
    x[:, :4] = -penalty * np.eye(4)[np.arange(M) % 4]
    w[:4] = 1 - np.eye(4)[:, np.arange(N) % 4]
    check_fused(relu_of_product, (x, w), {"matmul"})


def unscaled_attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, scale=1)


@pytest.mark.parametrize("temperature", [5, 20, 30])
def test_attention_over_one_hot_labels(temperature):
    v = np.ascontiguousarray(np.broadcast_to(one_hot(SHAPE[1], SHAPE[-1])[:, None], SHAPE))
    q, k, *_ = attention_data("normal", SHAPE)
    check_elements(unscaled_attention, (temperature * (v + q / 20), v + k / 20, v))


@pytest.mark.parametrize("other", [0, 1e-20], ids=["labels", "probabilities"])
@pytest.mark.parametrize("length", [SHAPE[1], 100], ids=["whole", "padded"])
def test_attention_over_labels_beside_signed_values(length, other):
    q, k, v, _ = attention_data("normal", SHAPE)
    labels = np.broadcast_to(one_hot(SHAPE[1], SHAPE[-1])[:, None], SHAPE)
    v[..., :8] = np.maximum(labels[..., :8], other)
    v[:, length:] = 0
    check_elements(unscaled_attention, (30 * (labels + q / 20), labels + k / 20, v), np.s_[..., :8])


@with_backward
def loss(x, w):
    labels = np.arange(M)[:, None] * 7 % w.shape[1]
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels, 1)[:, 0]


@pytest.mark.parametrize("case", DOT_CASES)
@pytest.mark.parametrize("activations", [F32, BF16])
def test_a_loss(activations, case):
    x, w, dy = dot_data(case, M, K, 264, dy_shape=(M,))
    check_fused(loss, (x.astype(activations), w, dy), {"cross_entropy"})
