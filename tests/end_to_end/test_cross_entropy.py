"""A projection and its loss, forward and backward."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xla_ws
from tests.fuzz.references import as_written
from tests.support import losses
from tests.support.attentions import full_size
from tests.support.harness import (
    BF16,
    CPU_ERROR_CAP,
    F16,
    F32,
    UNCAPPED,
    check,
    fused,
    normal,
    rewritten,
    seeds,
    spec,
)
from tests.support.programs import PROGRAMS
from xla_ws.fusion.cross_entropy import saving
from xla_ws.launch import build

SHARED = [f"{x}cross_entropy{grad}" for x in ("", "one_hot_") for grad in ("", "_grad")]

HEADS = {
    "tied": lambda x, w, b: x @ w.T,
    "biased": lambda x, w, b: x @ w.T + b,
    "biased in f32": lambda x, w, b: (x @ w.T).astype(F32) + b.astype(F32),
    "f32": lambda x, w, b: jnp.matmul(x, w.T, preferred_element_type=F32),
    "mapped": lambda x, w, b: jax.vmap(jax.vmap(lambda row: w @ row + b))(x),
    "flat": lambda x, w, b: (x.reshape(-1, x.shape[-1]) @ w.T).reshape(*x.shape[:2], -1),
}


def example(seq=70, width=96, vocabulary=301, scale=3, dtype=BF16):
    x = normal(0, 2, seq, width, dtype=dtype)
    w = normal(1, vocabulary, width, scale=scale * width**-0.5, dtype=dtype)
    labels = np.random.default_rng(0).integers(0, vocabulary, (2, seq))
    return x, w, normal(2, vocabulary, dtype=dtype), jnp.asarray(labels)


def per_token(loss=losses.integer_labels, head="tied"):
    return lambda x, w, b, labels: loss(HEADS[head](x, w, b), labels)


def training(each):
    """The losses per token, since a mean would hide a missing term, and its gradients."""

    def mean(*args):
        return (terms := each(*args)).mean(), terms

    return jax.grad(mean, (0, 1, 2), has_aux=True)


def kinds(report):
    assert not report["skipped"]
    return [fusion["kind"] for fusion in report["fusions"]]


def large_types(text, vocabulary):
    """The arrays with a row of logits for each of 4096 tokens, outside the kernels' functions."""
    main = text[: text.index("func.func private")]
    return set(re.findall(rf"tensor<(?:4096|4x1024)x{vocabulary}x(\w+)>", main))


@pytest.mark.parametrize("name", SHARED)
def test_each_program_meets_the_contract(name):
    fn, args = PROGRAMS[name]("small")
    assert kinds(check(fn, *args)) == ["cross_entropy"] * (1 + name.endswith("grad"))


@pytest.mark.parametrize("name", SHARED)
def test_at_full_size_it_fuses_by_default_and_compiles_without_spills(name):
    fn, args = full_size(name)
    report = xla_ws.inspect(fn, *args, target="h100")
    assert kinds(report.to_dict()) == ["cross_entropy"] * (1 + name.endswith("grad"))
    for x in report.fusions if name == "cross_entropy_grad" else ():
        _, binary = build.compiled(x.bound.spec, x.choice.parameters, x.choice.card)
        assert (binary.spilled_bytes, binary.warnings) == (0, [])
        assert binary.shared_memory <= x.bound.kernel.shared_memory


@pytest.mark.parametrize("loss", losses.LOSSES)
def test_each_spelling_and_its_gradient_meet_the_contract(loss):
    assert kinds(check(training(per_token(loss)), *example())) == ["cross_entropy"] * 2


@pytest.mark.parametrize(
    "loss",
    [
        losses.integer_labels,
        losses.indexed,
        losses.smoothed,
        losses.smoothed_by_a_mean,
        losses.capped,
        losses.shifted_twice,
        losses.shifted_afterwards,
    ],
)
def test_logits_reach_memory_only_for_a_gradient_and_in_16_bits(loss):
    args = spec(4, 1024, 512), spec(50257, 512), spec(50257), spec(4, 1024, dtype=jnp.int32)
    assert not large_types(rewritten(per_token(loss), *args), r"50\d\d\d")
    text = rewritten(training(per_token(loss)), *args)
    assert large_types(text, r"50\d\d\d") == large_types(text, 50304) == {"bf16"}


