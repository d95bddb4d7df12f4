"""Parameters, compilation, the cache and the custom call."""

import dataclasses
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import gelu, silu

import xla_ws
from tests.support.harness import (
    F16,
    F32,
    ON_GPU,
    assert_contract,
    check,
    kernel_of,
    lowered_for_h100,
    normal,
    seeds,
    spec,
)
from tests.support.random_programs import random_program
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.errors import BuildError
from xla_ws.fusion.ir.indexing import Space
from xla_ws.launch import build
from xla_ws.launch.config import LaunchConfig
from xla_ws.launch.cuda import cache, compiler, libraries
from xla_ws.launch.host import dispatch, evaluate
from xla_ws.launch.kinds import FAMILIES
from xla_ws.targets.cards import DEFAULT_CARD

X, W, Y = spec(8192, 2048), spec(2048, 4096), spec(8192, 4096)


def gated(x, w, u):
    return silu(x @ w) * (x @ u)


def layer(x, w, b, r):
    return gelu(x @ w + b) * b + r


KINDS = {
    "plain": (jnp.matmul, X, W),
    "f16, both transposed": (
        lambda x, w: jnp.tanh(x.T @ w.T),
        spec(2048, 8192, dtype=F16),
        spec(4096, 2048, dtype=F16),
    ),
    "bias and residual": (layer, X, W, spec(4096), Y),
    "exact gelu": (lambda x, w, b: gelu(x @ w + b, approximate=False), X, W, spec(4096, dtype=F32)),
    "gated": (gated, X, W, W),
    "gated on the rows": (lambda x, y, w: silu(x @ w) * (y @ w), X, X, W),
    "several outputs": (lambda x, w: (y := x @ w, y > 0, gelu(y).astype(F32)), X, W),
    "batched": (lambda x, w: gelu(x @ w), spec(16, 1024, 512), spec(16, 512, 1024)),
    "ragged": (layer, spec(4099, 1001), spec(1001, 50257), spec(50257), spec(4099, 1)),
    "thin": (gated, spec(3, 2048), W, W),
    "masked": (
        lambda x, w, m: jnp.where(m & jnp.tri(8192, 4096, dtype=bool), x @ w, 0),
        X,
        W,
        spec(8192, 4096, dtype=bool),
    ),
}


@pytest.mark.parametrize(
    "name, warp_specialize",
    [*((name, True) for name in KINDS), ("ragged", False)],
)
def test_each_kind_compiles_without_spills_and_lowers_to_a_custom_call(name, warp_specialize):
    text = lowered_for_h100(*KINDS[name], force=True, warp_specialize=warp_specialize).as_text()
    assert text.count("custom_call @triton_kernel_call_ffi") == 1
    assert "dot_general" not in text

    bound = kernel_of(*KINDS[name], warp_specialize=warp_specialize)
    emitted = bound.kernel
    binary, launch = compiler.compile_kernel(emitted), LaunchConfig.of(emitted)
    # Beside an erf in f32, a few words of the waiting tile do not fit. It is not compiled again.
    assert not binary.warnings and (binary.spilled_bytes == 0 or name == "exact gelu")
    assert build.compiled(bound.spec, bound.parameters, DEFAULT_CARD)[0] is bound
    assert binary.threads == launch.threads
    assert launch.shared_memory - 1024 < binary.shared_memory <= launch.shared_memory
    assert launch.shared_memory <= DEFAULT_CARD.shared_memory
    for instruction in (".target sm_90a", "cp.async.bulk.tensor", "wgmma.mma_async"):
        assert instruction in binary.ptx
    assert ("setmaxnreg" in binary.ptx) == warp_specialize


@pytest.mark.parametrize("seed", seeds(5))
def test_a_random_fusion_compiles(seed):
    fn, args = random_program(seed)
    assert "dot_general" not in lowered_for_h100(fn, *args, force=True).as_text()


