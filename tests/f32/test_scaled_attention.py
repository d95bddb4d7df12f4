"""Attention in scaled f16 is right with each feature, and falls back only on data that needs it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import logsumexp, softmax

import xla_ws
from tests.f32.launches import recorded_launches
from tests.fuzz.references import as_written
from tests.support import meshes
from tests.support.attentions import MASKS, SOFTMAXES, attention, causal, with_a_sink
from tests.support.harness import F32, ON_GPU, ROOMY, assert_close, check, compiled, normal, spec
from tests.support.lines import LineJudge
from tests.support.reference import exact
from xla_ws.launch.cuda import compiler

LENGTH = 72
LOWEST = float(np.finfo(np.float32).min)
LENGTHS = np.array([LENGTH, 41], np.int32)
IS_TOKEN = np.arange(LENGTH) < LENGTHS[:, None]


def draw(seed, *shape, **distribution):
    return np.array(normal(seed, *shape, dtype=F32, **distribution))


def inputs(queries=LENGTH, keys=LENGTH, depth=32, heads=1, kv_heads=1, batch=2):
    """dO, and then Q, K and V."""
    sides = [(queries, heads)] * 2 + [(keys, kv_heads)] * 2
    return [draw(seed, batch, *side, depth) for seed, side in enumerate(sides)]


def trained(fn, wanted=(0, 1, 2)):
    """A function of the cotangent and of `fn`'s arguments, with the gradients of those `wanted`."""

    def both(cotangent, *args):
        def of_wanted(*xs):
            given = dict(zip(wanted, xs, strict=True))
            return fn(*(given.get(n, x) for n, x in enumerate(args)))

        y, pullback = jax.vjp(of_wanted, *(args[n] for n in wanted))
        return y, pullback(cotangent)

    return both


def weighing(weigh):
    return functools.partial(attention, weigh, "bsh")


causal_attention = weighing(lambda s: softmax(jnp.where(causal(s), s, -jnp.inf)))


class Program:
    def __init__(self, fn, *args, **options):
        self.fn = fn
        self._executable, self.report = compiled(fn, *args, kinds=["attention"], **options)
        assert self.report["fusions"] and all(x["scaled_f16"] for x in self.report["fusions"])

    def run(self, *args):
        """The result, and for each launch whether it fell back, which only the simulator shows."""
        with recorded_launches() as launches:
            result = jax.block_until_ready(self._executable(*args))
        return result, mock.ANY if ON_GPU else launches.fell_back


def assert_right_in_f16(fn, *args, **options):
    program = Program(fn, *args, **options)
    result, fell_back = program.run(*args)
    assert_close(result, as_written(fn)(*args), exact(fn, *args))
    assert ON_GPU or set(fell_back) == {False}


def key_mask(is_token):
    return is_token[:, None, None, :]


def both_masks(is_token):
    """A padded query sees no key at all."""
    return is_token[:, None, :, None] & key_mask(is_token)


