"""Where a ragged dot's operands, and the sizes of its groups, have an element of its result."""

from typing import NamedTuple

from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.ir.indexing import (
    Axes,
    Index,
    Inexpressible,
    Space,
    extent,
    ravel,
    row_major,
    unravel,
)
from xla_ws.hlo.graph import DotAttributes, Node


class Positions(NamedTuple):
    in_operands: list[Index]
    """In the left operand, the right one and the sizes."""
    groups: Axes
    ragged: Axes


def is_contracted(dot: Node) -> bool:
    """Whether it sums over its ragged dimension, as the gradient of the weights does."""
    return dot_nodes.group_dimension(dot) is None


def size_dimensions(dot: Node) -> list[int]:
    """The dimensions of the left operand, each of whose entries has sizes of its own."""
    attributes: DotAttributes = dot.attributes["dot"]
    (batch, _), (contracted, _) = attributes.batch, attributes.contracted
    free = (d for d in range(len(dot.operands[0].shape)) if d not in batch + contracted)
    in_order = [*batch, *(contracted if is_contracted(dot) else free)]
    return in_order[: len(dot.operands[2].shape) - 1]


def positions(dot: Node, index: Index, contracted: Index, space: Space) -> Positions:
    """For the term `contracted` of the result's element `index`. It may raise `Inexpressible`."""
    lhs, rhs, sizes = dot.operands
    result, dimension = unravel(index, dot.shape), dot.attributes["dot"].ragged.dimension
    group = result.pop(0) if is_contracted(dot) else row_major(space.groups(sizes.shape[-1]))
    left, right = dot_nodes.operand_coordinates(dot, result, contracted, group)
    own = [*(left[d] for d in size_dimensions(dot)), group]
    return Positions(
        [ravel(left, lhs.shape), ravel(right, rhs.shape), ravel(own, sizes.shape)],
        _all_of(group, sizes.shape[-1]),
        _all_of(left[dimension], lhs.shape[dimension]),
    )


def _all_of(coordinate: Index, length: int) -> Axes:
    """The axes that run through a whole dimension. A slice of it has other groups."""
    axes = coordinate.nesting
    if coordinate != row_major(axes) or extent(axes) != length:
        raise Inexpressible
    return axes
