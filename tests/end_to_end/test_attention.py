"""Attention's forward pass, in the spellings that models use."""

import functools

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
    retention,
)
from tests.support.harness import (
    BF16,
    F16,
    F32,
    check,
    check_each,
    fused,
    kernel_of,
    normal,
    rewritten,
    seeds,
    spec,
)
from tests.support.programs import PROGRAMS
from xla_ws.bench.workloads.programs import ATTENTION
from xla_ws.launch.attention.block_map import block_map
from xla_ws.launch.cuda import compiler
from xla_ws.utils.integers import ceil_div

FORWARD = [*DIFFERENTIABLE, "decode_step"]


def check_attention(fn, *args, **options):
    report = check(fn, *args, kinds=["attention"], **options)
    assert [fusion["kind"] for fusion in report["fusions"]] == ["attention"], report["skipped"]
    return report["fusions"][0]


@pytest.mark.parametrize("name", FORWARD)
def test_each_program_is_one_kernel_and_meets_the_contract(name):
    fn, (primal, *rest) = PROGRAMS[name]("small")
    inputs = [(x, *rest) for x in plain_offset_and_peaked(primal)]
    (fusion,) = check_each(fn, inputs, kinds=["attention"])["fusions"]
    assert fusion["kind"] == "attention"


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_at_full_size_it_fuses_by_default_and_in_place(name):
    fn, args = full_size(name)
    (fusion,) = xla_ws.inspect(fn, *args, kinds=["attention"], strict=True).to_dict()["fusions"]
    assert fusion["packed"] == []


@pytest.mark.parametrize("name", [builder.__name__ for builder in ATTENTION])
def test_at_full_size_it_compiles_without_spills(name):
    fn, args = full_size(name)
    (fusion,) = xla_ws.inspect(fn, *args, kinds=["attention"], strict=True).fusions
    binary = compiler.compile_kernel(fusion.bound.kernel)
    assert (binary.spilled_bytes, binary.warnings) == (0, [])
    assert binary.shared_memory <= fusion.bound.kernel.shared_memory


@pytest.mark.parametrize("seed", seeds(len(SOFTMAXES)))
def test_a_random_attention_is_fused_and_meets_the_contract(seed):
    fn, args = random_attention(seed)
    check_attention(fn, *args, warp_specialize=seed % 7 != 0)


@pytest.mark.parametrize(
    "weigh", [jax.nn.sigmoid, lambda s: jnp.where(causal(s), jax.nn.relu(s), 0)]
)
def test_attention_with_no_softmax(weigh):
    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(200, 200))


@pytest.mark.parametrize("weigh", [renormalized, retention])
def test_a_sum_of_weights_of_either_sign_keeps_its_precision(weigh):
    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(128, 128))


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_with_unbatched_operands(in_axes):
    one = lambda q, k, v: softmax(jnp.where(causal(s := q @ k.T / 8), s, -jnp.inf)) @ v
    shapes = [(130, 64) if axis is None else (2, 130, 64) for axis in in_axes]
    check_attention(jax.vmap(one, in_axes), *(normal(n, *shape) for n, shape in enumerate(shapes)))


def test_a_rows_statistics_can_be_returned():
    def fn(q, k, v):
        s = (q @ k.T).astype(F32) / 8
        total = jax.nn.logsumexp(s, -1, keepdims=True)
        return jnp.exp(s - total).astype(BF16) @ v, total

    fusion = check_attention(fn, normal(0, 130, 64), normal(1, 200, 64), normal(2, 200, 64))
    assert fusion["outputs"] == ["bf16[130,64]", "f32[130]", "f32[130]"]


def test_a_row_masked_by_adding_a_penalty_gives_the_mean_of_the_values():
    weigh = lambda s: softmax(s + jnp.where(causal(s) & (positions(s)[0] != 5), 0, -1e9))
    q, k, v = qkv(384, 384)
    result, _ = fused(functools.partial(attention, weigh, "bsh"), q, k, v)
    np.testing.assert_allclose(np.asarray(result[:, 5], np.float32), v.astype(F32).mean(1), 2**-7)


