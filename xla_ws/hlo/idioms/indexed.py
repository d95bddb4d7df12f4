"""One description of the operations that read or write an array where other arrays say.

A dynamic slice or a gather takes a *part* out of a *whole* array. A dynamic update or a scatter
puts one in. Along each dimension of the whole, an element of the part lies at a start, plus its own
coordinate if one of the part's dimensions runs along that one.

In `cache[table]`, with `cache[pages, 16, 128]` and `table[4, 8]`, the element `[b, p, t, d]` lies
at `[table[b, p], t, d]`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import decode, frontend
from xla_ws.hlo.graph import Indexing, Start


def attributes(op: ir.Operation) -> dict[str, Indexing]:
    """`reads` or `writes`, if it is such an operation."""
    if op.name not in _DECODERS or frontend.pin(op):
        return {}
    if any(decode.array_type(x)[1] == decode.UNHANDLED for x in (*op.operands, op.result)):
        return {}
    name, decoder = _DECODERS[op.name]
    indexing = decoder(op)
    return {name: indexing} if indexing else {}


def _dynamic_slice(op: ir.Operation) -> Indexing:
    return _by_scalars(op, op.result, first=1)


def _dynamic_update(op: ir.Operation) -> Indexing:
    return _by_scalars(op, op.operands[1], first=2)


def _by_scalars(op: ir.Operation, part: ir.Value, first: int) -> Indexing:
    """The operands from number `first` on are the starts."""
    whole, sizes = op.operands[0].type.shape, part.type.shape
    starts: list[Start | int] = []
    for d, index in enumerate(list(op.operands)[first:]):
        last, constant = whole[d] - sizes[d], decode.splat(index)
        if last and constant is None:
            starts.append(Start(first + d, 0, (0,) * len(sizes), last))
        else:
            starts.append(min(max(constant or 0, 0), last))
    return Indexing(tuple(range(len(whole))), tuple(starts))


@dataclass(frozen=True)
class _Numbers:
    """What a gather's dimension numbers and a scatter's have in common."""

    window: Sequence[int]
    """The dimensions of the part that run along the whole's."""
    collapsed: Sequence[int]
    batch: dict[int, int]
    """For each batch dimension of the whole, that of the indices."""
    indexed: Sequence[int]
    """For each component of an index, the dimension of the whole that it starts."""
    component_dimension: int


def _gather(op: ir.Operation) -> Indexing:
    x = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    batch = dict(zip(x.operand_batching_dims, x.start_indices_batching_dims, strict=True))
    numbers = _Numbers(
        x.offset_dims, x.collapsed_slice_dims, batch, x.start_index_map, x.index_vector_dim
    )
    return _by_an_array(op, op.result, numbers, skips=False)


def _scatter(op: ir.Operation) -> Indexing | None:
    """Only one that replaces elements is decoded."""
    if not decode.replaces(op) or op.result.type.element_type != op.operands[2].type.element_type:
        return None
    x = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    batch = dict(zip(x.input_batching_dims, x.scatter_indices_batching_dims, strict=True))
    numbers = _Numbers(
        x.update_window_dims,
        x.inserted_window_dims,
        batch,
        x.scattered_dims_to_operand_dims,
        x.index_vector_dim,
    )
    return _by_an_array(op, op.operands[2], numbers, skips=True)


def _by_an_array(op: ir.Operation, part: ir.Value, numbers: _Numbers, skips: bool) -> Indexing:
    """The second operand holds the starts."""
    whole, indices, sizes = op.operands[0].type.shape, op.operands[1].type.shape, part.type.shape
    listed = (d for d in range(len(indices)) if d != numbers.component_dimension)
    outside_window = (d for d in range(len(sizes)) if d not in numbers.window)
    in_part = dict(zip(listed, outside_window, strict=True))
    strides = [0] * len(sizes)
    for d, own in in_part.items():
        strides[own] = math.prod(indices[d + 1 :])
    component_stride = math.prod(indices[numbers.component_dimension + 1 :])

    window = iter(numbers.window)
    along: list[int | None] = []
    starts: list[Start | int] = []
    for d, size in enumerate(whole):
        if d in numbers.batch:
            own_dimension: int | None = in_part[numbers.batch[d]]
        else:
            own_dimension = None if d in numbers.collapsed else next(window)
        along.append(own_dimension)
        last = size - (1 if own_dimension is None else sizes[own_dimension])
        if d in numbers.indexed and (last or skips):
            offset = numbers.indexed.index(d) * component_stride
            starts.append(Start(1, offset, tuple(strides), last))
        else:
            starts.append(0)
    return Indexing(tuple(along), tuple(starts), skips)


_DECODERS = {
    "stablehlo.dynamic_slice": ("reads", _dynamic_slice),
    "stablehlo.gather": ("reads", _gather),
    "stablehlo.dynamic_update_slice": ("writes", _dynamic_update),
    "stablehlo.scatter": ("writes", _scatter),
}
