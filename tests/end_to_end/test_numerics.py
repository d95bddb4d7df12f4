"""The contract on data like that of trained models, and on values that are computed twice."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.fuzz.references import as_written
from tests.support.harness import (
    BF16,
    F16,
    F32,
    ON_GPU,
    UNCAPPED,
    assert_close,
    check,
    dot_in_f32,
    fused,
    normal,
    rewritten,
    spec,
    with_gradients,
)
from tests.support.reference import exact

check_uncapped = functools.partial(check, cap=UNCAPPED)


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


def causal(scores, fill=-jnp.inf):
    return jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, fill)


def scores(q, k, dtype=F32):
    return jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=dtype) * q.shape[-1] ** -0.5


def attention(q, k, v, mask=causal, casts=True):
    p = jax.nn.softmax(mask(scores(q, k)))
    return jnp.einsum("hqk,hkd->hqd", p.astype(v.dtype) if casts else p, v)


def drawn(length=256, depth=64, dtype=F32):
    return [normal(seed, 2, length, depth, dtype=dtype) for seed in range(3)]


# Values that are computed twice.


def confident(tokens=64, width=128, words=1024, logit=17.0):
    """As after fine-tuning: the right word scores about `logit`, and the loss is near zero."""
    table = normal(0, words, width, scale=width**-0.5, dtype=F32)
    labels = np.random.default_rng(1).integers(0, words, tokens, np.int32)
    rows = table[labels]
    x = logit * rows / (rows**2).sum(-1, keepdims=True) + normal(2, tokens, width, dtype=F32)
    return x.astype(BF16), table.astype(BF16), labels


LOGITS = {
    "plain": lambda z: z,
    "temperature": lambda z: z / 0.7,
    "bias": lambda z: z + normal(3, z.shape[-1]),
    "cap": lambda z: 30 * jnp.tanh(z / 30),
}


def gradient_in_chunks(scaled, x, table, labels):
    """One loop saves each token's logsumexp, and another computes the logits again."""
    chunks = lambda *arrays: [a.reshape(2, -1, *a.shape[1:]) for a in arrays]
    logits = lambda x: scaled(x @ table.T).astype(F32)
    totals = lax.map(lambda x: jax.nn.logsumexp(logits(x), -1), *chunks(x))

    def backward(chunk):
        x, labels, total = chunk
        p = jnp.exp(logits(x) - total[:, None])
        return (p - jax.nn.one_hot(labels, len(table))).astype(BF16) @ table

    return lax.map(backward, (*chunks(x, labels), totals))


@pytest.mark.parametrize("logits", LOGITS)
@pytest.mark.parametrize("kind", ["matmul", "cross_entropy"])
def test_logits_agree_with_the_logsumexp_of_another_loop(kind, logits):
    fn = functools.partial(gradient_in_chunks, LOGITS[logits])
    assert kind in kinds(check_uncapped(fn, *confident(), kinds=kind))


@pytest.mark.parametrize("logits", LOGITS)
@pytest.mark.parametrize("kind", ["matmul", "cross_entropy"])
def test_xla_may_not_skip_a_rounding_of_the_copy_that_is_left_to_it(kind, logits):
    """cuBLAS would apply a bias or a scale before it rounds, and the CPU does not round at all."""

    def fn(x, table):
        def logsumexp(x):
            return jax.nn.logsumexp(LOGITS[logits](x @ table.T).astype(F32), -1)

        def probabilities(chunk):
            x, total = chunk
            return jnp.exp(LOGITS[logits](x @ table.T).astype(F32) - total[:, None])

        return lax.map(probabilities, (x, lax.map(logsumexp, x))).sum(-1)

    x, table, _ = confident()
    with xla_ws.enabled(simulate=not ON_GPU, force=True, strict=True, kinds=kind):
        lowered = jax.jit(fn).lower(x.reshape(2, 32, -1), table)
    assert f"xla_ws_{kind}" in lowered.as_text()
    through_cublas = {"xla_gpu_enable_triton_gemm": False} if ON_GPU else None
    sums = lowered.compile(through_cublas)(x.reshape(2, 32, -1), table)
    assert np.mean(abs(sums - 1) < 1e-4) > 0.95


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize("logits", LOGITS)
def test_logits_that_cublas_would_round_once_stay_with_xla_between_two_jits(logits, in_a_loop):
    def each(fn, *chunks):
        return lax.map(lambda xs: fn(*xs), chunks) if in_a_loop else fn(*chunks)

    def forward(x, table):
        return each(lambda x: jax.nn.logsumexp(LOGITS[logits](x @ table.T).astype(F32), -1), x)

    def backward(x, table, total):
        def gradient(x, total):
            p = jnp.exp(LOGITS[logits](x @ table.T).astype(F32) - total[..., None])
            return p.astype(BF16) @ table

        return each(gradient, x, total)

    def both(x, table):
        return backward(*lax.optimization_barrier((x, table, forward(x, table))))

    x, table, total = spec(2, 4096, 256), spec(32768, 256), spec(2, 4096, dtype=F32)
    assert xla_ws.inspect(both, x, table).fusions
    assert xla_ws.inspect(lambda *xs: forward(*xs).mean(), x, table).fusions
    for report in xla_ws.inspect(forward, x, table), xla_ws.inspect(backward, x, table, total):
        assert bool(report.fusions) == (logits == "plain")
        assert report.fusions or "passes between programs" in report.skipped[0].reason


