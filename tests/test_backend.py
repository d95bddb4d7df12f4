"""Turning the backend on and off, and what it does when it cannot help."""

import logging
import threading
import warnings
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.support.harness import (
    ON_GPU,
    assert_contract,
    check,
    fused,
    lowered_for_h100,
    normal,
    spec,
)
from xla_ws import backend, options
from xla_ws.errors import BuildError, LimitError, OptionError, XlaWsWarning
from xla_ws.jax_internals import Lowering
from xla_ws.launch import build
from xla_ws.launch.host import dispatch

X, W = normal(0, 64, 64), normal(1, 64, 64, scale=0.125)
FORCED = {"simulate": not ON_GPU, "force": True}


def layer(x, w):
    return jax.nn.gelu(x @ w)


LAYER_SOURCE = f"{__file__}:{layer.__code__.co_firstlineno + 1}"


def is_fused(jitted):
    return "xla_ws_matmul" in jitted.lower(X, W).as_text()


@pytest.fixture(autouse=True)
def unregistered():
    yield
    xla_ws.unregister()


@pytest.fixture
def log(caplog):
    backend._log_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        yield lambda: [r.getMessage() for r in caplog.records if "xla_ws" in r.getMessage()]


@pytest.fixture
def broken_build(monkeypatch):
    def fail(*_):
        raise RuntimeError("out of luck")

    build._build.cache_clear()
    monkeypatch.setattr(dispatch, "Call", fail)


def test_register_reaches_a_function_that_was_already_compiled_and_unregister_undoes_it():
    jitted = jax.jit(layer)
    before = jitted(X, W)
    xla_ws.register(**FORCED)
    with backend.recording() as reports:
        result = jitted(X, W)
    assert reports[0].fusions
    xla_ws.unregister()
    assert not is_fused(jitted)
    np.testing.assert_array_equal(jitted(X, W), before)
    assert_contract(result, layer, X, W)


def test_enabled_nests_and_restores():
    jitted = jax.jit(layer)
    with xla_ws.enabled(**FORCED):
        with xla_ws.enabled(**FORCED, kinds=[]):
            assert not is_fused(jitted)
        assert is_fused(jitted)
    assert not is_fused(jitted)


def test_register_is_for_every_thread_and_enabled_for_one():
    def in_a_thread():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(is_fused(jax.jit(layer))))
        thread.start()
        thread.join()
        return seen[0]

    with xla_ws.enabled(**FORCED):
        assert not in_a_thread()
    xla_ws.register(**FORCED)
    assert in_a_thread()


def test_enabled_inside_a_jitted_function_warns():
    def fn(x):
        with xla_ws.enabled():
            return x + 1

    with pytest.warns(XlaWsWarning, match="outermost") as caught:
        jax.jit(jax.vmap(fn))(X)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "entry", [xla_ws.register, xla_ws.enabled, lambda **o: xla_ws.inspect(layer, X, W, **o)]
)
@pytest.mark.parametrize(
    "given, message",
    [
        ({"simulat": True}, "unknown option 'simulat': did you mean 'simulate'"),
        ({"target": "v100"}, "unknown target 'v100': choose from h100, h200, a100"),
        ({"kinds": ["matmul", "conv"]}, "'conv'"),
        ({"kinds": 3}, "kinds 3"),
        ({"force": "no"}, "force must be True or False, not 'no'"),
    ],
)
def test_a_bad_option_is_named(entry, given, message):
    with pytest.raises(OptionError, match=message):
        entry(**given)
    assert options.active.value is None


def test_on_a_cpu_programs_run_as_before_and_one_line_says_why(log):
    with jax.default_device(jax.devices("cpu")[0]):
        args = [np.asarray(X), np.asarray(W)]
        before = jax.jit(layer).lower(*args).as_text()
        xla_ws.register(force=True)
        assert jax.jit(layer).lower(*args).as_text() == before
        jax.jit(jnp.matmul)(*args)
    (line,) = log()
    assert "the platform is cpu" in line


@pytest.mark.parametrize(
    "capability, kind, targets, reason",
    [
        ("7.5", "Tesla T4", (None, "h100", "a100"), "Tesla T4, for which there are no kernels"),
        ("gfx942", "AMD Instinct MI300X", (None, "a100"), "MI300X, for which there are no kernels"),
        ("8.0", "NVIDIA A100", ("h100",), "NVIDIA A100, which cannot run h100 kernels"),
        ("8.6", "NVIDIA A10", ("l4",), "NVIDIA A10, which cannot run l4 kernels"),
    ],
)
def test_on_another_gpu_one_line_says_why(log, capability, kind, targets, reason):
    gpu = SimpleNamespace(
        platform="gpu", compute_capability=capability, device_kind=kind, core_count=72
    )
    lowering = Lowering(jax.jit(layer).lower(X, W).compiler_ir(), [], ["cuda"], gpu, False)
    for target in targets:
        given = options.parse({"force": True, "target": target})
        assert backend.rewrite(given, lowering) is lowering.module
    (line,) = log()
    assert reason in line


