"""Attention and losses keep fusing when their operands arrive in 8 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import xla_ws
from tests.fuzz.references import as_written
from tests.quantized import programs
from tests.quantized.programs import E4M3, E5M2, I8, I32, drawn
from tests.support.harness import (
    BF16,
    F32,
    assert_close,
    check,
    fused,
    normal,
    spec,
    with_gradients,
)
from tests.support.reference import exact
from xla_ws.fusion.attention import masks
from xla_ws.launch.cuda import compiler


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


def scores(dtype, is_direct, q, k):
    # Without the barrier, XLA on a GPU would drop the conversions to fp8 and back.
    pairs = jax.lax.optimization_barrier([programs.quantized(x, dtype, -1) for x in (q, k)])
    (q, q_scale), (k, k_scale) = pairs
    if not is_direct:
        return (q.astype(F32) * q_scale).astype(BF16) @ (k.astype(F32) * k_scale).astype(BF16).mT
    s = jnp.matmul(q, k.mT, preferred_element_type=I32 if dtype == I8 else F32)
    return s * q_scale * k_scale.mT


@pytest.mark.parametrize("dtype", [E4M3, I8])
@pytest.mark.parametrize("is_direct", [True, False])
def test_attention_with_quantized_queries_and_keys(dtype, is_direct):
    def attend(q, k, v):
        return jax.nn.softmax(scores(dtype, is_direct, q, k).astype(F32) / 8).astype(BF16) @ v

    assert kinds(check(attend, *(normal(n, 2, 3, 200, 64) for n in range(3)), cap=np.inf)) == [
        "attention"
    ]


@pytest.mark.parametrize("dtype", [E4M3, I8])
@pytest.mark.parametrize("linear", [programs.scaled_after, programs.scaled_before])
def test_a_loss_with_a_quantized_head(dtype, linear):
    def loss(labels, *operands):
        log_p = jax.nn.log_softmax(linear(*operands).astype(F32))
        return jnp.take_along_axis(log_p, labels[:, None], -1)

    operands = *drawn(0, (136, 128), dtype, 1), *drawn(1, (128, 1000), dtype, 0, scale=0.2)
    assert kinds(check(loss, np.arange(136) * 7, *operands, cap=np.inf)) == ["cross_entropy"]


def trained_head(dot, **dense):
    """A loss whose head is a Flax layer, with its gradients, and the arguments."""
    head = linen.Dense(dot_general_cls=dot, **dense)
    x, labels = normal(0, 2, 72, 128), np.arange(144).reshape(2, 72)
    variables = head.init(jax.random.key(0), x)

    def loss(variables, x):
        log_p = jax.nn.log_softmax(head.apply(variables, x).astype(F32))
        return -jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0]

    return with_gradients(loss, 2), variables, x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "dot, features, use_bias",
    [
        (linen.Fp8DirectDotGeneralOp, 384, False),
        (linen.Fp8DirectDotGeneralOp, 203, True),
        (linen.Fp8DotGeneralOp, 384, True),
    ],
)
def test_a_loss_whose_head_flax_trains_in_fp8(dot, features, use_bias):
    fn, *args = trained_head(dot, features=features, use_bias=use_bias, dtype=BF16)
    result, report = fused(fn, *args)
    results = result, as_written(fn)(*args), exact(fn, *args)
    assert_close(*map(programs.with_maxima_joined, results), cap=np.inf)
    assert kinds(report) == ["cross_entropy", "cross_entropy", "matmul", "matmul"]
    forward, backward, *_ = report["fusions"]
    assert sum(x.startswith("f8") for x in forward["inputs"]) == 2
    tiles = f"f8E5M2[2,72,{features}]", f"f8E5M2[{features},2,72]"
    assert set(backward["outputs"]) - {f"bf16[{features}]"} == {*tiles, "bf16[]"}


def loss_with_a_quantized_gradient(quantize, linear):
    """`quantize` gives the gradient's elements, their scale, and what the next step needs."""

    def step(labels, x, x_scale, w, w_scale):
        def loss(logits):
            log_p = jax.nn.log_softmax(logits.astype(F32))
            return -jnp.take_along_axis(log_p, labels[:, None], -1).sum()

        g, g_scale, kept = quantize(jax.grad(loss)(linear(x, x_scale, w, w_scale)))
        return linear(g, g_scale, w.T, w_scale), linear(x.T, x_scale, g, g_scale), kept

    return step


@pytest.mark.parametrize("linear", [programs.scaled_after, programs.scaled_before])
def test_a_gradient_of_logits_in_int8(linear):
    def quantize(g):
        elements, _ = programs.delayed(g, jnp.float32(1 / 127), I8)
        return elements, jnp.float32(1 / 127), abs(g).max(-1)

    operands = *drawn(0, (136, 128), I8), *drawn(1, (128, 272), I8, scale=0.2)
    step = loss_with_a_quantized_gradient(quantize, linear)
    report = check(step, np.arange(136), *operands, cap=np.inf)
    assert kinds(report) == ["cross_entropy", "cross_entropy", "matmul", "matmul"]


