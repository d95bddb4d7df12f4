"""Attention whose operands are in f32, and are split into parts in bf16.

At default precision, that is what runs if it is too small for scaled f16 or has an unknown slope.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import softmax

import xla_ws
from tests.fuzz.references import as_written
from tests.support import meshes
from tests.support.attentions import SOFTMAXES, attention, causal, qkv, with_a_sink
from tests.support.harness import (
    BF16,
    F16,
    F32,
    ROOMY,
    assert_close,
    check,
    fused,
    fused_each,
    normal,
    spec,
    with_gradients,
)
from tests.support.reference import exact, exact_each
from xla_ws.fusion.attention.numerics import scaled
from xla_ws.launch.cuda import compiler

BOTH = ["attention", "attention_backward"]
PRECISIONS = ["default", "highest"]
F32_ERROR = 2e-6


@pytest.fixture(autouse=True)
def without_scaled_f16(monkeypatch):
    monkeypatch.setattr(scaled, "can_serve", lambda group: False)


def causal_attention(q, k, v):
    return attention(lambda s: softmax(jnp.where(causal(s), s, -jnp.inf)), "bsh", q, k, v)


def at(precision, fn):
    def with_precision(*args):
        with jax.default_matmul_precision(precision):
            return fn(*args)

    return with_precision


def trained(fn, precision="default", count=3):
    return at(precision, with_gradients(fn, count, lambda y: normal(9, *y.shape, dtype=y.dtype)))


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"] if fusion["kind"] != "matmul"]


def errors(fn, *args, axis=None, **options):
    """Each output's greatest relative error, in the norm along `axis`."""
    result, report = fused(fn, *args, **options)
    assert kinds(report)[0] == "attention"
    norm = functools.partial(np.linalg.norm, axis=axis)
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(exact(fn, *args)), strict=True)
    return np.array([np.max(norm(np.float64(x) - true) / norm(true)) for x, true in pairs])


@pytest.mark.parametrize(
    "precision, depth",
    [
        ("default", 32),
        ("high", 64),
        ("tensorfloat32", 128),
        pytest.param("default", 256, marks=ROOMY),
    ],
)
def test_two_parts_meet_the_contract(precision, depth):
    args = qkv(130, 200, depth, depth, group=2, dtype=F32)
    assert kinds(check(trained(causal_attention, precision), *args))[:2] == BOTH


@pytest.mark.parametrize(
    "precision, depth, deterministic",
    [
        ("highest", 32, True),
        ("BF16_BF16_F32_X6", 64, False),
        pytest.param("highest", 128, False, marks=ROOMY),
    ],
)
def test_three_parts_have_the_accuracy_of_f32(precision, depth, deterministic):
    args = qkv(130, 200, depth, depth, group=2, dtype=F32)
    fn = trained(causal_attention, precision)
    assert errors(fn, *args, deterministic=deterministic).max() < F32_ERROR


@pytest.mark.parametrize("queries, keys", [(64, 4096), (4096, 64)])
def test_a_long_sum_does_not_drift(queries, keys):
    """The terms of O and dV have one sign. Only a GPU's MMAs truncate their sums."""
    q, k, v = (x[:1, :, :1] for x in qkv(queries, keys, dtype=F32))
    fn = with_gradients(functools.partial(attention, softmax, "bsh"), cotangent=jnp.square)
    output, _, _, dv = errors(at("highest", fn), q, k, v + 2)
    assert max(output, dv) < F32_ERROR


@pytest.mark.parametrize(
    "types, precision",
    [
        ((F32, F32, BF16), "default"),
        ((BF16, BF16, F32), "default"),
        ((F32, F16, F16), "default"),
        ((F16, F16, F32), "default"),
        ((F32, F16, BF16), "default"),
        ((BF16, F16, F32), "highest"),
    ],
)
def test_any_mixture_of_types_fuses(types, precision):
    args = [x.astype(dtype) for x, dtype in zip(qkv(64, 128, dtype=F32), types, strict=True)]
    assert kinds(check(trained(causal_attention, precision), *args)) == BOTH


def test_the_highest_precision_of_any_dot_serves_all():
    def fn(q, k, v):
        return jnp.matmul(softmax(q @ k.T / 8), v, precision="highest")

    args = [normal(seed, 128, 64, dtype=F32) for seed in range(3)]
    assert errors(fn, *args, narrow_float32=True).max() < F32_ERROR


def dropped(s, x):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, s.shape), softmax(s * x), 0)


FEATURES = {
    "bias": (lambda s, x: softmax(jnp.where(causal(s), s + x, -1e9)), (2, 70, 130)),
    "cap": (lambda s, x: SOFTMAXES["cap"](s + x, causal(s)), (2, 1, 1, 130)),
    "sinks": (with_a_sink, (2, 1, 1)),
    "dropout and temperatures": (dropped, (2, 2, 70, 1)),
    "no softmax": (lambda s, x: jax.nn.sigmoid(s - x), (70, 130)),
}


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize(
    "precision, depth", [("default", 64), pytest.param("highest", 128, marks=ROOMY)]
)
def test_other_inputs_of_the_scores_get_their_gradients(name, precision, depth):
    weigh, shape = FEATURES[name]
    args = *qkv(70, 130, depth, depth, dtype=F32), normal(5, *shape, scale=0.3, mean=1, dtype=F32)
    fn = trained(functools.partial(attention, weigh, "bsh"), precision, count=4)
    assert kinds(check(fn, *args, kinds=["attention"]))[:2] == BOTH


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_gradient_of_one_temperature(precision):
    """In one number XLA's error can be small by luck, so several inputs are judged together."""
    fn = trained(functools.partial(attention, dropped, "bsh"), precision, count=4)
    args = [x[:1, :, :1] for x in qkv(70, 130, dtype=F32)]
    inputs = [(*args, np.float32(1 + n / 16)) for n in range(8)]
    (ours, report), xla = fused_each(fn, inputs, kinds=["attention"]), as_written(fn)
    versions = ours, [xla(*x) for x in inputs], exact_each(fn, inputs)
    assert_close(*(jax.tree.map(lambda *xs: np.stack(xs), *results) for results in versions))
    assert kinds(report)[:2] == BOTH