def ragged_example(name):
    x, w, u = normal(0, 2, 333, 328), *(normal(s, 328, 520, scale=0.05) for s in (1, 2))
    if name == "gated":
        return gated, (x, w, u)
    if name == "transposed":
        return lambda x, w, u: gated(x.T, w.T, u.T), (normal(0, 328, 664), w.T, u.T)
    if name == "batched":
        fn = lambda x, w, b, r: jnp.tanh(x @ w + b) * r
        return fn, (x, jnp.stack([w, u]), normal(3, 2, 1, 520), normal(4, 2, 333, 1))
    return layer, (x, w, u[0], normal(3, 2, 333, 520))


@pytest.mark.parametrize("name", ["gated", "transposed", "batched", "layer"])
def test_every_legal_tile_is_right_when_ctas_take_several_tiles(name):
    fn, args = ragged_example(name)
    matmul, family = kernel_of(fn, *args).spec, FAMILIES["matmul"]
    card = dataclasses.replace(DEFAULT_CARD, sms=2)
    legal = list(family.candidates(matmul, card))
    assert len(legal) > 6
    for parameters in (*legal, legal[0].unspecialized(), dataclasses.replace(legal[0], band=4)):
        bound = family.bind(matmul, parameters, card)
        if ON_GPU:
            launcher = dispatch.on_gpu(bound.kernel, compiler.compile_kernel(bound.kernel))
        else:
            launcher = dispatch.on_simulator(bound.kernel)
        (result,) = jax.jit(dispatch.Call(family.host_code(bound), launcher, None))(*args)
        assert_contract(result, fn, *args)


def in_a_loop(step):
    return lambda x, w: jax.lax.fori_loop(0, 2, lambda i, x: step(x, w, i), x)


def read_and_written(x, w, start):
    part = jax.lax.dynamic_slice(x, (start,), (4096,)).reshape(64, 64)
    return jax.lax.dynamic_update_slice(x, jnp.tanh(part @ w).ravel(), (start,))


@pytest.mark.parametrize(
    ("fn", "shape", "barriers"),
    [
        (lambda x, w: jnp.tanh(x[3:4099].reshape(64, 64) @ w), (4200,), 1),
        (lambda x, w: jnp.tanh(x[8:4104].reshape(64, 64) @ w), (4200,), 0),
        (in_a_loop(lambda x, w, i: read_and_written(x, w, 3 * i)), (4200,), 2),
        (in_a_loop(lambda x, w, i: x.at[i].set(jnp.tanh(x[i] @ w))), (2, 64, 64), 0),
    ],
)
def test_only_a_slice_that_may_be_unaligned_gets_a_buffer_of_its_own(fn, shape, barriers):
    args = normal(0, *shape), normal(1, 64, 64, scale=0.1)
    assert check(fn, *args)["fusions"]
    with xla_ws.enabled(simulate=True, force=True):
        assert jax.jit(fn).lower(*args).as_text().count("optimization_barrier") == barriers


def test_a_deferred_epilogue_that_spills_is_given_up():
    bound = kernel_of(*KINDS["bias and residual"])
    greedy = dataclasses.replace(bound.parameters, deferred=224)
    rebuilt, binary = build.compiled(bound.spec, greedy, DEFAULT_CARD)
    assert (rebuilt.parameters.deferred, binary.spilled_bytes) == (0, 0)


