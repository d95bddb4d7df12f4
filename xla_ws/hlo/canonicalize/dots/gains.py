"""Turns a norm's gain that an einsum applies, as in MaxText, into a product, and its gradients too.

einsum("...k,k->...k", x * rsqrt(v), gain)    ->    x * rsqrt(v) * gain
"""

from collections.abc import Iterable

from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow, frontend, walk
from xla_ws.hlo.canonicalize.dots import pointwise
from xla_ws.utils.closure import closure

_NEARBY = 12


def expand(block: ir.Block) -> None:
    if not walk.named(block, "stablehlo.rsqrt"):
        return
    dots = [x for x in walk.named(block, "stablehlo.dot_general") if _has_a_vector(x)]
    dots = list(filter(pointwise.is_pointwise, dots))
    with_norms = [dot for dot in dots if any(map(_is_normalized, dot.operands))]
    # The gradient of the norm's result shares an operand with each of the other two dots.
    operands = {x for dot in with_norms for x in dot.operands}
    for dot in [x for x in dots if not operands.isdisjoint(x.operands)]:
        _cancel_transposes(pointwise.expand(dot, behind_transposes=True))
    if with_norms:
        flow.erase_unused(block)


def _has_a_vector(dot: ir.Operation) -> bool:
    return sorted(x.type.rank == 1 for x in (*dot.operands, dot.result)) == [False, False, True]


def _is_normalized(value: ir.Value) -> bool:
    def operands(x: ir.Value) -> Iterable[ir.Value]:
        op = walk.owner(x)
        passes = op and (flow.is_transparent(op) or decode.name_of(op) == "broadcast")
        return op.operands if op and passes else ()

    return any(decode.made_by(x) == "rsqrt" for x in closure([value], operands, _NEARBY))


def _cancel_transposes(value: ir.Value) -> None:
    """A dot puts its batch first, and the einsum then puts it back."""
    if decode.made_by(value) != "transpose":
        return
    first = list(value.owner.attributes["permutation"])
    for user in flow.users(value):
        second = list(user.attributes["permutation"]) if user.name == value.owner.name else []
        if [first[d] for d in second] == sorted(first):
            frontend.replace(user, value.owner.operands[0])
