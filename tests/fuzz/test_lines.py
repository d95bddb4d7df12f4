"""The judge of rows and columns passes what is as accurate as TF32, and nothing that is worse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.hard_data import ATTENTION_CASES, DOT_CASES, attention_data, dot_data
from tests.support.harness import BF16, F16
from tests.support.lines import LineJudge

SIZES = 96, 64, 80
SHAPE = 2, 64, 2, 32
MISS = "is off by"


def rounded(x, bits=10):
    mantissa, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.round(np.ldexp(mantissa, bits + 1)), exponent - bits - 1)


def rounded_otherwise(x):
    """With TF32's accuracy, but with errors that are independent of XLA's."""
    return rounded(1.3 * np.asarray(x, np.float64)) / 1.3


def in_scaled_f16(x):
    scale = 2.0 ** (14 - np.ceil(np.log2(abs(x).max())))
    return (x * scale).astype(F16).astype(np.float64) / scale


def in_bf16(x):
    return x.astype(BF16).astype(np.float64)


def dots(x, w, dy):
    return x @ w, dy @ w.T, x.T @ dy


@functools.cache
def dot_judge():
    return LineJudge(dots, *dot_data("normal", *SIZES))


@np.errstate(invalid="ignore")
def judged_dots(case, operand, damage=lambda y: y):
    args = dot_data(case, *SIZES)
    y, *gradients = dots(*map(operand, args))
    dot_judge().check([damage(y), *gradients], args)


@pytest.mark.parametrize("case", DOT_CASES)
def test_other_roundings_of_the_same_size_pass(case):
    judged_dots(case, rounded_otherwise)


@pytest.mark.parametrize(
    "case",
    [
        *("rows", "rows down to 1e-12", "columns", "channels", "opposed channels", "an outlier"),
        *("one huge row", "one tiny row", "large against zeros", "blocks", "padded rows"),
    ],
)
def test_f16_under_one_scale_is_caught(case):
    judged_dots("normal", in_scaled_f16)
    with pytest.raises(AssertionError, match=MISS):
        judged_dots(case, in_scaled_f16)


@pytest.mark.parametrize("case", ["normal", "rows", "all tiny", "all huge", "constant rows"])
def test_bf16_is_caught(case):
    with pytest.raises(AssertionError, match=MISS):
        judged_dots(case, in_bf16)


@pytest.mark.parametrize("damage", [np.zeros_like, functools.partial(rounded, bits=7)])
def test_one_damaged_row_is_caught_however_small_it_is(damage):
    x, _, _ = dot_data("rows", *SIZES)
    row = np.argmin(abs(x).max(1))

    def damaged(y):
        y[row] = damage(y[row])
        return y

    with pytest.raises(AssertionError, match=rf"output 0\[{row}, :\] {MISS}.*\(1 such"):
        judged_dots("rows", rounded, damaged)


@pytest.mark.parametrize(
    "damage, message",
    [(lambda y: y + 0 * y.sum(), "has nan"), (np.nan_to_num, "where XLA has nan")],
)
def test_a_nan_that_spreads_or_vanishes_is_caught(damage, message):
    with pytest.raises(AssertionError, match=message):
        judged_dots("a NaN", rounded, damage)


def causal_attention(q, k, v, do):
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    out, pullback = jax.vjp(attend, q, k, v)
    return out, *pullback(do)


@functools.cache
def attention_judge():
    return LineJudge(causal_attention, *attention_data("normal", SHAPE))


def flash_attention(q, k, v, do, tile):
    """FlashAttention's order of operations, in f32. `tile` rounds the probabilities and dS."""
    q, k, v, do = (jnp.float32(rounded(x)).swapaxes(1, 2) for x in (q, k, v, do))
    dot, scale = functools.partial(jnp.matmul, precision="highest"), q.shape[-1] ** -0.5
    is_seen = np.tri(q.shape[2], dtype=bool)
    s = jnp.where(is_seen, dot(q, k.mT) * scale, -np.inf)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    p, e = e / e.sum(-1, keepdims=True), jnp.float32(tile(e))
    out = dot(e, v) / e.sum(-1, keepdims=True)
    ds = p * (dot(do, v.mT) - (do * out).sum(-1, keepdims=True))
    ds = jnp.float32(tile(jnp.where(is_seen, ds, 0)))
    gradients = dot(ds, k) * scale, dot(ds.mT, q) * scale, dot(jnp.float32(tile(p)).mT, do)
    return [x.swapaxes(1, 2) for x in (out, *gradients)]


@pytest.mark.parametrize("case", [x for x in ATTENTION_CASES if x != "padded keys"])
def test_flash_attention_with_tf32s_roundings_passes(case):
    args = attention_data(case, SHAPE)
    attention_judge().check(flash_attention(*args, rounded), args)


@pytest.mark.parametrize(
    "case, tile",
    [
        ("normal", in_bf16),
        ("an unlikely key", in_scaled_f16),
        ("an unlikely, huge value", in_scaled_f16),
        ("rows of the gradient", in_scaled_f16),
    ],
)
def test_flash_attention_with_narrower_tiles_is_caught(case, tile):
    args = attention_data(case, SHAPE)
    with pytest.raises(AssertionError, match=MISS):
        attention_judge().check(flash_attention(*args, lambda x: tile(np.asarray(x))), args)
