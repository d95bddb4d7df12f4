"""Attention's backward pass, from what `jax.grad` leaves."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax

import xla_ws
from tests.support.attentions import (
    DIFFERENTIABLE,
    MASKS,
    PENALTIES,
    SOFTMAXES,
    attention,
    causal,
    full_size,
    plain_offset_and_peaked,
    positions,
    qkv,
    random_attention,
    renormalized,
    with_a_sink,
    with_an_appended_sink,
)
from tests.support.harness import (
    BF16,
    CPU_ERROR_CAP,
    F16,
    F32,
    assert_contract,
    check,
    check_each,
    fused,
    lowered_for_h100,
    normal,
    rewritten,
    seeds,
    spec,
    with_gradients,
)
from tests.support.programs import PROGRAMS
from xla_ws.launch import choice
from xla_ws.launch.attention.block_map import block_map
from xla_ws.launch.cuda import compiler
from xla_ws.targets.cards import CARDS

PROJECTING = "linen_mha", "nnx_mha", "equinox_mha", "gpt_attention", "pair_bias_attention"
BOTH = ["attention", "attention_backward"]
DPA = functools.partial(jax.nn.dot_product_attention, implementation="xla")


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"] if fusion["kind"] != "matmul"]


def under_noise(fn, count, keep_output=True):
    """The gradients of the first `count` arguments, under a random cotangent."""
    both = with_gradients(fn, count, lambda y: normal(9, *y.shape, dtype=y.dtype))
    return both if keep_output else lambda *xs: both(*xs)[1]


def check_gradients(fn, *args, count=None, keep_output=True, **options):
    both = under_noise(fn, count or len(args), keep_output)
    report = check(both, *args, kinds=["attention"], **options)
    assert kinds(report)[:2] == BOTH, report["skipped"]
    assert not report["skipped"]
    return report


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_program_is_two_kernels_and_meets_the_contract(name):
    fn, (cotangent, primal, *rest) = PROGRAMS[f"{name}_grad"]("small")
    inputs = [(cotangent, x, *rest) for x in plain_offset_and_peaked(primal)]
    # Where q and k are projected and rounded, peaked scores cost any version more than the cap.
    caps = (CPU_ERROR_CAP, CPU_ERROR_CAP, np.inf) if name in PROJECTING else None
    found = kinds(check_each(fn, inputs, caps))
    assert [kind for kind in found if kind != "skinny_matmul"] == BOTH


@pytest.mark.parametrize("scale, shift", [(1, 4), (30, 0)], ids=["offset", "one-hot"])
def test_the_row_term_cancels_what_a_rows_gradients_share(scale, shift):
    q, k, v = (normal(seed, 1, 256, 2, 64) for seed in range(3))
    check_gradients(functools.partial(DPA, is_causal=True), q * scale, k * scale + shift, v + shift)


def test_a_sum_of_weights_of_either_sign_keeps_its_precision():
    check(under_noise(functools.partial(attention, renormalized, "bsh"), 3), *qkv(128, 128))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_at_full_size_it_fuses_by_default_and_in_place(name):
    fn, args = full_size(f"{name}_grad")
    report = xla_ws.inspect(fn, *args, kinds=["attention"], strict=True).to_dict()
    assert kinds(report) == BOTH
    assert not any(fusion["packed"] for fusion in report["fusions"])


@pytest.mark.parametrize(
    "width, deterministic, spilled",
    [(64, False, [0, 8]), (128, False, [8, 16]), (128, True, [8, 0, 0]), (256, False, [0] * 3)],
)
def test_each_kind_of_kernel_keeps_its_tiles_in_registers(width, deterministic, spilled):
    """In bytes, for the forward kernel and each backward one. A few scalars may not fit."""
    args = [spec(4, 2048, 8, width)] * 4
    fn = lambda q, k, v, cotangent: jax.vjp(DPA, q, k, v)[1](cotangent)
    report = xla_ws.inspect(fn, *args, deterministic=deterministic, strict=True)
    for fusion, most in zip(report.fusions, spilled, strict=True):
        binary = compiler.compile_kernel(fusion.bound.kernel)
        assert binary.spilled_bytes <= most and not binary.warnings
        assert binary.shared_memory <= fusion.bound.kernel.shared_memory


@pytest.mark.parametrize("seed", seeds(len(SOFTMAXES)))
def test_a_random_attention_is_fused_and_meets_the_contract(seed):
    # Other draws than the forward pass's test has, of the same spellings.
    fn, args = random_attention(seed + 4 * len(SOFTMAXES), differentiated=True)
    check_gradients(
        fn,
        *args,
        count=3,
        keep_output=seed % 2 == 0,
        warp_specialize=seed % 7 != 0,
        deterministic=seed % 5 == 0,
    )


def test_an_added_masks_gradient_is_zero_in_the_blocks_that_it_hides():
    weigh = lambda s, mask: softmax(PENALTIES["operand"](s, mask))
    q, k, v = (normal(seed, 2, 264, 4, 32) for seed in range(3))
    mask = np.where(np.tri(264, dtype=bool), normal(3, 264, 264, dtype=F32), -np.inf)
    check_gradients(functools.partial(attention, weigh, "bsh"), q, k, v, mask)


def test_an_empty_rows_zero_over_zero_reaches_all_but_the_gradients_of_hidden_keys():
    seen = lambda s, lengths: SOFTMAXES["mask after exp"](s, MASKS["both lengths"](s, lengths))
    fn = under_noise(functools.partial(attention, seen, "bsh"), 3, keep_output=False)
    args = *qkv(128, 384), jnp.array([384, 120])
    (dq, dk, dv), report = fused(fn, *args, kinds=["attention"])
    assert kinds(report) == BOTH

    rest = lambda dq, dk, dv: (dq, dk[0], dv[0], dk[1, :120], dv[1, :120])
    assert_contract(rest(dq, dk, dv), lambda *xs: rest(*fn(*xs)), *args)
    for unseen in (dk[1, 120:], dv[1, 120:]):
        assert (jnp.isnan(unseen) | (unseen == 0)).all()


def with_a_sink_as_gpt_oss_has_it(s, sink):
    both = jnp.concatenate([s, jnp.broadcast_to(sink, (*s.shape[:-1], 1))], -1)
    return softmax(both - both.max(-1, keepdims=True))[..., :-1]


SCORE_INPUTS = {
    "bias": (lambda s, x: softmax(s + x), (2, 2, 130, 200)),
    "bias of all heads": (lambda s, x: softmax(jnp.where(causal(s), s + x, -1e9)), (130, 200)),
    "bias of keys": (lambda s, x: softmax(s + x), (2, 1, 1, 200)),
    "slopes": (lambda s, x: softmax(s - x * abs(jnp.subtract(*positions(s))) / 64), (2, 1, 1)),
    "temperature": (lambda s, x: softmax(s * x), ()),
    "scale of queries": (lambda s, x: softmax(s * x), (2, 2, 130, 1)),
    "sinks": (with_a_sink, (2, 1, 1)),
    "appended sinks": (with_an_appended_sink, (2, 1, 1)),
    "sinks beside empty rows": (
        lambda s, x: with_a_sink(s + jnp.where(positions(s)[0] < 70, 0, -jnp.inf), x),
        (2, 1, 1),
    ),
    "sinks under two maxima": (with_a_sink_as_gpt_oss_has_it, (2, 1, 1)),
    "gate": (lambda s, x: softmax(s) * x, (130, 200)),
    "table": (lambda s, x: softmax(s + x[jnp.clip(jnp.subtract(*positions(s)), 0, 15)]), (16,)),
}


@pytest.mark.parametrize(
    "name, deterministic",
    [(name, False) for name in SCORE_INPUTS]
    + [(name, True) for name in SCORE_INPUTS if "sinks " not in name],
)
def test_other_inputs_of_the_scores_get_their_gradients(name, deterministic):
    weigh, shape = SCORE_INPUTS[name]
    x = normal(5, *shape, scale=0.3, mean=1, dtype=F32)
    fn = functools.partial(attention, weigh, "bsh")
    check_gradients(fn, *qkv(130, 200), x, deterministic=deterministic)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_the_row_term_cancels_against_the_gradient_as_it_was_rounded(dtype):
    """Each query sees one key, so its gradient is zero. XLA computes the cotangent in f32."""

    def gradient(q, k, v, g):
        def fn(q):
            s = jnp.where(jnp.eye(len(q[0]), dtype=bool), jnp.einsum("bqd,bkd->bqk", q, k), -1e9)
            return jnp.einsum("bqk,bkd->bqd", softmax(s), v, preferred_element_type=dtype)

        return jax.vjp(fn, q)[1]((g + g.sum(1, keepdims=True) / 3).astype(dtype))[0]

    result, report = fused(gradient, *(normal(seed, 2, 40, 32) for seed in range(4)))
    assert kinds(report) == BOTH
    assert abs(result).max() < 1e-3


def test_an_offset_of_each_row_has_no_gradient():
    def total(x, q, k, v):
        weigh = lambda s: softmax(jnp.where(causal(s), s + x, -1e4))
        return attention(weigh, "bsh", q, k, v).astype(F32).sum()

    x = normal(5, 2, 2, 130, 1, dtype=F32)
    (gradient, _), report = fused(jax.grad(total, (0, 1)), x, *qkv(130, 200))
    assert not report["skipped"]
    assert abs(gradient).max() < 1e-4


def test_rows_summed_as_written_cancel_as_xlas_do():
    """The gradient is zero. An error that a whole row shares would be left in it."""

    def total(x, q, k, v):
        return attention(lambda s: softmax(s + x), "bsh", q, k, v).astype(F32).sum()

    q, k, v = qkv(130, 520)
    report = check(jax.grad(total, (0, 3)), normal(5, 2, 2, 130, 1, dtype=F32), q / 8, k, v + 1)
    assert "attention_backward" in kinds(report)


@pytest.mark.parametrize(
    "weigh", [jax.nn.sigmoid, lambda s: jnp.where(causal(s), jax.nn.relu(s), 0)]
)
def test_attention_with_no_softmax(weigh):
    check_gradients(functools.partial(attention, weigh, "bsh"), *qkv(200, 200))


def test_a_clipped_score_is_rounded_alike_in_both_kernels():
    """The clip's gradient jumps, so scores are rounded to bf16. XLA is then no more accurate."""
    fn = under_noise(lambda q, k, v: softmax(jnp.clip(q @ k.T, -300, 300)) @ v, 3)
    args = [normal(seed, 130, 64, scale=3) for seed in range(3)]
    result, report = fused(fn, *args)
    assert kinds(report) == BOTH
    assert_contract(result, fn, *args, cap=1)