@pytest.mark.parametrize(
    ("combine", "shape"), [(jnp.multiply, ()), (jnp.divide, (8, 1, 1)), (jnp.add, (8, 2048, 2048))]
)
def test_the_gradient_of_a_temperature_or_a_bias_is_not_taken_for_a_logsumexp(combine, shape):
    def loss(q, k, v, learned):
        s = combine(jnp.einsum("bqhd,bkhd->bhqk", q, k), learned)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(s), v).astype(F32).sum()

    report = xla_ws.inspect(jax.grad(loss, range(4)), *[spec(4, 2048, 8, 64)] * 3, spec(*shape))
    assert {x["kind"] for x in report.to_dict()["fusions"]} == {"attention", "attention_backward"}
    assert not report.skipped


def test_the_gradients_of_two_copies_of_the_logits_cancel():
    def total_probability(w, x):
        logits = lambda x: (8 * jnp.tanh(x @ w / 8)).astype(F32)
        lse = jax.nn.logsumexp(logits(x), -1, keepdims=True)
        return jnp.exp(logits(lax.optimization_barrier(x)) - lse).sum()

    w, x = normal(0, 16, 256, scale=2), normal(1, 64, 16)
    dw, report = fused(jax.grad(total_probability), w, x, kinds=["cross_entropy"])
    assert kinds(report) == ["cross_entropy"] * 2 and abs(dw).mean() < 1e-5


def flash_attention_by_hand(q, k, v):
    """Gives what dV is made of: each row of the probabilities, computed again, sums to one."""
    s = causal(scores(q, k, BF16)).astype(F32)
    total = jax.nn.logsumexp(s, -1, keepdims=True)
    out = jnp.exp(s - total).astype(BF16) @ v
    q, k, total = lax.optimization_barrier((q, k, total))
    again = jnp.exp(causal(scores(q, k, BF16)).astype(F32) - total)
    return out, jnp.einsum("hqk,hqd->hkd", again.astype(BF16), v), again.sum(-1)


@pytest.mark.parametrize("wanted", [["attention"], ["matmul"], ["attention", "matmul"]], ids=str)
def test_scores_agree_with_a_saved_logsumexp(wanted):
    q, k, v = drawn(128, 48, BF16)
    fn = lambda *xs: flash_attention_by_hand(*xs)
    (*_, sums), report = fused(fn, 8 * q, k, v, kinds=wanted)
    assert wanted[0] in kinds(report)
    # The order of a dot's sum can tip a score's rounding.
    assert np.mean(abs(sums - 1) < 1e-4) > 0.98


@pytest.mark.parametrize("logits", LOGITS)
def test_log_probabilities_do_not_depend_on_what_else_a_program_computes(logits):
    def fn(has_metric, x, table, labels):
        z = LOGITS[logits](x @ table.T).astype(F32)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(z), labels[:, None], 1)[:, 0]
        return chosen, (z.argmax(-1) == labels).mean() if has_metric else None

    x, table, labels = confident(logit=8.0)
    args = x.at[:, 0].set(-20), table.at[:, 0].set(1), labels
    xla, _ = as_written(functools.partial(fn, False))(*args)
    for has_metric in (False, True):
        (ours, _), report = fused(functools.partial(fn, has_metric), *args)
        assert kinds(report) == ["cross_entropy"]
        assert np.median(abs(ours - xla)) < 1e-5


def test_what_follows_a_stored_dot_is_computed_from_the_stored_value():
    def fn(x, w):
        y = x @ w
        return y, y * y

    (y, square), _ = fused(fn, normal(0, 128, 64), normal(1, 64, 128))
    np.testing.assert_array_equal(square, y * y)


def test_the_root_of_a_rounded_value_does_not_tip_the_ties_of_a_sum():
    def fn(x, w, residual):
        y = residual + lax.rsqrt(1 + jnp.square(x @ w))
        return lax.optimization_barrier(y).astype(F32).mean()

    x, w = normal(0, 256, 64), normal(1, 64, 256, scale=0.02)
    assert kinds(check(fn, x, w, normal(2, 256, 256, scale=0.1, mean=0.7))) == ["matmul"]


