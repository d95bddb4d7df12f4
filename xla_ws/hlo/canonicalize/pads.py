"""Spells the gradient of `qkv[0], qkv[1], qkv[2]` like that of `jnp.split(qkv, 3)`.

pad(dq) + pad(dk) + pad(dv)    ->    concatenate([dq, dk, dv])

Only dots' results are joined, since only a kernel of those could store them in place.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import decode, flow, frontend, walk
from xla_ws.hlo.sharding import hints

_PARTS = 3
"""Two would be a gate's halves, which a matmul's epilogue takes as pads."""
_FREE_IN_A_STORE = "reshape", "transpose", "broadcast", "reduce", "convert"
"""That is so if they keep the number of elements."""


def concatenate_dots(block: ir.Block) -> None:
    pads = [op for op in walk.named(block, "stablehlo.pad") if _pads_a_dot(op)]
    changed = False
    for total in dict.fromkeys(map(_whole_sum, pads)):
        terms = _terms(total)
        if len(terms) == _PARTS and all(op in pads for op in terms):
            changed |= _concatenate(total, terms)
    if changed:
        flow.erase_unused(block)


def _pads_a_dot(pad: ir.Operation) -> bool:
    if decode.name_of(pad) != "pad" or not flow.is_zero(pad.operands[1]):
        return False
    op = walk.owner(pad.operands[0])
    while op and decode.name_of(op) in _FREE_IN_A_STORE:
        if decode.size(op.result) != decode.size(op.operands[0]):
            return False
        op = walk.owner(op.operands[0])
    return op is not None and op.name in walk.DOTS


def _is_added(op: ir.Operation) -> bool:
    """Whether it serves only as a term of a sum."""
    users = flow.users(op.result)
    return len(users) == 1 and decode.name_of(users[0]) == "add" and users[0].block == op.block


def _whole_sum(op: ir.Operation) -> ir.Operation:
    while _is_added(op):
        (op,) = flow.users(op.result)
    return op


def _terms(total: ir.Operation) -> list[ir.Operation | None]:
    """The operations that give a sum's terms, or None for an argument. It may stop past three."""
    terms: list[ir.Operation | None] = []
    pending: list[ir.Operation | None] = [total]
    while pending and len(terms) + len(pending) <= _PARTS:
        op = pending.pop()
        if op and decode.name_of(op) == "add" and (op == total or _is_added(op)):
            pending += map(walk.owner, op.operands)
        else:
            terms.append(op)
    return terms + pending


def _concatenate(total: ir.Operation, pads: list[ir.Operation]) -> bool:
    """Replaces `total`, if each of the `pads` fills its own third of one dimension."""
    places = [decode.meaning_of(op)[1] for op in pads]
    dimension = places[0]["dimension"]
    length = total.result.type.shape[dimension] // _PARTS
    parts = {
        place["start"]: op.operands[0]
        for op, place in zip(pads, places, strict=True)
        if place["dimension"] == dimension and op.operands[0].type.shape[dimension] == length
    }
    if len(parts) < _PARTS or _PARTS * length != total.result.type.shape[dimension]:
        return False
    with ir.InsertionPoint(total), total.location:
        joined = stablehlo.concatenate([parts[n] for n in sorted(parts)], dimension)
    hints.assign(joined, hints.of(total.result))
    frontend.replace(total, joined)
    return True
