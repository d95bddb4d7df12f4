"""Copies a region of the graph into an Expression, following each output back to its leaves."""

import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from xla_ws import dtypes
from xla_ws.fusion.analysis import dot_nodes, ragged
from xla_ws.fusion.analysis.region import MAX_NODES, has_statistics
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Builder
from xla_ws.fusion.ir.indexing import Axes, Index, Inexpressible, Space, row_major
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Groups,
    Id,
    Instruction,
    Iota,
    Load,
    Max,
    Pointwise,
    Sum,
)
from xla_ws.fusion.numerics.cancellation import EXACT, is_cancellation_sensitive
from xla_ws.hlo.graph import JOINS, RAGGED_DOT, Node
from xla_ws.pointwise import OPS, is_rounding_sensitive
from xla_ws.utils.closure import closure

type Element = tuple[Node, Index]
"""The element of a node that a point of the tile space needs."""

_RECOMPUTE_BUDGET = 48
"""The issue slots that an element may spend on a value which does not depend on a dot."""
_MAX_ELEMENTS = 8 * MAX_NODES
"""A node can be needed at several indices, and their number can double with each view."""
_REDUCTIONS = {"add": Sum, "maximum": Max}


class Terms(NamedTuple):
    """The axes that a dot sums, and where a term lies in each of its two factors."""

    over: Axes
    in_factors: Sequence[Index]
    ragged_positions: ragged.Positions | None = None


