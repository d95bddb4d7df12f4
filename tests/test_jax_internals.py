"""The contract with each private part of JAX. After an upgrade, look here first."""

import importlib.metadata
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.extend import mlir
from jax.extend.mlir import ir

import xla_ws
from xla_ws import backend, compatibility, jax_internals, options
from xla_ws.errors import CompatibilityError, XlaWsWarning
from xla_ws.hlo.canonicalize import normalize


def test_the_hook_sees_each_lowering_and_xla_compiles_the_module_that_it_returns(monkeypatch):
    negation = jax.jit(jnp.negative).lower(1.0).compiler_ir()
    seen = []

    def rewrite(options, lowering):
        seen.append(lowering)
        return negation

    monkeypatch.setattr(backend, "rewrite", rewrite)
    with xla_ws.enabled():
        compiled = jax.jit(lambda x: x * 2).lower(1.0).compile()
        jax.export.export(jax.jit(lambda x: x * 3))(1.0)
    assert compiled(3.0) == -3.0
    assert [lowering.for_export for lowering in seen] == [False, True]
    assert seen[0].device == jax.local_devices()[0]
    assert list(seen[0].platforms) == [{"gpu": "cuda"}.get(jax.default_backend(), "cpu")]


def test_a_lowering_lists_its_callbacks():
    lowered = jax.jit(lambda x: jax.pure_callback(abs, x, x)).lower(jnp.ones(2))
    assert len(jax_internals.host_callbacks(lowered)) == 1
    assert "index = 0 : ui64" in lowered.as_text()


def test_staging_is_told_from_other_tracing():
    seen = []
    probe = lambda x: seen.append(jax_internals.is_staging()) or x
    for transform in (lambda f: f, jax.vmap, jax.jit, lambda f: jax.jit(jax.vmap(f))):
        transform(probe)(jnp.ones(2))
    assert seen == [False, False, True, True]


def test_modules_round_trip_merge_and_inline():
    lowered = jax.jit(lambda x: jax.nn.silu(x)).lower(1.0)
    with jax_internals.make_ir_context(), ir.Location.unknown():
        a, b = (
            ir.Module.parse(jax_internals.module_to_bytecode(lowered.compiler_ir())) for _ in "ab"
        )
        assert "call @silu" in str(a)
        assert "call" not in str(normalize.normalized_copy(a))
        assert jax_internals.merge_mlir_modules(a, "other", b) == "other"
        assert a.operation.verify()


def test_hlo_text_becomes_stablehlo():
    proto = jax_internals.hlo_text_to_proto(jax.jit(jnp.tanh).lower(1.0).as_text("hlo"))
    with jax_internals.make_ir_context():
        assert "stablehlo.tanh" in str(ir.Module.parse(mlir.hlo_to_stablehlo(proto)))


def test_operations_are_found_in_every_function_and_region_and_left_as_they_were():
    looped = lambda x: jax.lax.fori_loop(0, 3, lambda _, y: jax.jit(jnp.sin)(y) + (y + 0), x)
    module = jax.jit(lambda x: jnp.sin(looped(x))).lower(1.0).compiler_ir()
    before = str(module)
    found = jax_internals.operations_named(module, "stablehlo.sine", "stablehlo.while")
    assert sorted(op.name for op in found) == [*["stablehlo.sine"] * 2, "stablehlo.while"]
    assert str(module) == before


@pytest.fixture
def unchecked():
    compatibility.check.cache_clear()
    yield
    compatibility.check.cache_clear()


def test_untested_versions_give_one_warning(unchecked, monkeypatch):
    versions = {"jax": "9.0.0.dev20300101", "triton": "3.10.0+git1", "jax-triton": "0.4.1"}
    monkeypatch.setattr(importlib.metadata, "version", versions.get)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        xla_ws.enabled(), xla_ws.enabled(force=True)
    (warning,) = caught
    assert (warning.category, warning.filename) == (XlaWsWarning, __file__)
    assert "jax 9.0.0.dev20300101 and triton 3.10.0+git1, only" in str(warning.message)


def test_a_changed_signature_is_an_error_at_register(unchecked, monkeypatch):
    changed = lambda jaxpr, name, *, lowering_parameters: None
    monkeypatch.setattr("jax._src.interpreters.pxla.lower_sharding_computation", changed)
    with pytest.raises(CompatibilityError, match="computation has no `compiler_options_kvs`"):
        xla_ws.register()
    assert options.active.value is None


WITHOUT_NAMES = """
import sys, jax, jax.extend.mlir
public = jax.make_user_context
del jax.make_user_context
try:
    import xla_ws
except ImportError as error:
    print(error)
jax.make_user_context = public
del jax._src.interpreters.mlir.merge_mlir_modules
for name in [name for name in sys.modules if name.startswith("xla_ws")]:
    del sys.modules[name]
import xla_ws
xla_ws.register()
"""


def test_a_jax_that_lacks_a_name_is_named():
    done = subprocess.run([sys.executable, "-c", WITHOUT_NAMES], capture_output=True, text=True)
    assert f"xla_ws does not work with jax {jax.__version__}" in done.stdout
    error = done.stderr.splitlines()[-1]
    assert "CompatibilityError" in error and "mlir.merge_mlir_modules is missing" in error


def test_jax_says_where_its_cuda_tools_are():
    assert jax_internals.cuda_path == jax._src.lib.cuda_path