def test_logits_that_are_returned_too_are_saved_as_their_sums_in_int32():
    def step(labels, x, x_scale, w, w_scale):
        logits = programs.scaled_after(x, x_scale, w, w_scale)
        inner = loss_with_a_quantized_gradient(quantize, programs.scaled_after)
        return inner(labels, x, x_scale, w, w_scale), logits

    def quantize(g):
        return programs.delayed(g, jnp.float32(1 / 127), I8)[0], jnp.float32(1 / 127), abs(g).max()

    operands = *drawn(0, (136, 128), I8), *drawn(1, (128, 272), I8, scale=0.2)
    forward, *_ = check(step, np.arange(136), *operands, cap=np.inf)["fusions"]
    assert forward["kind"] == "cross_entropy" and "i32[136,272]" in forward["outputs"]


def test_a_gradient_that_is_scaled_by_its_own_maximum_stays_with_xla():
    step = loss_with_a_quantized_gradient(
        lambda g: (*programs.quantized(g, E5M2), ()), programs.scaled_after
    )
    operands = *drawn(0, (136, 128), E4M3), *drawn(1, (128, 272), E4M3)
    report = xla_ws.inspect(step, np.arange(136), *operands, force=True).to_dict()
    assert "cross_entropy" not in kinds(report)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_head_in_fp8_fuses_by_default_and_compiles_without_spills():
    head = linen.Dense(
        32768, use_bias=False, dtype=BF16, dot_general_cls=linen.Fp8DirectDotGeneralOp
    )
    x, labels = spec(8192, 2048), spec(8192, 1, dtype=I32)

    def loss(variables, x, labels):
        log_p = jax.nn.log_softmax(head.apply(variables, x).astype(F32))
        return -jnp.take_along_axis(log_p, labels, -1).mean()

    variables = jax.eval_shape(head.init, jax.random.key(0), x)
    forward, backward = xla_ws.inspect(jax.grad(loss, (0, 1)), variables, x, labels).fusions
    for fusion in (forward, backward):
        binary = compiler.compile_kernel(fusion.bound.kernel)
        assert (binary.spilled_bytes, binary.hazard) == (0, None)


def matmul_in_8_bits(dtype, x, y):
    """As qwix has it: scales in bf16, which are one for a row of zeros, and a clip."""

    def quantized(x, axis):
        most = programs.largest(dtype)
        scale = abs(x).max(axis, keepdims=True) / most
        scale = jnp.where(scale < 1e-19, 1, scale)
        return programs.narrowed(jnp.clip(x / scale, -most, most), dtype), scale

    (x, x_scale), (y, y_scale) = quantized(x, -1), quantized(y, -2)
    sums = jnp.matmul(x, y, preferred_element_type=I32 if dtype == I8 else BF16)
    return sums.astype(BF16) * x_scale * y_scale


@pytest.mark.parametrize("dtype", [E4M3, I8])
def test_attention_with_quantized_probabilities(dtype):
    def attend(q, k, v):
        s = jnp.where(jnp.tri(200, dtype=bool), matmul_in_8_bits(dtype, q / 8, k.mT), -2e38)
        return matmul_in_8_bits(dtype, jax.nn.softmax(s), v)

    qkv = [normal(n, 1, 3, 200, 64) for n in range(3)]
    assert kinds(check(attend, *qkv, cap=np.inf)) == ["attention", "attention_backward"]
    fusions = xla_ws.inspect(attend, *qkv, force=True).fusions
    assert all(masks.find(x.bound.spec.expression) for x in fusions)


def probabilities(q, k):
    return jax.nn.softmax((q @ k.mT).astype(F32) / 8).astype(BF16)


@pytest.mark.parametrize("dtype, axis", [(E4M3, -1), (E4M3, None), (I8, -1)])
def test_attention_whose_probabilities_are_dequantized(dtype, axis):
    def attend(q, k, v):
        p, scale = programs.quantized(probabilities(q, k), dtype, axis)
        return (p.astype(BF16) * scale.astype(BF16)) @ v

    report = check(attend, *(normal(n, 1, 2, 136, 64) for n in range(3)), cap=np.inf)
    assert kinds(report) == ["attention", "attention_backward"]


def test_both_kernels_round_large_scores_whose_probabilities_become_integers():
    def attend(q, k, v):
        p, scale = programs.quantized(jax.nn.softmax(q @ k.mT), I8, -1)
        return (p.astype(BF16) * scale.astype(BF16)) @ v

    k, v = normal(0, 2, 16, 64, scale=2), normal(1, 2, 16, 64)
    assert kinds(check(attend, k, k, v, cap=np.inf)) == ["attention", "attention_backward"]


@pytest.mark.parametrize("dtype", [E4M3, I8])
def test_probabilities_with_scales_by_blocks_are_refused_as_such(dtype):
    def attend(q, k, v, v_scale):
        p, scale = programs.in_blocks(probabilities(q, k), dtype)
        result = I32 if dtype == I8 else BF16
        parts = jnp.einsum("hqbk,hbkd->hbqd", p, v, preferred_element_type=result).astype(BF16)
        return (parts * scale.swapaxes(1, 2).astype(BF16) * v_scale).sum(1)

    q, v = spec(2, 256, 64), (spec(2, 2, 128, 64, dtype=dtype), spec(2, 2, 1, 64))
    first, _ = xla_ws.inspect(attend, q, q, *v, force=True).to_dict()["fusions"]
    assert first["shortfall"]["reason"] == (
        "not fused as attention: its probabilities have a scale for each block of keys"
    )
