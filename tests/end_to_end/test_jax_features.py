"""JAX's transformations and its ways of compiling, over all three kinds of fusion."""

import json
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback, serialize_executable

import xla_ws
from tests.support import losses
from tests.support.harness import (
    F32,
    ON_GPU,
    assert_contract,
    check,
    fused,
    lowered_for_h100,
    normal,
    with_gradients,
)
from xla_ws import backend
from xla_ws.judging.race import UNTUNED

FORCED = {"simulate": not ON_GPU, "force": True, "strict": True}
EVERY_KIND = {"matmul", "attention", "attention_backward", "cross_entropy"}


def layer(x, w):
    return jax.nn.gelu(x @ w)


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def loss(x, w):
    return losses.integer_labels(x @ w, jnp.arange(len(x)) % w.shape[1])


def arguments(fn, seed=0, rows=40, columns=72, depth=32):
    if fn is attention:
        return tuple(normal(seed + i, n, 2, depth) for i, n in enumerate((rows, columns, columns)))
    return normal(seed, rows, depth), normal(seed + 1, depth, columns, scale=0.2)


def descending(fn):
    """With the gradients of half the sum of the squares."""
    return with_gradients(fn, cotangent=lambda y: y)


def step(*args):
    """All three, side by side. Each gradient can take the place of its argument."""
    return [descending(fn)(*xs) for fn, xs in zip((layer, attention, loss), args, strict=True)]


def step_arguments(seed=0):
    return [arguments(fn, seed) for fn in (layer, attention, loss)]


def kinds(report):
    return {fusion["kind"] for fusion in report["fusions"]}


def compiled_step(compiler_options=None, **jit_options):
    """It is lowered with the backend on, and compiled with it off."""
    with xla_ws.enabled(**FORCED), backend.recording() as reports:
        lowered = jax.jit(lambda *xs: step(*xs), **jit_options).lower(
            *jax.eval_shape(step_arguments)
        )
    assert kinds(reports[-1].to_dict()) == EVERY_KIND
    assert any(getattr(x.bound.spec, "overwrites", None) for x in reports[-1].fusions)
    return lowered.compile({**UNTUNED, **(compiler_options or {})})


def test_ahead_of_time_with_every_argument_donated():
    donated = step_arguments()
    result = compiled_step(donate_argnums=(0, 1, 2))(*donated)
    assert all(x.is_deleted() for x in jax.tree.leaves(donated))
    assert_contract(result, step, *step_arguments())


def test_threads_that_lower_and_run_at_once():
    def run(seed):
        with xla_ws.enabled(**FORCED, warp_specialize=seed > 0):
            jitted, args = jax.jit(lambda *xs: layer(*xs)), arguments(layer, seed, rows=24)
            assert "xla_ws_matmul" in jitted.lower(*args).as_text()
            return jitted(*args), args

    with ThreadPoolExecutor(4) as pool:
        for result, args in list(pool.map(run, range(4))):
            assert_contract(result, layer, *args)


def test_the_users_global_settings_do_not_reach_a_replacement():
    settings = {
        "jax_numpy_rank_promotion": "raise",
        "jax_transfer_guard": "disallow",
        "jax_check_tracer_leaks": True,
    }
    before = {name: jax.config.values[name] for name in settings}
    traced = jax.jit(attention).trace(*arguments(attention, rows=200, columns=200))
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        with xla_ws.enabled(simulate=True, force=True, strict=True):
            assert "xla_ws_attention" in traced.lower().as_text()
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def test_vmap_under_x64():
    batched = jax.tree.map(lambda *xs: jnp.stack(xs, -1), step_arguments(0), step_arguments(3))
    with jax.enable_x64(True):
        assert kinds(check(jax.vmap(step, -1), *batched)) == EVERY_KIND


