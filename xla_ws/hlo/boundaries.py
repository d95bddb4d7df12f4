"""Follows values in and out of regions and calls, which def-use chains stop at."""

import collections
from collections.abc import Collection, Iterable

from jax.extend.mlir import ir

from xla_ws import jax_internals
from xla_ws.hlo import walk
from xla_ws.hlo.sharding import shardy

_CALLS = "func.call", "stablehlo.composite"
_BARRIER = "stablehlo.optimization_barrier"
_REGIONS = (
    "stablehlo.while",
    "stablehlo.case",
    "stablehlo.if",
    "sdy.named_computation",
    shardy.MANUAL,
)


class Boundaries:
    """Links each value that enters a region, a call or a barrier to the value that it becomes.

    Calls of the `closed` functions are not followed, and neither is a barrier around a single
    value.
    """

    def __init__(self, module: ir.Module, closed: Collection[str] = ()) -> None:
        self._sources = collections.defaultdict[ir.Value, list[ir.Value]](list)
        self._targets = collections.defaultdict[ir.Value, list[ir.Value]](list)
        symbols = ir.SymbolTable(module.operation)
        for op in jax_internals.operations_named(module, *_CALLS, *_REGIONS, _BARRIER):
            if op.name == _BARRIER:
                if len(op.results) > 1:
                    self.link(op.operands, op.results)
            elif (callee := walk.callee(op)) is None:
                self._link_regions(op)
            elif callee not in closed:
                for block in walk.blocks(symbols[callee].operation):
                    self.link(op.operands, block.arguments)
                    self.link(_returned(block), op.results)

    def sources(self, value: ir.Value) -> list[ir.Value]:
        return self._sources.get(value, [])

    def targets(self, value: ir.Value) -> list[ir.Value]:
        return self._targets.get(value, [])

    def link(self, sources: Iterable[ir.Value], targets: Iterable[ir.Value]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._sources[target].append(source)
            self._targets[source].append(target)

    def _link_regions(self, op: ir.Operation) -> None:
        blocks = walk.blocks(op)
        if op.name == "stablehlo.while":
            condition, body = blocks
            for given in (op.operands, _returned(body)):
                self.link(given, condition.arguments)
                self.link(given, body.arguments)
                self.link(given, op.results)
            return
        for block in blocks:
            self.link(op.operands, block.arguments)
            self.link(_returned(block), op.results)


def is_boundary(op: ir.Operation) -> bool:
    """Whether only `Boundaries` can tell which of its operands become which results."""
    return op.name in (*_CALLS, *_REGIONS, _BARRIER)


def _returned(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[len(block.operations) - 1].operands)
