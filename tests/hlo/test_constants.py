"""Large constants, which a newer JAX passes to a program as arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.support import meshes
from tests.support.harness import BF16, F32, assert_contract, check, normal, spec, with_gradients
from xla_ws import backend
from xla_ws.hlo.canonicalize import constants

SEQ = 136
CAUSAL = np.tri(SEQ, dtype=bool)
ON_A_DEVICE = jnp.asarray(CAUSAL)
SEGMENTS = np.arange(SEQ * 2, dtype=np.int32) // 50
MASKINGS = {
    "NumPy": lambda s: jnp.where(CAUSAL, s, -1e30),
    "JAX": lambda s: jnp.where(ON_A_DEVICE, s, -1e30),
    "added": lambda s: s + np.where(CAUSAL, 0, -1e30).astype(np.float32),
    "segments": lambda s: jnp.where((ids := jnp.asarray(SEGMENTS)[:SEQ])[:, None] == ids, s, -1e30),
}
AROUND = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda q, k, v: lax.scan(lambda q, _: (f(q, k, v), None), q, length=2)[0],
}

passes_constants = pytest.mark.skipif(
    not getattr(jax.config, "jax_use_simplified_jaxpr_constants", True),
    reason="this JAX embeds every constant",
)


def attention(masking):
    def fn(q, k, v):
        s = masking(jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=F32) / 8)
        return jax.nn.softmax(s).astype(BF16) @ v

    return fn


def qkv():
    return [normal(seed, 2, SEQ, 64) for seed in range(3)]


def known_arrays(report):
    """For each kernel, how many of its inputs it knows when it is built."""
    return [sum(x.elements is not None for x in f.bound.spec.inputs) for f in report.fusions]


def backends_report(fn, *args, **options):
    with xla_ws.enabled(simulate=True, strict=True, **options), backend.recording() as reports:
        jax.jit(lambda *xs: fn(*xs)).lower(*args)
    return reports[-1]


def test_a_block_map_of_any_size_stays_inside_the_replacement():
    fn = with_gradients(lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=True))
    args = [spec(1, 16384, 2, 64)] * 3
    assert len(backends_report(fn, *args).fusions) == len(xla_ws.inspect(fn, *args).fusions) == 2


@pytest.mark.parametrize("name", ["NumPy", "JAX", "added"])
@pytest.mark.parametrize("around", AROUND)
def test_kernels_know_a_constant_mask(name, around):
    fn = with_gradients(AROUND[around](attention(MASKINGS[name])))
    known = known_arrays(backends_report(fn, *qkv(), force=True))
    assert known == known_arrays(xla_ws.inspect(fn, *qkv(), force=True))
    assert len(known) >= 2 and all(known)


@pytest.mark.parametrize("name", MASKINGS)
def test_a_constant_mask_meets_the_contract(name):
    assert len(check(with_gradients(attention(MASKINGS[name])), *qkv())["fusions"]) == 2


def test_a_constant_mask_in_a_shard_map():
    mesh, fn = meshes.mesh(d=2), attention(MASKINGS["NumPy"])
    sharded = jax.shard_map(fn, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    both = with_gradients(sharded)
    assert meshes.check(mesh, "d d d", both, *qkv(), like=with_gradients(fn))["fusions"]
    assert known_arrays(backends_report(both, *qkv(), force=True)) == [1, 1]


def test_two_programs_that_differ_only_in_their_masks_keep_their_own():
    for mask in (CAUSAL, CAUSAL.T):
        fn = attention(lambda s, mask=mask: jnp.where(mask, s, -1e30))
        with xla_ws.enabled(simulate=True, force=True, strict=True):
            result = jax.jit(fn)(*qkv())
        assert_contract(result, fn, *qkv())


def test_constant_row_numbers_still_show_that_a_loss_picks_its_labels():
    def loss(x, w, labels):
        return -jax.nn.log_softmax((x @ w).astype(F32))[np.arange(4096), labels].mean()

    args = spec(4096, 512), spec(512, 32768), spec(4096, dtype=jnp.int32)
    report = backends_report(jax.grad(loss, (0, 1)), *args).to_dict()
    assert [fusion["kind"] for fusion in report["fusions"]] == ["cross_entropy"] * 2


def constant_types(fn, *args):
    with xla_ws.enabled(simulate=True, force=True, strict=True):
        lines = jax.jit(fn).lower(*args).as_text().splitlines()
    return {line.rpartition(" : ")[2] for line in lines if "stablehlo.constant" in line}


@passes_constants
def test_weights_and_random_keys_stay_arguments():
    w, keys = normal(0, 64, 64), jax.random.split(jax.random.key(0), 200)

    def fn(q, k, v):
        noise = jax.vmap(jax.random.normal)(keys)[:SEQ]
        return attention(lambda s: MASKINGS["NumPy"](s + noise))(q @ w, k, v)

    types = constant_types(fn, *qkv())
    assert f"tensor<{SEQ}x{SEQ}xi1>" in types and "tensor<64x64xbf16>" not in types


@passes_constants
def test_a_mask_too_large_for_a_module_is_read_at_run_time(monkeypatch):
    monkeypatch.setattr(constants, "MAX_BYTES", CAUSAL.nbytes - 1)
    fn = attention(MASKINGS["NumPy"])
    assert f"tensor<{SEQ}x{SEQ}xi1>" not in constant_types(fn, *qkv())
    assert check(fn, *qkv())["fusions"]