@pytest.mark.parametrize(
    "mask, expected",
    [
        ("causal", [[0, 1, 1, 1], [0, 0, 1, 2], [0, 0, 2, 3], [0, 0, 3, 4]]),
        ("window", [[0, 2, 2, 2], [0, 3, 3, 3], [1, 4, 4, 4], [2, 4, 4, 4]]),
        ("constant", [[0, 2, 2, 2], [0, 0, 1, 3], [0, 0, 2, 4], [0, 0, 3, 4]]),
    ],
)
def test_dead_blocks_are_skipped_and_full_ones_go_unmasked(mask, expected):
    weigh = lambda s: SOFTMAXES["finite fill"](s, MASKS[mask](s, None))
    bound = kernel_of(functools.partial(attention, weigh, "bsh"), *[spec(8, 512, 16, 64)] * 3)
    assert block_map(bound.spec, bound.parameters, ()).tolist() == [expected]


@pytest.mark.parametrize("spelling", PENALTIES)
def test_an_added_penalty_skips_blocks(spelling):
    fn = functools.partial(attention, lambda s, m: softmax(PENALTIES[spelling](s, m)), "bsh")
    mask = np.triu(np.full((384, 384), -np.inf, np.float32), 1)
    bound = kernel_of(fn, *[spec(8, 384, 16, 64)] * 3, mask)
    inputs = [
        mask.reshape(x.shape) if x.dtype == F32 else jnp.ones(x.shape, x.dtype)
        for x in bound.spec.inputs
    ]
    p = bound.parameters
    ends = [ceil_div(row, p.tile_n) for row in range(p.tile_m, 385, p.tile_m)]
    assert block_map(bound.spec, p, inputs)[0, :, 3].tolist() == ends and ends[0] < ends[-1]
    check_attention(fn, *(normal(seed, 2, 384, 4, 32) for seed in range(3)), mask)


def test_blocks_are_skipped_with_no_softmax_too():
    weigh = lambda s: jnp.where(causal(s) & (positions(s)[0] >= 128), jax.nn.sigmoid(s), 0)
    fn = functools.partial(attention, weigh, "bsh")
    bound = kernel_of(fn, *[spec(8, 384, 16, 128)] * 3)
    assert block_map(bound.spec, bound.parameters, ())[0, :, 3].tolist() == [
        1,
        256 // bound.parameters.tile_n,
        384 // bound.parameters.tile_n,
    ]
    check_attention(fn, *qkv(384, 384))


def test_no_score_matrix_is_left_in_a_long_causal_attention():
    fn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="xla")
    assert "16384x16384" not in rewritten(fn, *[spec(1, 16384, 16, 128)] * 3)


def test_a_block_whose_only_kept_score_is_nan_is_not_skipped():
    keys, bias = np.arange(384), np.zeros((64, 384), np.float32)
    bias[:, 300] = np.nan
    weigh = lambda s: softmax(jnp.where((keys < 100) | (keys == 300), s + bias, -1e30))
    result, report = fused(functools.partial(attention, weigh, "bsh"), *qkv(64, 384))
    assert report["fusions"][0]["kind"] == "attention" and jnp.isnan(result).all()


def packed(q, k, v, segments):
    same = (segments[:, :, None] == segments[:, None])[:, None]
    return attention(lambda s: SOFTMAXES["finite fill"](s, same), "bsh", q, k, v)


def test_a_huge_mask_is_classified_in_parts():
    segments = spec(4, 65536, dtype=jnp.int32)
    assert "65536x65536" not in rewritten(packed, *[spec(4, 65536, 2, 64)] * 3, segments)


def test_the_parts_of_a_mask_give_the_same_map_as_the_whole(monkeypatch):
    segments = np.sort(np.random.default_rng(0).integers(3, size=(2, 900), dtype=np.int32))
    bound = kernel_of(packed, *[spec(2, 900, 16, 64)] * 3, segments)
    inputs = [segments if x.dtype == np.int32 else None for x in bound.spec.inputs]
    whole = block_map(bound.spec, bound.parameters, inputs)
    assert (whole[..., 1] < whole[..., 2]).any() and (whole[..., 0] > 0).any()
    monkeypatch.setattr("xla_ws.launch.attention.block_map._AT_ONCE", 2 * 900 * 400)
    np.testing.assert_array_equal(block_map(bound.spec, bound.parameters, inputs), whole)


