"""A kernel's arguments, and the array of the fusion that each one stands for."""

from dataclasses import dataclass, replace

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.emitters.ir.terms import Pointer, Tensor
from xla_ws.emitters.parts.placement import Dimension, Placement
from xla_ws.fusion.ir.indexing import Axes, Index, extent, row_major_strides
from xla_ws.fusion.ir.instructions import Load, Patches
from xla_ws.fusion.spec import Result
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.utils.integers import round_up

IN_EXPRESSION = "expression"
"""The use of a tensor that the expression loads, as against one that an MMA reads."""
BLOCK_MAP, SCALES, CONDITION = "block_map", "scales", "condition"
"""The tables that the host can make for a kernel."""


@dataclass(frozen=True)
class Binding:
    argument: Tensor | Pointer
    array: int | None
    """Its number among the fusion's inputs, or among its outputs. A table or a record has none."""
    index: Index
    packing: Placement | None = None
    """The relayout copy that XLA makes for the kernel, or from the kernel's result."""
    zeroed: bool = False
    """Whether an output starts as zeros."""
    overwrites: int | None = None
    """The input whose memory an output takes over."""
    part: int | None = None
    """For an operand that is split, the number of its part, from 0 for the high one."""
    is_converted: bool = False
    """Whether the kernel reads the input's converted copy, or a part of that."""
    shared_shape: tuple[int, ...] | None = None
    """That of an output's array, if further outputs lie in it."""
    patches: Patches | None = None
    """With `packing` the copy holds all of these. Otherwise the array has its channels last."""

    @property
    def name(self) -> str:
        return self.argument.name

    @property
    def is_fresh(self) -> bool:
        """Whether an output starts with no contents. The custom call takes the others in."""
        return not self.zeroed and self.overwrites is None


