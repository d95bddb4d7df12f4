"""Expands the ragged dots that the simulator has left to XLA, which has none on a CPU."""

import jax
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from xla_ws import jax_internals, options
from xla_ws.hlo import decode, walk
from xla_ws.hlo.canonicalize import normalize


def expanded(module: ir.Module) -> ir.Module:
    """A copy in which each is JAX's own dense form, or the module itself if it has none."""
    if not jax_internals.operations_named(module, walk.CHLO_RAGGED_DOT):
        return module
    with module.context, ir.Location.unknown():
        module = normalize.copy(module)
        for op in jax_internals.operations_named(module, walk.CHLO_RAGGED_DOT):
            name = jax_internals.merge_mlir_modules(module, "dense", ir.Module.parse(_dense(op)))
            with ir.InsertionPoint(op), op.location:
                call = func.CallOp([op.result.type], name, list(op.operands))
            op.result.replace_all_uses_with(call.result)
            op.erase()
    return module


def _dense(op: ir.Operation) -> bytes:
    dot = decode.ragged_dot_attributes(op)
    assert dot.ragged
    groups = [] if dot.ragged.group_dimension is None else [dot.ragged.group_dimension]
    numbers = lax.RaggedDotDimensionNumbers(
        (dot.contracted, dot.batch), [dot.ragged.dimension], groups
    )
    precision = tuple(lax.Precision[name] for name in decode.precision_names(op)) or None
    *operands, result = map(_array, (*op.operands, op.result))

    def ragged_dot(*arrays: jax.Array) -> jax.Array:
        lhs, rhs, sizes = arrays
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers, precision, result.dtype)

    with options.own_settings():
        traced = jax.jit(ragged_dot, keep_unused=True).trace(*operands)
        return jax_internals.module_to_bytecode(
            traced.lower(lowering_platforms=("cpu",)).compiler_ir()
        )


def _array(value: ir.Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.type.shape, jax_internals.dtype_of(value.type.element_type))
