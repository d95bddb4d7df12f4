"""Finds the dots that XLA would run as one GEMM, at the price of copies around our kernels.

XLA merges `x @ wq` and `x @ wk`, and its own fusions then read slices of the result. For a custom
call it has to copy them. Likewise it concatenates two results of calls, to merge the gradients of
those weights. Such a copy takes longer than a second launch of a large GEMM.
"""

from collections.abc import Container, Iterable, Iterator

from xla_ws.fusion.analysis import dot_nodes
from xla_ws.hlo.graph import Node

_FILLS_THE_CARD = 2**23
"""The bytes of a result with a tile for each SM."""


def to_keep_apart(
    left_to_xla: Iterable[Node], inputs: Container[Node], outputs: Container[Node]
) -> Iterator[tuple[Node, int]]:
    """Each such dot, with the side of the operand that it shares. The arrays are our kernels'."""
    dots = dict.fromkeys(dot for dot in left_to_xla if dot.op == "dot")
    for dot in dots:
        for side in (0, 1):
            others = dot_nodes.lineage(dot.factors[1 - side])
            is_sliced = dot.bytes >= _FILLS_THE_CARD and _is_read(dot, inputs)
            is_concatenated = any(x.bytes >= _FILLS_THE_CARD and x in outputs for x in others)
            if (is_sliced or is_concatenated) and _has_a_sibling(dot, side, dots):
                yield dot, side


def _is_read(value: Node, inputs: Container[Node]) -> bool:
    return value in inputs or any(_is_read(x, inputs) for x in value.users if x.op == "reshape")


def _has_a_sibling(dot: Node, side: int, dots: Container[Node]) -> bool:
    """Whether another dot sums the same operand along the same dimensions."""
    shared, summed = dot.factors[side], dot.attributes["dot"].contracted[side]
    return any(
        operand is shared and other.attributes["dot"].contracted[n] == summed
        for other in shared.users
        if other is not dot and other in dots
        for n, operand in enumerate(other.factors)
    )
