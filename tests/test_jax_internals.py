"""The contract with each private part of JAX. After an upgrade, look here first."""

import jax
import jax.numpy as jnp
from jax.extend import mlir
from jax.extend.mlir import ir

import xla_ws
from xla_ws import backend, jax_internals
from xla_ws.hlo import normalize


def test_the_hook_sees_each_lowering_and_xla_compiles_the_module_that_it_returns(monkeypatch):
    negation = jax.jit(jnp.negative).lower(1.0).compiler_ir()
    seen = []

    def rewrite(options, lowering):
        seen.append(lowering)
        return negation

    monkeypatch.setattr(backend, "_rewrite", rewrite)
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
