"""Makes a working copy of a module, with calls inlined and rare CHLO operations expanded.

    call @relu(x)    ->    maximum(x, 0)

A CHLO operation that is a row of `pointwise.OPS` stays, since a kernel has its own way to do it.
"""

import functools

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func, stablehlo

from xla_ws import jax_internals
from xla_ws.hlo import decode, frontend, walk
from xla_ws.hlo.canonicalize.dots import scaled_dot
from xla_ws.pointwise import OPS

_NOT_POINTWISE = {walk.CHLO_RAGGED_DOT, "chlo.scan", "chlo.top_k"}


def copy(module: ir.Module) -> ir.Module:
    result = ir.Module.create(module.operation.location)
    for name in module.operation.attributes:
        result.operation.attributes[name] = module.operation.attributes[name]
    for op in walk.operations(module.body):
        op.clone(ir.InsertionPoint(result.body))
    return result


def normalized_copy(module: ir.Module) -> ir.Module:
    result = copy(module)
    inliner = _Inliner(result)
    for op in walk.functions(result):
        inliner.flattened(op.attributes["sym_name"].value)
    run_passes(result, "symbol-dce")
    return result


def run_passes(module: ir.Module, pipeline: str) -> None:
    _register_passes()
    passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


_register_passes = functools.cache(stablehlo.register_stablehlo_passes)


class _Inliner:
    """Flattens each function once, callees first, so that the work is linear in the result."""

    def __init__(self, module: ir.Module) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._done: set[str] = set()
        self._open: set[str] = set()

    def flattened(self, name: str) -> ir.Operation:
        function = self._symbols[name].operation
        if name not in self._done:
            self._open.add(name)
            self._flatten(function)
            self._open.remove(name)
            self._done.add(name)
        return function

    def _flatten(self, parent: ir.Operation) -> None:
        for block in walk.blocks(parent):
            for op in walk.operations(block):
                dialect, _, name = op.name.partition(".")
                if (callee := walk.callee(op)) and _may_inline(op) and callee not in self._open:
                    function = self.flattened(callee)
                    if _is_a_scaled_dot(op):
                        scaled_dot.convert_scales_first(function)
                    _inline(op, function)
                elif op.name == walk.CHLO_RAGGED_DOT:
                    _undo_ragged_batch(op)
                elif dialect == "chlo" and name not in OPS and op.name not in _NOT_POINTWISE:
                    _expand(op)
                elif len(op.regions):
                    self._flatten(op)


def _may_inline(op: ir.Operation) -> bool:
    if op.name == "func.call":
        return not frontend.pin(op) and "sdy.sharding" not in op.attributes
    name = op.attributes["name"].value
    is_pointwise = name.startswith("chlo.") and name not in _NOT_POINTWISE
    return (is_pointwise or _is_a_scaled_dot(op)) and not frontend.pin(op)


def _is_a_scaled_dot(op: ir.Operation) -> bool:
    return op.name == "stablehlo.composite" and op.attributes["name"].value == scaled_dot.COMPOSITE


def _inline(op: ir.Operation, function: ir.Operation) -> None:
    """As in XLA, the function's operations inherit the frontend attributes of the call."""
    if len(walk.blocks(function)) != 1:
        return
    if inherited := frontend.inheritable([op]):
        scratch = ir.Module.create()
        function = function.clone(ir.InsertionPoint(scratch.body)).operation
        for inner in walk.operations(walk.blocks(function)[0])[:-1]:
            frontend.add(inner, inherited)
    with ir.InsertionPoint(op):
        results = jax_internals.inlined_func_call(function, list(op.operands), op.location)
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def _undo_ragged_batch(op: ir.Operation) -> None:
    """Groups of a batch's entries change nothing, so such a ragged dot is a dense one."""
    dot = decode.ragged_dot_attributes(op)
    assert dot.ragged
    if dot.ragged.dimension not in dot.batch[0] or dot.pinned_by:
        return
    numbers = stablehlo.DotDimensionNumbers.get(*dot.batch, *dot.contracted)
    precisions = [stablehlo.PrecisionAttr.get(name) for name in decode.precision_names(op)]
    with ir.InsertionPoint(op), op.location:
        lhs, rhs, _ = op.operands
        dense = stablehlo.dot_general(
            op.result.type, lhs, rhs, numbers, precision_config=ir.ArrayAttr.get(precisions)
        )
    frontend.replace(op, dense)
    op.erase()


def _expand(op: ir.Operation) -> None:
    """Replaces a CHLO operation by its StableHLO decomposition."""
    if frontend.pin(op) or not all(v.type.has_static_shape for v in op.results):
        return
    scratch = ir.Module.create()
    types = [v.type for v in op.operands], [v.type for v in op.results]
    function = func.FuncOp("expansion", types, ip=ir.InsertionPoint(scratch.body))
    with ir.InsertionPoint(function.add_entry_block()) as entry:
        clone = op.clone(entry)
        for i, argument in enumerate(function.arguments):
            clone.operands[i] = argument
        func.ReturnOp(list(clone.results))
    run_passes(scratch, "func.func(chlo-legalize-to-stablehlo,canonicalize)")
    _inline(op, function.operation)