def one_head(q, k, v, axis=-1, precision=None):
    p = softmax(jnp.matmul(q, k.T, precision=precision) / 8, axis)
    return jnp.matmul(p, v, precision=precision), p


@pytest.mark.parametrize(
    "fn, dtype, reason",
    [
        (one_head, BF16, "used elsewhere"),
        (lambda *xs: one_head(*xs, axis=0)[0], BF16, "another axis"),
        (one_head, F32, "used elsewhere"),
        (lambda q, k, v: one_head(q, k, jnp.tile(v, 5))[0], BF16, "over 256"),
    ],
)
def test_a_near_miss_is_right_and_has_a_reason(fn, dtype, reason):
    args = [normal(seed, 128, 64, dtype=dtype) for seed in range(3)]
    assert not any(fusion["kind"] == "attention" for fusion in check(fn, *args)["fusions"])
    reasons = [x["reason"] for x in xla_ws.inspect(fn, *args).to_dict()["skipped"]]
    assert reasons and all("not fused as attention" in x and reason in x for x in reasons)


def test_float32_attention_fuses_under_narrow_float32():
    args = [normal(seed, 128, 64).astype(F32) for seed in range(3)]
    result, report = fused(lambda *xs: one_head(*xs)[0], *args, narrow_float32=True)
    assert report["fusions"][0]["kind"] == "attention"
    np.testing.assert_allclose(result, one_head(*args, precision="highest")[0], atol=2**-8)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s: jnp.where((n := jnp.exp(s).sum(-1, keepdims=True)) > 270, jnp.exp(s) / n, 0),
        lambda s: jnp.where(
            positions(s)[0] < 99, SOFTMAXES["infinite fill"](s, jnp.maximum(*positions(s)) < 99), 0
        ),
        lambda s: softmax(jnp.where(causal(s), s, -1e20) / 3),
        lambda s: softmax(s[..., None].sum(-1)),
    ],
    ids=["late condition", "padded queries cleared", "scale after fill", "sum of one"],
)
def test_conditions_on_rows_and_scaled_fills(weigh):
    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130))


def test_a_mask_after_the_exponential_keeps_its_own_maximum():
    """The masked scores are so large that beside them all the others would underflow."""
    weigh = lambda s: SOFTMAXES["mask after exp"](s + 500 * ~causal(s), causal(s))
    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130))


@pytest.mark.parametrize("kept", [lambda i, j: i < 99, lambda i, j: jnp.maximum(i, j) < 99])
@pytest.mark.parametrize("is_filled", [False, True])
def test_a_mask_on_the_sum_alone_gives_xlas_nans(kept, is_filled):
    def weigh(s):
        s = jnp.where(kept(*positions(s)), s, -1e9) if is_filled else s
        e = jnp.exp(s - s.max(-1, keepdims=True))
        return e / jnp.where(kept(*positions(s)), e, 0).sum(-1, keepdims=True)

    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130))


def test_weights_with_a_part_of_the_sums_mask_give_xlas_nans():
    def weigh(s):
        e, kept = jnp.exp(s - s.max(-1, keepdims=True)), causal(s)
        total = e.sum(-1, keepdims=True, where=kept & (positions(s)[0] < 99))
        return jnp.where(kept, e, 0) / total

    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130))


def row_sum(x, **options):
    return x.sum(-1, keepdims=True, **options)


SUMS_WITH_THEIR_OWN_MASK = {
    "product": lambda e, m: e / row_sum(e * m),
    "reciprocal": lambda e, m: e * (1 / row_sum(e, where=m)),
    "root": lambda e, m: e * jax.lax.rsqrt(row_sum(e, where=m)),
    "after the sum": lambda e, m: e / jnp.where(m[..., :1], row_sum(e), 0),
    "compared floats": lambda e, m: e / jnp.where(normal(4, 130, 1, dtype=F32) > 0, row_sum(e), 0),
    "wider weights": lambda e, m: jnp.where(m | causal(e), e, 0) / row_sum(e, where=m & causal(e)),
}


