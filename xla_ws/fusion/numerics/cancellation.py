"""Finds the cancellation-sensitive values, which a kernel must load although it could compute them.

A kernel keeps a 16-bit value in f32, and XLA may round its own copy. Where the one meets a maximum
or a sum of the other, they no longer cancel. Take, in bf16,

    s = a * b
    y = (x @ w) * exp(s - s.max())

XLA finds the maximum. If the greatest `a * b` is 17.06, it rounds that to 17. A kernel that
computed `s` again would get `exp(0.06)` where the program has exactly one. So it loads the
difference, or the exponential, from XLA.
"""

from collections.abc import Callable, Collection, Iterable

from xla_ws.dtypes import HALVES
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

EXACT = {"convert", "select", "negate", "abs", "maximum", "minimum"}
"""The pointwise operations whose result is the same whether or not it is then rounded."""

_MOVES = {"reshape", "transpose", "slice"}
_NEARBY = 100
"""The nodes that a search visits at most."""


def is_cancellation_sensitive(node: Node) -> bool:
    """A mask or a decay that is made of vectors is not, and would be far larger to load."""
    if node.op == "subtract":
        a, b = node.operands
        return _may_cancel(a, shift=b) or _may_cancel(b, shift=a)
    return node.op == "exponential" and _may_be_normalized(node)


def _may_cancel(value: Node, shift: Node) -> bool:
    """Whether `value` has been rounded, and `shift` may hold what XLA made of its own copy."""
    parts = _elementwise_sources(value)
    if not any(map(_is_rounded, parts)):
        return False
    has_other_data = any(_is_data(x) and x not in parts for x in _elementwise_sources(shift))
    return has_other_data and (_is_a_statistic(shift) or _has_an_array(parts))


def _may_be_normalized(exponential: Node) -> bool:
    """Whether it, or a rounded term of its exponent, has another use, such as XLA's sum of it."""
    if all(map(_adds_a_constant, exponential.users)):  # As in a sigmoid.
        return False
    passes = {"add", "subtract", *EXACT, *_MOVES}
    terms = _sources(exponential.operands[0], lambda x: x.op in passes)
    rounded = [x for x in terms if _is_rounded(x)]
    is_shared = any(len(x.users) > 1 for x in (exponential, *rounded))
    return bool(rounded) and is_shared and _has_an_array(_elementwise_sources(exponential))


def _adds_a_constant(node: Node) -> bool:
    return node.op == "add" and any(x.number is not None for x in node.operands)


def _is_rounded(node: Node) -> bool:
    """A distance from the maximum does not count: it is exact where it matters."""
    is_computed = node.is_pointwise and node.op not in EXACT and node.dtype in HALVES
    return is_computed and not (node.op == "subtract" and _is_a_statistic(node.operands[1]))


def _is_a_statistic(node: Node) -> bool:
    """Whether it is computed from a reduction, and from nothing of its own full size."""
    parts = _sources(node, lambda x: x.is_pointwise or x.is_view)
    return any(x.op == "reduce" for x in parts) and not _has_an_array(_elementwise_sources(node))


def _has_an_array(nodes: Iterable[Node]) -> bool:
    """Whether one of them is data of the full size, and no broadcast of something smaller."""
    return any(_is_data(x) and x.op != "broadcast" for x in nodes)


def _is_data(node: Node) -> bool:
    """Whether a kernel would have to load it, or what it broadcasts."""
    if node.op == "broadcast":
        return node.operands[0].op != "constant"
    return not (node.is_pointwise or node.op in ("constant", "iota", *_MOVES))


def _elementwise_sources(node: Node) -> Collection[Node]:
    """The node, and all of its own size that it is made of."""
    return _sources(node, lambda x: x.is_pointwise or x.op in _MOVES)


def _sources(node: Node, passes: Callable[[Node], bool]) -> Collection[Node]:
    return closure([node], lambda x: x.operands if passes(x) else (), _NEARBY)
