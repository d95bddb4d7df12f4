"""A kernel's arguments: which array each one views, and how a tile program addresses it."""

from collections.abc import Mapping
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.emitters import placement
from xla_ws.emitters.placement import ALIGNMENT, Placement
from xla_ws.emitters.terms import Pointer, Tensor, Value, call
from xla_ws.fusion.indexing import Axes, Index, extent


@dataclass(frozen=True)
class Binding:
    argument: Tensor | Pointer
    array: int
    """Its number among the fusion's inputs, or among its outputs."""
    index: Index
    packing: Placement | None
    """The copy that XLA makes for the kernel, or from the kernel's result."""


class Arguments:
    def __init__(self) -> None:
        self.inputs: list[Binding] = []
        self.outputs: list[Binding] = []

    def tensor(self, array: int, index: Index, dtype: DType, placed: Placement) -> Tensor:
        shape = tuple(d.start + d.size for d in placed.dimensions)
        tensor = _tensor(self._name(array), dtype, shape, placed)
        self.inputs.append(Binding(tensor, array, index, placed if placed.packed else None))
        return tensor

    def pointer(self, array: int, index: Index, dtype: DType) -> Pointer:
        pointer = Pointer(self._name(array), dtypes.in_memory(dtype))
        self.inputs.append(Binding(pointer, array, index, None))
        return pointer

    def output(self, index: Index, dtype: DType, placed: Placement) -> Tensor:
        *outer, columns = (dimension.size for dimension in placed.dimensions)
        shape = (*outer, columns + -columns % (ALIGNMENT // dtype.itemsize))
        array = len(self.outputs)
        tensor = _tensor(f"y{array}", dtype, shape, placed)
        self.outputs.append(Binding(tensor, array, index, placed if placed.packed else None))
        return tensor

    def _name(self, array: int) -> str:
        earlier = sum(binding.array == array for binding in self.inputs)
        return f"x{array}_{earlier}" if earlier else f"x{array}"


def _tensor(name: str, dtype: DType, shape: tuple[int, ...], placed: Placement) -> Tensor:
    return Tensor(name, dtypes.in_memory(dtype), shape, tuple(d.stride for d in placed.dimensions))


type Positions = Mapping[Axes, Value]
"""The flat position that a program has reached along each of some groups of axes."""


def digits(position: Value, axes: Axes) -> dict[Axes, Value]:
    """Splits a flat position along `axes` into one for each."""
    return {(axis,): digit(position, axes, (axis,)) for axis in axes}


def digit(position: Value, axes: Axes, run: Axes) -> Value:
    """The position along a run of adjacent `axes`."""
    above = position // extent(axes[axes.index(run[-1]) + 1 :])
    return above if run[0] == axes[0] else above % extent(run)


def evaluate(index: Index, positions: Positions, wide: bool = False) -> Value:
    """The value of an index; in 64 bits if `wide`."""
    total: Value = index.offset
    for axes, position in positions.items():
        for run in placement.runs(axes, [index]):
            if stride := index.stride(run[-1]):
                at = digit(position, axes, run)
                total = total + (call("gl.cast({0}, gl.int64)", at) if wide else at) * stride
    return total


def block_start(
    placed: Placement, outer: Positions, row: Value, column: Value
) -> tuple[Value, ...]:
    """TMA's coordinates for the tile at `row` and `column`."""
    flat = (
        Index(0, tuple((a, extent(d.axes[i + 1 :])) for i, a in enumerate(d.axes)))
        for d in placed.dimensions[:-2]
    )
    tile = (column, row) if placed.transposed else (row, column)
    at = (*(evaluate(index, outer) for index in flat), *tile)
    return tuple(a + d.start for a, d in zip(at, placed.dimensions, strict=True))