def test_parameters_follow_the_shape():
    large, small = (kernel_of(jnp.matmul, spec(m, 4096), spec(4096, 4096)) for m in (16384, 16))
    assert large.parameters.tile_m * large.parameters.tile_n == 128 * 256
    assert LaunchConfig.of(large.kernel).grid == 128  # 2048 tiles take 16 waves of 132 too.
    assert small.parameters.tile_m == 64
    assert LaunchConfig.of(small.kernel).grid >= 64


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"tile_n": 96}, "tile_n must be a power of two"),
        ({"stages": 1}, "at least 2 stages"),
        ({"consumers": 4}, "4 warpgroups cannot share tile_m=128"),
        ({"warps": 2}, "not warpgroups"),
    ],
)
def test_impossible_parameters_are_refused(fields, message):
    with pytest.raises(BuildError, match=message):
        BlockLevelParameters(**{"tile_m": 128, "tile_n": 128, **fields})


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The threads in which Triton compiled, starting from empty caches."""
    monkeypatch.setenv("XLA_WS_CACHE_DIR", str(tmp_path / "cache"))
    build._build.cache_clear()
    threads, real = [], compiler._compile
    monkeypatch.setattr(
        compiler, "_compile", lambda *a: threads.append(threading.get_ident()) or real(*a)
    )
    return threads


def test_distinct_kernels_compile_once_each_and_in_parallel(compilations):
    fn = lambda x, w: jnp.sin(gelu(gelu(x @ w) @ w) @ w)
    text = lowered_for_h100(fn, spec(64, 64), spec(64, 64), force=True).as_text()
    assert (text.count("call @xla_ws_matmul"), len(compilations)) == (3, 2)
    assert len(set(compilations)) == min(2, len(os.sched_getaffinity(0)))


def test_two_threads_that_need_one_kernel_compile_it_once(compilations):
    emitted = kernel_of(jnp.matmul, spec(64, 64), spec(64, 64)).kernel
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(compiler.compile_kernel, [emitted] * 2)
    assert (first, len(compilations)) == (second, 1)


def test_the_disk_cache_hits_and_survives_damage(compilations, monkeypatch, tmp_path):
    emitted = kernel_of(jnp.matmul, spec(64, 64), spec(64, 64)).kernel
    first = compiler.compile_kernel(emitted)
    assert (compiler.compile_kernel(emitted), len(compilations)) == (first, 1)

    (record,) = (x for x in cache.folder().iterdir() if "wgmma.mma_async" in x.read_text())
    record.write_text(record.read_text().replace("wgmma", "wgmmb", 1))
    assert (compiler.compile_kernel(emitted), len(compilations)) == (first, 2)

    monkeypatch.setenv("XLA_WS_CACHE_DIR", str(record / "not a folder"))
    assert compiler.compile_kernel(emitted) == first


@dataclasses.dataclass
class Record:
    text: str


@pytest.mark.parametrize("damage", [b"", b"null", b"[1]", b"{}", b"\xff\xfe\x00", b"[" * 100_000])
def test_a_record_that_is_not_one_is_a_miss(damage):
    cache.write("key", Record("kept"))
    assert cache.read("key", Record) == Record("kept")
    (cache.folder() / "key.json").write_bytes(damage)
    assert cache.read("key", Record) is None


@pytest.mark.parametrize("field, value", [("other", "kept"), ("text", 3)])
def test_a_record_with_another_versions_fields_is_a_miss(field, value):
    cache.write("key", dataclasses.make_dataclass("Record", [(field, type(value))])(value))
    assert cache.read("key", Record) is None


def test_a_reader_sees_only_whole_records_while_others_write():
    records = [Record(letter * 100_000) for letter in "abcd"]

    def write_and_read(record):
        cache.write("shared", record)
        return cache.read("shared", Record)

    with ThreadPoolExecutor(4) as pool:
        assert all(seen in records for seen in pool.map(write_and_read, records * 10))


@pytest.mark.gpu
def test_jax_runs_the_cubin_and_never_reads_the_ptx():
    args = normal(0, 64, 64), normal(1, 64, 64)
    bound = kernel_of(jnp.matmul, *args)
    binary = dataclasses.replace(compiler.compile_kernel(bound.kernel), ptx="nonsense")
    (result,) = jax.jit(build.as_function(bound, binary, None))(*args)
    assert_contract(result, jnp.matmul, *args)


def test_an_iotas_digits_are_summed_in_an_order_that_no_hash_decides():
    space = Space(result=[2] * 6)
    index, axes = space.index("result"), space.axes("result")
    jaxpr = jax.make_jaxpr(lambda: evaluate._iota(index, [axes], {}))()
    strides = [int(e.invars[1].val) for e in jaxpr.eqns if e.primitive.name == "mul"]
    assert strides == [32, 16, 8, 4, 2, 1]


SCRIPT = """
import hashlib, os, jax, xla_ws
xla_ws.register(target="h100", force=True, strict=True)
assert not jax._src.xla_bridge.backends_are_initialized()
x = jax.ShapeDtypeStruct((256, 256), "bfloat16")
lowered = jax.jit(lambda x: jax.nn.gelu(x @ x)).trace(x).lower(lowering_platforms=("cuda",))
print(hashlib.sha256(lowered.as_text().encode()).hexdigest(), os.environ["TRITON_CACHE_DIR"])
"""


def test_a_process_is_quiet_keeps_its_environment_and_lowers_the_same_from_any_folder(tmp_path):
    outputs = []
    for seed, name in enumerate(("here", "there")):
        (folder := tmp_path / name).mkdir()
        (folder / "model.py").write_text(SCRIPT)
        environment = {**os.environ, "TRITON_CACHE_DIR": "mine", "XLA_WS_CACHE_DIR": str(folder)}
        environment["PYTHONHASHSEED"] = str(seed)
        done = subprocess.run(
            [sys.executable, "model.py"],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        outputs.append(done.stdout.split())
    assert outputs[0] == outputs[1]
    assert outputs[0][1] == "mine"


@pytest.mark.gpu
@pytest.mark.hopper
def test_an_unspecialized_kernel_gives_the_same_bits_through_triton_call():
    fn, args = ragged_example("layer")
    bound = kernel_of(fn, *args, warp_specialize=False)
    emitted = bound.kernel

    def through_triton_call(*inputs):
        # Outputs are pointers to `triton_call`, so ours is an input that the result aliases.
        (output,) = bound.spec.outputs
        arrays = [*(inputs[b.array] for b in bound.inputs), jnp.zeros(output.shape, output.dtype)]
        return libraries.jax_triton().triton_call(
            *map(compiler.triton_argument, emitted.signature, arrays),
            kernel=compiler.jit_function(emitted.source, emitted.program.name, "test"),
            out_type=jax.ShapeDtypeStruct(output.shape, output.dtype),
            input_output_aliases={len(arrays) - 1: 0},
            grid=emitted.program.grid,
            num_warps=emitted.partitions[0].warps,
            backend_options=compiler.OPTIONS,
        )

    libraries.jax_triton()
    with xla_ws.enabled(force=True, strict=True, warp_specialize=False):
        ours = jax.jit(fn)(*args)
    np.testing.assert_array_equal(
        ours.view(jnp.uint16), jax.jit(through_triton_call)(*args).view(jnp.uint16)
    )
    assert_contract(ours, fn, *args)


RAGGED = {
    "layers": """
