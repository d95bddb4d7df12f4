"""Which values a row-wise kernel can compute, and which it had better load."""

import functools
from typing import NamedTuple

from xla_ws.dtypes import F64, is_float
from xla_ws.fusion.analysis.region import must_be_stored
from xla_ws.fusion.numerics.cancellation import is_cancellation_sensitive
from xla_ws.fusion.rowwise.rows import Rows, bytes_read, viewed
from xla_ws.hlo.graph import JOINS, Node
from xla_ws.pointwise import OPS
from xla_ws.utils.closure import closure

_RECOMPUTE_BUDGET = 48
"""The issue slots for an element of a value that XLA computes too."""
_CHEAP = 2
"""Those for a gain or a table, which XLA computes once and a kernel for each row."""
_DEPTH = 12
"""How far back a search goes."""


class _Rematerialization(NamedTuple):
    sources: frozenset[Node]
    """The large arrays that it reads."""
    slots: int


class Inputs:
    def __init__(self, rows: Rows, follows_joins: bool) -> None:
        self._rows, self._follows_joins = rows, follows_joins
        self._cheapest: dict[Node, _Rematerialization] = {}
        self.can_compute = functools.cache(self._can_compute)

    def should_compute(self, node: Node, is_taken_over: bool) -> bool:
        """If it `is_taken_over`, XLA then need not compute the node at all."""
        if not self.can_compute(node):
            return False
        if node.is_view or node.reduces_nothing or node.size == self._rows.count:
            return True
        if not self._rows.is_large(node):
            return node.is_pointwise and _is_cheap_for_a_table(node)
        if is_taken_over and is_float(node.dtype):
            return True
        return node not in self._rematerialization(node, _DEPTH).sources

    def _can_compute(self, node: Node) -> bool:
        if node.dtype == F64:
            return False
        if node.op in JOINS:
            return self._follows_joins
        if node.is_pointwise and self._rows.is_large(node):
            return not (compares_arrays(node) or _meets_a_max(node))
        if node.reduces_nothing:
            return node.operands[0].dtype == node.dtype
        return node.is_pointwise or node.is_view

    def _rematerialization(self, node: Node, depth: int) -> _Rematerialization:
        """The way to a large value that reads least. It may be to load the value itself."""
        if node not in self._cheapest:
            best = _Rematerialization(frozenset({node}), 0)
            if depth and self.can_compute(node) and not _is_in_memory(node):
                large = filter(self._rows.is_large, dict.fromkeys(node.operands))
                parts = [self._rematerialization(x, depth - 1) for x in large]
                sources = frozenset[Node]().union(*(x.sources for x in parts))
                slots = sum(x.slots for x in parts) + (_slots(node) if sources else 0)
                is_cheap = slots <= _RECOMPUTE_BUDGET and bytes_read(sources, node) <= node.bytes
                if is_cheap or node.is_view:
                    best = _Rematerialization(sources, slots)
            self._cheapest[node] = best
        return self._cheapest[node]


def compares_arrays(node: Node) -> bool:
    """As the gradient of a maximum does. Both must be the very numbers that others have seen."""
    if not node.op.startswith("compare") or not is_float(node.operands[0].dtype):
        return False
    return not any(map(_is_constant, node.operands))


def _is_constant(node: Node) -> bool:
    def operands(x: Node) -> tuple[Node, ...]:
        return x.operands if x.is_view or x.is_pointwise else ()

    parts = closure([node], operands, _DEPTH)
    return all(
        x.op == "constant" or (operands(x) and parts.keys() >= set(x.operands)) for x in parts
    )


def _slots(node: Node) -> int:
    """A constant power is most likely a square, or what is left of one in its gradient."""
    if node.op == "power" and _is_constant(node.operands[1]):
        return 1
    return OPS[node.op].cost if node.is_pointwise else 0


def _is_in_memory(node: Node) -> bool:
    return node.is_pointwise and must_be_stored(node, ())


def _is_cheap_for_a_table(node: Node) -> bool:
    arrays = {x for x in map(viewed, node.operands) if x.op != "constant"}
    return OPS[node.op].cost <= _CHEAP and len(arrays) <= 1


def _meets_a_max(node: Node) -> bool:
    """Whether it must cancel against a maximum that XLA takes. A mean is not so sensitive."""
    if node.op != "subtract":
        return is_cancellation_sensitive(node)
    shifts = (viewed(x) for x in node.operands if x.op == "broadcast")
    statistics = closure(
        shifts, lambda x: x.operands if x.is_view or x.is_pointwise else (), _DEPTH
    )
    has_a_max = any(x.op == "reduce" and x.attributes["reducer"] == "maximum" for x in statistics)
    return has_a_max and is_cancellation_sensitive(node)
