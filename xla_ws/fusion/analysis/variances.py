"""Finds the variances that a kernel can take in the same pass as their means.

`sum((x - sum(x) / n) ** 2)` needs the whole mean first. But it also follows from each tile's
moments about a value near its own mean, and those keep their digits if the mean is large.
"""

import math
from collections.abc import Iterator

from xla_ws.dtypes import F32
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Inexpressible, Space
from xla_ws.hlo.graph import Node

_RECIPROCAL_ROUNDING = 2**-23


def beside(total: Node) -> Iterator[Node]:
    """The sums of squared deviations from the mean that `total` gives."""
    for centered in (x for x in total.operands[0].users if x.op == "subtract"):
        later = (user for square in centered.users for user in square.users)
        yield from (x for x in later if sum_behind(x) is total)


def sum_behind(node: Node) -> Node | None:
    """If it is a sum of squared deviations from a mean, the sum that gives that mean."""
    if not _is_a_sum(node) or not _is_a_square(square := node.operands[0]):
        return None
    centered = square.operands[0]
    if centered.op != "subtract":
        return None
    x, total = centered.operands
    views, factor = [], 1.0
    while not _is_a_sum(total) or total.reduces_nothing:
        if total.op in ("divide", "multiply") and (number := total.operands[1].number):
            factor *= number if total.op == "multiply" else 1 / number
        elif total.op in ("reshape", "broadcast"):
            views.append(total)
        else:
            return None
        total = total.operands[0]
    is_the_mean = (
        total.operands[0] is x
        and total.attributes["dimensions"] == node.attributes["dimensions"]
        and math.isclose(factor, total.size / x.size, rel_tol=_RECIPROCAL_ROUNDING)
    )
    return total if is_the_mean and _goes_back_to_its_terms(total, views) else None


def _is_a_sum(node: Node) -> bool:
    return node.op == "reduce" and node.attributes["reducer"] == "add" and node.dtype == F32


def _is_a_square(node: Node) -> bool:
    return node.op == "square" or (node.op == "multiply" and len(set(node.operands)) == 1)


def _goes_back_to_its_terms(total: Node, views: list[Node]) -> bool:
    """Whether the `views`, from last to first, give each term the sum that it is a part of."""
    space = Space(terms=total.operands[0].shape)

    def agree() -> bool:
        index = term = space.index("terms")
        for view in views:
            index = indexing.before(view, index)
        return index == indexing.reduced(total, term)[0]

    try:
        return space.refined_for(agree)
    except Inexpressible:
        return False
