"""Reads an array as a product of some rows of a matrix with a scale for each row.

`(dy[:, None, :] * weights[:, :, None]).reshape(-1, d)[order]` has two factors: the rows
`order // top` of `dy`, and the elements `order` of `weights`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jax.extend.mlir import ir

from xla_ws import dtypes
from xla_ws.hlo import decode, frontend, walk
from xla_ws.hlo.routing import rows
from xla_ws.hlo.routing.numbers import broadcast, counts_to

_DEEPEST = 12


@dataclass(frozen=True, eq=False)
class Factor:
    """For each row of the array, the entry `numbers[indices[positions]]` of `source`.

    With no `indices`, it is the entry `positions`.
    """

    source: ir.Value
    width: int
    """The elements in an entry. A scale has one."""
    positions: np.ndarray
    """It has the array's shape, without the dimension along which its rows run."""
    indices: ir.Value | None = None
    numbers: np.ndarray | None = None

    def entries(self) -> ir.Value:
        """Builds the flat array that says which entry each row has."""
        if self.indices is None or self.numbers is None:
            return rows.constant(self.positions.ravel())
        at = rows.flat(self.indices)
        if not counts_to(self.positions, decode.size(at)):
            at = rows.taken(at, rows.constant(self.positions.ravel()))
        is_whole = counts_to(self.numbers, decode.size(self.source) // self.width)
        return at if is_whole else rows.taken(rows.constant(self.numbers), at)

    def scales(self) -> ir.Value:
        """Builds a flat array with the scale of each row."""
        return rows.taken(rows.flat(self.source), self.entries())


def factors(value: ir.Value, along: int, depth: int = _DEEPEST) -> list[Factor] | None:
    """The rows run `along` a dimension. It is None unless a matrix's rows are repeated or gathered.

    Conversions are left out, so it follows only types with the range of f32.
    """
    op = walk.owner(value)
    if op is None or depth == 0 or frontend.pin(op) or not has_the_range_of_f32(value):
        return None
    name, attributes = decode.meaning_of(op)
    if decode.takes_rows(op) and along == value.type.rank - 1 and op.operands[0].type.rank == 2:
        return _gathered(op, depth - 1)
    match name:
        case "convert":
            return factors(op.operands[0], along, depth - 1)
        case "multiply":
            lhs, rhs = (factors(x, along, depth - 1) for x in op.operands)
            return lhs and rhs and lhs + rhs
        case "broadcast":
            return repeated(op.operands[0], attributes["dimensions"], value.type.shape, along)
        case "dot" if not attributes["dot"].contracted[0]:
            lhs, rhs = (
                repeated(x, dimensions, value.type.shape, along)
                for x, dimensions in zip(op.operands, dimensions_in_result(op), strict=True)
            )
            return lhs and rhs and lhs + rhs
        case "transpose":
            order = attributes["permutation"]
            others = np.argsort(np.argsort(np.delete(order, along)))
            found = factors(op.operands[0], order[along], depth - 1)
            return _viewed(found, lambda positions: positions.transpose(others))
        case "reshape" if (before := _before_reshape(op, along)) is not None:
            found = factors(op.operands[0], before, depth - 1)
            return _viewed(found, lambda positions: positions.reshape(_row_shape(value, along)))
    return None


def whole(value: ir.Value, along: int) -> list[Factor] | None:
    """An array as its own one factor."""
    return repeated(value, tuple(range(value.type.rank)), value.type.shape, along)


def repeated(
    source: ir.Value, dimensions: tuple[int, ...], shape: list[int], along: int
) -> list[Factor] | None:
    """A broadcast of `source`. A matrix must have its rows last."""
    sizes = dict(zip(dimensions, source.type.shape, strict=True))
    width = sizes.pop(along, 1)
    if not has_the_range_of_f32(source) or (width > 1 and dimensions[-1] != along):
        return None
    entries = np.arange(math.prod(sizes.values())).reshape(tuple(sizes.values()))
    others = [d for d in range(len(shape)) if d != along]
    positions = broadcast(entries, list(map(others.index, sizes)), [shape[d] for d in others])
    return [Factor(_unwidened(source), width, positions)]


def dimensions_in_result(dot: ir.Operation) -> list[tuple[int, ...]]:
    """For each operand, where the result has its dimensions. A contracted one comes after all."""
    attributes, rank = decode.dot_attributes(dot), dot.result.type.rank
    free = iter(range(len(attributes.batch[0]), rank))
    sides = []
    for x, batch, summed in zip(dot.operands, attributes.batch, attributes.contracted, strict=True):
        known = {d: n for n, d in enumerate(batch)} | {d: rank + n for n, d in enumerate(summed)}
        sides.append(tuple(known[d] if d in known else next(free) for d in range(x.type.rank)))
    return sides


def _gathered(gather: ir.Operation, depth: int) -> list[Factor] | None:
    source, indices = gather.operands
    repeats_rows = decode.size(source) < decode.size(gather.result)
    found = (None if repeats_rows else factors(source, 1, depth)) or whole(source, 1)
    if not found or any(x.indices is not None for x in found):
        return None
    positions = np.arange(decode.size(indices)).reshape(gather.result.type.shape[:-1])
    return [replace(x, positions=positions, indices=indices, numbers=x.positions) for x in found]


def _viewed(
    found: list[Factor] | None, view: Callable[[np.ndarray], np.ndarray]
) -> list[Factor] | None:
    return found and [replace(x, positions=view(x.positions)) for x in found]


def _before_reshape(reshape: ir.Operation, along: int) -> int | None:
    """The operand's dimension that becomes this one of the result."""
    before, after = reshape.operands[0].type.shape, reshape.result.type.shape
    wanted = after[along], math.prod(after[along + 1 :])
    return next(
        (d for d, n in enumerate(before) if (n, math.prod(before[d + 1 :])) == wanted), None
    )


def _unwidened(value: ir.Value) -> ir.Value:
    """The same elements in the same order, from before any reshape or widening."""
    while (name := decode.made_by(value)) in ("reshape", "convert"):
        operand = value.owner.operands[0]
        if name == "convert" and decode.array_type(operand)[1] != dtypes.BF16:
            break
        value = operand
    return value


def _row_shape(value: ir.Value, along: int) -> list[int]:
    return [size for d, size in enumerate(value.type.shape) if d != along]


def has_the_range_of_f32(value: ir.Value) -> bool:
    return decode.array_type(value)[1] in (dtypes.BF16, dtypes.F32)