@pytest.mark.parametrize("name", SUMS_WITH_THEIR_OWN_MASK)
def test_a_sum_of_zero_gives_xlas_nans_however_it_is_spelled(name):
    def weigh(s, m):
        return SUMS_WITH_THEIR_OWN_MASK[name](jnp.exp(s - s.max(-1, keepdims=True)), m)

    mask = (normal(3, 2, 1, 130, 130) > 0).at[:, :, 99:].set(False)
    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130), mask)


@pytest.mark.parametrize(
    "masked",
    [
        lambda e, m: e * m,
        lambda e, m: jnp.where(~m, 0, e),
        lambda e, m: jnp.where(m & causal(e), e, 0),
    ],
    ids=["product", "negation", "conjunction"],
)
def test_the_weights_may_spell_their_mask_otherwise_than_the_sum(masked):
    def weigh(s, m):
        e = jnp.exp(s - s.max(-1, keepdims=True))
        return masked(e, m) / e.sum(-1, keepdims=True, where=m)

    mask = (normal(3, 2, 1, 130, 130) > 0).at[:, :, 99:].set(False)
    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130), mask)


def test_a_softmax_that_multiplies_by_the_reciprocal_of_its_sum():
    def weigh(s):
        e = jnp.exp(s - s.max(-1, keepdims=True))
        return e * (1 / e.sum(-1, keepdims=True))

    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130))


def test_a_fully_masked_row_stays_nan_under_dropout():
    def weigh(s):
        i, j = positions(s)
        return jnp.where((i + j) % 3 > 0, SOFTMAXES["infinite fill"](s, i < 99), 0)

    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130))


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s: (e := jnp.exp(9 * s)) / e.sum(-1, keepdims=True),
        lambda s: (e := s**8) / e.sum(-1, keepdims=True),
        lambda s: (p := jnp.where(causal(s), softmax(8 * s), 0)) / p.sum(-1, keepdims=True),
        lambda s: softmax(s) * (1e5 + positions(s)[1]) * 1e-5,
        lambda s: jnp.where(causal(s), softmax(8 * s), 0) * (1e3 + positions(s)[0]),
    ],
)
def test_unnormalized_weights_are_not_rounded_to_f16(weigh):
    report = check(functools.partial(attention, weigh, "bsh"), *qkv(dtype=F16), kinds=["attention"])
    assert not report["fusions"]


def test_dropout_fuses_in_f16():
    weigh = lambda s: jnp.where(sum(positions(s)) % 7 > 0, softmax(s) / 0.9, 0)
    check_attention(functools.partial(attention, weigh, "bsh"), *qkv(130, 130, dtype=F16))


def test_a_fill_that_the_scores_multiply_masks_nothing():
    weigh = lambda s: softmax(jnp.minimum(jnp.where(causal(s), s, -1e9) * jnp.tanh(s + 1), 3))
    check_attention(functools.partial(attention, weigh, "bsh"), *qkv())


def test_float32_queries_and_keys_are_not_narrowed_for_the_sake_of_16_bit_values():
    q, k, v = qkv(dtype=F32)
    report = check(functools.partial(attention, softmax, "bsh"), 8 * q, k, v.astype(BF16))
    assert [fusion["kind"] for fusion in report["fusions"]] == ["attention"]


def test_an_f32_output_under_a_mask():
    def fn(q, k, v):
        s = jnp.matmul(q, k.T, preferred_element_type=F32) / 8
        p = SOFTMAXES["finite fill"](s, causal(s)).astype(BF16)
        return jnp.matmul(p, v, preferred_element_type=F32)

    check_attention(fn, *(normal(seed, 130, 64) for seed in range(3)))


def test_one_key_is_right():
    def fn(q, k, v):
        s = jnp.matmul(q, k.T, preferred_element_type=F32)
        return softmax(s).astype(BF16) @ v, jax.nn.logsumexp(s, -1)

    check(fn, normal(0, 130, 64), normal(1, 1, 64), normal(2, 1, 64))
