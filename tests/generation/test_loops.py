"""Whole decoders: their launches, and caches that stay where they are."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import xla_ws
from tests.generation.test_caches import attend
from tests.support import xla_gpu
from tests.support.harness import check, normal, spec
from xla_ws.bench.measure import abstract
from xla_ws.bench.workloads import generation

HEADS, HEAD = 4, 64


def by_a_slice(cache, new, at):
    return lax.dynamic_update_slice_in_dim(cache, new, at, 1)


def by_a_scatter(cache, new, at):
    return cache.at[:, at].set(new[:, 0])


def by_rows(cache, new, at):
    rows = jnp.arange(len(new))
    return cache.at[rows, at - rows].set(new[:, 0])


def layer(x, w, k, v, at, write=by_a_slice):
    """`k` is read before `v` is written, as some programs order it."""
    q, new_k, new_v = ((x @ w[n]).reshape(len(x), 1, HEADS, HEAD) for n in range(3))
    k = write(k, new_k, at)
    keys = jnp.repeat(k, 2, 2)
    v = write(v, new_v, at)
    y = attend(jnp.tile(q, (1, 1, 2, 1)), keys, jnp.repeat(v, 2, 2), jnp.full(len(x), at + 1))
    return x + y[:, 0, ::2].reshape(x.shape), k, v


def restacked(x, ws, cache, at):
    layers = []
    for n, w in enumerate(ws):
        x, *kv = layer(x, w, cache[:, n, 0], cache[:, n, 1], at)
        layers.append(jnp.stack(kv, 1))
    return x, jnp.stack(layers, 1)


def scanned(x, ws, cache, at, reverse=False, write=by_a_slice):
    def step(x, entry):
        x, *kv = layer(x, entry[0], *entry[1], at, write)
        return x, kv

    return lax.scan(step, x, (ws, cache), reverse=reverse)


def scanned_in_one_array(x, ws, cache, at):
    def step(x, entry):
        x, *kv = layer(x, entry[0], entry[1][0], entry[1][1], at)
        return x, jnp.stack(kv)

    return lax.scan(step, x, (ws, cache))


def carried(x, ws, cache, at):
    def step(n, state):
        x, (k, v) = state
        new = ((x @ ws[n, j]).reshape(1, len(x), 1, HEADS, HEAD) for j in (1, 2))
        k, v = (
            lax.dynamic_update_slice(c, y, (n, 0, at, 0, 0))
            for c, y in zip((k, v), new, strict=True)
        )
        q = (x @ ws[n, 0]).reshape(len(x), 1, HEADS, HEAD)
        return x + attend(q, k[n], v[n], jnp.full(len(x), at + 1)).reshape(x.shape), [k, v]

    return lax.fori_loop(0, len(ws), step, (x, cache))


def written_back(x, ws, cache, at, write=by_a_slice, is_unrolled=False, shift=0):
    def step(n, state):
        x, stacks = state
        x, *kv = layer(x, ws[n], *(stack[n] for stack in stacks), at, write)
        return x, [
            stack.at[n + shift if shift else n].set(y) for stack, y in zip(stacks, kv, strict=True)
        ]

    if is_unrolled:
        return functools.reduce(lambda state, n: step(n, state), range(len(ws)), (x, cache))
    return lax.fori_loop(0, len(ws), step, (x, cache))


def programs(make, batch, slots):
    entry = slots, HEADS, HEAD
    apart = [make(n, 3, batch, *entry) for n in (2, 3)]
    return {
        "restacked": (restacked, make(2, batch, 3, 2, *entry)),
        "scanned": (scanned, apart),
        "scanned in reverse": (lambda *xs: scanned(*xs, reverse=True), apart),
        "scanned in one array": (scanned_in_one_array, make(2, 3, 2, batch, *entry)),
        "carried": (carried, apart),
        "scanned with scatters": (functools.partial(scanned, write=by_a_scatter), apart),
        "scanned by rows": (functools.partial(scanned, write=by_rows), apart),
        "written back": (written_back, apart),
        "written back unrolled": (
            functools.partial(written_back, write=by_rows, is_unrolled=True),
            apart,
        ),
    }


NAMES = list(programs(lambda *_: None, 0, 0))


@pytest.mark.parametrize(("batch", "at"), [(1, 40), (2, 999)])
@pytest.mark.parametrize("name", NAMES)
def test_attention_reads_its_layer_in_the_stack(name, batch, at):
    fn, cache = programs(normal, batch, 72)[name]
    ws = normal(1, 3, 3, 256, 256, scale=1 / 16)
    report = check(fn, normal(0, batch, 256), ws, cache, jnp.int32(at))
    stack = f"bf16[{','.join(map(str, jax.tree.leaves(cache)[0].shape))}]"
    attentions = [x for x in report["fusions"] if x["kind"] == "attention"]
    assert attentions and all(stack in x["inputs"] for x in attentions)


def test_more_layers_than_the_type_of_the_position_can_count():
    def fn(x, w, cache, at):
        def step(x, entry):
            return x, lax.dynamic_update_slice(entry, jnp.tanh(x @ w), (at, jnp.int8(0)))

        return lax.scan(step, x, cache)[1]

    check(fn, normal(0, 1, 32), normal(1, 32, 32), normal(2, 130, 2, 32), jnp.int8(1))


@pytest.mark.parametrize("is_unrolled", [False, True])
@pytest.mark.parametrize("shift", [-1, 1])
def test_a_layer_that_is_written_back_elsewhere_goes_there(shift, is_unrolled):
    fn = functools.partial(written_back, shift=shift, is_unrolled=is_unrolled)
    _, cache = programs(normal, 2, 72)["written back"]
    check(fn, normal(0, 2, 256), normal(1, 3, 3, 256, 256, scale=1 / 16), cache, jnp.int32(9))


def test_a_stack_in_another_order_is_left_as_it_is():
    def fn(x, w, cache, at):
        x, k, v = layer(x, w, cache[0], cache[1], at)
        return x, jnp.stack([v, k])

    check(
        fn,
        normal(0, 2, 256),
        normal(1, 3, 256, 256, scale=1 / 16),
        normal(2, 2, 2, 72, HEADS, HEAD),
        jnp.int32(9),
    )


@xla_gpu.needs_the_compiler
@pytest.mark.parametrize("name", NAMES)
def test_a_donated_cache_is_never_copied(name):
    fn, cache = programs(lambda _, *shape: spec(*shape), 16, 4096)[name]
    args = spec(16, 256), spec(3, 3, 256, 256), cache, spec(dtype=jnp.int32)
    program, _ = xla_gpu.compiled(fn, *args, donated=[2])
    one_layers_keys = 16 * 4096 * HEADS * HEAD * 2
    assert program.memory_analysis().temp_size_in_bytes < one_layers_keys / 8


@xla_gpu.needs_the_compiler
@pytest.mark.parametrize("dtype", [jnp.int4, jnp.int8, jnp.float8_e4m3fn])
def test_quantized_weights_are_never_copied(dtype):
    fn = lambda x, w, scale: jnp.tanh(x @ (w.astype(x.dtype) * scale).reshape(4096, -1))
    args = spec(16, 4096), spec(32, 128, 8192, dtype=dtype), spec(32, 1, 8192)
    program, _ = xla_gpu.compiled(fn, *args)
    assert "triton_kernel_call" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 8192 / 4


@xla_gpu.needs_the_compiler
def test_xla_compiles_a_kernel_that_gets_both_a_slice_and_its_index():
    def fn(x, ws, biases):
        return lax.scan(lambda x, p: (jnp.tanh(x @ p[0] + p[1]), x), x, (ws, biases), reverse=True)

    program, report = xla_gpu.compiled(
        fn, spec(8, 2048), spec(3, 2048, 2048), spec(3, 2048), force=True
    )
    assert "i32[]" in report["fusions"][0]["inputs"] and xla_gpu.KERNEL in program.as_text()


def test_a_layer_is_five_kernels():
    fn, types = abstract(generation.cases()[0].program)
    report = xla_ws.inspect(fn, *types, strict=True)
    assert len(report.fusions) >= 5 * 16
    assert not any(x.choice.launched.wrapper for x in report.fusions)


@xla_gpu.needs_the_compiler
def test_xla_adds_no_launch_to_a_layer():
    def launches(layers):
        fn, types = abstract(generation._decoder(generation._Decoder(layers), 1).program)
        text = xla_gpu.compiled(fn, *types)[0].as_text()
        body = max(text.split("\n\n"), key=lambda computation: computation.count(xla_gpu.KERNEL))
        return len(re.findall(r" (?:fusion|custom-call|copy)\(", body))

    assert launches(3) - launches(2) == 5


@pytest.mark.parametrize("case", generation.cases("tiny"), ids=lambda case: case.name)
def test_the_benchmarks_meet_the_contract(case):
    fn, args = case.program()
    assert not check(lambda *xs: jax.tree.leaves(fn(*xs))[-1], *args)["skipped"]
