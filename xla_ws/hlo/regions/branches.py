"""Pairs each branch of a `cond` or a `switch` with its branch in the backward pass.

    r = case(i, f, ...)                     case(i, g(f), ...)
    case(i, g(r), ...)              ->

A value is handed over as a further result, for which the other branches give zeros.
"""

from collections.abc import Sequence

from jax.extend.mlir import ir

from xla_ws.hlo import build, flow, walk
from xla_ws.hlo.regions import edit, reshapes
from xla_ws.hlo.regions.pairs import Links, Pair, Prepare


def inner_values(op: ir.Operation) -> dict[ir.Value, ir.Value]:
    """A result holds no one value, since each branch has its own."""
    return {}


def join(forward: ir.Operation, backward: ir.Operation, prepare: Prepare) -> Pair | None:
    """The last pair that is joined. It splits the others after itself."""
    if _index(forward) != _index(backward) or len(forward.regions) != len(backward.regions):
        return None
    linked = {n: prepare(_links(forward, backward, n)) for n in range(len(backward.regions))}
    # JAX lets the branches' residuals share results, which are unused only once all are linked.
    for links in filter(None, linked.values()):
        edit.substitute(links.backward, links.values)
    pair = None
    for number in filter(linked.get, linked):
        first, second = (walk.blocks(op)[number] for op in (forward, backward))
        pair = _Branches(Links(first, second, {}), earlier=pair)
        forward = pair.forward
    return pair


def _index(op: ir.Operation) -> ir.Value | float:
    constant = flow.number(op.operands[0])
    return reshapes.origin(op.operands[0]) if constant is None else constant


def _links(forward: ir.Operation, backward: ir.Operation, number: int) -> Links:
    first, second = (walk.blocks(op)[number] for op in (forward, backward))
    inner = dict(zip(forward.results, edit.terminator(first).operands, strict=True))
    read = (x for op in walk.operations(second) for x in walk.inputs(op))
    return Links(first, second, {x: inner[x] for x in read if x in inner and edit.is_array(x)})


class _Branches(Pair):
    def __init__(self, links: Links, earlier: Pair | None) -> None:
        self._earlier = earlier
        super().__init__(links)

    @property
    def forward(self) -> ir.Operation:
        return self._forward

    def split(self) -> None:
        super().split()
        if self._earlier:
            self._earlier.split()

    def _is_free(self, value: ir.Value) -> bool:
        return False

    def _hand_over(self, values: Sequence[ir.Value], to: ir.Operation) -> list[ir.Value]:
        op = self._forward
        for block in walk.blocks(op):
            with edit.at_start(block):  # At its end, a joined branch holds its backward pass.
                own = values if block == self._forward_block else [build.full(0, x) for x in values]
            edit.returning(block, [*edit.terminator(block).operands, *own])
        kept = list(op.results)
        rebuilt = edit.rebuilt(op, op.operands, kept, [x.type for x in values], arguments=[])
        return list(rebuilt.results)[len(kept) :]

    def _drop_unused(self) -> None:
        op = self._forward
        kept = [n for n, x in enumerate(op.results) if walk.is_used(x)]
        for block in walk.blocks(op):
            returned = list(edit.terminator(block).operands)
            edit.returning(block, [returned[n] for n in kept])
            edit.prune(returned)
        edit.rebuilt(op, op.operands, [op.results[n] for n in kept], arguments=[])
