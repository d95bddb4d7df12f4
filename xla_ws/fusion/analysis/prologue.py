"""Finds what a converted operand can be computed from, so that it need not be in memory itself.

The kernel that converts `gelu(h)` to f16 computes it from `h`. So does the one that splits it for
the fallback. The gradient keeps `h` in any case, and nothing ever writes `gelu(h)` in f32.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from xla_ws.dtypes import F32
from xla_ws.fusion.analysis import region
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Inexpressible, Space, row_major
from xla_ws.fusion.ir.instructions import Operation
from xla_ws.fusion.spec import Prologue
from xla_ws.hlo.graph import Node
from xla_ws.pointwise import EXPONENTIALS
from xla_ws.utils.closure import closure

_MAX_NODES = 64
_MAX_SOURCES = 3
"""A gate's gradient has this many large ones."""
_LARGE = 8
"""A source counts as large beside an operand with fewer than this many times its elements."""
_KEEPS_ZERO = "multiply", "divide", "convert", "select", "minimum", "maximum"


class Found(NamedTuple):
    sources: list[Node]
    expression: Expression
    axes: Axes


class Prologues:
    """Remembers each operand's prologue, since only dots that agree on it share a conversion."""

    def __init__(self) -> None:
        self._found: dict[Node, Found | None] = {}

    def of(
        self, inputs: Sequence[Node], operands: Iterable[int]
    ) -> tuple[tuple[Prologue, ...], tuple[Node, ...]]:
        """The prologues that some of a fusion's `inputs` have, and those with the sources."""
        numbers = {node: n for n, node in enumerate(inputs)}
        prologues = []
        for n in operands:
            if inputs[n] not in self._found:
                self._found[inputs[n]] = _find(inputs[n])
            if found := self._found[inputs[n]]:
                sources = tuple(numbers.setdefault(x, len(numbers)) for x in found.sources)
                prologues.append(Prologue(n, sources, found.expression, found.axes))
        return tuple(prologues), tuple(numbers)


def _find(operand: Node) -> Found | None:
    # A 16-bit operand's other readers may have rounded it otherwise than a kernel would.
    if operand.dtype != F32 or not operand.is_pointwise or _is_stored_for_others(operand):
        return None
    *_, nodes = _growing(operand)
    if not nodes:
        return None
    space = Space(operand=operand.shape)

    def extract() -> Found:
        extractor = Extractor(nodes, space, operand.size, recomputes=False)
        axes = space.axes("operand")
        result = extractor.evaluate(operand, row_major(axes))
        return Found(list(extractor.inputs), extractor.builder.expression([result]), axes)

    try:
        found = space.refined_for(extract)
    except Inexpressible:
        return None
    # Where a rounding decides the result, ours could fall on the other side from XLA's.
    is_sensitive = not found.expression.rounded.isdisjoint(found.expression.of_type(Operation))
    return None if is_sensitive else found


def _growing(operand: Node) -> Iterator[set[Node]]:
    """Ever larger sets of nodes that compute `operand`, and keep no more memory alive than it."""
    nodes: set[Node] = set()
    sources = {operand}
    while len(nodes) < _MAX_NODES:
        large = [x for x in sources if x.size * _LARGE > operand.size and x.op != "iota"]
        unstored = [x for x in large if x is operand or not _is_in_memory(x, nodes)]
        if len(large) <= 1 or (len(large) <= _MAX_SOURCES and not unstored):
            yield set(nodes)
        if not unstored:
            return
        last = max(unstored, key=lambda x: x.position)
        nodes.add(last)
        sources.remove(last)
        sources.update(_viewed(x) for x in last.operands)
        sources = {x for x in sources if x.op != "constant"}


def _viewed(node: Node) -> Node:
    while node.is_view:
        node = node.operands[0]
    return node


def _is_in_memory(node: Node, prologue: Collection[Node]) -> bool:
    return not node.is_pointwise or region.must_be_stored(node, prologue) or _shifts_scores(node)


def _shifts_scores(node: Node) -> bool:
    """Whether it is the difference in `exp(f(x) - maximum)`, which XLA must compute.

    The maximum is of XLA's `f(x)`. Ours could be an ulp off, which overflows from 1e9 on.
    """
    if node.op != "subtract":
        return False
    scores, shift = map(_viewed, node.operands)
    return scores.is_pointwise and shift.op != "constant" and _is_an_exponent(node)


def _is_an_exponent(node: Node) -> bool:
    """It may be masked first, or scaled, as by a temperature or in `exp2`."""
    forms = closure([node], lambda x: (y for y in x.users if y.is_view or y.op in _KEEPS_ZERO))
    return any(user.op in EXPONENTIALS for x in forms for user in x.users)


def _is_stored_for_others(operand: Node) -> bool:
    """Whether XLA writes it for a reader that is no dot, and no call that has taken one's place."""
    return region.must_be_stored(operand, (), but_for=lambda x: x.is_dot or x.op == "func.call")