def test_every_rounding_is_kept_if_xla_may_keep_no_excess_precision():
    """The dot is exact in f32, so the order of its sum cannot matter."""
    fn = lambda x, w, b: (x @ w + b) * 0.3 + b
    x, w = (jnp.round(4 * normal(seed, 128, 128)) for seed in range(2))
    args = x, w, normal(2, 128, scale=100)
    strictly = jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})
    with xla_ws.enabled(simulate=jax.default_backend() == "cpu", force=True, strict=True):
        assert "custom_call" in strictly.lower(*args).as_text()
        ours = strictly(*args)
    np.testing.assert_array_equal(ours, as_written(fn)(*args))
    assert not np.array_equal(fused(fn, *args)[0], ours)


def test_a_reduce_precision_stays_on_scores_that_are_left_to_xla():
    def fn(q, k, x, w):
        s = lax.reduce_precision(jnp.tanh(scores(q, k, BF16)), 8, 7)
        return jax.nn.softmax(s.astype(F32)), jax.nn.silu(x @ w) * (x @ w[::-1])

    text = rewritten(fn, *[spec(2, 256, 64)] * 2, spec(8192, 1024), spec(1024, 4096))
    assert "xla_ws_matmul" in text and "xla_ws.rounded" not in text
    assert re.search(r"reduce_precision.*e8m7 : tensor<2x256x256xbf16>", text)


# Operands in f32.


