"""Recognizes the values of a softmax between two dots, before any block is read.

In `softmax(q @ k) @ v`, the *scores* are here the first dot's result and all that follows from it
short of the second dot: the masked scores, the row max, the probabilities and the row sum. Nothing
is proven. A wrong guess moves values around, and changes no result.
"""

import math
from collections.abc import Iterable, Iterator

from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow
from xla_ws.hlo.regions import edit, remat
from xla_ws.hlo.regions.remat import Values
from xla_ws.utils.closure import closure

_LONGEST_SUM = 256
"""A dot with a longer sum is dearer to compute again than to read, and is not over a head."""


def find(values: Iterable[ir.Value]) -> list[Values]:
    """The scores of each softmax that is under way at one of `values`."""
    found = []
    for first_dot in dict.fromkeys(filter(None, map(flow.dot_before, values))):
        if _is_short(first_dot):
            scores = following(first_dot.result)
            if _has_a_softmax(scores) or _looks_like_heads(first_dot):
                found.append(scores)
    return found


def find_with_outputs(values: Iterable[ir.Value]) -> list[Values]:
    """As `find`, but each goes on through its second dot, to the normalized output."""
    return [scores | _outputs(scores) for scores in find(values)]


def second_dots(scores: Iterable[ir.Value]) -> list[ir.Value]:
    return [op.result for x in scores for op in flow.users(x) if decode.name_of(op) == "dot"]


def starts_a_softmax(value: ir.Value) -> bool:
    return "exponential" in map(decode.made_by, following(value))


def is_a_residual(value: ir.Value) -> bool:
    """Whether it is what JAX keeps of a softmax that it does not rematerialize.

    That is the exponential, or since JAX 0.12 its quotient by the row sum.
    """
    if decode.made_by(value) == "divide":
        value = value.owner.operands[0]
    return decode.made_by(value) == "exponential"


def _is_short(dot: ir.Operation) -> bool:
    shape, _ = decode.array_type(dot.operands[0])
    contracted, _ = decode.dot_attributes(dot).contracted
    return bool(shape) and math.prod(shape[d] for d in contracted) <= _LONGEST_SUM


def _has_a_softmax(scores: Values) -> bool:
    """A forward pass whose output nothing needs has its only softmax behind a barrier."""
    behind = (z for x in scores for y in _past_barriers(x) for z in following(y))
    return {"exponential", "reduce"} <= set(map(decode.made_by, (*scores, *behind)))


def _looks_like_heads(dot: ir.Operation) -> bool:
    """Whether it is batched, gives more than it reads, and feeds another dot."""
    batch, _ = decode.dot_attributes(dot).batch
    grows = decode.size(dot.result) > max(map(decode.size, dot.operands))
    return bool(batch) and grows and flow.feeds_a_dot(dot.result)


def following(start: ir.Value) -> Values:
    """What follows element for element, through reductions, and by broadcasts back to its size."""

    def results(x: ir.Value) -> Iterator[ir.Value]:
        sizes = decode.size(x), decode.size(start)
        for op in flow.users(x):
            fits = remat.is_elementwise(op) and decode.size(op.result) in sizes
            if fits or decode.name_of(op) == "reduce":
                yield op.result

    return closure([start], results)


def _past_barriers(value: ir.Value) -> list[ir.Value]:
    uses = (use for use in value.uses if use.owner.name == "stablehlo.optimization_barrier")
    return [use.owner.results[use.operand_number] for use in uses]


def _outputs(scores: Values) -> Values:
    """The results of the second dots, and their quotients if the row sum divides them late."""
    products, sums = _forms(second_dots(scores)), _forms(scores)
    users = (op for x in products for op in flow.users(x))
    divisions = [op for op in users if decode.name_of(op) == "divide" and op.operands[1] in sums]
    divisors = closure(
        (op.operands[1] for op in divisions), lambda x: () if x in scores else x.owner.operands
    )
    return products | divisors | _forms(op.result for op in divisions)


def _forms(values: Iterable[ir.Value]) -> Values:
    """The values, and what follows from them by operations that change no element."""

    def changes_nothing(op: ir.Operation) -> bool:
        return remat.is_view(op) or edit.rounds_to_its_type(op)

    return {y: None for x in values for y in flow.after(x, changes_nothing)}