def test_a_module_with_nothing_to_fuse_is_untouched():
    fn = lambda x, w: jax.nn.silu(jax.numpy.dot(x.astype("float32") + 1, w, precision="highest"))
    plain = jax.jit(lambda *xs: fn(*xs)).trace(X, W).lower(lowering_platforms=("cuda",))
    assert lowered_for_h100(fn, X, W, force=True).as_text() == plain.as_text()


def test_equal_options_share_an_executable():
    jitted = jax.jit(layer)
    with backend.recording() as reports:
        for given in ({"kinds": ["matmul"]}, {"kinds": "matmul", "strict": False}):
            with xla_ws.enabled(**FORCED, **given):
                jitted.lower(X, W)
    assert len(reports) == 1


def test_a_program_past_the_limits_is_left_to_xla_with_a_reason(log):
    fn = jax.jit(layer)
    for _ in range(17):
        fn = jax.jit(lambda x, w, half=fn: half(half(x, w), w))
    with xla_ws.enabled(**FORCED, strict=True):
        assert not is_fused(fn)
    (line,) = log()
    assert "more than 1,000,000 operations" in line
    with pytest.raises(LimitError, match="1,000,000 operations"):
        xla_ws.inspect(fn, X, W)


def test_a_failed_build_warns_once_with_the_users_line_and_goes_to_xla(broken_build):
    fn = lambda x, w: layer(layer(x, w), w)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result, report = fused(fn, X, W, strict=False)
    (warning,) = caught
    assert LAYER_SOURCE in str(warning.message)
    assert "out of luck" in str(warning.message)
    assert (len(report["fusions"]), len(report["skipped"])) == (0, 2)
    np.testing.assert_array_equal(result, jax.jit(fn)(X, W))


def test_strict_raises_instead(broken_build):
    with pytest.raises(BuildError, match="out of luck") as raised:
        fused(layer, X, W)
    assert LAYER_SOURCE in str(raised.value)


def test_an_error_in_lowering_a_replacement_is_named(monkeypatch):
    primitive = jax.extend.core.Primitive("unlucky")
    primitive.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(primitive, lambda *_: 1 / 0)
    monkeypatch.setattr(dispatch, "Call", lambda *_: lambda x, w: [primitive.bind(x)])
    build._build.cache_clear()
    with pytest.raises(BuildError, match="failed to build: division by zero"):
        fused(layer, X, W)


def test_the_users_callbacks_still_run_in_order():
    seen = []

    def fn(x, w):
        jax.debug.callback(lambda: seen.append("before"), ordered=True)
        y = jnp.tanh(x @ w) @ w
        jax.debug.callback(lambda y: seen.append(y.shape), y, ordered=True)
        return y

    result, report = fused(fn, X, W)
    jax.effects_barrier()
    assert (seen, len(report["fusions"])) == (["before", (64, 64)], 2)
    assert_contract(result, lambda x, w: jnp.tanh(x @ w) @ w, X, W)


def test_the_users_settings_do_not_reach_a_replacement():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(True),
    ):
        result, report = fused(lambda x, w: jnp.tanh(x @ w), X[:, :61], W[:61, :59])
    assert report["fusions"][0]["packed"]
    assert_contract(result, lambda x, w: jnp.tanh(x @ w), X[:, :61], W[:61, :59])


def test_an_exported_program_stays_portable():
    xla_ws.register(target="h100", force=True)
    assert (
        "custom_call"
        not in jax.export.export(jax.jit(layer), platforms=["cuda"])(X, W).mlir_module()
    )


def test_a_mesh_of_one_device_fuses():
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        result, report = fused(layer, jax.device_put(X, P("data")), W)
    assert "tanh" in report["fusions"][0]["expression"]
    assert_contract(np.asarray(result), layer, X, W)


def test_a_donated_input():
    with xla_ws.enabled(**FORCED, strict=True):
        result = jax.jit(lambda x, w: x + layer(x, w), donate_argnums=0)(X.copy(), W)
    assert_contract(result, lambda x, w: x + layer(x, w), X, W)


def test_equal_fusions_share_a_kernel():
    fn = lambda x, w: jnp.tanh(layer(layer(x, w), w[::-1]) @ w)
    assert [f["kernel"] for f in check(fn, X, W)["fusions"]] == ["matmul_0", "matmul_0", "matmul_1"]


def test_inspect_takes_shapes_jitted_functions_and_modules():
    big = spec(8192, 1024), spec(1024, 4096)
    (fusion,) = xla_ws.inspect(layer, *big).to_dict()["fusions"]
    assert (fusion["kind"], fusion["source"]) == ("matmul", LAYER_SOURCE)
    assert fusion["launch"]["grid"] == 128

    repeated = jax.jit(lambda n, x, w: [layer(x, w + i) for i in range(n)], static_argnums=0)
    assert len(xla_ws.inspect(repeated, 2, *big).fusions) == 2

    mlp = eqx.nn.MLP(64, 64, 64, 1, dtype=X.dtype, key=jax.random.key(0))
    assert len(xla_ws.inspect(lambda m, x: jax.vmap(m)(x), mlp, X, force=True).fusions) == 2