def test_softmax_with_its_custom_jvp():
    with jax.softmax_custom_jvp(True):
        check_gradients(functools.partial(DPA, is_causal=True), *qkv(200, 200))


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_the_gradient_of_one_operand(wanted):
    args = qkv(130, 130)
    fn = lambda x, *others: DPA(*others[:wanted], x, *others[wanted:])
    check_gradients(fn, args[wanted], *args[:wanted], *args[wanted + 1 :], count=1)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_with_unbatched_operands(in_axes, deterministic):
    one = lambda q, k, v: softmax(jnp.where(causal(s := q @ k.T / 8), s, -jnp.inf)) @ v
    shapes = [(130, 64) if axis is None else (2, 130, 64) for axis in in_axes]
    args = (normal(n, *shape) for n, shape in enumerate(shapes))
    check_gradients(jax.vmap(one, in_axes), *args, deterministic=deterministic)


def test_a_maximum_whose_gradient_matters_is_left_to_xla():
    """Here, shifting a row does change the result."""

    def fn(q, k, v):
        e = jnp.exp((s := q @ k.T / 8) - s.max(-1, keepdims=True))
        return e @ v / (1 + e.sum(-1, keepdims=True))

    args = [normal(seed, 128, 64) for seed in range(3)]
    report = xla_ws.inspect(under_noise(fn, 3), *args, force=True, kinds=["attention"]).to_dict()
    assert not report["fusions"]
    assert "compares" in report["skipped"][0]["reason"]