PADDINGS = {
    "-inf": lambda s, m: softmax(jnp.where(key_mask(m), s, -jnp.inf)),
    "added -1e9": lambda s, m: softmax(s + (1 - key_mask(m).astype(F32)) * -1e9),
    "empty rows, where=": lambda s, m: SOFTMAXES["where="](s, both_masks(m)),
    "empty rows, lowest": lambda s, m: softmax(jnp.where(both_masks(m), s, LOWEST)),
    "empty rows, added -1e9": lambda s, m: softmax(s + (1 - both_masks(m).astype(F32)) * -1e9),
    "causal, -1e9": lambda s, m: softmax(jnp.where(causal(s) & key_mask(m), s, -1e9)),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_padding_with_and_without_a_cotangent(name):
    fn, (do, *args) = trained(weighing(PADDINGS[name])), (*inputs(), IS_TOKEN)
    program, judge = Program(fn, do, *args), LineJudge(fn, do, *args)
    for cotangent in do, do * IS_TOKEN[:, :, None, None]:
        result, fell_back = program.run(cotangent, *args)
        judge.check(result, (cotangent, *args))
        assert fell_back == [False, False]


def kept(shape):
    return np.random.default_rng(0).random(shape) < 0.9


def flax_dropout(s, keep):
    return softmax(jnp.where(causal(s), s, LOWEST)) * (keep.astype(F32) / 0.9)


def keras_dropout(s, keep):
    return jnp.where(keep, softmax(jnp.where(causal(s), s, LOWEST)) / 0.9, 0)


def biased(s, bias):
    return softmax(jnp.where(causal(s), s + bias, LOWEST))


def masked(name):
    return lambda s, lengths: softmax(jnp.where(MASKS[name](s, lengths), s, LOWEST))


FEATURES = {
    "segments": (masked("segments"), np.array([24, 71], np.int32)),
    "window": (
        lambda s: softmax(jnp.where(causal(s) & ~np.tri(LENGTH, k=-9, dtype=bool), s, LOWEST)),
    ),
    "Flax's dropout": (flax_dropout, kept((1, 1, LENGTH, LENGTH))),
    "Keras's dropout": (keras_dropout, kept((2, 1, LENGTH, LENGTH))),
    "bias": (biased, draw(5, LENGTH, LENGTH)),
    "cap": (lambda s: SOFTMAXES["cap"](s, causal(s)),),
    "sinks": (with_a_sink, draw(5, 2, 1, 1, 1)),
}


@pytest.mark.parametrize("name", FEATURES)
def test_features_of_the_scores(name):
    weigh, *rest = FEATURES[name]
    count = 3 + sum(x.dtype == F32 for x in rest)
    assert_right_in_f16(trained(weighing(weigh), range(count)), *inputs(), *rest)


@pytest.mark.parametrize(
    "sizes",
    [{"depth": 128, "heads": 2}, pytest.param({"depth": 256}, marks=ROOMY)],
    ids=str,
)
def test_shapes(sizes):
    fn = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    assert_right_in_f16(trained(fn), *inputs(batch=1, **sizes))


def test_a_temperature_leaves_the_slope_unknown_and_so_takes_two_parts():
    fn, (_, *args) = weighing(lambda s, t: softmax(s * t)), inputs()
    (fusion,) = xla_ws.inspect(fn, *args, np.float32(2), force=True).to_dict()["fusions"]
    assert (fusion["kind"], fusion["scaled_f16"]) == ("attention", False)


def test_the_fallback_takes_over_a_relayout_copy_of_dq_whatever_its_tiles():
    fn = trained(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    do, *args = inputs(queries=37, keys=131, depth=80, heads=4, kv_heads=2, batch=1)
    program, judge = Program(fn, do, *args), LineJudge(fn, do, *args)
    for size, expected in (1, [False, False]), (1e-12, [False, True]):
        do[:, 5] *= size
        result, fell_back = program.run(do, *args)
        judge.check(result, (do, *args))
        assert fell_back == expected


def test_deterministic():
    assert_right_in_f16(trained(causal_attention), *inputs(), deterministic=True)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,)], ids=["dQ", "dK", "dV"])
def test_one_gradient_alone(wanted):
    assert_right_in_f16(trained(causal_attention, wanted), *inputs())


def test_a_logsumexp_and_its_gradient():
    def fn(q, k, v):
        s = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 6
        s = jnp.where(causal(s), s, -jnp.inf)
        total = logsumexp(s, -1)
        return jnp.einsum("bhqk,bkhd->bqhd", jnp.exp(s - total[..., None]), v), total

    do, *args = inputs()
    assert_right_in_f16(trained(fn), (do, draw(5, 2, 1, LENGTH)), *args)


def test_operands_that_are_slices_of_one_array():
    do, *args = inputs()
    fn = trained(lambda x: causal_attention(*jnp.split(x, 3, -1)), (0,))
    assert_right_in_f16(fn, do, np.concatenate(args, -1))


def test_one_array_as_all_three_operands():
    do, x, *_ = inputs()
    assert_right_in_f16(trained(lambda x: weighing(softmax)(x, x, x), (0,)), do, x)