@pytest.mark.parametrize("precision", PRECISIONS)
def test_decoding_splits_the_keys(precision):
    fn = at(precision, lambda *xs: jax.nn.dot_product_attention(*xs[:3], None, xs[3]))
    args = *qkv(1, 2048, group=2, dtype=F32), (jnp.arange(2048) < 1500)[None, None, None]
    (fusion,) = check(fn, *args, kinds=["attention"])["fusions"]
    assert fusion["parameters"]["split_k"] > 1


def test_a_scan_of_checkpointed_layers():
    def layers(q, k, v):
        layer = jax.checkpoint(lambda x, _: (x + causal_attention(x, k, v), None))
        return lax.scan(layer, q, length=2)[0]

    assert "attention_backward" in kinds(check(trained(layers), *qkv(64, 64, dtype=F32)))


def test_a_mesh():
    over, heads = meshes.mesh(d=2, m=2), "d.-.m d.-.m d.-.m"
    report = meshes.check(over, heads, with_gradients(causal_attention), *qkv(64, 64, dtype=F32))
    assert kinds(report) == BOTH


def with_unlike_channels_and_heads():
    q, k, v = qkv(64, 128, dtype=F32)
    channels = np.float32(10) ** np.linspace(-15, 15, 64, dtype=np.float32)
    heads = np.float32([[1e-12], [1e12]])
    return q * channels, k / channels, v * heads


def test_two_parts_keep_each_row_whatever_the_sizes_of_channels_and_heads():
    """They round Q and K to TF32, so for operands that it holds exactly they are more accurate."""
    args = [lax.reduce_precision(x, 8, 10) for x in with_unlike_channels_and_heads()]
    fn = trained(functools.partial(attention, softmax, "bsh"))
    output, _, _, dv = errors(fn, *args, axis=-1)
    assert max(output, dv) < 1e-4


def test_three_parts_keep_each_row_whatever_the_sizes_of_channels_and_heads():
    fn = trained(functools.partial(attention, softmax, "bsh"), "highest")
    output, _, _, dv = errors(fn, *with_unlike_channels_and_heads(), axis=-1)
    assert max(output, dv) < F32_ERROR


@pytest.mark.parametrize("precision", PRECISIONS)
def test_both_passes_get_the_same_bits_of_huge_scores(precision):
    """A score that differed in its last bit would have a probability of zero or infinity."""
    q, k, v = qkv(128, 128, dtype=F32)
    (_, gradients), _ = fused(trained(causal_attention, precision), q * 1e7, k * 1e8, v)
    assert all(np.isfinite(x).all() for x in gradients)
    cotangent = normal(9, *q.shape, dtype=F32)
    np.testing.assert_allclose(gradients[2].sum(1), cotangent.sum(1), atol=1e-3)


@pytest.mark.parametrize(
    "precision, depth, spilled",
    [("default", 64, [96, 0]), ("default", 128, [96, 96]), ("highest", 64, [0, 16])],
)
def test_at_full_size_parts_beat_xla_and_keep_their_tiles_in_registers(precision, depth, spilled):
    """In bytes, for each kernel. A few scalars may not fit."""
    fn = at(precision, lambda *xs: jax.vjp(causal_attention, *xs[:3])[1](xs[3]))
    report = xla_ws.inspect(fn, *[spec(2, 4096, 16, depth, dtype=F32)] * 4, strict=True)
    for fusion, most in zip(report.fusions, spilled, strict=True):
        binary = compiler.compile_kernel(fusion.bound.kernel)
        assert binary.spilled_bytes <= most and not binary.warnings


def test_three_parts_have_no_room_for_the_widest_heads():
    args = [spec(1, 256, 2, 256, dtype=F32)] * 3
    report = xla_ws.inspect(at("highest", causal_attention), *args, force=True, kinds="attention")
    assert not report.fusions and "does not fit in an SM" in report.skipped[0].reason


def mlp(x, a, b):
    return jnp.square(jnp.tanh(x @ a.T) @ b).sum()


def loss(x, w, _):
    return -jax.nn.log_softmax(x @ w.T)[:, 0].sum()


def kernel_regression(x, points, targets):
    return (jnp.exp(x @ points.T - jnp.square(points).sum(1) / 2) @ targets).sum()


@pytest.mark.parametrize("fn", [mlp, loss, kernel_regression])
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.value_and_grad(f, (0, 1))])
def test_other_pairs_of_dots_are_not_attention(fn, transform):
    args = spec(8192, 128, dtype=F32), *[spec(4096, 128, dtype=F32)] * 2
    report = xla_ws.inspect(transform(fn), *args, force=True, strict=True).to_dict()
    assert "attention" not in kinds(report)


def test_one_query_is_not_rounded_to_tf32():
    """XLA multiplies a vector without its tensor cores, so only the contract's 1e-4 is allowed."""
    q, k, v = (normal(n, 2, rows, 2, 64, dtype=F32) for n, rows in enumerate((1, 512, 512)))
    program = jax.grad(lambda *xs: (jax.nn.dot_product_attention(*xs) ** 2).sum(), (0, 1, 2))
    results, _ = fused(program, q, k, v)
    for ours, true in zip(results, exact(program, q, k, v), strict=True):
        assert np.linalg.norm(ours - true) < 1e-4 * np.linalg.norm(true)