from tests.launch.test_launch import ragged_example
programs = map(ragged_example, ("gated", "transposed", "batched", "layer"))
""",
    "random": """
from tests.support.random_programs import random_program
programs = map(random_program, range(6))
""",
    "deferred": """
from tests.launch.test_launch import gated, layer, normal
x, w, u = normal(0, 3001, 203), normal(1, 203, 2999), normal(2, 200, 2008)
programs = [(layer, (x, w, w[0], x[:, :1])), (gated, (x[:, :200], u, u[::-1]))]
""",
    "attention": """
from tests.end_to_end.test_attention_backward import DPA, normal, qkv, with_gradients
causal = with_gradients(lambda *xs: DPA(*xs, is_causal=True), 3)
programs = [(causal, qkv(333, 333, 72, 72, group=2)), (causal, qkv(129, 129, 40, 40))]
programs += [(with_gradients(DPA, 4), (*qkv(127, 201), normal(3, 1, 2, 127, 201)))]
""",
    "experts": """
import jax, jax.numpy as jnp
from tests.support.harness import normal
def layer(x, w, dy, at, sizes):
    y, pullback = jax.vjp(lambda w: jax.lax.ragged_dot(x[at], w, sizes), w)
    return y, pullback(dy), jax.vjp(lambda x: jax.lax.ragged_dot(x, w, sizes), x[at] * 2)[1](dy)
arrays = normal(0, 50, 136), normal(1, 4, 136, 72), normal(2, 333, 72), jnp.arange(333) * 7 - 900
most = 2**31 - 1
routings = [130, 1, 0, 202], [-5, 200, -most, 100], [most] * 4, [300, 90, 50, 7], [0] * 4
programs = [(layer, (*arrays, jnp.array(sizes))) for sizes in routings]
""",
    "generation": """
import jax.numpy as jnp
from tests.generation import test_caches as caches, test_skinny as skinny
from tests.support.harness import normal
def paged(q, k, v, table, lengths):
    pages = (x[table].astype(q.dtype).reshape(2, -1, 2, 128) for x in (k, v))
    return caches.attend(q, *pages, lengths)
