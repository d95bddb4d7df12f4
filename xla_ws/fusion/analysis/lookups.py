"""Follows an index through the gathers and the updates whose starts are known only at run time.

Each such start becomes one more axis of the array, and a `Lookup` loads the position along it. For
`cache[layer]`, the element `[t, d]` is at `layer * 4096 * 128 + t * 128 + d`, where `layer` is an
axis that no tile runs along.
"""

from collections.abc import Callable
from typing import NamedTuple

from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Axis, Index, Inexpressible
from xla_ws.fusion.ir.instructions import Load, Lookup
from xla_ws.hlo.graph import Indexing, Node, Start


class Located(NamedTuple):
    position: Index
    lookups: tuple[Lookup, ...]


def in_whole(
    node: Node, index: Index, load: Callable[[Node, Index], Load], earlier: int = 0
) -> Located:
    """Where the element at `index` of the part that `node` reads or writes lies in the whole.

    `load` makes the load of a start. The new axes are numbered on from `earlier`.
    """
    writes = "writes" in node.attributes
    how: Indexing = node.attributes["writes" if writes else "reads"]
    at = indexing.unravel(index, (update_of(node) if writes else node).shape)
    coordinates: list[Index] = []
    lookups: list[Lookup] = []
    for along, start in zip(how.along, how.starts, strict=True):
        own = Index() if along is None else at[along]
        if not isinstance(start, Start):
            coordinates.append(own + Index(start))
            continue
        terms = (x * stride for x, stride in zip(at, start.strides, strict=True) if stride)
        position = behind_views(node.operands[start.operand], sum(terms, Index(start.offset)))
        axis = Axis(f"lookup{earlier + len(lookups)}", 1, start.last + 1)
        lookups.append(Lookup(axis, load(*position)))
        coordinates.append(own + Index(0, ((axis, 1),)) if start.last else own)
    return Located(indexing.ravel(coordinates, node.operands[0].shape), tuple(lookups))


def update_of(node: Node) -> Node:
    """The part that a dynamic update or a scatter writes."""
    return node.operands[2 if node.op == "stablehlo.scatter" else 1]


def behind_views(node: Node, index: Index) -> tuple[Node, Index]:
    """An element's place behind as many views as an affine index can follow."""
    while node.is_view:
        try:
            node, index = node.operands[0], indexing.before(node, index)
        except Inexpressible:
            break
    return node, index
