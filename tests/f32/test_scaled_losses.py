"""A loss whose projection has an f32 operand, in scaled f16 and in its fallback."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.f32.launches import recorded_launches
from tests.support import losses, meshes
from tests.support.hard_data import dot_data
from tests.support.harness import BF16, F32, check, check_lines, compiled, normal, spec
from tests.support.lines import LineJudge
from xla_ws.configs.keys.key import Key
from xla_ws.fusion.cross_entropy import backward
from xla_ws.targets.cards import DEFAULT_CARD

TOKENS, WIDTH, WORDS = 136, 72, 301
LABELS = np.random.default_rng(0).integers(0, WORDS, TOKENS, np.int32)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """The gradient is in two chunks, and the second is padded."""
    monkeypatch.setattr(backward, "_FEW_BYTES", 1)


def example(case="normal"):
    x, w, _ = dot_data(case, TOKENS, WIDTH, WORDS)
    return x, w, normal(2, WORDS, dtype=F32), LABELS


def training(loss=losses.integer_labels, has_bias=False):
    def total(x, w, b, labels):
        terms = loss(x @ w + b if has_bias else x @ w, labels)
        return terms.sum(), terms

    return jax.grad(total, (0, 1, 2) if has_bias else (0, 1), has_aux=True)


def assert_fused(report, count=2):
    assert not report["skipped"]
    assert [fusion["kind"] for fusion in report["fusions"]] == ["cross_entropy"] * count


@functools.cache
def prepared(has_bias):
    program = training(has_bias=has_bias)
    executable, report = compiled(program, *example(), simulate=True)
    assert_fused(report)
    return executable, LineJudge(program, *example())


def run(args, has_bias=False):
    """The result, and whether it fell back, on which the three launches must agree."""
    executable, _ = prepared(has_bias)
    with recorded_launches() as launches:
        result = jax.block_until_ready(executable(*args))
    assert launches.fell_back in ([True] * 3, [False] * 3)
    return result, launches.fell_back[0]


@pytest.mark.parametrize(
    ("case", "falls_back"),
    [
        ("normal", False),
        ("all huge", False),
        ("all tiny", False),
        ("rows down to 1e-12", False),
        ("columns down to 1e-10", False),
        ("zero lines", False),
        ("opposed channels", True),
        ("opposed channels of 1e±5", True),
        ("large against zeros", True),
        ("one huge row", True),
    ],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_every_line_is_right(case, falls_back, has_bias):
    result, fell_back = run(example(case), has_bias)
    assert fell_back == falls_back
    prepared(has_bias)[1].check(result, example(case))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("scale", "falls_back"), [(3e3, False), (1e12, True)])
def test_both_passes_see_the_same_logits(scale, falls_back, has_bias):
    """Where the label takes all of a row's probability, the gradient is zero to the last bit."""
    x, w, b, _ = example()
    logits = np.sort(x @ w)
    x = np.where(logits[:, -1:] - logits[:, -2:-1] > 0.1, x, x[np.argmax(np.diff(logits)[:, -1])])
    labels = (x @ w).argmax(1).astype(np.int32)
    (gradients, terms), fell_back = run((x * np.float32(scale), w, b, labels), has_bias)
    assert fell_back == falls_back
    assert not any(np.any(y) for y in (terms, *gradients))


def test_one_huge_word_makes_every_chunk_fall_back():
    x, w, b, labels = example()
    w = w * np.where(np.arange(WORDS) == WORDS - 1, 1e9, 1).astype(np.float32)
    result, fell_back = run((x, w, b, labels))
    assert fell_back
    prepared(False)[1].check(result, (x, w, b, labels))


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_a_token_that_is_not_finite_spoils_no_other(garbage):
    x, w, b, labels = example()
    x[3, 5] = garbage
    result, fell_back = run((x, w, b, labels))
    assert fell_back
    prepared(False)[1].check(result, (x, w, b, labels))


@pytest.mark.parametrize("loss", losses.LOSSES, ids=lambda loss: loss.__name__)
def test_spellings(loss):
    x, w, b, labels = example()
    args = x.reshape(2, -1, WIDTH), w, b, labels.reshape(2, -1)
    compares_logits = loss is losses.differentiated_maximum
    report = check(training(loss, has_bias=not compares_logits), *args)
    assert_fused(report)
    recomputes = report["fusions"][1]["sizes"]["k"] == WIDTH
    assert recomputes != compares_logits


@pytest.mark.parametrize("narrow", [0, 1])
@pytest.mark.parametrize("case", ["normal", "opposed channels"])
def test_one_operand_in_bf16(narrow, case):
    args = list(example(case))
    args[narrow] = args[narrow].astype(BF16)
    assert_fused(check_lines(training(has_bias=True), *args))