@pytest.mark.parametrize("seed", seeds(6))
def test_a_random_loss_is_fused_and_meets_the_contract(seed, monkeypatch):
    draw = random.Random(seed)
    head = list(HEADS)[seed % len(HEADS)]
    loss = draw.choice([x for x in losses.LOSSES if x is not losses.differentiated_maximum])
    sizes = draw.choice([9, 64, 129]), draw.choice([40, 64, 264]), draw.choice([40, 256, 257, 777])
    dtype = draw.choice([BF16, BF16, F16])
    if draw.random() < 0.4:
        monkeypatch.setattr(saving, "MAX_LOGITS", sizes[0] * sizes[2])
    fn = draw.choice([lambda f: f, training, training])(per_token(loss, head))
    report = check(fn, *example(*sizes, dtype=dtype), warp_specialize=draw.random() < 0.8)
    assert set(kinds(report)) == {"cross_entropy"}


@pytest.mark.parametrize("head", ["tied", "f32"])
@pytest.mark.parametrize(
    "offset, scale, is_learned", [(-100, 3, False), (0, 30, False), (0, 30, True)]
)
def test_offset_and_peaked_logits_meet_the_contract(head, offset, scale, is_learned):
    x, w, b, labels = example(scale=scale)
    x, w = x.at[..., 0].set(8), w.at[:, 0].set(offset / 8)
    labels = (x.astype(F32) @ w.T.astype(F32)).argmax(-1) if is_learned else labels
    cap = UNCAPPED if head == "tied" else CPU_ERROR_CAP
    assert len(kinds(check(training(per_token(head=head)), x, w, b, labels, cap=cap))) == 2


@pytest.mark.parametrize(
    "loss", [losses.integer_labels, losses.picked_log_softmax, losses.smoothed]
)
def test_labels_out_of_range_give_what_the_program_says(loss):
    x, w, b, labels = example()
    labels = labels.at[0, :5].set(jnp.array([-100, -1, 301, 310, -400]))
    assert len(kinds(check(training(per_token(loss)), x, w, b, labels))) == 2


@pytest.mark.parametrize("fill", [-1e9, float(jnp.finfo(F32).min)])
@pytest.mark.parametrize("loss", [losses.smoothed, losses.smoothed_by_a_mean, losses.with_entropy])
def test_a_row_of_fills_has_the_programs_loss(loss, fill):
    def each(x, w, b, labels):
        return loss(jnp.where((labels % 4 == 0)[..., None], fill, (x @ w.T).astype(F32)), labels)

    # Rounding decides what such a row means, so the answer is XLA's.
    args = example()
    (gradients, ours), report = fused(training(each), *args)
    filled = np.asarray(args[-1] % 4 == 0)
    np.testing.assert_allclose(ours[filled], jax.jit(each)(*args)[filled], rtol=1e-5)
    assert all(jnp.isfinite(x).all() for x in gradients)
    assert len(kinds(report)) == 2