def test_a_cotangent_that_is_the_output_leaves_no_dot_to_xla():
    fn = with_gradients(jax.nn.dot_product_attention, cotangent=lambda y: y)
    report = check(fn, *qkv(130, 130))
    assert [x["kind"] for x in report["fusions"]] == ["attention", "attention_backward"]
    assert not report["skipped"]


def test_a_flattened_layer_under_a_narrow_head_is_no_attention():
    def head(x, w, u):
        return jnp.tanh(jax.nn.softplus(x @ w).reshape(1, -1) @ u)

    args = normal(0, 5, 64), normal(1, 64, 64, scale=0.125), normal(2, 320, 64, scale=0.05)
    report = check(with_gradients(head, count=1), *args)
    assert {fusion["kind"] for fusion in report["fusions"]} == {"matmul"}


def test_two_layers_with_a_shared_bias():
    def fn(x, bias):
        for _ in range(2):
            x = x + DPA(x, x, x, bias)
        return x

    report = check_gradients(fn, normal(0, 1, 128, 2, 64, scale=0.3), normal(1, 1, 2, 128, 128))
    assert kinds(report) == BOTH * 2


def test_deterministic_kernels_add_nothing_to_memory_and_repeat_their_bits(monkeypatch):
    fn, args = under_noise(functools.partial(DPA, is_causal=True), 3), qkv(512, 512, group=2)

    def adds(**options):
        report = xla_ws.inspect(fn, *args, force=True, **options)
        return any("atomic" in fusion.bound.kernel.source for fusion in report.fusions)

    assert adds()
    assert not adds(deterministic=True)
    runs = [jax.tree.leaves(fused(fn, *args, deterministic=True)[0]) for _ in range(2)]
    for first, second in zip(*runs, strict=True):
        np.testing.assert_array_equal(first, second)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert not adds()
    assert adds(deterministic=False)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("alternate", [False, True])