def test_a_sum_in_f64_keeps_its_precision():
    def variance(x, w):
        y = jnp.dot(x, w, preferred_element_type=F32).astype(jnp.float64) + 1e4
        return (y * y).mean(0) - y.mean(0) ** 2

    with jax.enable_x64(True):
        assert kinds(check(variance, *arguments(layer))) == {"matmul"}


def attention_in_f64(q, k, v):
    """With no maximum, its weights are beyond the range of f32."""
    s = jnp.einsum("qhd,khd->hqk", q, k, preferred_element_type=F32)
    e = jnp.exp(s * np.float64(8))
    return jnp.einsum("hqk,khd->qhd", (e / e.sum(-1, keepdims=True)).astype(v.dtype), v)


def loss_in_f64(x, w):
    return -jax.nn.log_softmax((x @ w).astype(jnp.float64))[jnp.arange(len(x)), jnp.arange(len(x))]


@pytest.mark.parametrize(("fn", "like"), [(attention_in_f64, attention), (loss_in_f64, loss)])
def test_a_softmax_in_f64_is_left_to_xla(fn, like):
    with jax.enable_x64(True):
        report = check(descending(fn), *arguments(like), kinds=["attention", "cross_entropy"])
    assert not report["fusions"] and "in f64" in report["skipped"][0]["reason"]


def scaled_in_f64(q, k, v):
    s = jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(s.astype(F32)).astype(v.dtype), v)


def labelled_in_f64(x, w):
    labels = jax.nn.one_hot(jnp.arange(len(x)), w.shape[1], dtype=jnp.float64)
    return -(jax.nn.log_softmax((x @ w).astype(F32)) * labels).sum(-1)


@pytest.mark.parametrize(("fn", "like"), [(scaled_in_f64, attention), (labelled_in_f64, loss)])
def test_a_factor_in_f64_still_fuses(fn, like):
    with jax.enable_x64(True):
        report = check(descending(fn), *arguments(like), kinds=["attention", "cross_entropy"])
    assert len(report["fusions"]) == 2 and not report["skipped"]


def test_a_kernel_with_no_copy_has_no_producer():
    """The gradient for an ensemble of heads reads its logits through pointers."""
    (x, w), (_, u) = arguments(loss), arguments(loss, 2)
    fn = jax.vmap(jax.grad(lambda x, w: (loss(x, w) ** 2).sum()), (None, 0))
    _, gradient = check(fn, x, jnp.stack([w, u]))["fusions"]
    assert [partition["role"] for partition in gradient["launch"]["partitions"]] == ["compute"]


