"""Attention with shared biases, statistics, several dots, updated masks and branches."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import xla_ws
from tests.fuzz.brief import check_seeds
from tests.support import attention_forms as forms
from tests.support.harness import (
    BF16,
    F32,
    check,
    check_each,
    fused,
    kernel_of,
    normal,
    rewritten,
    spec,
    with_gradients,
)
from xla_ws.configs.keys.key import Key
from xla_ws.fusion.attention import backward
from xla_ws.launch.attention.block_map import block_map

LENGTH = 136
SCORES = f"[{forms.BATCH},{forms.HEADS},{LENGTH},{LENGTH}]"


ONLY_PLANNED = {
    "learned slopes",
    "the greatest before the mask",
    "the greatest magnitude",
    "the mean square",
    "one scale",
    "a mask first",
    "under a where, in a scan",
    "a table, in a scan",
    "dot_product_attention's tangent",
    "a triangle of a matrix",
    "a penalty on the diagonal",
    "under a cond",
}
"""These take the same rewrites and kernels as others do, whose results are checked."""


@pytest.mark.parametrize("name", forms.FORMS)
def test_every_dot_fuses_and_no_scores_reach_memory(name):
    program, args = forms.FORMS[name](LENGTH)
    if name in ONLY_PLANNED:
        report = xla_ws.inspect(program, *args, force=True, strict=True).to_dict()
    else:
        report = check(program, *args)
    assert not report["skipped"]
    assert {x["kind"] for x in report["fusions"]} <= {"attention", "attention_backward"}
    arrays = [array for x in report["fusions"] for array in x["inputs"] + x["outputs"]]
    reads_a_whole_bias = any(x.shape[-2:] == (LENGTH, LENGTH) for x in args)
    assert any(SCORES in x for x in arrays) == reads_a_whole_bias


@pytest.mark.parametrize("fill", [-1e4, jnp.finfo(jnp.float16).min])
def test_a_mild_penalty_skips_blocks_unless_a_score_could_outweigh_it(fill):
    def program(q, k, v):
        return forms.mix(jnp.where(jnp.tri(384, dtype=bool), forms.scores(q, k), fill), v)

    q, k, v = forms.qkv(384)
    bound = kernel_of(program, q, k, v)

    def visited_by_the_first_tile(*inputs):
        return block_map(bound.spec, bound.parameters, inputs)[0, 0, 3] * bound.parameters.tile_n

    q_far, k_far = 200 + q, -200 + k  # Every score is below the fill, so only hidden keys count.
    assert visited_by_the_first_tile(q, k, v) < visited_by_the_first_tile(q_far, k_far, v) == 384
    check_each(program, [(q, k, v), (q_far, k_far, v)])


def test_a_sum_stays_after_its_loop_if_its_factor_comes_from_that_loop():
    def program(x):
        def layer(carry, _):
            x, total = carry
            s = forms.scores(x, x)
            return (forms.mix(s, x), total + s), None

        (y, total), _ = jax.lax.scan(layer, (x, jnp.zeros((2, 2, 16, 16))), length=2)
        return (total * y[0, 0, 0, 0]).sum(0)

    main, *_ = rewritten(program, forms.qkv(16)[0], force=True).split("func.func private")
    (loop,) = (x for x in main.splitlines() if "stablehlo.while" in x)
    assert "tensor<2x2x16x16xf32>" in loop


def table_gradient(indices, updates):
    table = jnp.ones((8, 2), updates.dtype)
    return table.at[indices].add(updates, mode="drop"), forms.attend(*forms.qkv(16))


def test_a_crowded_scatter_loses_no_terms_and_keeps_a_nan_to_its_row():
    indices = jnp.arange(64 * 64).reshape(64, 64) % 10
    updates = jnp.ones((64, 64, 2), BF16).at[0, 3, 1].set(jnp.nan)
    (table, _), _ = fused(table_gradient, indices, updates)
    expected = 1 + np.bincount(indices.ravel())[:8, None] * np.ones(2)
    expected[3, 1] = np.nan
    np.testing.assert_array_equal(table.astype(F32), expected.astype(BF16).astype(F32))


@pytest.mark.parametrize("depth, width", [(192, 128), (64, 256)])
def test_a_wide_heads_backward_pass_takes_two_kernels(depth, width, monkeypatch):
    monkeypatch.setattr(backward, "_KEYS_FOR_WIDE_DQ", 0)
    q, k, _ = forms.qkv(LENGTH, depth)
    report = check(with_gradients(forms.attend), q, k, forms.qkv(LENGTH, width)[2])
    assert len(report["fusions"]) == 3


def test_entries_for_a_kernel_each_keep_a_wide_heads_gradients_apart(tmp_path):
    program, args = with_gradients(forms.attend), [spec(2, 2048, 8, 256)] * 3
    *_, dq = xla_ws.inspect(program, *args, deterministic=True).fusions
    key = Key.of(dq.choice.fusion, dq.choice.card).to_dict()
    path = tmp_path / "configs.jsonl"
    path.write_text(json.dumps({"version": 2, **key, "parameters": {"tile_n": 32}}))
    fusions = xla_ws.inspect(program, *args, configs=path).fusions
    assert len(fusions) == 4 and fusions[-1].bound.parameters.tile_n == 32


def test_a_scatter_that_is_summed_across_devices_is_not_spread():
    """XLA would all-reduce every copy of the table."""

    def has_copies(axis):
        sharding = jax.NamedSharding(Mesh(jax.devices("cpu"), "d"), jax.P(axis))
        shapes = ((64, 64), jnp.int32), ((64, 64, 2), BF16)
        args = (jax.ShapeDtypeStruct(*x, sharding=sharding) for x in shapes)
        return "16x8x2xf32" in rewritten(table_gradient, *args, force=True)

    assert has_copies(None) and not has_copies("d")


def test_random_programs_meet_the_contract():
    assert "attention" in check_seeds([1], attention=True)


def test_a_softmax_with_two_sets_of_values_in_a_loop_is_not_taken_for_a_tangent():
    def layer(q, k, v, w):
        p = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4)
        return jnp.einsum("bkhd,bhqk->bqhd", v, p) * jnp.einsum("bkhd,bhqk->bqhd", w, p)

    def loop(q, k, v, w):
        return jax.lax.fori_loop(0, 2, lambda _, x: x / 2 + layer(q, k, v, w), v)

    check(with_gradients(loop), *(normal(seed, 1, 72, 2, 16) for seed in range(4)))