def means(seed, count, length=256, depth=64):
    """Each of `count` runs of tokens shares a mean, as the documents of a packed batch do."""
    return np.repeat(normal(seed, 2, count, depth, dtype=F32), length // count, 1)


def packed(s):
    document = jnp.arange(s.shape[-1]) // 64
    return causal(jnp.where(document[:, None] == document, s, -jnp.inf))


@pytest.mark.parametrize(
    ("depth", "documents", "deterministic"), [(64, 1, False), (128, 4, False), (64, 4, True)]
)
def test_keys_that_share_a_mean(depth, documents, deterministic):
    q, k, v = drawn(depth=depth)
    args = q + means(3, 1, depth=depth), k + 30 * means(4, documents, depth=depth), v
    fn = with_gradients(functools.partial(attention, mask=packed if documents > 1 else causal))
    report = check(fn, *(x.astype(BF16) for x in args), deterministic=deterministic)
    assert kinds(report)[:2] == ["attention", "attention_backward"]


@pytest.mark.parametrize("wide", range(3), ids=["queries", "keys", "values"])
@pytest.mark.parametrize("size", [1, 1e-20, 1e20])
def test_an_f32_operand_keeps_its_accuracy_and_range(wide, size):
    """Most of the f32 operand is a part that all its rows share, and that cancels."""
    q, k, v = drawn(128)
    args = [q, k, v]
    args[wide] = size * (args[wide] + (3 if wide == 2 else 20) * means(3, 1, 128))
    if wide < 2:
        args[1 - wide] = args[1 - wide] / size / (1 if wide else 8)
    args = [x if n == wide else x.astype(BF16) for n, x in enumerate(args)]

    def fn(q, k, v):
        p = jax.nn.softmax(causal(scores(q, k)))
        return p.astype(BF16) @ v if wide == 2 else p @ v

    assert kinds(check_uncapped(fn, *args)) == ["attention"]


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_f32_probabilities_and_their_gradients(dtype):
    fn = with_gradients(functools.partial(attention, casts=False))
    assert kinds(check(fn, *drawn(dtype=dtype))) == ["attention", "attention_backward"]


def test_small_f32_probabilities_keep_their_precision_in_f16():
    """The first key is a sink with no value, and leaves each other a probability near 1e-7."""
    q, k, v = drawn()
    q, k, v = q.at[..., 0].set(8), k.at[..., 0].set(0).at[:, 0, 0].set(16), v.at[:, 0].set(0)
    fn = functools.partial(attention, mask=lambda s: s, casts=False)
    assert kinds(check(fn, *(x.astype(F16) for x in (q, k, v)))) == ["attention"]


def test_f32_queries_beside_f16_keys_keep_their_range():
    q, k, v = drawn()
    args = q.astype(F32) * 1e6, (k / 1e3).astype(F16), v.astype(F16)
    assert kinds(check_uncapped(attention, *args)) == ["attention"]


def test_narrow_float32_rounds_an_f32_operand_once():
    q, kv = spec(2, 256, 64, dtype=F32), spec(2, 256, 64)
    for narrows in (False, True):
        (fusion,) = xla_ws.inspect(attention, q, kv, kv, force=True, narrow_float32=narrows).fusions
        assert ("queries_low" in fusion.bound.kernel.source) != narrows


# Large scores.

MASKS = {
    "none": lambda s: s,
    "-inf": causal,
    "-1e9": functools.partial(causal, fill=-1e9),
    "-1e30": functools.partial(causal, fill=-1e30),
    "lowest": functools.partial(causal, fill=float(jnp.finfo(F32).min)),
    "added": lambda s: s + causal(jnp.zeros(s.shape[-2:]), -1e9),
}


@pytest.mark.parametrize("mask", MASKS)
def test_scores_of_any_size(mask):
    """A finite penalty hides nothing from scores that outweigh it."""
    q, k, v = drawn(264, 48)

    def fn(q, k, v):
        out, backward = jax.vjp(lambda v: attention(q, k, v, MASKS[mask]), v)
        return out, backward(v)

    inputs = [[x.astype(BF16) for x in (size * q, k, v)] for size in (1e2, 1e6, 1e11, 1e33)]
    with xla_ws.enabled(simulate=jax.default_backend() == "cpu", force=True, strict=True):
        ours = jax.jit(lambda *xs: fn(*xs))
        assert "xla_ws_attention" in ours.lower(*inputs[0]).as_text()
        results = [ours(*args) for args in inputs]
    xla = as_written(fn)
    for result, args in zip(results, inputs, strict=True):
        assert_close(result, xla(*args), exact(fn, *args))


@pytest.mark.parametrize("mask", ["none", "-inf"])
@pytest.mark.parametrize("size", [1e4, 1e10])
def test_gradients_of_a_softmax_with_large_scores(size, mask):
    """Every row is one-hot, so dV is exact in XLA, and dQ and dK cancel to nothing."""
    q, k, v = (x.astype(BF16) for x in drawn(depth=48))
    fn = with_gradients(functools.partial(attention, mask=MASKS[mask]))
    args = (q * size).astype(BF16), k, v
    (out, (dq, dk, dv)), report = fused(fn, *args)
    assert kinds(report) == ["attention", "attention_backward"]
    pick = lambda result: (result[0], result[1][2])
    assert_close((out, dv), pick(as_written(fn)(*args)), pick(exact(fn, *args)))
    assert np.isfinite(dq.astype(F32)).all() and np.isfinite(dk.astype(F32)).all()


@pytest.mark.parametrize(
    "mask",
    [
        lambda s: jnp.where(jnp.arange(256)[:, None] > 200, -9e6, causal(s)),
        lambda s: jnp.where(jnp.arange(256)[:, None] > 200, -1e30, jnp.tanh(jnp.sin(s))),
    ],
    ids=["beside another mask", "of whole rows"],
)
def test_gradients_under_a_fill_that_every_block_applies(mask):
    fn = with_gradients(functools.partial(attention, mask=mask))
    assert kinds(check(fn, *drawn(depth=48, dtype=BF16))) == ["attention", "attention_backward"]


def test_a_softmax_that_subtracts_a_share_of_its_maximum_divides_before_it_multiplies():
    def fn(q, k, v):
        s = dot_in_f32(q, k.T)
        e = jnp.exp(s - s.max(-1, keepdims=True) * 0.5)
        return (e / e.sum(-1, keepdims=True)).astype(BF16) @ v

    q = k = jnp.eye(64, dtype=BF16) * 13
    check(fn, q, k, normal(0, 64, 64, scale=100))


def test_one_query_whose_scores_are_below_the_fill_of_its_cache():
    def fn(q, k, v, lengths):
        hide = lambda s: jnp.where(jnp.arange(1024) < lengths[:, None, None], s, -1e9)
        return attention(q, k, v, hide)

    q, k, v = (abs(normal(seed, 2, length, 64)) for seed, length in enumerate((1, 1024, 1024)))
    lengths = np.array([100, 300], np.int32)
    for size in (1, -1e10):
        assert kinds(check(fn, (q * size).astype(BF16), k, v, lengths)) == ["attention"]


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("size", [1e4, 1e10, 1e20])
def test_logits_of_any_size(size, dtype):
    def loss(x, table, labels):
        z = jnp.dot(x, table.T, preferred_element_type=dtype).astype(F32) * 0.7
        return -jnp.take_along_axis(jax.nn.log_softmax(z), labels[:, None], 1).mean()

    x, table, labels = confident(logit=0.0)
    fn = jax.value_and_grad(loss, (0, 1))
    assert "cross_entropy" in kinds(check_uncapped(fn, (x * size).astype(BF16), table, labels))