@pytest.mark.parametrize(
    "scores",
    [
        lambda s: -10 * s,
        lambda s: jnp.where(jnp.arange(301) % 32 == 0, s * 1e-3, -1e9),
        lambda s: s[..., :-7] * 1e-3,
    ],
)
def test_columns_that_do_not_count_cost_the_others_no_precision(scores):
    x, w, b, labels = example()
    w = w.at[::32].multiply(1e3).at[-7:].multiply(1e7) if scores(jnp.ones(301))[0] > 0 else w
    each = per_token(lambda s, labels: losses.integer_labels(scores(s), labels // 64 * 32))
    cap = UNCAPPED if scores(jnp.ones(301))[0] < 0 else CPU_ERROR_CAP
    assert len(kinds(check(training(each), x, w, b, labels, cap=cap))) == 2


def test_a_one_hot_label_passes_over_logits_of_minus_infinity_as_it_does_in_xla():
    def loss(s, labels):
        logs = jax.nn.log_softmax(jnp.where(jnp.arange(301) < 294, s.astype(F32), -jnp.inf))
        return -(logs * jax.nn.one_hot(labels % 294, 301)).sum(-1)

    assert kinds(check(training(per_token(loss)), *example())) == ["cross_entropy"] * 2


def test_a_nan_stays_in_its_own_token():
    x, w, b, labels = example()
    check(per_token(), x.at[0, 3, 5].set(jnp.nan), w, b, labels)


def one_hot_loss(s, labels):
    return -(jax.nn.log_softmax(s.astype(F32)) * jax.nn.one_hot(labels, s.shape[-1])).sum(-1)


@pytest.mark.parametrize("vocabulary", [2, 301])
@pytest.mark.parametrize("poison", [jnp.nan, jnp.inf])
def test_a_token_with_no_label_has_no_loss_whatever_its_logits(poison, vocabulary):
    x, w, b, labels = example(vocabulary=vocabulary)
    args = x.at[0, 3, 5].set(poison), w, b, labels.at[0, 3].set(-100)
    ours, report = fused(per_token(one_hot_loss), *args)
    assert kinds(report) == ["cross_entropy"]
    assert ours[0, 3] == 0 and jnp.isfinite(ours).all()


def test_an_infinite_cotangent_of_a_one_hot_loss_gives_xlas_infinities():
    def gradient(x, w, b, labels, cotangent):
        return jax.vjp(lambda w: per_token(one_hot_loss)(x, w, b, labels), w)[1](cotangent)

    report = check(gradient, *example(), jnp.ones((2, 70)).at[0, 3].set(jnp.inf))
    assert kinds(report) == ["cross_entropy"] * 2


def test_features_that_are_repeated_before_the_projection():
    def each(x, w, b, labels):
        return per_token()(jnp.repeat(x[..., :48], 2, -1), w, b, labels)

    assert kinds(check(training(each), *example())) == ["cross_entropy"] * 2


@pytest.mark.parametrize("label", [jnp.inf, -jnp.inf])
def test_an_infinite_soft_label_gives_an_infinite_loss(label):
    def each(x, w, targets):
        return -(targets * jax.nn.log_softmax((x @ w.T).astype(F32))).sum(-1)

    x, w, _, _ = example()
    targets = jax.nn.softmax(normal(5, 2, 70, 301, dtype=F32))
    args = x, w, targets.at[0, jnp.arange(70), 4 * jnp.arange(70)].set(label)
    ours, report = fused(each, *args)
    assert kinds(report) == ["cross_entropy"]
    assert (ours[0] == label).all() and jnp.isfinite(ours[1]).all()


@pytest.mark.parametrize("head", ["tied", "biased", "biased in f32"])
def test_an_infinite_logit_spoils_only_its_own_column_of_the_gradient(head):
    x, w, b, labels = example()
    gradient = jax.grad(lambda w: per_token(head=head)(x, w, b, labels).mean())
    assert kinds(check(gradient, w.at[7, 3].set(jnp.inf))) == ["cross_entropy"] * 2


def test_past_two_gib_of_logits_the_gradient_works_in_chunks():
    args = spec(4, 4096, 2048), spec(256_000, 2048), spec(256_000), spec(4, 4096, dtype=jnp.int32)
    text = rewritten(training(per_token()), *args)
    widths = {int(width) for width in re.findall(r"tensor<4x4096x(\d+)x", text)}
    assert "stablehlo.while" in text
    assert max(widths) * 4 * 4096 * 2 <= 2**30


def test_chunks_of_f32_logits_leave_only_dots_that_cublas_has():
    args = spec(4, 4096, 2048), spec(32_000, 2048), spec(32_000), spec(4, 4096, dtype=jnp.int32)
    text = rewritten(training(per_token(head="f32")), *args)
    dots = re.findall(r"dot_general.* : \(.*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>", text)
    assert dots == [("f32",) * 3] * 2


@pytest.mark.hopper
def test_blocks_that_take_several_tiles_keep_their_folds_apart():
    args = example(seq=1100, width=256, vocabulary=2100)
    forward, _ = check(training(per_token(head="biased")), *args)["fusions"]
    tile = forward["parameters"]["tile_m"] * forward["parameters"]["tile_n"]
    assert 2 * forward["launch"]["grid"] * tile < 2 * 1100 * 2100


def test_logits_that_are_only_widened_are_rounded_for_xlas_second_pass_too():
    each, args = per_token(losses.differentiated_maximum), example()
    (_, ours), _ = fused(training(each), *args)
    # The order of a dot's sum can tip a logit's rounding.
    assert np.isclose(ours, as_written(each)(*args), rtol=1e-4, atol=1e-5).mean() > 0.98


def test_f32_logits_are_not_kept_in_16_bits_for_a_bias_gradient_alone():
    total = lambda b, x, w: jax.nn.logsumexp(HEADS["f32"](x, w, b) + b, -1).sum()
    x, w, b, _ = example(seq=4, scale=0.5)
    b = b.astype(F32).at[::100].add(5)
    gradient = lambda *xs: jnp.log(jax.grad(total)(*xs)) + 4
    assert kinds(check(gradient, b, x, w)) == ["cross_entropy"] * 2


def test_xla_reads_the_one_copy_for_an_accuracy():
    def step(x, w, labels):
        logits = x @ w.T
        loss = losses.integer_labels(logits, labels).mean()
        return loss, logits.argmax(-1) == labels

    x, w, _, labels = example()
    report = check(jax.grad(step, (0, 1), has_aux=True), x, w, labels)
    assert kinds(report) == ["cross_entropy"] * 2


def test_soft_labels_and_a_total_over_all_axes():
    def loss(x, w, targets):
        return -(targets * jax.nn.log_softmax((x @ w.T).astype(F32))).sum() / 140

    x, w, *_ = example()
    targets = jax.nn.softmax(normal(5, 2, 70, 301, scale=3, dtype=F32))
    assert len(kinds(check(jax.grad(loss, (0, 1)), x, w, targets))) == 2


def test_logits_are_kept_when_each_token_has_its_own_head():
    def loss(x, w):
        s = jnp.einsum("hd,hdv->hv", x, w)
        return jax.nn.logsumexp(s.astype(F32), -1), s.argmax(-1)

    report = check(loss, normal(0, 24, 32), normal(1, 24, 32, 301, scale=0.2))
    assert kinds(report) == ["cross_entropy"]


def test_the_gradient_stays_with_xla_when_each_token_has_its_own_head():
    def loss(x, w):
        return jax.nn.logsumexp(jnp.einsum("hd,hdv->hv", x, w).astype(F32), -1).sum()

    args = normal(0, 24, 32), normal(1, 24, 32, 256, scale=0.2)
    report = check(jax.grad(loss, (0, 1)), *args, kinds=["cross_entropy"])
    assert not report["fusions"] and "share a head" in report["skipped"][0]["reason"]


def test_a_gradient_that_xla_must_repack_does_not_overwrite_the_logits():
    def fn(q, k):
        p = jax.nn.softmax(jnp.einsum("kd,qhd->hqk", k, q).astype(F32) / 8, -2)
        return jnp.einsum("hqk,kd->qhd", p.astype(BF16), k)

    assert kinds(check(fn, normal(0, 24, 2, 64), normal(1, 256, 64))) == ["cross_entropy"] * 2


def test_a_head_for_each_of_several_codebooks():
    def each(x, w, b, labels):
        logits = jnp.einsum("btm,cvm->bctv", x, w.reshape(3, 100, -1)).astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, labels[:, None] % 100 + jnp.zeros((1, 3, 1), int)
        )

    assert len(kinds(check(training(each), *example(vocabulary=300)))) == 2


@pytest.mark.parametrize(
    "fn, reason",
    [
        (lambda x, w, b, labels: jax.nn.log_softmax(x @ w.T), "used elsewhere"),
        (training(per_token(losses.differentiated_maximum, "biased")), "stop_gradient"),
    ],
)
def test_a_near_miss_is_right_and_has_a_reason(fn, reason):
    report = check(fn, *example(), kinds=["cross_entropy"])
    assert not report["fusions"]
    assert reason in report["skipped"][0]["reason"]


@pytest.mark.parametrize(
    "pick",
    [
        lambda s, i: s[jnp.arange(140)[::-1], i],
        lambda s, i: s[i % 140, jnp.arange(140)],
        lambda s, i: jnp.take_along_axis(s, jnp.stack([i, i // 2], 1), 1),
        lambda s, i: s[:, i[0]],
    ],
)
def test_a_gather_that_is_no_pick_is_right(pick):
    def each(x, w, b, labels):
        logits = (x @ w.T).astype(F32).reshape(140, -1)
        return pick(logits, labels.reshape(-1)).T - jax.nn.logsumexp(logits, -1)

    assert check(training(each), *example())["fusions"]


@pytest.mark.parametrize("seq, expected", [(64, []), (2048, ["cross_entropy"])])
def test_a_loss_too_small_to_pay_for_merging_its_tiles_stays_with_xla(seq, expected):
    types = spec(2, seq, 560), spec(6720, 560), spec(6720), spec(2, seq, dtype=jnp.int32)
    report = xla_ws.inspect(per_token(), *types, target="h100").to_dict()
    assert [fusion["kind"] for fusion in report["fusions"]] == expected
