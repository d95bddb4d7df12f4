"""Finds the gradient of the router's weights: `rowsum(y * dout[token])`, however it is spelled."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow, frontend, walk
from xla_ws.hlo.routing import dots, factors, rows
from xla_ws.hlo.routing.factors import Factor
from xla_ws.hlo.routing.numbers import broadcast, counts, counts_to
from xla_ws.hlo.routing.shuffles import Shuffles


@dataclass(frozen=True)
class RowProducts:
    """The result of `op`. It may be in the order of the groups, or in that of the tokens."""

    op: ir.Operation
    forward: ir.Operation
    """The ragged dot that gives `y`."""
    y: Factor
    dout: Factor

    def pairs_rows_like(self, dout: Factor, shuffles: Shuffles) -> bool:
        """Whether each row of `y` meets the row of `dout` that this factor has in its place."""
        if self.dout.source != dout.source or not counts(dout.positions):
            return False
        if self.y.indices is None:
            return self._gathers_dout_like(dout, shuffles)
        return self._ungathers_y_for(dout, shuffles)

    def _gathers_dout_like(self, dout: Factor, shuffles: Shuffles) -> bool:
        own = self.dout
        if own.indices is None or own.numbers is None or dout.numbers is None:
            return False
        ours, theirs = shuffles.of(own.indices), shuffles.of(dout.indices)
        are_equal = ours is not None and theirs is not None and ours.equals(theirs)
        return (
            (are_equal or dots.is_same_array(own.indices, dout.indices))
            and np.array_equal(own.numbers, dout.numbers)
            and np.array_equal(own.positions, self.y.positions)
        )

    def _ungathers_y_for(self, dout: Factor, shuffles: Shuffles) -> bool:
        if self.dout.indices is not None or self.y.numbers is None or dout.numbers is None:
            return False
        there, back = shuffles.of(dout.indices), shuffles.of(self.y.indices)
        if not there or not back or not there.undoes(back):
            return False
        count = len(back.elements)
        return (
            counts_to(self.y.numbers, count)
            and len(dout.numbers) == count
            and np.array_equal(dout.numbers[self.y.positions], self.dout.positions)
        )

    def indices_of_dout(self) -> ir.Value:
        """Builds those of a factor that it pairs rows like, from what comes before `op`."""
        return self.dout.indices if self.y.indices is None else rows.inverse(self.y.indices)

    @property
    def is_only_use(self) -> bool:
        """Whether nothing else needs `y`, as when a checkpoint computes it again."""

        def only_moves(op: ir.Operation) -> bool:
            return op != self.op and (flow.is_transparent(op) or decode.takes_rows(op))

        forms = flow.after(self.forward.result, only_moves)
        return all(op == self.op or only_moves(op) for x in forms for op in flow.users(x))


def find(op: ir.Operation) -> Iterator[RowProducts]:
    terms = _summed_factors(op) or []
    if len(terms) != 2 or terms[0].width != terms[1].width:
        return
    for y, dout in (terms, terms[::-1]):
        forward = walk.owner(_before_conversions(y.source))
        if forward and dots.has_ragged_rows(forward) and forward.result.type.shape[1] == y.width:
            yield RowProducts(op, forward, y, dout)


def _summed_factors(op: ir.Operation) -> list[Factor] | None:
    """Those of the terms of a sum along one dimension, which may be spelled as a dot."""
    name, attributes = decode.meaning_of(op)
    if name == "reduce" and attributes["reducer"] == "add" and len(attributes["dimensions"]) == 1:
        (along,), terms = attributes["dimensions"], _before_conversions(op.operands[0])
        if decode.made_by(terms) != "multiply":
            return None
        lhs, rhs = (_factors_or_whole(x, along) for x in terms.owner.operands)
    elif name == "dot" and len(attributes["dot"].contracted[0]) == 1 and not frontend.pin(op):
        sides = zip(op.operands, factors.dimensions_in_result(op), strict=True)
        lhs, rhs = (_as_in_result(x, dimensions, op.result.type.shape) for x, dimensions in sides)
    else:
        return None
    return lhs and rhs and lhs + rhs


def _as_in_result(
    x: ir.Value, dimensions: tuple[int, ...], shape: list[int]
) -> list[Factor] | None:
    """The factors of a dot's operand, with a row for each element of the dot's result."""
    found = _factors_or_whole(x, along=dimensions.index(len(shape)))
    kept = [d for d in dimensions if d < len(shape)]
    return found and [replace(x, positions=broadcast(x.positions, kept, shape)) for x in found]


def _factors_or_whole(value: ir.Value, along: int) -> list[Factor] | None:
    return factors.factors(value, along) or factors.whole(value, along)


def _before_conversions(value: ir.Value) -> ir.Value:
    """Of those that only round."""
    while decode.made_by(value) == "convert":
        if not all(map(factors.has_the_range_of_f32, (value, value.owner.operands[0]))):
            break
        value = value.owner.operands[0]
    return value
