"""Has a kernel gather rows as it loads them, so that XLA need not write them first.

rows = x[order // top]                    the producer warps copy each row from `x`
y = ragged_dot(rows, w) + bias[expert]    the epilogue's threads load their own from `bias`
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

from xla_ws.dtypes import F16, F32, DType
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Index, row_major
from xla_ws.fusion.ir.instructions import Dot, Gather, Load
from xla_ws.fusion.matmul.epilogue import ExtractedEpilogue
from xla_ws.hlo.graph import RAGGED_DOT, Node
from xla_ws.targets.limits import ALIGNED_HALVES

_MOST_USES = 12288
"""Gathering slows a kernel by 3 to 4%. With more multiplications for each element than this, that
is more than XLA takes to write the gathered array."""
_SMALL_TABLE = 8
"""An epilogue gathers only from an array that is this much smaller, and so stays in the caches."""


def with_gathers(found: ExtractedEpilogue, operand_type: DType) -> ExtractedEpilogue:
    expression = found.expression
    inputs: dict[Node, int] = {}
    groups = next(iter(expression.of_type(Dot).values())).groups
    assert groups
    operands = set(expression.operands)

    def renumbered(load: Load, node: Node | None = None) -> Load:
        number = inputs.setdefault(node or found.inputs[load.input], len(inputs))
        return dataclasses.replace(load, input=number)

    def gathered(load: Load) -> Load:
        node = found.inputs[load.input]
        if not _takes_rows_along(node, load.index, groups.ragged):
            return renumbered(load)
        if not (
            _suits_a_producer(node, load, operand_type) if load in operands else _is_small(node)
        ):
            return renumbered(load)
        source, indices = node.operands
        load = renumbered(load, source)
        positions = renumbered(Load(0, row_major(groups.ragged), indices.dtype), indices)
        gather = Gather(positions, source.shape[0], _width(node))
        return dataclasses.replace(load, gather=gather)

    expression = _with_sizes(expression.with_loads(gathered), renumbered)
    return dataclasses.replace(found, expression=expression, inputs=tuple(inputs))


def _with_sizes(expression: Expression, change: Callable[[Load], Load]) -> Expression:
    dots = {
        i: dataclasses.replace(
            x, groups=dataclasses.replace(x.groups, sizes=change(x.groups.sizes))
        )
        for i, x in expression.of_type(Dot).items()
        if x.groups
    }
    return expression.with_instructions(dots)


def _takes_rows_along(node: Node, index: Index, ragged: Axes) -> bool:
    """Whether `index` reads a gather's rows in the order of the ragged axes."""
    if not node.attributes.get("takes_rows") or node.sharding or not ragged:
        return False
    width = _width(node)
    across = tuple(term for term in index.terms if term[1] >= width)
    last = index.offset + sum(s * (axis.size - 1) for axis, s in index.terms if s < width)
    is_in_reach = node.operands[0].size < 2**31
    return Index(0, across) == row_major(ragged) * width and last < width and is_in_reach


def _suits_a_producer(node: Node, load: Load, operand_type: DType) -> bool:
    """It copies whole aligned rows, in the type of the MMAs or from their copy in scaled f16."""
    width = _width(node)
    is_whole_row = any((axis.size, stride) == (width, 1) for axis, stride in load.index.terms)
    has_the_type = node.dtype == operand_type or (node.dtype, operand_type) == (F32, F16)
    return is_whole_row and width % ALIGNED_HALVES == 0 and has_the_type and _beats_a_copy(node)


def _beats_a_copy(gather: Node) -> bool:
    """Whether no reader needs it in memory, and all of them lose less time than a copy takes."""
    dots = set(_readers(gather))
    if any(x.op != RAGGED_DOT for x in dots):
        return False
    return sum(math.prod(dot_nodes.sizes(x)) for x in dots) <= _MOST_USES * gather.size


def _is_small(node: Node) -> bool:
    return _width(node) > 1 and node.operands[0].size * _SMALL_TABLE <= node.size


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if user.is_view or user.op == "convert":
            yield from _readers(user)
        else:
            yield user


def _width(gather: Node) -> int:
    source = gather.operands[0]
    return source.size // source.shape[0]
