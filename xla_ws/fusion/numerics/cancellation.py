"""The values that a kernel must load from XLA, although it could compute them.

A kernel keeps a 16-bit value in f32, and XLA may round its own copy. Where the one meets a maximum
or a sum of the other, they no longer cancel: `exp(s - s.max())` does not peak at one.
"""

import itertools
from collections.abc import Callable, Collection, Iterable

from xla_ws.dtypes import HALVES
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

EXACT = {"convert", "select", "negate", "abs", "maximum", "minimum"}
_MOVES = {"reshape", "transpose", "slice"}


def magnifies_rounding(node: Node) -> bool:
    """Not so for a mask or a decay that is made of vectors, and would be far larger to load."""
    if node.op == "subtract":
        return any(itertools.starmap(_is_shifted, itertools.permutations(node.operands)))
    return node.op == "exponential" and _may_be_normalized(node)


def _is_shifted(value: Node, shift: Node) -> bool:
    parts = _elementwise(value)
    if not any(map(_is_rounded, parts)):
        return False
    is_foreign = any(_is_data(x) and x not in parts for x in _elementwise(shift))
    return is_foreign and (_is_a_statistic(shift) or _has_an_array(parts))


def _may_be_normalized(power: Node) -> bool:
    terms = _sources(power.operands[0], lambda x: x.op in {"add", "subtract", *EXACT, *_MOVES})
    rounded = [x for x in terms if _is_rounded(x)]
    is_shared = any(len(x.users) > 1 for x in (power, *rounded))
    return bool(rounded) and is_shared and _has_an_array(_elementwise(power))


def _is_rounded(node: Node) -> bool:
    """A distance from the maximum does not count: it is exact where it matters."""
    is_computed = node.is_pointwise and node.op not in EXACT and node.dtype in HALVES
    return is_computed and not (node.op == "subtract" and _is_a_statistic(node.operands[1]))


def _is_a_statistic(node: Node) -> bool:
    parts = _sources(node, lambda x: x.is_pointwise or x.is_view)
    return any(x.op == "reduce" for x in parts) and not _has_an_array(_elementwise(node))


def _has_an_array(nodes: Iterable[Node]) -> bool:
    return any(_is_data(x) and x.op != "broadcast" for x in nodes)


def _is_data(node: Node) -> bool:
    if node.op == "broadcast":
        return node.operands[0].op != "constant"
    return not (node.is_pointwise or node.op in ("constant", "iota", *_MOVES))


def _elementwise(node: Node) -> Collection[Node]:
    """All of its own size that it is made of."""
    return _sources(node, lambda x: x.is_pointwise or x.op in _MOVES)


def _sources(node: Node, passes: Callable[[Node], bool]) -> Collection[Node]:
    return closure([node], lambda x: x.operands if passes(x) else (), 100)