def test_split_keys():
    _, *args = inputs(queries=2, keys=2048, heads=2, batch=1)
    fn, args = weighing(PADDINGS["-inf"]), [*args, np.arange(2048)[None] < 700]
    program, judge = Program(fn, *args), LineJudge(fn, *args)
    assert program.report["fusions"][0]["parameters"]["split_k"] > 1
    for size, expected in (1, [False]), (1e-12, [True]):
        args[2][..., 0] *= size
        result, fell_back = program.run(*args)
        judge.check(result, args)
        assert fell_back == expected


def test_a_scan_of_checkpointed_layers():
    def layers(q, k, v):
        layer = jax.checkpoint(lambda x, _: (x + causal_attention(x, k, v), None))
        return lax.scan(layer, q, length=2)[0]

    assert_right_in_f16(trained(layers), *inputs(batch=1))


def test_a_mesh():
    over, args = meshes.mesh(d=2, m=2), inputs(heads=2, kv_heads=2)
    with recorded_launches() as launches:
        meshes.check(over, "d.-.m " * 4, trained(causal_attention), *args)
    assert launches.fell_back == [False] * 8


@functools.cache
def with_a_bias():
    """CTAs add to its dQ and to its bias's gradient, so a fallback must clear both."""
    fn, args = trained(weighing(biased), range(4)), (*inputs(), draw(5, LENGTH, LENGTH))
    return Program(fn, *args), LineJudge(fn, *args)


def verdicts(*args):
    """Whether each pass fell back. Every line of each result must meet the contract."""
    program, judge = with_a_bias()
    result, fell_back = program.run(*args)
    judge.check(result, args)
    return fell_back


@pytest.mark.parametrize(
    "cotangent", [np.ones_like, np.zeros_like, lambda x: x * 1e-20], ids=["ones", "zeros", "tiny"]
)
def test_any_size_of_cotangent_stays_in_f16(cotangent):
    do, *args = inputs()
    assert verdicts(cotangent(do), *args, draw(5, LENGTH, LENGTH)) == [False, False]


def test_a_peaked_softmax_stays_in_f16():
    do, q, k, v = inputs()
    assert verdicts(do, q * 3, k, v, draw(5, LENGTH, LENGTH)) == [False, False]


ORDINARY_VALUES = {
    "large means": lambda v: v + np.linspace(-8, 8, v.shape[-1], dtype=F32),
    "a channel of ones": lambda v: np.where(np.arange(v.shape[-1]) == 3, 1, v),
    "a channel of zeros": lambda v: v * (np.arange(v.shape[-1]) != 3),
    "one zero by chance": lambda v: np.where(np.indices(v.shape).sum(0) == 0, 0, v + 3 * v[:, :1]),
    "an outlier of 1e4": lambda v: np.where(np.indices(v.shape).sum(0) == 0, 1e4, v + v[:, :1]),
}


@pytest.mark.parametrize("name", ORDINARY_VALUES)
@pytest.mark.parametrize("length", [LENGTH, 41], ids=["whole", "padded"])
def test_ordinary_values_stay_in_f16(length, name):
    do, q, k, v = inputs()
    v = ORDINARY_VALUES[name](v)
    v[:, length:] = 0
    assert verdicts(do, q, k, v, draw(5, LENGTH, LENGTH)) == [False, False]


def test_labels_beside_signed_values_take_both_fallbacks():
    do, q, k, v = inputs()
    v[..., 0] = v[..., 0] > 0
    assert verdicts(do, q, k, v, draw(5, LENGTH, LENGTH)) == [True, True]


def test_huge_scores_take_both_fallbacks():
    do, q, k, v = inputs()
    program, _ = with_a_bias()
    result, fell_back = program.run(do, q * 1e7, k * 1e8, v, draw(5, LENGTH, LENGTH))
    assert fell_back == [True, True]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))


@pytest.mark.parametrize("wanted", [3, 4], ids=["dQ, dK and dV", "also a shared bias"])
def test_heads_that_fall_back_leave_the_others_right(wanted):
    fn = trained(weighing(biased), range(wanted))
    do, *args = *inputs(heads=4, kv_heads=2), draw(5, LENGTH, LENGTH)
    do[1, 9, 2] *= 1e-12
    result, fell_back = Program(fn, do, *args).run(do, *args)
    LineJudge(fn, do, *args).check(result, (do, *args))
    assert fell_back == [False, True]


