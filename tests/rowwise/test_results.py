"""Row-wise kernels meet the contract, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.rowwise import norms
from tests.support.harness import BF16, F16, F32, check, check_each, fused, normal, with_gradients

ROWWISE = {"kinds": "rowwise"}


def rowwise(report):
    return [fusion for fusion in report["fusions"] if fusion["kind"] == "rowwise"]


def block(norm):
    """The dots keep each pass to itself, as they do in a model."""

    def forward(x, gain, w):
        x += jnp.tanh(x @ w)
        return x + norm(x, gain) @ w

    return with_gradients(forward)


def arguments(rows, width, dtype=BF16):
    gain = normal(1, width, scale=0.2, mean=1, dtype=dtype)
    return (
        normal(0, 3, rows, width, dtype=dtype),
        gain,
        normal(2, width, width, scale=width**-0.5, dtype=dtype),
    )


def residual_streams(x):
    """With massive outliers, with a large mean, and with rows of zeros."""
    return x.at[..., 5].multiply(300), x + 30, x.at[:, ::3].set(0)


@pytest.mark.parametrize("norm", norms.NORMS, ids=lambda f: f.__name__)
def test_a_norm_takes_one_kernel_in_each_pass(norm):
    x, *weights = arguments(23, 96)
    streams = residual_streams(x)[: 2 if norm is norms.l2_norm else 3]
    inputs = [(stream, *weights) for stream in (x, *streams)]
    report = check_each(block(norm), inputs, [np.inf] * len(inputs), **ROWWISE)
    assert len(rowwise(report)) == 2


@pytest.mark.parametrize("dtype, width", [(F16, 128), (F32, 200), (BF16, 37), (BF16, 1152)])
def test_types_and_widths(dtype, width):
    assert len(rowwise(check(block(norms.layer_norm), *arguments(7, width, dtype), **ROWWISE))) == 2


def test_a_cta_adds_up_the_gradient_of_a_gain_over_many_tiles():
    assert len(rowwise(check(block(norms.rms_norm), *arguments(1500, 256), **ROWWISE))) == 2


def test_modulation_has_a_gradient_for_each_example():
    def modulated(x, modulation, w):
        shift, scale, gate = jnp.split(modulation[:, None], 3, -1)
        x += gate * (x @ w)
        return x + norms.layer_norm(x, 1 + scale, shift) @ w

    x, _, w = arguments(21, 64)
    report = check(with_gradients(modulated), x, normal(3, 3, 192, scale=0.3), w, **ROWWISE)
    assert [fusion["sizes"]["batch"] for fusion in rowwise(report)] == [1, 3]


@pytest.mark.parametrize("rope", norms.ROPES, ids=lambda f: f.__name__)
def test_heads_of_a_packed_projection_are_normalized_and_rotated_together(rope):
    def attend(x, gains, w):
        q, k, v = (t.reshape(2, 64, 2, 32) for t in jnp.split(x @ w, 3, -1))
        q, k = (rope(norms.rms_norm(t, gain)) for t, gain in zip((q, k), gains, strict=True))
        return jax.nn.dot_product_attention(q, k, v)

    args = (
        normal(0, 2, 64, 64),
        normal(1, 2, 32, scale=0.2, mean=1),
        normal(2, 64, 192, scale=1 / 8),
    )
    forward, backward = rowwise(check(with_gradients(attend), *args, cap=np.inf))
    assert forward["outputs"][:2] == ["bf16[2,64,2,32]"] * 2
    assert backward["outputs"][0] == "bf16[2,64,192]"


def test_an_embedding_is_gathered_in_both_passes():
    def embed(table, gain, w, tokens):
        return norms.rms_norm(table[tokens], gain) @ w

    _, gain, w = arguments(1, 64)
    tokens = np.random.default_rng(0).integers(-50, 50, (3, 21), np.int32)
    fusions = rowwise(check(with_gradients(embed), normal(3, 50, 64), gain, w, tokens, **ROWWISE))
    assert ["bf16[50,64]" in fusion["inputs"] for fusion in fusions] == [True, True]


@pytest.mark.parametrize("rows", [64, 40], ids=["square", "oblong"])
def test_a_sum_over_the_rows_is_whole_before_anything_reads_it(rows):
    """BatchNorm after LayerNorm, and a step of Sinkhorn's algorithm."""

    def fn(x, gain, w):
        y = jax.nn.standardize(norms.layer_norm(x @ w, gain), 0)
        y = jnp.square(y) + 0.1
        y /= y.sum(1, keepdims=True)
        return (y / y.sum(0)) @ w

    x, *weights = arguments(rows, 64, F32)
    assert rowwise(check(with_gradients(fn), x[0], *weights, **ROWWISE))


def test_a_nan_stays_in_its_row():
    x, gain, w = arguments(8, 64)
    result, report = fused(
        lambda x: norms.layer_norm(x, gain) @ w, x.at[1, 2, 3].set(np.nan), **ROWWISE
    )
    assert rowwise(report)
    assert np.argwhere(np.isnan(result).any(-1)).tolist() == [[1, 2]]


def test_the_gradient_of_a_maximum_compares_the_same_numbers():
    def rectified(x, gain):
        return jnp.maximum(norms.layer_norm(x, gain, 0.1), 0)

    assert rowwise(check(block(rectified), *arguments(16, 64, F32), **ROWWISE))
