"""Attention reads a cache where and as it is stored, and needs no launch but its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.support.harness import BF16, F32, ROOMY, check, check_each, normal, spec
from xla_ws.launch.cuda import compiler

FP8 = jnp.float8_e4m3fn


def attend(q, k, v, lengths, fill=-1e30, keeps=lambda key, n: key < n):
    s = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) * q.shape[-1] ** -0.5
    s = jnp.where(keeps(jnp.arange(k.shape[1]), lengths[:, None, None, None]), s, fill)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(s).astype(v.dtype), v)


def operands(keys=600, d=64, batch=2):
    return normal(0, batch, 4, 2, d), normal(1, batch, keys, 2, d), normal(2, batch, keys, 2, d)


def only_fusion(fn, *args, **options):
    (fusion,) = check(fn, *args, kinds=["attention"], **options)["fusions"]
    assert fusion["packed"] == []
    return fusion


def kernel(fn, *args, **options):
    (fusion,) = xla_ws.inspect(fn, *args, strict=True, kinds=["attention"], **options).fusions
    return fusion.bound


def stands_alone(fn, *args):
    """Whether XLA has no block map to make, and no parts to merge."""
    (fusion,) = xla_ws.inspect(fn, *args, force=True, strict=True, kinds=["attention"]).fusions
    return fusion.choice.launched.wrapper is None and "block_map" not in fusion.bound.kernel.source


RANGES = {
    "under a length": lambda key, n: key < n,
    "up to a position": lambda key, n: n >= key,
    "not beyond": lambda key, n: ~(key > n),
    "a window": lambda key, n: (key <= n) & (n - key < 200),
    "after padding": lambda key, n: (key + 1 > n - 100) & (key < n),
    "as floats": lambda key, n: (key < n).astype(F32).astype(BF16) != 0,
    "only if long": lambda key, n: (key < n) & (n > 100),
}
LENGTHS = [(130, 599), (0, 600), (64, 512), (-5, 2**31 - 1), (-(2**31), 1)]


@pytest.mark.parametrize("name", RANGES)
def test_a_range_of_keys_needs_no_block_map(name):
    fn = functools.partial(attend, keeps=RANGES[name])
    inputs = [(*operands(), jnp.array(n)) for n in LENGTHS]
    check_each(fn, inputs, kinds=["attention"])
    assert stands_alone(fn, *inputs[0])


def test_any_other_mask_keeps_its_block_map():
    fn, args = (
        functools.partial(attend, keeps=lambda key, n: key % 3 < n),
        (*operands(), jnp.array([1, 2])),
    )
    only_fusion(fn, *args)
    assert not stands_alone(fn, *args)


@pytest.mark.parametrize("keys", [200, 1500])
@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_hidden_keys_count_when_every_score_is_under_the_fill(keys, dtype):
    q, k, v = operands(keys)
    q, k = q.at[0, 1].set(-(2.0**30)), abs(k) + 1
    fn = lambda q, k, v, n: attend(q, k.astype(BF16), v.astype(BF16), n, fill=-1e9)
    only_fusion(fn, q, k.astype(dtype), (v + 1).astype(dtype), jnp.array([70, 150]))


def test_several_tokens_of_grouped_queries_read_a_quantized_cache():
    def fn(q, k, v):
        s = jnp.einsum("bqhgd,bkhd->bhqgk", q, k.astype(BF16), preferred_element_type=F32) / 8
        return jnp.einsum("bhqgk,bkhd->bqhgd", jax.nn.softmax(s).astype(BF16), v.astype(BF16))

    _, k, v = operands(keys=200)
    report = check(fn, normal(0, 2, 3, 2, 4, 64), k.astype(FP8), v.astype(FP8), kinds=["attention"])
    assert "f8E4M3FN[2,200,2,64]" in report["fusions"][0]["inputs"]


def by_token(x, largest, dtype):
    scale = abs(x.astype(F32)).max(-1, keepdims=True) / largest
    levels = x / scale if dtype == FP8 else jnp.round(x / scale)
    return levels.astype(dtype), scale.astype(BF16)


def by_group(x):
    return by_token(x.reshape(*x.shape[:-1], -1, 32), 7, jnp.int4)


STORED = {
    "e4m3": (lambda x: [x.astype(FP8)], lambda x: x.astype(BF16)),
    "e5m2 with a scale": (
        lambda x: [x.astype(jnp.float8_e5m2), x[0, 0, 0, 0]],
        lambda x, s: x.astype(BF16) * s,
    ),
    "int8 by token": (lambda x: by_token(x, 127, jnp.int8), lambda x, s: x.astype(BF16) * s),
    "int4 by group": (by_group, lambda x, s: (x.astype(BF16) * s).reshape(*x.shape[:3], -1)),
    "f32": (lambda x: [x.astype(F32)], lambda x: x.astype(BF16)),
    "keys last": (
        lambda x: [x.astype(FP8).transpose(0, 2, 3, 1)],
        lambda x: x.astype(BF16).transpose(0, 3, 1, 2),
    ),
}


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize(("keys", "d"), [(592, 64), (208, 96)])
def test_a_quantized_cache_is_decoded_in_the_kernel(name, keys, d):
    store, restore = STORED[name]
    q, k, v = operands(keys, d)
    fn = lambda q, k, v, n: attend(q, restore(*k), restore(*v), n)
    fusion = only_fusion(fn, q, store(k), store(v), jnp.array([130, keys]))
    assert not any(x.startswith(f"bf16[2,{keys},2,{d}") for x in fusion["inputs"])


def test_values_that_a_where_clears_may_be_anything():
    def fn(q, k, v, n):
        is_filled = (jnp.arange(k.shape[1]) < n[:, None])[..., None, None]
        return attend(q, k, jnp.where(is_filled, v, 0), n)

    q, k, v = operands()
    fusion = only_fusion(fn, q, k, v.at[0, 130:].set(np.nan), jnp.array([130, 600]))
    assert fusion["expression"].count("where") >= 2


def by_index(pool, table):
    return pool[table]


def by_take(pool, table):
    return jnp.take(pool, table, axis=0, fill_value=0)


def heads_first(pool, table):
    return pool.transpose(2, 0, 1, 3)[:, table].transpose(1, 2, 3, 0, 4)


@pytest.mark.parametrize(
    ("gather", "page", "dtype"),
    [
        (by_index, 16, BF16),
        (by_index, 256, BF16),
        (by_index, 48, FP8),
        (by_take, 64, BF16),
        (heads_first, 32, BF16),
    ],
)
def test_pages_are_read_through_their_table(gather, page, dtype):
    """Some of the table's entries are out of range."""
    count = 700 // page
    table = np.random.default_rng(0).integers(-3, 12, (2, count))
    table[:, 1] = 1000, -1000

    def fn(q, k, v, table, n):
        return attend(q, *(gather(x, table).astype(BF16).reshape(2, -1, 2, 128) for x in (k, v)), n)

    pools = (normal(n, 11, page, 2, 128).astype(dtype) for n in (1, 2))
    fusion = only_fusion(
        fn, normal(0, 2, 4, 2, 128), *pools, jnp.asarray(table, jnp.int32), jnp.array([300, 700])
    )
    assert sum(f"[11,{page},2,128]" in x for x in fusion["inputs"]) == 2