class Extractor:
    """Views leave no instruction: they only change the index at which their operand is read.

    So the element `[m, n]` of `(x @ w)[:, 64:].T` becomes a dot of `x[n, k]` and `w[k, 64 + m]`.
    A value from outside the region is loaded, unless it is cheaper to compute.
    """

    def __init__(
        self,
        region: Collection[Node],
        space: Space,
        size: int,
        positions: Mapping[Node, Index] = {},
        stand_ins: Mapping[Node, Node] = {},
        rounded: Collection[Node] = (),
        marked: Node | None = None,
        recomputes: bool = True,
        is_for_a_norm: bool = False,
    ) -> None:
        """`size` is the number of points in the tile space.

        `positions` say where the operands of reductions keep a point of the space. A key of
        `stand_ins` is replaced by its value. The nodes `rounded` are rounded as the program
        writes, and so is all that leads to them. The node `marked` is followed by a `kept`
        instruction, by which it can be found after the expression is rewritten. Without
        `recomputes`, every value from outside the region is loaded. If it `is_for_a_norm`, a ReLU's
        mask comes from its result, which is in memory or follows from the norm's input.
        """
        self.builder = Builder()
        self.inputs: dict[Node, int] = {}
        """The nodes that are loaded, with the number of each among the fusion's inputs."""
        self.dots: dict[Node, None] = {}
        self.elements: dict[Dot, Element] = {}
        """The element of a dot's result that each instruction gives."""
        self._region, self._space, self._size = region, space, size
        self._positions, self._stand_ins = positions, stand_ins
        self._rounded, self._marked, self._may_recompute = rounded, marked, recomputes
        self._is_for_a_norm = is_for_a_norm
        self._recomputed: set[Node] = set()
        self._ids: dict[Element, Id] = {}

    def full_indices(self) -> dict[Node, Index]:
        """Where the nodes of the space's size keep a point of it, as far as that is known yet."""
        indices: dict[Node, Index] = {}
        for node, index in self._ids:
            if node in self._region and node.size == self._size:
                indices.setdefault(node, index)
        for node in self._region:
            known = [indices[operand] for operand in node.operands if operand in indices]
            if known and node not in indices and node.size == self._size and node.op not in JOINS:
                indices[node] = indexing.after(node, known[0])
        return indices

    def evaluate(self, node: Node, index: Index) -> Id:
        """The instruction that gives an element. A region can be too deep for recursion."""
        pending = [(node, index)]
        while pending:
            if len(self._ids) > _MAX_ELEMENTS:
                raise Inexpressible
            element = pending[-1]
            operands = self._operands(*element)
            if missing := [operand for operand in operands if operand not in self._ids]:
                pending.append(missing[0])
            else:
                self._ids[element] = self._add(*element, tuple(self._ids[x] for x in operands))
                pending.pop()
        return self._ids[node, index]

    def _operands(self, node: Node, index: Index) -> list[Element]:
        """What the kernel computes an element from. A leaf has none."""
        if node in self._stand_ins:
            return [(self._stand_ins[node], index)]
        if node.is_view:
            try:
                return [(node.operands[0], indexing.before(node, index))]
            except Inexpressible:
                # XLA can write out a view from outside the region, which is then loaded.
                if node in self._region:
                    raise
        if node.op in JOINS and node in self._region:
            return [indexing.unjoined(node, index)]
        if node.op == "reduce" and node in self._region:
            if not node.reduces_nothing:
                index = indexing.unreduced(node, index, self._positions[node.operands[0]])
            return [(node.operands[0], index)]
        if node.op == "widen" and node in self._region:
            return [(node.operands[0], index)]
        if self._is_for_a_norm and (relu := _relu_beside(node)) and node not in self._region:
            return [(relu, index), (node.operands[1], index)]
        if node.is_pointwise and (node in self._region or self._recomputes(node)):
            operands = self._as_select(node) or node.operands
            # A select's predicate and a clamp's bounds may be scalars.
            return [(x, index if x.shape else Index()) for x in operands]
        return []

    def _as_select(self, node: Node) -> tuple[Node, Node] | None:
        """The condition and `x` in `convert(condition) * x`.

        XLA makes a select of that product, so it is zero even where `x` is infinite.
        """
        if node.op != "multiply" or not dtypes.is_float(node.dtype):
            return None
        for flag, x in itertools.permutations(node.operands):
            is_flag = flag.op == "convert" and flag.operands[0].dtype == dtypes.BOOL
            if is_flag and flag not in self._stand_ins:
                return flag.operands[0], x
        return None

    def _add(self, node: Node, index: Index, args: tuple[Id, ...]) -> Id:
        only_moves = node.is_view or node.op in JOINS or node.reduces_nothing
        if args and (only_moves or node in self._stand_ins):
            return args[0]
        instruction = self._operation(node, args) if args else self._leaf(node, index)
        return self._annotated(node, self.builder.add(instruction))

    def _annotated(self, node: Node, i: Id) -> Id:
        """The value `i` of a node, which may be among the `rounded` or be the `marked` one."""
        if node in self._rounded and node.dtype in dtypes.HALVES:
            i = self.builder.add(Pointwise("as_written", (i,), node.dtype))
        if node is self._marked:
            i = self.builder.add(Pointwise("kept", (i,), node.dtype))
        return i

    def _operation(self, node: Node, args: tuple[Id, ...]) -> Instruction:
        if node.op == "reduce":
            return self._reduction(node, args)
        if node.op == "widen":
            return Pointwise("convert", args, node.dtype, source=node.locate())
        if self._as_select(node):
            zero = self.builder.add(Constant("0.0", node.dtype))
            return Pointwise("select", (*args, zero), node.dtype, source=node.locate())
        return Pointwise(node.op, args, node.dtype, tuple(node.attributes.items()), node.locate())

    def _reduction(self, node: Node, args: tuple[Id, ...]) -> Instruction:
        _, over = indexing.reduced(node, self._positions[node.operands[0]])
        reduction = _REDUCTIONS[node.attributes["reducer"]](args, node.dtype, over=over)
        if node.operands[0] not in self._stand_ins:
            return reduction
        # The sum of a stand-in takes the place of a count, which is never zero.
        total = self.builder.add(reduction)
        return Pointwise("maximum", (total, self.builder.constant(1e-30)), node.dtype)

    def _leaf(self, node: Node, index: Index) -> Instruction:
        if node in self._region:
            dot = self._dot(node, index)
            self.elements[dot] = node, index
            return dot
        if node.op == "constant":
            return Constant(repr(node.attributes["value"]), node.dtype)
        if node.op == "iota" and _counts_in_32_bits(node):
            with contextlib.suppress(Inexpressible):
                at = indexing.unravel(index, node.shape)
                return Iota(at[node.attributes["dimension"]], node.dtype)
        return self._load(node, index)

    def _dot(self, node: Node, index: Index) -> Dot:
        terms = self._dot_terms(node, index)
        dtype = node.dtype if dtypes.is_float(node.dtype) else dtypes.F32  # See `widened_type`.
        lhs, rhs = map(self.dot_operand, node.operands, terms.in_factors)
        return Dot(lhs, rhs, dtype, terms.over, node.locate(), self._groups(node, terms))

    def _dot_terms(self, node: Node, index: Index) -> Terms:
        """Those of an element of a dot, which then counts among the `dots`."""
        self.dots[node] = None
        over = self._space.inner(dot_nodes.sizes(node).k)
        if node.op != RAGGED_DOT:
            return Terms(over, dot_nodes.operand_indices(node, index, row_major(over)))
        at = ragged.positions(node, index, row_major(over), self._space)
        return Terms(over, at.in_operands[:2], at)

    def _groups(self, node: Node, terms: Terms) -> Groups | None:
        if (at := terms.ragged_positions) is None:
            return None
        sizes = self.dot_operand(node.operands[2], at.in_operands[2])
        return Groups(sizes, at.groups, at.ragged, ragged.is_contracted(node))

    def dot_operand(self, operand: Node, index: Index) -> Load:
        """A load from behind as many views and widenings as an affine index can follow."""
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

        If only this kernel uses the value, computing it also saves XLA a write.
        """
        if root in self._recomputed:
            return True
        if not self._may_recompute or self._must_be_loaded(root):
            return False
        tree, slots, loaded_bytes = self._computation_of(root)
        if slots > _RECOMPUTE_BUDGET:
            tree, slots, loaded_bytes = self._computation_of(root, least_size=root.size)
        is_private = all(user in self._region for user in root.users)
        saved_bytes = 2 * root.bytes if is_private else root.bytes
        if slots > _RECOMPUTE_BUDGET or loaded_bytes > saved_bytes or self._could_disagree(tree):
            return False
        self._recomputed |= tree
        return True

    def _computation_of(self, root: Node, least_size: int = 0) -> tuple[set[Node], int, int]:
        """The nodes that `root` is made of, their issue slots, and the bytes that they load.

        It stops once it is over the budget. A row or a column that goes into a whole tile's value
        costs next to nothing, so it is left out here and judged by itself. A value of under
        `least_size` elements is taken to be loaded, whatever it is made of.
        """
        tree: set[Node] = set()
        pending = [root]
        slots = loaded_bytes = 0
        while pending and slots <= _RECOMPUTE_BUDGET:
            node = pending.pop()
            if node in tree or (self._is_large(root) and not self._is_large(node)):
                continue
            if self._must_be_loaded(node) or (node.is_pointwise and node.size < least_size):
                loaded_bytes += node.bytes
                continue
            tree.add(node)
            if node.is_pointwise:
                slots += OPS[node.op].cost
            if node.is_pointwise or node.is_view:
                pending += node.operands
            elif node.op not in ("constant", "iota") and self._is_large(node):
                loaded_bytes += min(node.size, self._size) * node.dtype.itemsize
        return tree, slots, loaded_bytes

    def _must_be_loaded(self, node: Node) -> bool:
        """A norm's gradient loads the norm's input, and can then subtract the mean for itself."""
        if self._is_for_a_norm and node.is_pointwise:
            if has_statistics(node):
                return True
            if node.op == "subtract" and has_statistics(dot_nodes.origin(node.operands[0])):
                return False
        return is_cancellation_sensitive(node)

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


def _relu_beside(mask: Node) -> Node | None:
    """For `x > 0`, the program's `maximum(x, 0)`, which is positive in the same places."""
    if mask.op != "compare" or mask.attributes["relation"] != ">":
        return None
    x, zero = mask.operands
    relus = (y for y in x.users if y.op == "maximum" and set(y.operands) == {x, zero})
    return next(relus, None) if zero.number == 0 else None


def _counts_in_32_bits(iota: Node) -> bool:
    """Kernels count in 32 bits. A longer count is right only in a type that wraps likewise."""
    wraps = iota.dtype.kind in "iu" and iota.dtype.itemsize <= 4
    return wraps or iota.shape[iota.attributes["dimension"]] <= 2**31
