"""Finds the values around a softmax that have the size of its scores, before a block is read.

Nothing is proven. A wrong guess changes only the order in which a program rounds.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from jax.extend.mlir import ir

from xla_ws import dtypes
from xla_ws.hlo import decode, flow, walk
from xla_ws.utils.closure import closure

type Values = dict[ir.Value, None]

_NEARBY = 100
"""How many values a search looks at."""


def exponentials(block: ir.Block) -> list[ir.Value]:
    """Those that may be a softmax's."""
    found = (op.result for op in walk.named(block, "stablehlo.exponential"))
    return [x for x in found if has_floats(x) and x.type.rank > 1]


def has_floats(value: ir.Value) -> bool:
    return dtypes.is_float(decode.array_type(value)[1])


def is_scores(value: ir.Value) -> bool:
    """Whether it is the result of a dot that gives more than it reads, as one over a head does."""
    op = walk.owner(value)
    if op is None or op.name not in walk.DOTS or not all(map(has_floats, (*op.operands, value))):
        return False
    return decode.size(value) > max(map(decode.size, op.operands))


def after(value: ir.Value) -> Values:
    """`value`, and what follows from it element for element."""

    def results(x: ir.Value) -> Iterator[ir.Value]:
        return (op.result for op in flow.users(x) if _keeps_elements(op, x))

    return closure([value], results, _NEARBY)


def before(value: ir.Value) -> Values:
    """`value`, and what it follows from element for element."""
    return closure([value], _sources, _NEARBY)


@dataclass(frozen=True)
class Softmax:
    """One of attention, whose probabilities go on into a dot."""

    scores: ir.Value
    """The result of its first dot."""
    exponential: ir.Value
    joining: tuple[ir.Value, ...]
    """The results of the other dots that its tile meets, such as dP."""
    keys: tuple[int, ...]
    """The dimensions of the exponential that it sums over."""
    forward: Values
    """All that follows from its dot, and from no other."""

    @classmethod
    def around(cls, exponential: ir.Value) -> "Softmax | None":
        dots = list(filter(_is_a_dot, before(exponential)))
        if len(dots) != 1:
            return None
        tile = after(dots[0])
        joining = _dots_joining(tile)
        backward = {x for dot in joining for x in after(dot)}
        forward = {x: None for x in tile if x not in backward}
        probabilities = [x for x in after(exponential) if x in forward]
        users = [(x, decode.meaning_of(op)) for x in probabilities for op in flow.users(x)]
        sums = (
            attributes["dimensions"]
            for x, (_, attributes) in users
            if attributes.get("reducer") == "add" and x.type.shape == exponential.type.shape
        )
        keys = min(sums, key=len, default=None)
        is_attention = any(name == "dot" for _, (name, _) in users)
        return cls(dots[0], exponential, joining, keys, forward) if keys and is_attention else None


def softmaxes(block: ir.Block) -> list[Softmax]:
    return list(filter(None, map(Softmax.around, exponentials(block))))


def _dots_joining(tile: Values) -> tuple[ir.Value, ...]:
    """The dots outside a tile that its values follow from."""
    sources = functools.cache(_sources)  # The searches overlap where layers share a bias.
    outside = (y for x in tile for y in sources(x) if y not in tile and has_floats(y))
    earlier = (x for y in dict.fromkeys(outside) for x in closure([y], sources, _NEARBY))
    return tuple(filter(_is_a_dot, dict.fromkeys(earlier)))


def _is_a_dot(value: ir.Value) -> bool:
    op = walk.owner(value)
    return op is not None and op.name in walk.DOTS


def _sources(value: ir.Value) -> list[ir.Value]:
    """The operands that it follows from element for element."""
    op = walk.owner(value)
    if op is None or not flow.is_transparent(op):
        return []
    size = decode.size(value)
    return [x for x in op.operands if decode.size(x) == size]


def _keeps_elements(op: ir.Operation, operand: ir.Value) -> bool:
    passes = flow.is_transparent(op) or op.name == "stablehlo.convert"  # Also one from fp8.
    return passes and decode.size(op.result) == decode.size(operand)