table, lengths = jnp.arange(-500, 500, 25).reshape(2, 20) ** 3, jnp.array([-7, 2**30])
pools = [normal(1, 11, 48, 2, 128).astype(dtype) for dtype in (jnp.bfloat16, caches.FP8)]
programs = [(paged, (normal(0, 2, 4, 2, 128), x, x, table, lengths)) for x in pools]
ws, old = [normal(n, 520, 80 * n) for n in (6, 2, 2)], [normal(n, 3, 9, 2, 80) for n in (5, 6)]
args = normal(7, 3, 1, 520), normal(8, 520), ws, old, jnp.array([9, -1, 2**30])
writes = skinny.at_each_rows_position, skinny.under_vmap
programs += [(skinny.projections(skinny.by_halves, write, 80), args) for write in writes]
""",
    "norms": """
import jax.numpy as jnp
from tests.rowwise import norms
from tests.support.harness import normal, with_gradients
def embed(table, gain, w, tokens):
    heads = (norms.layer_norm(table[tokens], gain) @ w).reshape(3, 777, -1, 24)
    return norms.interleaved_rope(norms.rms_norm(heads, gain[:24])) @ w[:24]
args = normal(0, 50, 203), normal(1, 203), normal(2, 203, 72), jnp.arange(2331).reshape(3, -1) - 900
programs = [(with_gradients(embed), args)]
""",
    "8 bits": """
import jax
from tests.quantized.programs import E4M3, I8, by_blocks, delayed, drawn, in_blocks, scaled_after
def mlp(x, w, v):
    hidden = in_blocks(jax.nn.gelu(scaled_after(*x, *w)), x[0].dtype)
    return delayed(by_blocks(*hidden, *v), x[1][0, 0], x[0].dtype)
shapes = ((333, 80), 1), ((80, 384), 0), ((77, 1, 3, 128), -1)
programs = [(mlp, [drawn(0, shape, t, axis) for shape, axis in shapes]) for t in (E4M3, I8)]
""",
    "convolutions": """
from tests.convolution.programs import GEOMETRIES, batch_norm
from tests.support.harness import with_gradients
def layer(convolve):
    return with_gradients(lambda x, w: batch_norm(convolve(x, w)), 2), convolve.arguments()
names = "odd sizes", "a map smaller than a tile", "three channels", "negative padding"
programs = [layer(GEOMETRIES[name]) for name in (*names, "uneven padding", "transposed")]
""",
    "training": """
import jax
from tests.support import losses
from tests.support.harness import normal
def loss(x, w, b, head):
    hidden = jax.nn.gelu(x @ w + b)
    return losses.integer_labels(hidden @ head, jax.numpy.arange(len(x))).mean()
args = normal(0, 333, 72), normal(1, 72, 264), normal(2, 264), normal(3, 264, 777)
programs = [(jax.value_and_grad(loss, (1, 2, 3)), args)]
""",
}
RUN_ALL = """
import jax, xla_ws
from tests.support.harness import TARGET
for fn, args in programs:
    with xla_ws.enabled(target=TARGET, force=True, strict=True):
        jax.block_until_ready(jax.jit(fn)(*args))
"""


@pytest.mark.parametrize("kind", RAGGED)
def test_the_scripts_for_memcheck_trace_without_a_gpu(kind):
    defined = {}
    exec(RAGGED[kind], defined)
    assert [jax.eval_shape(fn, *args) for fn, args in defined["programs"]]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("kind", RAGGED)
def test_memcheck_is_clean_on_ragged_shapes(kind):
    # JAX's own allocator would hide an overrun inside its pool.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    sanitizer = ["compute-sanitizer", "--report-api-errors=no", "--error-exitcode=1"]
    sanitizer += ["--target-processes=application-only"]  # Following XLA's ptxas can deadlock.
    done = subprocess.run(
        [*sanitizer, sys.executable, "-c", RAGGED[kind] + RUN_ALL],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout


def test_a_cached_kernel_does_not_import_triton_while_another_thread_does():
    with ThreadPoolExecutor(1) as pool, libraries._lock, pytest.raises(TimeoutError):
        pool.submit(libraries.prevent_leak_report).result(timeout=0.2)