def test_ctas_that_take_several_tiles(monkeypatch, is_causal, alternate):
    best = choice.best_parameters
    changes = {"persistent": True, "alternate": alternate}
    monkeypatch.setattr(choice, "best_parameters", lambda *xs: replace(best(*xs), **changes))
    monkeypatch.setitem(CARDS, "h100", replace(CARDS["h100"], sms=2))
    args = [normal(seed, 1, 600, 3, 128) for seed in range(3)]
    report = check_gradients(functools.partial(DPA, is_causal=is_causal), *args, target="h100")
    assert [fusion["launch"]["grid"] for fusion in report["fusions"]] == [2, 2]


@pytest.mark.parametrize("resident", [False, True])
def test_a_last_band_of_fewer_heads(monkeypatch, resident):
    def changed(kernel_spec, card):
        forward_only = {"resident": resident} if kernel_spec.kind == "attention" else {}
        return replace(best(kernel_spec, card), persistent=False, band=2, **forward_only)

    best = choice.best_parameters
    monkeypatch.setattr(choice, "best_parameters", changed)
    args = [normal(seed, 1, 300, 3, 64) for seed in range(3)]
    report = check_gradients(functools.partial(DPA, is_causal=True), *args)
    assert [fusion["parameters"]["band"] for fusion in report["fusions"]] == [2, 2]