@pytest.mark.parametrize(("case", "falls_back"), [("normal", False), ("one tiny row", True)])
def test_logits_that_leave_the_fusion_are_right_in_each_row(case, falls_back):
    def with_logits(x, w, b, labels):
        def total(x, w):
            logits = x @ w
            return losses.integer_labels(logits, labels).sum(), logits

        return jax.grad(total, (0, 1), has_aux=True)(x, w)

    with recorded_launches() as launches:
        assert_fused(check_lines(with_logits, *example(case), simulate=True))
    assert launches.fell_back == [falls_back]


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize(("case", "falls_back"), [("normal", False), ("one tiny row", True)])
def test_each_tokens_greatest_logit_is_right_however_small(case, falls_back, has_gradient):
    def logged(x, w, b, labels):
        logits = x @ w
        return losses.integer_labels(logits, labels).sum(), logits.max(-1)

    program = jax.grad(logged, (0, 1), has_aux=True) if has_gradient else logged
    with recorded_launches() as launches:
        assert_fused(check_lines(program, *example(case), simulate=True), 1 + has_gradient)
    assert launches.fell_back == [falls_back]


def test_a_learned_temperature_leaves_the_loss_to_matmuls():
    def tempered(x, w, b, labels):
        return losses.integer_labels(x @ w * b[0], labels)

    assert [fusion["kind"] for fusion in check(tempered, *example())["fusions"]] == ["matmul"]
    report = xla_ws.inspect(tempered, *example(), kinds=["cross_entropy"]).to_dict()
    assert "slope has no known bound" in report["skipped"][0]["reason"]


@pytest.mark.parametrize("case", ["normal", "opposed channels"])
@pytest.mark.parametrize("under", ["checkpoint", "scan"])
def test_regions(under, case):
    def total(x, w, b, labels):
        @jax.checkpoint
        def part(x, labels):
            return losses.integer_labels(x @ w, labels).sum()

        if under == "checkpoint":
            return part(x, labels)
        parts = x.reshape(2, -1, WIDTH), labels.reshape(2, -1)
        return lax.scan(lambda total, xs: (total + part(*xs), None), F32(0), parts)[0]

    report = check_lines(jax.value_and_grad(total, (0, 1)), *example(case))
    assert not report["skipped"]
    assert {fusion["kind"] for fusion in report["fusions"]} == {"cross_entropy"}


@pytest.mark.parametrize("scale", [1, 1e9])
def test_each_shard_of_the_vocabulary_decides_for_itself(scale):
    x, w, b, labels = example()
    w = w[:, :300] * np.where(np.arange(300) == 0, scale, 1).astype(np.float32)
    args = x, w, b[:300], labels % 300
    over = meshes.mesh(d=2, m=2)
    report, program, _ = meshes.compiled(over, "d -.m m d", training(), *args)
    assert_fused(report)
    with recorded_launches() as launches:
        result = jax.block_until_ready(program(*meshes.placed(over, "d -.m m d", args)))
    assert np.mean(launches.fell_back) == (0 if scale == 1 else 0.5)
    LineJudge(training(), *args).check(result, args)


@pytest.mark.parametrize("program", [training(), lambda x, w, b, y: jax.nn.logsumexp(x @ w, -1)])
def test_its_keys_are_not_those_of_narrow_float32(program):
    def keys(**options):
        report = xla_ws.inspect(program, *example(), force=True, **options)
        return {Key.of(fused.choice.fusion, DEFAULT_CARD) for fused in report.fusions}

    assert {key.variant.split(", ")[-1] for key in keys()} == {"scaled f16"}
    assert not any("scaled" in key.variant for key in keys(narrow_float32=True))


def test_high_precision_is_not_narrowed():
    def high(*args):
        with jax.default_matmul_precision("high"):
            return training()(*args)

    assert_fused(check_lines(high, *example(), narrow_float32=True))


def test_a_steep_scale_counts_against_the_range():
    def steep(logits, labels):
        return losses.integer_labels(logits * 1e15, labels)

    x, w, b, labels = example("opposed channels of 1e±5")
    assert_fused(check_lines(training(steep), x * np.float32(1e-15), w, b, labels))


def test_a_gpt_2_head_keeps_a_gibibyte_of_its_gradient():
    args = spec(16384, 768, dtype=F32), spec(768, 50257, dtype=F32), None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backward, "_FEW_BYTES", 2**28)
        report = xla_ws.inspect(training(), *args, spec(16384, dtype=jnp.int32), target="h200")
    assert_fused(report.to_dict())
    assert report.fusions[1].bound.spec.size * 4 <= 2**30