def test_jacobian_and_second_derivative():
    def derivatives(q, k, v):
        gradient = jax.grad(lambda q: (attention(q, k, v).astype(F32) ** 2).sum())
        jacobian = jax.jacrev(lambda q: attention(q, k, v).reshape(-1)[-2:])
        return jacobian(q), jax.jvp(gradient, (q,), (q[::-1],))

    assert check(derivatives, *arguments(attention, rows=24, columns=24, depth=16))["fusions"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fn", [layer, attention, loss])
@pytest.mark.parametrize("dimension", ["rows", "columns", "depth"])
def test_an_empty_dimension_is_left_to_xla(fn, dimension):
    args = arguments(fn, **{dimension: 0})
    report = xla_ws.inspect(descending(fn), *args, force=True)
    assert not report.fusions
    assert {skipped.reason for skipped in report.skipped} == {"it is empty"}


def test_an_empty_dot_beside_a_fusion():
    fn = lambda x, empty: jax.nn.softmax(x @ x.T + empty @ empty.T) @ x
    assert kinds(check(fn, normal(0, 40, 32, scale=0.3), normal(1, 40, 0))) == {"attention"}


@pytest.mark.parametrize(
    "fn, dimension", [(layer, "columns"), (attention, "rows"), (loss, "depth")]
)
def test_a_dimension_of_one(fn, dimension):
    assert check(fn, *arguments(fn, **{dimension: 1}))["fusions"]


def test_effects_keep_their_order_when_a_fusion_could_reach_across_them():
    seen = []

    def note(name, x):
        return io_callback(lambda x: seen.append(name) or x, jax.typeof(x), x, ordered=True)

    def fn(x, w, note=note):
        scores = note("before", x) @ w
        gate = note("between", x[:, :1])
        return note("after", jnp.tanh(scores) * gate)

    result, report = fused(fn, *arguments(layer))
    jax.effects_barrier()
    assert (seen, kinds(report)) == (["before", "between", "after"], {"matmul"})
    assert_contract(result, lambda x, w: fn(x, w, lambda _, x: x), *arguments(layer))


def test_an_export_is_portable_and_fuses_where_it_is_called():
    args = arguments(layer)
    with xla_ws.enabled(target="h100", force=True):
        exported = jax.export.export(jax.jit(layer), platforms=["cuda"])(*args)
    assert "custom_call" not in exported.mlir_module()
    assert "triton_kernel_call" in lowered_for_h100(exported.call, *args, force=True).as_text()


@pytest.mark.gpu
def test_cuda_graphs_hold_the_kernels_and_follow_new_buffers(tmp_path):
    compiled = compiled_step({"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)})
    # All stay alive, so that each call has other addresses for its TMA descriptors.
    inputs = [step_arguments(seed) for seed in (0, 3, 6)]
    results = [compiled(*args) for args in inputs * 2]
    for result, args in zip(results[2:5], inputs[2:] + inputs[:2], strict=True):
        assert_contract(result, step, *args)

    dumps = sorted(tmp_path.glob("*jit*thunk_sequence_after_thunk_passes*.txt"))
    assert dumps, os.listdir(tmp_path)
    thunks = dumps[-1].read_text()
    at_the_top = re.findall(r"(?m)^\d+: (k\w+)", thunks)
    assert "kCommandBuffer" in at_the_top and "kCustomCall" not in at_the_top, thunks


def python(script, folder, **environment):
    """In a folder of its own, beside a copy of the programs."""
    folder.mkdir(exist_ok=True)
    (folder / "test_jax_features.py").write_bytes(Path(__file__).read_bytes())
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


LOAD = """
import pickle, jax
from pathlib import Path
from jax.experimental.serialize_executable import deserialize_and_load
serialized, args = pickle.loads(Path("step").read_bytes())
result = deserialize_and_load(*serialized, execution_devices=jax.devices()[:1])(*args)
Path("result").write_bytes(pickle.dumps(jax.device_get(result)))
"""


@pytest.mark.gpu
def test_a_serialized_executable_runs_in_a_process_without_xla_ws(tmp_path):
    serialized, args = serialize_executable.serialize(compiled_step()), step_arguments()
    (tmp_path / "step").write_bytes(pickle.dumps((serialized, jax.device_get(args))))
    python(LOAD, tmp_path)
    assert_contract(pickle.loads((tmp_path / "result").read_bytes()), step, *args)


CACHED = """
import collections, json, jax, test_jax_features
from xla_ws.launch.cuda import compiler
events, real = collections.Counter(), compiler._compile
compiler._compile = lambda *args: events.update(["kernels"]) or real(*args)
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
result = test_jax_features.compiled_step()(*test_jax_features.step_arguments())
print(json.dumps([events, [float(abs(x).sum(dtype="float32")) for x in jax.tree.leaves(result)]]))
"""


@pytest.mark.gpu
def test_a_second_process_compiles_nothing(tmp_path):
    caches = {
        "XLA_WS_CACHE_DIR": str(tmp_path / "kernels"),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    (first, expected), (second, sums) = (
        json.loads(python(CACHED, tmp_path / seed, **caches, PYTHONHASHSEED=seed)) for seed in "12"
    )
    assert first["kernels"] >= len(EVERY_KIND) and first["cache_misses"], first
    assert second["cache_hits"] and not {"kernels", "cache_misses"} & set(second), second
    np.testing.assert_allclose(sums, expected, rtol=1e-3)
