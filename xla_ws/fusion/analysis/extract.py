"""Copies a region of the graph into an Expression, following each output back to its leaves."""

import contextlib
import itertools
from collections.abc import Collection, Mapping

from xla_ws import dtypes
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.region import MAX_NODES
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Builder
from xla_ws.fusion.ir.indexing import Index, Inexpressible, Space, row_major
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Instruction,
    Iota,
    Load,
    Max,
    Pointwise,
    Sum,
)
from xla_ws.fusion.numerics.cancellation import EXACT, magnifies_rounding
from xla_ws.hlo.graph import JOINS, Node
from xla_ws.pointwise import OPS, is_rounding_sensitive
from xla_ws.utils.closure import closure

type Element = tuple[Node, Index]

_RECOMPUTE_BUDGET = 48
"""The issue slots that an element may spend on a value which does not depend on a dot."""


class Extractor:
    def __init__(
        self,
        region: Collection[Node],
        space: Space,
        size: int,
        positions: Mapping[Node, Index] = {},
        stand_ins: Mapping[Node, Node] = {},
        coarse: Collection[Node] = (),
        kept: Node | None = None,
    ) -> None:
        """`positions` say where the operands of reductions keep a point of the space.

        The `coarse` nodes are rounded as the program writes, and so is all that leads to them.
        The node `kept` gets a step that marks it.
        """
        self.builder = Builder()
        self.inputs: dict[Node, int] = {}
        self.dots: dict[Node, None] = {}
        self._region, self._space, self._size = region, space, size
        self._positions, self._stand_ins, self._coarse = positions, stand_ins, coarse
        self._kept = kept
        self._recomputed: set[Node] = set()
        self._numbers: dict[Element, int] = {}

    def full_indices(self) -> dict[Node, Index]:
        """Where the nodes of the space's size keep a point of it, as far as that is known yet."""
        indices: dict[Node, Index] = {}
        for node, index in self._numbers:
            if node in self._region and node.size == self._size:
                indices.setdefault(node, index)
        for node in self._region:
            known = [indices[operand] for operand in node.operands if operand in indices]
            if known and node not in indices and node.size == self._size and node.op not in JOINS:
                indices[node] = indexing.after(node, known[0])
        return indices

    def evaluate(self, node: Node, index: Index) -> int:
        """The number of the step that gives an element."""
        root = node, index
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
            moves = node.is_view or node.op in JOINS or node.reduces_nothing
            if args and (moves or node in self._stand_ins):
                self._numbers[element] = args[0]
            else:
                number = self.builder.add(self._step(node, index, args))
                if node in self._coarse and node.dtype in dtypes.HALVES:
                    number = self.builder.add(Pointwise("as_written", (number,), node.dtype))
                if node is self._kept:
                    number = self.builder.add(Pointwise("kept", (number,), node.dtype))
                self._numbers[element] = number
            pending.pop()
        return self._numbers[root]

    def _operands(self, node: Node, index: Index) -> list[Element]:
        """What the kernel computes an element from; nothing, if it is a leaf."""
        if node in self._stand_ins:
            return [(self._stand_ins[node], index)]
        if node.is_view:
            try:
                return [(node.operands[0], indexing.before(node, index))]
            except Inexpressible:
                if node in self._region:
                    raise
        if node.op in JOINS and node in self._region:
            return [indexing.unjoined(node, index)]
        if node.op == "reduce" and node in self._region:
            if not node.reduces_nothing:
                index = indexing.unreduced(node, index, self._positions[node.operands[0]])
            return [(node.operands[0], index)]
        if node.is_pointwise and (node in self._region or self._recomputes(node)):
            # A select's predicate and a clamp's bounds may be scalars.
            return [(x, index if x.shape else Index()) for x in self._gate(node) or node.operands]
        return []

    def _gate(self, node: Node) -> tuple[Node, Node] | None:
        """The operands of `convert(condition) * x`. XLA makes that a select, so `0 * inf` is 0."""
        is_product = node.op == "multiply" and dtypes.is_float(node.dtype)
        for flag, x in itertools.permutations(node.operands) if is_product else ():
            is_flag = flag.op == "convert" and flag.operands[0].dtype == dtypes.BOOL
            if is_flag and flag not in self._stand_ins:
                return flag.operands[0], x
        return None

    def _step(self, node: Node, index: Index, args: tuple[int, ...]) -> Instruction:
        if args and node.op == "reduce":
            _, over = indexing.reduced(node, self._positions[node.operands[0]])
            fold = {"add": Sum, "maximum": Max}[node.attributes["reducer"]](
                args, node.dtype, over=over
            )
            if node.operands[0] not in self._stand_ins:
                return fold
            # It stands for a count, which is never zero.
            return Pointwise(
                "maximum", (self.builder.add(fold), self.builder.constant(1e-30)), node.dtype
            )
        if args and self._gate(node):
            zero = self.builder.add(Constant("0.0", node.dtype))
            return Pointwise("select", (*args, zero), node.dtype, source=node.locate())
        if args:
            return Pointwise(
                node.op, args, node.dtype, tuple(node.attributes.items()), node.locate()
            )
        if node in self._region:
            self.dots[node] = None
            over = self._space.inner(dot_nodes.sizes(node).k)
            indices = dot_nodes.operand_indices(node, index, row_major(over))
            lhs, rhs = map(self.dot_operand, node.operands, indices)
            return Dot(lhs, rhs, node.dtype, over, node.locate())
        if node.op == "constant":
            return Constant(repr(node.attributes["value"]), node.dtype)
        if node.op == "iota" and _counts_in_32_bits(node):
            with contextlib.suppress(Inexpressible):
                at = indexing.unravel(index, node.shape)
                return Iota(at[node.attributes["dimension"]], node.dtype)
        return self._load(node, index)

    def dot_operand(self, operand: Node, index: Index) -> Load:
        for node in dot_nodes.lineage(operand):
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

        If only this kernel uses the value, computing it also saves XLA a write. A row or a column
        that a whole tile's value is made of costs next to nothing, and is judged by itself.
        """
        if root in self._recomputed:
            return True
        if magnifies_rounding(root):
            return False
        tree: set[Node] = set()
        pending = [root]
        cost = loaded = 0
        while pending and cost <= _RECOMPUTE_BUDGET:
            node = pending.pop()
            if node not in tree and (self._is_large(node) or not self._is_large(root)):
                if magnifies_rounding(node):
                    loaded += node.bytes
                    continue
                tree.add(node)
                if node.is_pointwise or node.is_view:
                    cost += OPS[node.op].cost if node.is_pointwise else 0
                    pending += node.operands
                elif node.op not in ("constant", "iota") and self._is_large(node):
                    loaded += min(node.size, self._size) * node.dtype.itemsize
        is_private = all(user in self._region for user in root.users)
        if cost > _RECOMPUTE_BUDGET or loaded > root.bytes * (2 if is_private else 1):
            return False
        if self._could_disagree(tree):
            return False
        self._recomputed |= tree
        return True

    def _is_large(self, node: Node) -> bool:
        return node.size * 8 > self._size

    def _could_disagree(self, tree: set[Node]) -> bool:
        """Whether a copy of a float that XLA also computes could be told apart from XLA's.

        In `s == s.max()`, a recomputed `s` need not reach the maximum that XLA found.
        """
        inside = {node for node in tree if node.is_pointwise or node.is_view}.union(self._region)
        floats = [node for node in tree if node.is_pointwise and dtypes.is_float(node.dtype)]
        if all(node.op in EXACT for node in floats):
            return False
        shared = (node for node in floats if not inside.issuperset(node.users))
        later = closure(shared, lambda n: (u for u in n.users if u in inside), len(inside))
        return any(
            node.is_pointwise and is_rounding_sensitive(node.op, node.dtype) for node in later
        )


def _counts_in_32_bits(iota: Node) -> bool:
    """Kernels do. A longer count is right only in a type that wraps as theirs does."""
    wraps = iota.dtype.kind in "iu" and iota.dtype.itemsize <= 4
    return wraps or iota.shape[iota.attributes["dimension"]] <= 2**31
