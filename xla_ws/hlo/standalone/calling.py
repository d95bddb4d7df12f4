"""A StableHLO module as a JAX function, which can be jitted, and so fused."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from xla_ws import dtypes, jax_internals, options
from xla_ws.errors import InputError
from xla_ws.hlo import ragged_on_cpu, walk
from xla_ws.hlo.canonicalize import normalize
from xla_ws.hlo.standalone.widening import widen

_call = core.Primitive("xla_ws_module")
_call.multiple_results = True


@dataclass(frozen=True, eq=False)
class Function:
    bytecode: bytes
    arguments: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, module: ir.Module) -> "Function":
        """The module's `main`, or else its first public function."""
        if walk.is_partitioned(module):
            raise InputError("it is sharded over several devices")
        with module.context, ir.Location.unknown():
            module = normalize.copy(module)
            main = _as_main(module)
        signature = main.attributes["function_type"].value
        types = (tuple(map(_array, kinds)) for kinds in (signature.inputs, signature.results))
        return cls(jax_internals.module_to_bytecode(module), *types)

    def __call__(self, *arguments: jax.Array) -> list[jax.Array]:
        return _call.bind(*arguments, function=self)

    @functools.cached_property
    def widened(self) -> "Function":
        """The function in f32 at the highest precision, 16-bit arguments and results included."""
        with jax_internals.make_ir_context(), ir.Location.unknown():
            module = ir.Module.parse(self.bytecode)
            widen(module)
            return Function.of(module)


def _as_main(module: ir.Module) -> ir.Operation:
    names = {op.attributes["sym_name"].value: op for op in walk.functions(module)}
    if "main" not in names:
        name, names["main"] = next(x for x in names.items() if not walk.is_private(x[1]))
        ir.SymbolTable.replace_all_symbol_uses(name, "main", module.operation)
        ir.SymbolTable.set_symbol_name(names["main"], "main")
    for name in filter(names["main"].attributes.__contains__, ("arg_attrs", "res_attrs")):
        del names["main"].attributes[name]
    return names["main"]


def _array(kind: ir.Type) -> jax.ShapeDtypeStruct:
    is_array = isinstance(kind, ir.RankedTensorType) and kind.has_static_shape
    if not is_array or (dtype := dtypes.FROM_MLIR.get(str(kind.element_type))) is None:
        raise InputError(f"its arguments and results must be plain arrays, not {kind}")
    return jax.ShapeDtypeStruct(tuple(kind.shape), jnp.dtype(dtype))


@_call.def_abstract_eval
def _types(*_: Any, function: Function) -> list[Any]:
    return [jax.core.ShapedArray(y.shape, y.dtype) for y in function.results]


def _lower(context: Any, *arguments: ir.Value, function: Function) -> Sequence[ir.Value]:
    source = ir.Module.parse(function.bytecode)
    if "cpu" in context.module_context.platforms and not options.is_simulating():
        source = ragged_on_cpu.expanded(source)
    results = ir.SymbolTable(source.operation)["main"].type.results
    name = jax_internals.merge_mlir_modules(
        context.module_context.module, "called", source, context.module_context.symbol_table
    )
    return func.CallOp(results, name, list(arguments)).results


mlir.register_lowering(_call, _lower)
