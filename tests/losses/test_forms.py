"""Losses by einsum, over devices, against a teacher and with a low-rank term."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.fuzz.brief import check_seeds
from tests.losses import programs
from tests.losses.programs import kinds, low_rank, padded_labels, projection, training
from tests.support import losses, meshes
from tests.support.harness import BF16, F32, UNCAPPED, check, rewritten, spec
from xla_ws.launch import build
from xla_ws.selection import verdict

LOSS = "cross_entropy"
check_loss = functools.partial(check, cap=UNCAPPED, kinds=[LOSS])
"""Rounding logits of 20 to bf16 costs the program itself over 1%."""


@pytest.mark.parametrize(
    "loss",
    [
        programs.by_an_einsum,
        programs.from_the_normalizer,
        programs.by_mapped_dots,
        programs.with_weights_in_the_einsum,
    ],
)
def test_labels_that_a_dot_applies(loss):
    each = lambda x, w, labels: loss(x @ w, labels)
    assert kinds(check_loss(training(each, 2), *projection(0), padded_labels())) == [LOSS] * 2


def mapped_over_shards(loss):
    """What the `shard_map` computes, on one device."""

    def each(x, w, labels):
        shards = w.reshape(len(w), 2, -1)
        return jax.vmap(lambda w: loss(x, w, labels), 1, axis_name="v")(shards)[0]

    return each


@pytest.mark.parametrize(
    "loss, fill",
    [
        (programs.adding_the_maximum_back, None),
        (programs.shifting_first, -jnp.inf),
        (programs.smoothed_with_an_entropy, None),
    ],
)
def test_a_maximum_that_is_taken_across_devices(loss, fill):
    """With a `fill`, all the logits of the second device are masked."""

    def local(x, w, labels):
        s = (x @ w).astype(F32)
        return loss(s if fill is None else jnp.where(lax.axis_index("v"), fill, s), labels)

    mapped = jax.shard_map(local, in_specs=(P(), P(None, "v"), P()), out_specs=P())
    args = *projection(0), padded_labels(152 if fill else 304)
    like = training(mapped_over_shards(local), 2)
    over = meshes.mesh(v=2)
    report = meshes.check(over, "- -.v -", training(mapped, 2), *args, like=like, cap=UNCAPPED)
    assert kinds(report) == [LOSS] * 2


def test_a_maximum_from_behind_a_barrier():
    def each(x, w, labels):
        s = (x @ w).astype(F32)
        s -= lax.optimization_barrier(lax.stop_gradient(s).max(-1, keepdims=True))
        return jnp.log(jnp.exp(s).sum(-1)) - (s * jax.nn.one_hot(labels, s.shape[-1])).sum(-1)

    assert kinds(check_loss(training(each, 2), *projection(0), padded_labels())) == [LOSS] * 2


def student_and_teacher(vocabulary=programs.VOCABULARY):
    teacher = projection(2, 56, vocabulary)
    return *projection(0, vocabulary=vocabulary), *teacher, padded_labels(vocabulary)


@pytest.mark.parametrize(
    "loss, vocabulary",
    [
        (programs.forward_kl, 304),
        (programs.reverse_kl, 304),
        (programs.with_hard_labels, 301),
        (programs.capped_in_16_bits, 304),
    ],
)
def test_a_teacher_and_its_student_each_get_kernels(loss, vocabulary):
    report = check_loss(training(programs.distilling(loss), 2), *student_and_teacher(vocabulary))
    assert kinds(report) == [LOSS] * 3
    assert [fusion["sizes"]["k"] for fusion in report["fusions"]] == [56, 40, 0]


def test_two_softmaxes_of_one_projection_take_one_pass():
    def each(x, w, labels):
        s = (x @ w).astype(F32)
        return losses.with_entropy(-s / 2, labels % 304) + losses.smoothed(s, labels)

    report = check_loss(each, *projection(0), padded_labels())
    assert kinds(report) == [LOSS]
    assert "304" not in str(report["fusions"][0]["outputs"])


@pytest.mark.parametrize(
    "head, dtype, width, depth",
    [
        (programs.scaled_after, BF16, 16, 64),
        (programs.after_a_bias, BF16, 16, 64),
        (programs.scaled_after, F32, 16, 16),
        (programs.term_first, BF16, 72, 8),
    ],
)
def test_a_head_with_a_low_rank_term(head, dtype, width, depth):
    """The terms become one dot if they have one type, and there are more tokens than features."""
    report = check_loss(training(programs.with_a_head(head), 4), *low_rank(dtype, 301, width))
    assert kinds(report) == [LOSS] * 2
    assert report["fusions"][0]["sizes"]["k"] == depth


def test_terms_stay_apart_if_their_logsumexp_meets_another_copy_of_the_logits():
    def probabilities(x, a, b, w):
        logits = lambda x: programs.scaled_after(x, a, b, w).astype(F32)
        total = jax.nn.logsumexp(logits(x), -1, keepdims=True)
        return jnp.exp(logits(lax.optimization_barrier(x)) - total)

    report = xla_ws.inspect(probabilities, *ADAPTED, target="h100").to_dict()
    assert [x["sizes"]["k"] for x in report["fusions"] if x["kind"] == LOSS] == [2048]


def test_two_projections_that_both_learn_stay_with_xla():
    each = lambda x, w, xt, wt, labels: programs.reverse_kl(x @ w, xt @ wt, labels)
    report = xla_ws.inspect(training(each, 4), *student_and_teacher(), force=True, kinds=[LOSS])
    assert {x.reason_name for x in report.skipped} == {"two-students"}


LABELS = spec(4, 1024, dtype=jnp.int32)
STUDENT = spec(4, 1024, 2048), spec(2048, 64000)
TEACHER = spec(4, 1024, 3072), spec(3072, 64000)
ADAPTED = STUDENT[0], spec(2048, 16), spec(16, 64000), STUDENT[1]


def test_at_full_size_a_student_fuses_by_default_and_compiles_without_spills():
    step = training(programs.distilling(programs.with_hard_labels), 2)
    _, *student = xla_ws.inspect(step, *STUDENT, *TEACHER, LABELS, target="h100").fusions
    assert len(student) == 2
    for x in student:
        _, binary = build.compiled(x.bound.spec, x.choice.parameters, x.choice.card)
        assert (binary.spilled_bytes, binary.warnings) == (0, [])


def test_with_no_gradient_the_teacher_is_the_one_whose_probabilities_have_a_logarithm():
    report = check_loss(programs.distilling(programs.forward_kl), *student_and_teacher())
    assert [x["sizes"]["k"] for x in report["fusions"]] == [56, 40]


@pytest.mark.parametrize("last, names", [(jnp.negative, []), (jnp.log, ["shared-logsumexp"])])
def test_a_sum_of_probabilities_is_taken_for_a_logsumexp_only_by_its_logarithm(last, names):
    def statistics(x, w):
        logs = jax.nn.log_softmax((x @ w / 0.7).astype(F32))
        return last((jnp.exp(logs) * -logs).sum(-1)), (jnp.exp(logs) * logs).sum(-1)

    report = xla_ws.inspect(statistics, *STUDENT, target="h100")
    assert [x.reason_name for x in report.skipped] == names


def test_a_low_rank_term_adds_no_array_of_the_logits_size():
    step = training(programs.with_a_head(programs.scaled_after), 3)
    main, *_ = rewritten(step, *ADAPTED, LABELS).split("func.func private")
    assert not re.search(r"stablehlo.*4x1024x64000x", main)
    gradient = xla_ws.inspect(step, *ADAPTED, LABELS, target="h100").fusions[-1]
    assert len(gradient.bound.spec.outputs) == 1


@pytest.mark.parametrize("tokens, expected", [(128, []), (1024, [LOSS])])
def test_if_the_times_tie_the_memory_decides(tokens, expected, monkeypatch):
    """XLA's time is made the kernel's own, and the logits take 62 MiB or 500 MiB."""
    each = lambda x, w, labels: losses.integer_labels(x @ w, labels)
    args = spec(4, tokens, 2048), STUDENT[1], spec(4, tokens, dtype=jnp.int32)
    (forced,) = xla_ws.inspect(each, *args, target="h100", force=True).fusions
    monkeypatch.setattr(verdict, "xla_time", lambda *_: 1.001 * forced.choice.time)
    assert kinds(xla_ws.inspect(each, *args, target="h100", kinds=[LOSS]).to_dict()) == expected


def test_random_losses_meet_the_contract():
    check_seeds([1], losses=True)


def with_an_accuracy(x, w, labels):
    @jax.checkpoint
    def step(total, batch):
        s = batch[0] @ w
        return total + losses.integer_labels(s, batch[1]).sum(), s.argmax(-1) == batch[1]

    return lax.scan(step, 0.0, (x, labels))


def test_logits_that_an_argmax_reads_are_stored_once():
    step = jax.value_and_grad(with_an_accuracy, (0, 1), has_aux=True)
    calls = re.findall(r"call @xla_ws.*-> (.*)", rewritten(step, *STUDENT, LABELS))
    assert [x.count("1024x64000x") for x in calls] == [1, 1, 0]
    assert kinds(check_loss(step, *projection(0), padded_labels() % 304)) == [LOSS] * 3


@pytest.mark.parametrize(
    "masked", [lambda keep, e: jnp.where(keep, e, np.float32(0)), jnp.multiply]
)
def test_a_banned_word_far_above_the_others_takes_no_terms_from_their_sum(masked):
    def normalizer(x, w):
        s = (x @ w).astype(F32)
        keep = jnp.arange(s.shape[-1]) != 7
        s += jnp.where(keep, 0, 110)
        top = lax.optimization_barrier(jnp.where(keep, s, -jnp.inf).max(-1, keepdims=True)) + 40
        return jnp.log(masked(keep, jnp.exp(s - top)).sum(-1))

    check(normalizer, *projection(0))


def test_a_fused_distillation_is_not_reported_as_missed_attention():
    def loss(x, w, x_teacher, w_teacher):
        student, teacher = (x @ w).astype(F32), (x_teacher @ w_teacher).astype(F32)
        return -(jax.nn.softmax(teacher) * jax.nn.log_softmax(student)).sum(-1).mean()

    head = spec(8192, 2048), spec(2048, 32768)
    report = xla_ws.inspect(jax.value_and_grad(loss, (0, 1)), *head, *head)
    assert len(report.fusions) == 3 and "left to XLA," not in str(report)