@pytest.mark.parametrize("warp_specialize", [True, False])
def test_the_exchange_gives_up_a_slot_before_the_tile_shrinks(monkeypatch, warp_specialize):
    monkeypatch.setitem(CARDS, "h100", replace(CARDS["h100"], sms=2))
    args = *(normal(seed, 1, 512, 1, 64) for seed in range(3)), normal(3, 1, 1, 512, 512)
    options = {"target": "h100", "warp_specialize": warp_specialize}
    report = check_gradients(functools.partial(DPA, is_causal=True), *args, **options)
    wanted = {"tile_m": 128, "tile_n": 128, "exchange_stages": 1}
    assert report["fusions"][1]["parameters"].items() >= wanted.items()


def test_the_tile_shrinks_when_a_wide_bias_and_a_mask_crowd_shared_memory():
    fn = under_noise(lambda q, k, v, bias, mask: DPA(q, k, v, bias, mask), 4)
    args = [spec(8, 1024, 16, 64)] * 3, spec(1, 16, 1024, 1024, dtype=F32)
    mask = spec(8, 1, 1024, 1024, dtype=bool)
    assert kinds(xla_ws.inspect(fn, *args[0], args[1], mask, strict=True).to_dict()) == BOTH


def test_each_tile_of_keys_visits_only_the_queries_that_see_it():
    fn = under_noise(functools.partial(DPA, is_causal=True), 3)
    bound = xla_ws.inspect(fn, *[spec(8, 512, 16, 128)] * 3).fusions[1].bound
    assert (bound.parameters.tile_m, bound.parameters.tile_n) == (128, 64)
    expected = [[0, 2, 8, 8], [2, 4, 8, 8], [4, 6, 8, 8], [6, 8, 8, 8]]
    assert block_map(bound.spec, bound.parameters, ()).tolist() == [expected]


@jax.grad
def causal_gradient(qkv):
    return (DPA(*qkv, is_causal=True).astype(F32) ** 2).sum()


def test_no_score_matrix_is_left():
    assert "8192x8192" not in rewritten(causal_gradient, [spec(1, 8192, 16, 128)] * 3)


@pytest.mark.gpu
def test_the_gradient_at_65536_tokens_needs_under_3_gib():
    compiled = lowered_for_h100(causal_gradient, [spec(1, 65536, 16, 128)] * 3).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 2**30
    q = jax.random.normal(jax.random.key(0), (1, 65536, 16, 128), BF16)
    assert all(jnp.isfinite(x).all() for x in compiled([q / 4, q[:, ::-1], q]))


def row_max(s, **options):
    return jax.lax.stop_gradient(s.max(-1, keepdims=True, **options))


def divided_late(weigh, divide=jnp.divide):
    def fn(q, k, v):
        e = weigh(jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) / 8)
        return divide(jnp.einsum("bhqk,bkhd->bhqd", e, v), e.sum(-1, keepdims=True))

    return under_noise(fn, 3, keep_output=False)


TINY_SUMS = {
    "a floor": divided_late(lambda s: jnp.exp(s - jnp.maximum(row_max(s), 20))),
    "a shift": divided_late(lambda s: jnp.exp(s - row_max(s) - 16)),
    "a factor": divided_late(lambda s: jnp.exp(s - row_max(s)) * 1e-7),
    "empty rows": divided_late(
        lambda s: jnp.where(
            keep := positions(s)[0] < 120, jnp.exp((x := jnp.where(keep, s, -1e9)) - row_max(x)), 0
        ),
        lambda o, total: o / (total + 1e-6),
    ),
    "a checkpoint": divided_late(lambda s: jnp.exp(s - row_max(s) - 9), jax.checkpoint(jnp.divide)),
}


