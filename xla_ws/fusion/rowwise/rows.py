"""The rows that a kernel works on, and the part of a graph that it computes."""

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from xla_ws.dtypes import F32, HALVES
from xla_ws.hlo.graph import Node

MAX_PARTS = 4
"""The most parts into which a row is cut, and the most tiles that one output joins."""


@dataclass(frozen=True)
class Rows:
    """The shape of an array that is summed along its rows. A *tile* has as many elements."""

    count: int
    width: int

    @classmethod
    def summed_by(cls, node: Node) -> "Rows | None":
        """None unless the node is a sum over the last dimensions."""
        if not is_a_sum(node):
            return None
        shape, summed = node.operands[0].shape, node.attributes["dimensions"]
        width = math.prod(shape[min(d for d in summed if shape[d] > 1) :])
        return cls(node.size, width) if node.size * width == node.operands[0].size else None

    @property
    def size(self) -> int:
        return self.count * self.width

    def is_large(self, node: Node) -> bool:
        """Whether it is a tile, a part of one or a join of several. A constant takes no memory."""
        return node.size * MAX_PARTS >= self.size and node.op != "constant"

    def is_column_sum(self, node: Node) -> bool:
        """Whether a node sums a tile over some of its rows, and over no columns."""
        if not is_a_sum(node) or node.operands[0].size != self.size:
            return False
        shape = node.operands[0].shape
        last = max(d for d in node.attributes["dimensions"] if shape[d] > 1)
        return math.prod(shape[last + 1 :]) % self.width == 0


@dataclass(frozen=True)
class Cluster:
    rows: Rows
    nodes: tuple[Node, ...]
    """All that the kernel computes, in program order."""
    outputs: tuple[Node, ...]

    @functools.cached_property
    def inputs(self) -> list[Node]:
        return operands_of(self.nodes)

    @functools.cached_property
    def row_sums(self) -> list[Node]:
        return [node for node in self.nodes if Rows.summed_by(node) == self.rows]


def is_a_sum(node: Node) -> bool:
    """Whether it adds several numbers, in a type that kernels sum."""
    if node.op != "reduce" or node.reduces_nothing or node.attributes["reducer"] != "add":
        return False
    return node.dtype in (F32, *HALVES) and node.operands[0].dtype == node.dtype


def operands_of(nodes: Collection[Node]) -> list[Node]:
    """Those that are not themselves among `nodes`."""
    inside = set(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.operands if x not in inside))


def upstream(roots: Iterable[Node], within: Collection[Node]) -> set[Node]:
    """`roots`, and the nodes `within` that lead to them by way of no others."""
    found = set(roots)
    pending = [x for x in found if x in within]
    while pending:
        operands = [x for x in pending.pop().operands if x in within and x not in found]
        found.update(operands)
        pending += operands
    return found


def viewed(node: Node) -> Node:
    while node.is_view:
        node = node.operands[0]
    return node


def bytes_read(sources: Iterable[Node], reader: Node) -> int:
    """A source may be far larger than what is made of it, as a packed projection is."""
    return sum(min(x.size, reader.size) * x.dtype.itemsize for x in sources)
