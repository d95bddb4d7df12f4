"""Copies a region of the graph into an Expression, following each output back to its leaves."""

import contextlib
from collections.abc import Sequence

from xla_ws import dtypes
from xla_ws.fusion import dots, indexing
from xla_ws.fusion.expression import Apply, Constant, Expression, Iota, Load, Product, Step
from xla_ws.fusion.indexing import Index, Inexpressible, Space
from xla_ws.fusion.region import MAX_NODES, Region
from xla_ws.hlo.graph import Node
from xla_ws.pointwise import OPS, is_fragile

type Element = tuple[Node, Index]

_RECOMPUTE_BUDGET = 48
"""The issue slots that an element may spend on a value which does not depend on a dot."""
_EXACT = {"convert", "select", "negate", "abs", "maximum", "minimum"}


class Extraction:
    """The space's range `result` runs over the first output, and `contracted` over the sum."""

    def __init__(self, region: Region, outputs: Sequence[Node], space: Space) -> None:
        self.inputs: dict[Node, int] = {}
        self.indices: dict[Node, Index] = {outputs[0]: space.index("result")}
        """Where each output, and each other node of the space's size, keeps a point of it."""
        self.dots: dict[Node, None] = {}
        self._region, self._size = region, outputs[0].size
        self._contracted = space.index("contracted")
        self._recomputed: set[Node] = set()
        self._steps: dict[Step, int] = {}
        self._numbers: dict[Element, int] = {}

        results: dict[Node, int] = {}
        while ready := [node for node in outputs if node in self.indices and node not in results]:
            results |= {node: self._evaluate((node, self.indices[node])) for node in ready}
            self._spread_indices()
        if len(results) < len(outputs):
            raise Inexpressible
        self.expression = Expression(tuple(self._steps), tuple(results[node] for node in outputs))

    def _spread_indices(self) -> None:
        for node, index in self._numbers:
            if node in self._region and node.size == self._size:
                self.indices.setdefault(node, index)
        for node in self._region:
            known = [self.indices[o] for o in node.operands if o in self.indices]
            if known and node not in self.indices and node.op != "slice":
                self.indices[node] = indexing.after(node, known[0])

    def _evaluate(self, root: Element) -> int:
        pending = [root]
        while pending:
            if len(self._numbers) > 8 * MAX_NODES:
                raise Inexpressible
            node, index = element = pending[-1]
            operands = self._operands(node, index)
            if missing := [operand for operand in operands if operand not in self._numbers]:
                pending.append(missing[0])
                continue
            args = tuple(self._numbers[operand] for operand in operands)
            if args and node.is_view:
                self._numbers[element] = args[0]
            else:
                step = self._step(node, index, args)
                self._numbers[element] = self._steps.setdefault(step, len(self._steps))
            pending.pop()
        return self._numbers[root]

    def _operands(self, node: Node, index: Index) -> list[Element]:
        """What the kernel computes an element from; nothing, if it is a leaf."""
        if node.is_view:
            try:
                return [(node.operands[0], indexing.before(node, index))]
            except Inexpressible:
                if node in self._region:
                    raise
        if node.is_pointwise and (node in self._region or self._recomputes(node)):
            # A select's predicate and a clamp's bounds may be scalars.
            return [(x, index if x.shape else Index()) for x in node.operands]
        return []

    def _step(self, node: Node, index: Index, args: tuple[int, ...]) -> Step:
        if args:
            return Apply(node.op, args, node.dtype, tuple(node.attributes.items()), node.locate())
        if node in self._region:
            self.dots[node] = None
            indices = dots.operand_indices(node, index, self._contracted)
            lhs, rhs = map(self._dot_operand, node.operands, indices)
            return Product(lhs, rhs, node.dtype, node.locate())
        if node.op == "constant":
            return Constant(repr(node.attributes["value"]), node.dtype)
        if node.op == "iota":
            with contextlib.suppress(Inexpressible):
                at = indexing.unravel(index, node.shape)
                return Iota(at[node.attributes["dimension"]], node.dtype)
        return self._load(node, index)

    def _dot_operand(self, operand: Node, index: Index) -> Load:
        for node in dots.lineage(operand):
            if node.is_view:
                try:
                    index = indexing.before(node, index)
                except Inexpressible:
                    break
        return self._load(node, index)

    def _load(self, node: Node, index: Index) -> Load:
        return Load(self.inputs.setdefault(node, len(self.inputs)), index, node.dtype)

    def _recomputes(self, root: Node) -> bool:
        """Whether computing a value in the kernel is cheap, and reads no more than loading it.

        If only this kernel uses the value, computing it also saves XLA a write.
        """
        if root in self._recomputed:
            return True
        tree: set[Node] = set()
        pending = [root]
        cost = loaded = 0
        while pending and cost <= _RECOMPUTE_BUDGET:
            if (node := pending.pop()) not in tree:
                tree.add(node)
                if node.is_pointwise or node.is_view:
                    cost += OPS[node.op].cost if node.is_pointwise else 0
                    pending += node.operands
                elif node.op not in ("constant", "iota") and node.size * 8 > self._size:
                    loaded += min(node.size, self._size) * node.dtype.itemsize
        is_private = all(user in self._region for user in root.users)
        if cost > _RECOMPUTE_BUDGET or loaded > root.bytes * (2 if is_private else 1):
            return False
        if self._could_disagree(tree):
            return False
        self._recomputed |= tree
        return True

    def _could_disagree(self, tree: set[Node]) -> bool:
        """Whether a copy of a float that XLA also computes could be told apart from XLA's.

        In `s == s.max()`, a recomputed `s` need not reach the maximum that XLA found.
        """
        inside = {node for node in tree if node.is_pointwise or node.is_view}.union(self._region)
        floats = [node for node in tree if node.is_pointwise and dtypes.is_float(node.dtype)]
        return (
            any(node.op not in _EXACT for node in floats)
            and any(not inside.issuperset(node.users) for node in floats)
            and any(node.is_pointwise and is_fragile(node.op, node.dtype) for node in inside)
        )