@pytest.mark.parametrize("name", TINY_SUMS)
def test_a_gradient_divided_by_a_tiny_sum_stays_within_f16(name):
    report = check(TINY_SUMS[name], *qkv(130, 130, dtype=F16), kinds=["attention"])
    assert kinds(report)[:2] == BOTH


@pytest.mark.parametrize("initial", [None, -jnp.inf])
def test_a_division_after_the_second_dot_fuses_in_f16(initial):
    fn = divided_late(lambda s: jnp.exp(s - row_max(s, initial=initial)))
    assert kinds(check(fn, *qkv(130, 130, dtype=F16), kinds=["attention"])) == BOTH


def in_f32(weigh, cast=F16):
    def fn(q, k, v):
        s = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) / 8
        return jnp.einsum("bhqk,bkhd->bqhd", weigh(s).astype(cast), v)

    return fn


def with_empty_rows(s):
    keep = causal(s) & (positions(s)[0] < 100)
    e = jnp.where(keep, jnp.exp((x := jnp.where(keep, s, -1e9)) - row_max(x)), 0)
    return e / (e.sum(-1, keepdims=True) + 1e-15)


def gradients(fn):
    return lambda *xs: jax.vjp(fn, *xs[:-1])[1](xs[-1])


WIDE_GRADIENTS = {
    "softmax": (in_f32(softmax), 2),
    "f32 weights": (in_f32(lambda s: SOFTMAXES["cap"](s, causal(s)), F32), 2),
    "empty rows": (in_f32(with_empty_rows), 2),
    "a small factor": (in_f32(lambda s: softmax(s * 1e-3)), 2),
    "a factor of each key": (in_f32(lambda s: softmax(s * 0.9 ** positions(s)[1])), 3),
    "a factor that XLA cannot bound": (
        in_f32(lambda s: softmax(s * jnp.cos(positions(s)[0]))),
        3,
    ),
    "no softmax": (in_f32(lambda s: jnp.where(causal(s), jax.nn.sigmoid(s - 6), 0)), 3),
}


@pytest.mark.parametrize("name", WIDE_GRADIENTS)
def test_f16_keeps_a_gradient_of_any_size_that_the_program_has_in_f32(name):
    """What cannot be bounded takes a third kernel, which measures it."""
    (fn, kernels), args = WIDE_GRADIENTS[name], qkv(130, 400, dtype=F16)
    y = jax.eval_shape(fn, *args)
    scales = 0, 1e-3, 1, 1e5 if y.dtype == F32 else 1e3
    inputs = [(*args, normal(9, *y.shape, scale=x, dtype=y.dtype)) for x in scales]
    caps = [CPU_ERROR_CAP, np.inf, CPU_ERROR_CAP, CPU_ERROR_CAP]  # Small results underflow f16.
    assert len(kinds(check_each(gradients(fn), inputs, caps))) == kernels


@pytest.mark.parametrize("deterministic", [False, True])
def test_each_head_has_a_scale_of_its_own(deterministic):
    def fn(q, k, v):
        return in_f32(softmax, F32)(q, *(jnp.repeat(x, 2, 2) for x in (k, v)))

    q, k, v = qkv(130, 400, group=2, dtype=F16)
    sizes = np.array([[1e4, 1e-2], [1, 1e-2]], np.float32)[:, None, :, None]
    cotangent = normal(9, *q.shape, dtype=F32) * sizes
    (dq, dk, dv), report = fused(gradients(fn), q, k, v, cotangent, deterministic=deterministic)
    assert kinds(report)[:2] == BOTH
    each = lambda dq, dk, dv: (*dq[0].swapaxes(0, 1), *dq[1].swapaxes(0, 1), *dk, *dv)
    assert_contract(each(dq, dk, dv), lambda *xs: each(*gradients(fn)(*xs)), q, k, v, cotangent)