def test_an_unlikely_key_takes_the_backward_fallback():
    bias = draw(5, LENGTH, LENGTH)
    bias[:, 7] = np.log(1e-12)
    assert verdicts(*inputs(), bias) == [False, True]


@pytest.mark.parametrize("dropout", [flax_dropout, keras_dropout])
def test_a_row_whose_only_likely_key_is_dropped_keeps_its_gradient(dropout):
    bias, keep = np.zeros((LENGTH, LENGTH), np.float32), kept((LENGTH, LENGTH))
    bias[40, 7], keep[40, 7] = 30, False
    fn = trained(weighing(lambda s, bias, keep: dropout(s + bias, keep)), (0,))
    args = *inputs(batch=1), bias, keep
    (_, (dq,)), _ = Program(fn, *args).run(*args)
    row, true_row = dq[0, 40], exact(fn, *args)[1][0][0, 40]
    assert np.linalg.norm(row - true_row) < 2e-3 * np.linalg.norm(true_row)


@pytest.mark.parametrize(
    "operand, line, expected",
    [
        ("dO", "row", [False, True]),
        ("dO", "channel", [False, True]),
        ("Q", "channel", [False, True]),
        ("K", "channel", [False, True]),
        ("V", "row", [True, True]),
        ("V", "channel", [True, True]),
    ],
)
def test_a_tiny_line_takes_the_fallback_of_each_pass_that_feels_it(operand, line, expected):
    args = dict(zip(("dO", "Q", "K", "V"), inputs(), strict=True))
    args[operand][np.s_[:, 0] if line == "row" else np.s_[..., 0]] *= 1e-12
    assert verdicts(*args.values(), draw(5, LENGTH, LENGTH)) == expected


@pytest.mark.parametrize(
    "shape, are_scaled",
    [((2, 128, 4, 64), []), ((1, 2048, 4, 64), [False]), ((2, 4096, 16, 64), [True])],
)
def test_by_default_its_size_decides_between_xla_two_parts_and_scaled_f16(shape, are_scaled):
    report = xla_ws.inspect(causal_attention, *[spec(*shape, dtype=F32)] * 3, kinds="attention")
    assert [x["scaled_f16"] for x in report.to_dict()["fusions"]] == are_scaled


@pytest.mark.parametrize("depth, spilled", [(64, [0, 616]), (128, [0, 284])])
def test_at_full_size_only_the_backward_kernel_spills_registers(depth, spilled):
    """In bytes, for each kernel."""
    fn = lambda do, *xs: jax.vjp(causal_attention, *xs)[1](do)
    report = xla_ws.inspect(fn, *[spec(2, 4096, 16, depth, dtype=F32)] * 4, strict=True)
    for fusion, most in zip(report.fusions, spilled, strict=True):
        binary = compiler.compile_kernel(fusion.bound.kernel)
        assert fusion.bound.spec.is_scaled
        assert binary.spilled_bytes <= most and not binary.warnings


def test_attention_whose_fallback_cannot_fit_is_refused_before_it_is_built():
    def attend(q, k, other, v, ceiling):
        return (softmax(jnp.minimum(ceiling, q @ k.mT + q @ other.mT)) @ v).sum()

    args = *[spec(2, 64, 136, dtype=F32)] * 4, spec(2, 64, 1, dtype=F32)
    report = xla_ws.inspect(jax.grad(attend, range(5)), *args, force=True, target="h100").to_dict()
    assert {x["kind"] for x in report["fusions"]} == {"matmul"}
    assert [x["reason_name"] for x in report["totals"]["left"]] == ["shared-memory"]


def test_a_plain_sum_of_attention_with_fewer_keys_than_queries():
    fn = jax.grad(lambda q, k, v: (softmax(q @ k.mT / 4) @ v).sum(), (0, 1))
    report = check(fn, draw(0, 1, 136, 16), draw(1, 1, 72, 16), draw(2, 1, 72, 16))
    assert [x["scaled_f16"] for x in report["fusions"]] == [True, True]