class Arguments:
    """Collects a kernel's arguments in the order in which its emitter first asks for them."""

    def __init__(self) -> None:
        self.inputs: list[Binding] = []
        self.outputs: list[Binding] = []
        """The fresh ones come last."""
        self._tensors: dict[tuple[Load, str], Tensor] = {}
        self._pointers: dict[Load, Pointer] = {}

    def tensor(
        self, load: Load, dtype: DType, placed: Placement, use: str, part: int | None = None
    ) -> Tensor:
        """An input for TMA. A descriptor has one shape of box, so each `use` gets its own."""
        if (load, use) not in self._tensors:
            shape = tuple(d.start + d.size for d in placed.dimensions)
            tensor = _tensor(self._name(load), dtype, shape, placed)
            self._tensors[load, use] = tensor
            self._add_operand(tensor, load, part, _copy(placed))
        return self._tensors[load, use]

    def image(self, load: Load, dtype: DType, box: tuple[int, ...], part: int | None) -> Tensor:
        """An array whose patches TMA moves in boxes."""
        assert load.patches
        shape = (*(x.size for x in load.patches.pixels), load.patches.channels.size)
        tensor = Tensor(self._name(load), dtype, shape, tuple(row_major_strides(shape)), box=box)
        self._add_operand(tensor, load, part)
        return tensor

    def pointer(self, load: Load) -> Pointer:
        """An input that the threads load for themselves."""
        if load not in self._pointers:
            self._pointers[load] = Pointer(self._name(load), dtypes.in_memory(load.dtype))
            self.inputs.append(Binding(self._pointers[load], load.input, load.index))
        return self._pointers[load]

    def relaid(self, load: Load, placed: Placement) -> Pointer:
        """The same for a relayout copy of it."""
        for binding in self.inputs:
            if (binding.array, binding.index, binding.packing) == (load.input, load.index, placed):
                return Pointer(binding.name, binding.argument.dtype)
        pointer = Pointer(self._name(load), dtypes.in_memory(load.dtype))
        self.inputs.append(Binding(pointer, load.input, load.index, placed))
        return pointer

    def rows(self, load: Load, dtype: DType, part: int | None) -> Pointer:
        """An MMA's operand that the producer's threads gather."""
        pointer = Pointer(self._name(load), dtype)
        self._add_operand(pointer, load, part)
        return pointer

    def table(self, name: str, dtype: DType) -> Pointer:
        """An input that the host makes for the kernel, such as a block map."""
        binding = Binding(Pointer(name, dtype), None, Index())
        if binding not in self.inputs:
            self.inputs.append(binding)
        return Pointer(name, dtype)

    def record(self, name: str, dtype: DType, dimensions: tuple[Axes, ...]) -> Pointer:
        """A dense output that only the host code reads."""
        strides = (extent(sum(dimensions[d + 1 :], ())) for d in range(len(dimensions)))
        placed = Placement(tuple(map(Dimension, dimensions, strides)), transposed=False)
        self.outputs.append(Binding(Pointer(name, dtype), None, Index(), placed))
        return Pointer(name, dtype)

    def workspace(self, name: str, dtype: DType, size: int) -> Pointer:
        """Memory through which threads and CTAs pass values. It starts with any contents."""
        pointer = Pointer(name, dtype, is_workspace=True)
        placed = Placement((Dimension((), size), Dimension((), 1)), transposed=False)
        self.outputs.append(Binding(pointer, None, Index(), placed))
        return pointer

    def zero_records(self) -> None:
        """For a kernel that need not come to every tile that its records have room for."""
        self.outputs = [replace(x, zeroed=True) if x.array is None else x for x in self.outputs]
        self.outputs.sort(key=lambda binding: binding.is_fresh)

    def output(
        self,
        result: Result,
        placed: Placement,
        dtype: DType | None = None,
        zeroed: bool = False,
        overwrites: Load | None = None,
    ) -> Tensor:
        """An output for TMA. In another `dtype` than the result's, XLA converts it afterwards.

        The expression reads what it `overwrites` through this tensor, since XLA would copy an array
        that one call takes twice.
        """
        dtype = dtype or result.dtype
        *outer, columns = (dimension.size for dimension in placed.dimensions)
        shape = (*outer, round_up(columns, ALIGNMENT // dtype.itemsize))
        tensor = _tensor(f"y{result.output}", dtype, shape, placed)
        overwritten = None
        if overwrites is not None:
            self._tensors[overwrites, IN_EXPRESSION] = tensor
            overwritten = overwrites.input
        binding = Binding(tensor, result.output, result.index, _copy(placed), zeroed, overwritten)
        self.outputs.append(binding)
        self.outputs.sort(key=lambda binding: binding.is_fresh)
        return tensor

    def shared_output(self, result: Result, placed: Placement, shape: tuple[int, ...]) -> Tensor:
        """An array for TMA that holds `result` and further outputs, at the index of `result`."""
        sizes = tuple(dimension.size for dimension in placed.dimensions)
        tensor = replace(_tensor(f"y{result.output}", result.dtype, sizes, placed), has_gaps=True)
        self.outputs.append(Binding(tensor, result.output, result.index, shared_shape=shape))
        return tensor

    def output_pointer(
        self,
        result: Result,
        partial: Placement | None = None,
        dtype: DType = dtypes.F32,
        overwrites: int | None = None,
    ) -> Pointer:
        """An output that the threads store. If it is `partial`, XLA merges its parts in `dtype`."""
        pointer = Pointer(f"y{result.output}", dtype if partial else dtypes.in_memory(result.dtype))
        self.outputs.append(
            Binding(pointer, result.output, result.index, partial, overwrites=overwrites)
        )
        self.outputs.sort(key=lambda binding: binding.is_fresh)
        return pointer

    def pointer_in_place(self, result: Result, load: Load) -> Pointer:
        """An output that the threads store over the input that they `load` through it."""
        self._pointers[load] = self.output_pointer(result, overwrites=load.input)
        return self._pointers[load]

    @property
    def in_order(self) -> tuple[Tensor | Pointer, ...]:
        return tuple(binding.argument for binding in (*self.inputs, *self.outputs))

    def _add_operand(
        self,
        argument: Tensor | Pointer,
        load: Load,
        part: int | None,
        copy: Placement | None = None,
    ) -> None:
        binding = Binding(argument, load.input, load.index, copy, part=part, patches=load.patches)
        self.inputs.append(replace(binding, is_converted=load.is_converted))

    def _name(self, load: Load) -> str:
        earlier = sum(binding.array == load.input for binding in self.inputs)
        return f"x{load.input}_{earlier}" if earlier else f"x{load.input}"


def _tensor(name: str, dtype: DType, shape: tuple[int, ...], placed: Placement) -> Tensor:
    strides = tuple(d.stride for d in placed.dimensions)
    return Tensor(name, dtypes.in_memory(dtype), shape, strides, placed.is_ragged)


def _copy(placed: Placement) -> Placement | None:
    return placed if placed.packed else None
