"""Slices that XLA would hand to a kernel in place, off the alignment that the kernel needs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata, xla_metadata_call
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.support import losses, xla_gpu
from tests.support.harness import BF16, F32, assert_contract, check, fused, normal, spec
from xla_ws.targets.cards import ALIGNMENT

SIZE = 64 * 64


def one_step(f):
    return lambda x: lax.map(f, x[None])[0]


def carried_once(f):
    return lambda x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0]


def unrolled_by_xla(f):
    def loop(x):
        with set_xla_metadata(_xla_loop_unroll_strategy="full"):
            return lax.fori_loop(0, 2, lambda _, x: f(x), x)

    return loop


def on_each_device(f):
    mesh = jax.sharding.AbstractMesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)


def in_a_known_branch(f):
    return lambda x: lax.cond(jnp.int32(1) > 0, f, jnp.sin, x)


def between(g):
    return lambda f: lambda x: g(one_step(f)(g(x)))


ROUTES = {
    "a scan of one step": one_step,
    "a carry": carried_once,
    "a loop that XLA may unroll": unrolled_by_xla,
    "a shard_map": on_each_device,
    "a known branch": in_a_known_branch,
    "nested regions": lambda f: on_each_device(one_step(carried_once(f))),
    "results of regions": between(carried_once(lambda x: x[::-1][::-1])),
    "a call that only XLA inlines": between(xla_metadata_call(lambda x: x, scheduling_group="a")),
    "arithmetic that does nothing": between(lambda x: x * 1 + 0),
    "conversions that cancel": between(lambda x: x.astype(F32).astype(BF16)),
    "a concatenation that is undone": between(lambda x: jnp.concatenate([x, x])[:64]),
}


def read(route, start):
    def fn(flat, w):
        return route(lambda x: jnp.tanh(x @ w))(flat[start : start + SIZE].reshape(64, 64))

    return fn


def written(route, start):
    def fn(flat, w):
        y = route(lambda x: jnp.tanh(x @ w))(w)
        return lax.dynamic_update_slice(jnp.sin(flat), y.ravel(), (start,))

    return fn


def arguments():
    return normal(0, 3 * SIZE), normal(1, 64, 64, scale=0.1)


def barriers(fn, *args):
    with xla_ws.enabled(simulate=True, force=True, strict=True):
        text = jax.jit(lambda *xs: fn(*xs)).lower(*args).as_text()
    assert "call @xla_ws_" in text
    return text.count("optimization_barrier")


def offsets(fn, *args, **options):
    program, report = xla_gpu.compiled(fn, *args, force=True, **options)
    assert report["fusions"]
    return xla_gpu.offsets(program)


def assert_aligned(fn, *args, **options):
    assert not [x for x in offsets(fn, *args, **options) if x % ALIGNMENT]


@pytest.mark.parametrize("side", [read, written])
@pytest.mark.parametrize("name", ROUTES)
def test_a_slice_gets_a_buffer_of_its_own_only_if_it_is_unaligned(name, side):
    counts = [barriers(side(ROUTES[name], start), *arguments()) for start in (1, 8)]
    assert counts == [1, 0]


@xla_gpu.needs_the_compiler
@pytest.mark.parametrize("side", [read, written])
@pytest.mark.parametrize("name", ROUTES)
def test_xla_hands_a_kernel_no_unaligned_slice(name, side):
    assert_aligned(side(ROUTES[name], 1), *arguments())


@xla_gpu.needs_the_compiler
@pytest.mark.parametrize("side", [read, written])
def test_xla_still_hands_over_an_aligned_slice_in_place(side):
    assert 16 in offsets(side(one_step, 8), *arguments())


def loss(x, w, labels):
    return losses.integer_labels(x @ w, labels)


def next_tokens(x, w, tokens):
    return lax.map(lambda xs: loss(xs[0], w, xs[1]), (x[:1], tokens[:1, 1:]))


def a_row_of_odd_rows(x, w, tokens):
    return one_step(lambda labels: loss(x[1], w, labels))(tokens[:, :-1][1])


def a_slice_of_a_slice(x, w, tokens):
    return one_step(lambda labels: loss(x[1], w, labels))(tokens.ravel()[1:][64:128])


def a_gather_of_one_window(x, w, tokens):
    window = lambda start: lax.dynamic_slice(tokens.ravel(), (start,), (64,))
    return loss(x[:1], w, jax.vmap(window)(jnp.array([1])))


def a_scatter_of_one_window(x, w, tokens):
    return jnp.tile(x.ravel(), 2).at[1 : SIZE + 1].set(jnp.tanh(x[0] @ x[1]).ravel())


def a_bias_that_the_loss_cuts(x, w, tokens):
    bias = jnp.concatenate([w[0], w[1]])[1:257]
    return jax.grad(lambda x: losses.integer_labels(x @ w + bias, tokens[:, :64]).sum())(x)


PROGRAMS = (
    next_tokens,
    a_row_of_odd_rows,
    a_slice_of_a_slice,
    a_gather_of_one_window,
    a_scatter_of_one_window,
    a_bias_that_the_loss_cuts,
)


def batch():
    tokens = np.random.default_rng(0).integers(256, size=(2, 65), dtype=np.int32)
    return normal(0, 2, 64, 64, scale=0.3), normal(1, 64, 256, scale=0.3), tokens


@pytest.mark.parametrize("fn", PROGRAMS[:-1])
def test_an_unaligned_window_is_found_however_it_is_written(fn):
    assert barriers(fn, *batch()) == 1


@xla_gpu.needs_the_compiler
@pytest.mark.parametrize("fn", PROGRAMS)
def test_xla_hands_a_kernel_no_unaligned_window(fn):
    assert_aligned(fn, *batch())


@xla_gpu.needs_the_compiler
@pytest.mark.parametrize("is_manual", [True, False], ids=["shard_map", "automatic"])
def test_next_tokens_with_one_sequence_a_device(is_manual):
    specs = P("d"), P(), P("d")
    each = jax.shard_map(loss, mesh=xla_gpu.mesh(2), in_specs=specs, out_specs=P("d"))
    fn = lambda x, w, tokens: (each if is_manual else loss)(x, w, tokens[:, 1:])
    assert_aligned(fn, *batch(), devices=2, specs=specs)


@xla_gpu.needs_the_compiler
def test_a_slice_that_is_unaligned_only_in_a_devices_shard():
    def each(x, w, labels):
        return loss(x, w, labels.ravel())

    specs = P("d"), P(), P(None, "d")
    sharded = jax.shard_map(each, mesh=xla_gpu.mesh(2), in_specs=specs, out_specs=P("d"))
    args = spec(128, 64), spec(64, 256), spec(33, 4, dtype=jnp.int32)
    assert_aligned(lambda x, w, t: sharded(x, w, t[1:]), *args, devices=2, specs=specs)


@pytest.mark.gpu
@pytest.mark.parametrize("side", [read, written])
@pytest.mark.parametrize("name", ["a scan of one step", "nested regions", "a known branch"])
def test_an_unaligned_slice_meets_the_contract(name, side):
    result, report = fused(side(ROUTES[name], 1), *arguments())
    assert report["fusions"]
    assert_contract(result, side(lambda f: f, 1), *arguments())


@pytest.mark.gpu
@pytest.mark.parametrize("fn", PROGRAMS)
def test_an_unaligned_window_meets_the_contract(fn):
    assert check(fn, *batch())["fusions"]
