"""A kernel's arguments: which array each one views, and how a tile program addresses it."""

from collections.abc import Mapping
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.emitters.ir.terms import Pointer, Tensor, Value, call
from xla_ws.emitters.parts import placement
from xla_ws.emitters.parts.placement import Placement
from xla_ws.fusion.ir.indexing import Axes, Index, extent, row_major
from xla_ws.fusion.ir.instructions import (
    Load,
)
from xla_ws.fusion.spec import Result
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.utils.integers import round_up


@dataclass(frozen=True)
class Binding:
    argument: Tensor | Pointer
    array: int | None
    """Its number among the fusion's inputs, or among its outputs. None for the block map."""
    index: Index
    packing: Placement | None = None
    """The copy that XLA makes for the kernel, or from the kernel's result."""
    zeroed: bool = False
    overwrites: int | None = None
    """An output can start as zeros or as an input. Those come first: the call takes them in."""
    part: int | None = None
    """Of an operand that is split, 0 for the high part and 1 for the low."""

    @property
    def is_fresh(self) -> bool:
        return not self.zeroed and self.overwrites is None


class Arguments:
    def __init__(self) -> None:
        self.inputs: list[Binding] = []
        self.outputs: list[Binding] = []
        self._tensors: dict[tuple[Load, str], Tensor] = {}
        self._pointers: dict[Load, Pointer] = {}

    def tensor(
        self, load: Load, dtype: DType, placed: Placement, use: str, part: int | None = None
    ) -> Tensor:
        """A descriptor has one shape of block, so each `use` of a load gets its own."""
        if (load, use) not in self._tensors:
            shape = tuple(d.start + d.size for d in placed.dimensions)
            self._tensors[load, use] = tensor = _tensor(self._name(load), dtype, shape, placed)
            packing = placed if placed.packed else None
            self.inputs.append(Binding(tensor, load.input, load.index, packing, part=part))
        return self._tensors[load, use]

    def pointer(self, load: Load) -> Pointer:
        if load not in self._pointers:
            self._pointers[load] = Pointer(self._name(load), dtypes.in_memory(load.dtype))
            self.inputs.append(Binding(self._pointers[load], load.input, load.index))
        return self._pointers[load]

    def block_map(self, dtype: DType) -> Pointer:
        self.inputs.append(Binding(pointer := Pointer("block_map", dtype), None, Index()))
        return pointer

    def output(
        self,
        result: Result,
        placed: Placement,
        dtype: DType | None = None,
        zeroed: bool = False,
        overwrites: Load | None = None,
    ) -> Tensor:
        """In another `dtype` than the result's, XLA converts it afterwards.

        The expression reads what it `overwrites` through this tensor: XLA would copy an array
        that one call takes twice.
        """
        dtype = dtype or result.dtype
        *outer, columns = (dimension.size for dimension in placed.dimensions)
        shape = (*outer, round_up(columns, ALIGNMENT // dtype.itemsize))
        tensor = _tensor(f"y{result.output}", dtype, shape, placed)
        packing = placed if placed.packed else None
        if overwrites:
            self._tensors[overwrites, "expression"] = tensor
        old = overwrites.input if overwrites else None
        self.outputs.append(Binding(tensor, result.output, result.index, packing, zeroed, old))
        self.outputs.sort(key=lambda binding: binding.is_fresh)
        return tensor

    def output_pointer(self, result: Result, partial: Placement | None = None) -> Pointer:
        dtype = dtypes.F32 if partial else dtypes.in_memory(result.dtype)
        pointer = Pointer(f"y{result.output}", dtype)
        self.outputs.append(Binding(pointer, result.output, result.index, partial))
        return pointer

    @property
    def in_order(self) -> tuple[Tensor | Pointer, ...]:
        return tuple(binding.argument for binding in (*self.inputs, *self.outputs))

    def _name(self, load: Load) -> str:
        earlier = sum(binding.array == load.input for binding in self.inputs)
        return f"x{load.input}_{earlier}" if earlier else f"x{load.input}"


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


def evaluate(index: Index, positions: Positions) -> Value:
    """The value of an index; in 64 bits if it can outgrow 32."""
    wide = index.offset + sum(stride * (axis.size - 1) for axis, stride in index.terms) >= 2**31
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
    flat = (row_major(dimension.axes) for dimension in placed.dimensions[:-2])
    tile = (column, row) if placed.transposed else (row, column)
    at = (*(evaluate(index, outer) for index in flat), *tile)
    return tuple(a + d.start for a, d in zip(at, placed.dimensions, strict=True))