def test_pages_too_short_for_tma_are_gathered_by_xla():
    fn = lambda q, k, table, n: attend(q, *[k[table].reshape(2, -1, 2, 64)] * 2, n)
    table = jnp.arange(200).reshape(2, 100) % 7
    fusion = only_fusion(
        fn, normal(0, 2, 4, 2, 64), normal(1, 7, 4, 2, 64), table, jnp.array([9, 400])
    )
    assert "bf16[7,4,2,64]" not in fusion["inputs"]


@pytest.mark.parametrize("layer", [1, 7])
def test_a_layer_of_a_stacked_cache_is_chosen_at_run_time(layer):
    def fn(q, cache, layer, n):
        own = lax.dynamic_index_in_dim(cache, layer, 1, keepdims=False)
        return attend(q, own[:, 0], own[:, 1], n)

    args = (
        normal(0, 2, 4, 2, 64),
        normal(1, 2, 3, 2, 300, 2, 64),
        jnp.int32(layer),
        jnp.array([99, 300]),
    )
    assert "bf16[2,3,2,300,2,64]" in only_fusion(fn, *args)["inputs"]


def test_a_window_of_the_cache_that_starts_at_run_time():
    fn = lambda q, k, v, at, n: attend(
        q, *(lax.dynamic_slice_in_dim(x, at, 200, 1) for x in (k, v)), n
    )
    fusion = only_fusion(fn, *operands(), jnp.int32(333), jnp.array([99, 200]))
    assert fusion["inputs"].count("bf16[2,600,2,64]") == 2


def latent(q, cache, n):
    s = jnp.einsum("bhc,btc->bht", q, cache).astype(F32) / 24
    p = jax.nn.softmax(jnp.where(jnp.arange(cache.shape[1]) < n[:, None, None], s, -1e30))
    return jnp.einsum("bht,btc->bhc", p.astype(BF16), cache[..., :512])


@pytest.mark.parametrize(
    ("heads", "width", "keys"), [pytest.param(16, 576, 600, marks=ROOMY), (72, 512, 300)]
)
def test_a_latent_cache_serves_as_keys_and_values(heads, width, keys):
    fusion = only_fusion(
        latent, normal(0, 2, heads, width), normal(1, 2, keys, width), jnp.array([77, keys])
    )
    assert fusion["inputs"].count(f"bf16[2,{keys},{width}]") == 1


def paged(q, k, v, table, n):
    return attend(q, *(x[table].astype(BF16).reshape(32, -1, 8, 128) for x in (k, v)), n)


def widened(q, k, v, n):
    return attend(q, k.astype(BF16), v.astype(BF16), n)


def full_size(*shape, dtype=BF16):
    return spec(32, 4, 8, 128), *[spec(*shape, dtype=dtype)] * 2


INTEGERS = functools.partial(spec, dtype=jnp.int32)
FULL_SIZE = {
    "fp8": (widened, *full_size(32, 8192, 8, 128, dtype=FP8), INTEGERS(32)),
    "pages": (paged, *full_size(4096, 64, 8, 128), INTEGERS(32, 128), INTEGERS(32)),
    "short fp8 pages": (
        paged,
        *full_size(4096, 16, 8, 128, dtype=FP8),
        INTEGERS(32, 256),
        INTEGERS(32),
    ),
    "latent": (latent, spec(32, 128, 576), spec(32, 8192, 576), INTEGERS(32)),
    "small": (attend, spec(1, 4, 8, 64), *[spec(1, 4096, 8, 64)] * 2, INTEGERS(1)),
}


@pytest.mark.parametrize("name", FULL_SIZE)
def test_it_fuses_by_default_and_compiles_without_spills(name):
    fn, *args = FULL_SIZE[name]
    bound = kernel(fn, *args)
    assert {x.shape for x in bound.spec.inputs} >= {args[1].shape}
    binary = compiler.compile_kernel(bound.kernel)
    assert (binary.spilled_bytes, binary.warnings, binary.hazard) == (0, [], None)
    assert binary.shared_memory <= bound.kernel.shared_memory