@pytest.mark.parametrize("keys", [slice(0, 1), slice(None)], ids=["by rows", "by elements"])
def test_the_huge_gradient_of_a_cleared_row_costs_the_others_no_range(keys):
    def fn(q, k, v):
        keep = lambda s: (positions(s)[0] < 50) & (positions(s)[1][keys] < 100)
        o = in_f32(lambda s: jnp.where(keep(s), softmax(s), 0), F32)(q, k, v)
        return o * jax.lax.rsqrt((o * o).sum(-1, keepdims=True) + 1e-24)

    report = check(under_noise(fn, 3, keep_output=False), *qkv(130, 130, dtype=F16))
    assert kinds(report) == [*BOTH, "rowwise"]


def test_a_large_gradient_of_the_scores_does_not_overflow_f16():
    q, k, v = qkv(130, 130, dtype=F16)
    cotangent = normal(9, *q.shape, scale=100, dtype=F16)
    fn = gradients(in_f32(lambda s: softmax(s * 1e4)))
    assert kinds(check(fn, q / 100, k / 100, v, cotangent)) == BOTH


def test_a_nan_in_each_row_does_not_hide_the_size_of_the_rest():
    weigh = lambda s: jnp.where(positions(s)[1] > 0, jax.nn.sigmoid(s - 4), 0)
    fn, (q, k, v) = under_noise(in_f32(weigh), 3), qkv(130, 130, dtype=F16)
    args = q, k.at[:, 0].set(jnp.nan), v
    (_, (_, dk, _)), _ = fused(fn, *args)
    assert_contract(dk[:, 1:], lambda *xs: fn(*xs)[1][1][:, 1:], *args)


def test_with_no_softmax_an_f32_gradient_does_not_pass_for_f16_values():
    def fn(q, k, v):
        p = jax.nn.sigmoid(jnp.einsum("bqhd,bkhd->bhqk", q, k) - 12)
        return jnp.einsum("bhqk,bkhd->bqhd", p, v, preferred_element_type=F32)

    q, k, v = qkv(130, 130, dtype=F16)
    # The values are small, so that the program's own dP stays within f16.
    check(gradients(fn), q / 8, k, v / 256, normal(9, *q.shape, scale=1e5, dtype=F32))


def test_with_no_softmax_an_f32_gradient_does_not_pass_for_f16_keys():
    def fn(q, gradient, v):
        s = jnp.einsum("bqhd,bkhd->bhqk", q, gradient)
        return jnp.einsum("bhqk,bkhd->bqhd", (s * 1e6).astype(F16), v)

    q, k, v = qkv(130, 130, dtype=F16)
    check(fn, q, k.astype(F32) * 1e-7, v)


def test_an_infinite_gradient_costs_the_other_rows_no_range():
    fn, args = gradients(in_f32(softmax, F32)), qkv(130, 400, dtype=F16)
    cotangent = normal(9, *args[0].shape, scale=1e-2, dtype=F32).at[:, 0, :, 0].set(jnp.inf)
    (dq, _, _), _ = fused(fn, *args, cotangent)
    assert_contract(dq[:, 1:], lambda *xs: fn(*xs)[0][:, 1:], *args, cotangent)


def test_an_output_that_overflows_f16_leaves_the_gradients_finite():
    def gradients(q, k, v, cotangent, keep):
        def attend(q, k, v):
            p = jax.nn.softmax((q @ k.mT / 8).astype(F32)).astype(F16)
            return jnp.where(keep, p / 0.9, 0) @ v

        y, pullback = jax.vjp(attend, q, k, v)
        return y, pullback(cotangent)

    spreads = {"scale": 3}, {}, {"scale": 500, "mean": 6e4}, {"scale": 1e-4}
    args = [normal(n, 2, 128, 64, dtype=F16, **x) for n, x in enumerate(spreads)]
    (y, results), _ = fused(gradients, *args, np.random.default_rng(0).random((2, 128, 128)) < 0.9)
    assert np.isinf(y).any() and all(np.isfinite(x).all() for x in results)
