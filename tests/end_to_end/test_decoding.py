"""A few queries against a long cache: packed groups, split keys, and a skipped tail."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_ws
from tests.support.attentions import MASKS, SOFTMAXES, attention, full_size, qkv
from tests.support.harness import F16, check, fused, kernel_of, normal, spec, with_gradients
from xla_ws.launch.cuda import compiler


def cached(q, k, v, lengths):
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)


def split_attention(fn, *args):
    (fusion,) = check(fn, *args, kinds=["attention"])["fusions"]
    assert fusion["parameters"]["split_k"] > 1
    return fusion


@pytest.mark.parametrize("name", SOFTMAXES)
def test_parts_merge_under_each_softmax(name):
    """One row has fewer blocks than there are parts."""
    weigh = lambda s, n: SOFTMAXES[name](s, MASKS["key lengths"](s, n))
    fn = functools.partial(attention, weigh, "bsh")
    split_attention(fn, *qkv(3, 2500, 32, 32, group=2), jnp.array([130, 2400]))


@pytest.mark.parametrize("name", ["none", "causal", "window", "prefix", "constant"])
def test_parts_merge_under_each_fixed_mask(name):
    weigh = lambda s: SOFTMAXES["finite fill"](s, MASKS[name](s, None))
    split_attention(functools.partial(attention, weigh, "bhs"), *qkv(70, 2100, layout="bhs"))


@pytest.mark.parametrize("name", ["finite fill", "infinite fill", "where="])
def test_an_empty_cache_gives_what_the_program_says(name):
    weigh = lambda s, n: SOFTMAXES[name](s, MASKS["key lengths"](s, n))
    fn = functools.partial(attention, weigh, "bsh")
    split_attention(fn, *qkv(1, 2048, dtype=F16), jnp.array([0, 2048]))


def test_peaked_scores_and_the_log_sum_are_merged():
    fn = functools.partial(jax.nn.dot_product_attention, return_residual=True)
    q, k, v = qkv(1, 3000)
    split_attention(fn, 8 * q, k, v)


def test_attention_with_no_softmax_is_split_too():
    split_attention(functools.partial(attention, jax.nn.sigmoid, "bsh"), *qkv(2, 2048))


def test_the_unfilled_part_of_the_cache_is_never_read():
    q, k, v = qkv(1, 4096, group=2)
    lengths = jnp.array([1000, 300])
    poisoned = (x.at[:, 1024:].set(np.nan) for x in (k, v))
    np.testing.assert_array_equal(
        fused(cached, q, *poisoned, lengths)[0], fused(cached, q, k, v, lengths)[0]
    )


@pytest.mark.parametrize("queries", [1, 4])
def test_a_group_shares_one_tile_and_the_keys_fill_the_card(queries):
    args = spec(1, queries, 32, 128), *[spec(1, 32768, 8, 128)] * 2, spec(1, dtype=jnp.int32)
    (fusion,) = xla_ws.inspect(cached, *args, strict=True).fusions
    assert fusion.bound.kernel.program.grid == 8 * fusion.bound.parameters.split_k > 60
    binary = compiler.compile_kernel(fusion.bound.kernel)
    assert (binary.spilled_bytes, binary.warnings) == (0, [])


def test_a_full_card_and_a_gradient_keep_the_keys_whole():
    full = spec(64, 1, 32, 128), *[spec(64, 4096, 8, 128)] * 2, spec(64, dtype=jnp.int32)
    assert kernel_of(cached, *full).parameters.split_k == 1
    thin = normal(0, 1, 8, 2, 64), normal(1, 1, 2048, 2, 64), normal(2, 1, 2048, 2, 64)
    report = check(with_gradients(jax.nn.dot_product_attention), *thin)
    assert [fusion["parameters"]["split_k"] for fusion in report["fusions"]] == [1, 1]


def test_a_decoding_step_fuses_by_default_and_reads_the_cache_in_place():
    fn, args = full_size("decode_step")
    (fusion,) = xla_ws.inspect(fn, *args, strict=True).to_dict()["fusions"]
    assert (fusion["kind"], fusion["packed"]) == ("attention", [])
