"""Stand-ins for a kernel's arguments: pointers and TMA descriptors over flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_ws.emitters.ir import terms
from xla_ws.simulator.faults import SimulationError
from xla_ws.simulator.registers import Tensor, values

_MAX_RANK = 5


@dataclass(frozen=True)
class Pointer:
    name: str
    memory: np.ndarray
    written: np.ndarray
    offset: Any = 0

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.name, self.memory, self.written, self.offset + values(offset))

    def load(self, mask: Any = True, other: int = 0, cache_modifier: str = "") -> Tensor:
        offset, mask = self._checked(mask)
        loaded = self.memory[np.where(mask, offset, 0)]
        return Tensor(np.where(mask, loaded, self.memory.dtype.type(other)))

    def store(self, value: Tensor, mask: Any = True) -> None:
        offset, mask = self._checked(mask)
        self.memory[offset[mask]] = np.broadcast_to(values(value), mask.shape)[mask]
        self.written[offset[mask]] = True

    def add(self, value: Tensor | int, mask: Any = True, *, sem: str) -> Tensor:
        found = self.load(mask)
        self.store(Tensor(values(found) + values(value)), mask)
        return found

    def compare_and_swap(self, expected: Tensor, value: Tensor, sem: str) -> Tensor:
        found = self.load()
        self.store(value, values(found) == values(expected))
        return found

    def _checked(self, mask: Any) -> tuple[np.ndarray, ...]:
        offset, mask = np.broadcast_arrays(self.offset, values(mask))
        if np.any(mask & ((offset < 0) | (offset >= self.memory.size))):
            raise SimulationError(f"a load or a store reaches outside {self.name}")
        return offset, mask


class Descriptor:
    """As TMA does, it reads zeros past the edge and writes nothing there."""

    def __init__(
        self, name: str, memory: np.ndarray, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        self.name = name
        byte_strides = [stride * memory.itemsize for stride in strides]
        if len(shape) > _MAX_RANK or strides[-1] != 1 or any(x % 16 for x in byte_strides[:-1]):
            raise SimulationError(f"TMA cannot move {name}, of shape {shape} and strides {strides}")
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if last >= memory.size:
            raise SimulationError(f"the descriptor of {name} reaches outside its array")
        bits = memory.view(f"u{memory.itemsize}")
        self._view = np.lib.stride_tricks.as_strided(bits, shape, byte_strides).view(memory.dtype)
        self.written = np.zeros(shape, bool)
        """Which elements have been given a value. An addition needs one to be there."""

    def read(self, at: Sequence[Any], tile: np.ndarray) -> None:
        inside = self._view[self._box(at, tile.shape)]
        tile[...] = 0
        if inside.size:
            tile[: inside.shape[-2], : inside.shape[-1]] = inside.reshape(inside.shape[-2:])

    def write(self, at: Sequence[Any], tile: np.ndarray, adds: bool = False) -> None:
        box = self._box(at, tile.shape)
        *_, rows, columns = self._view[box].shape
        part = tile[:rows, :columns]
        self._view[box] = self._view[box] + part if adds else part
        if not adds:
            self.written[box] = True

    def _box(self, at: Sequence[Any], shape: Sequence[int]) -> tuple[slice, ...]:
        starts = [int(start) for start in at]
        if min(starts) < 0 or starts[-1] * self._view.itemsize % 16:
            raise SimulationError(f"TMA cannot start a box of {self.name} at {starts}")
        sizes = [1] * (self._view.ndim - 2) + list(shape)
        return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


class BoxDescriptor(Descriptor):
    """A tile's rows are a box of all its dimensions but the last, which can start before them."""

    def __init__(self, tensor: terms.Tensor, memory: np.ndarray) -> None:
        super().__init__(tensor.name, memory, tensor.shape, tensor.strides)
        self._sizes = tensor.box

    def read(self, at: Sequence[Any], tile: np.ndarray) -> None:
        box = np.zeros((*self._sizes, tile.shape[1]), tile.dtype)
        starts = [int(start) for start in at]
        inside = self._view[
            tuple(slice(max(x, 0), max(x + n, 0)) for x, n in zip(starts, box.shape, strict=True))
        ]
        skipped = (max(-x, 0) for x in starts)
        box[tuple(slice(x, x + n) for x, n in zip(skipped, inside.shape, strict=True))] = inside
        tile[...] = box.reshape(tile.shape)


class RaggedDescriptor(Descriptor):
    """Its sizes are far past the array's, so nothing but right coordinates keeps a box inside."""

    def __init__(self, array: terms.Tensor, described: terms.Tensor, memory: np.ndarray) -> None:
        if len(described.shape) > _MAX_RANK:
            raise SimulationError(f"TMA cannot move {array.name}, of shape {described.shape}")
        super().__init__(array.name, memory, array.shape, array.strides)
        self._described = described

    def _box(self, at: Sequence[Any], shape: Sequence[int]) -> tuple[slice, ...]:
        first, second, *outer, row, column = map(int, at)
        strides, (*_, rows, _) = self._described.strides, self._described.shape
        if min(first, second, row) < 0:
            raise SimulationError(f"TMA cannot start a box of {self.name} at {at}")
        height = min(shape[0], rows - row)
        offset = (first * strides[0] + second * strides[1] + row * strides[-2]) % 2**64
        start, misalignment = divmod(offset, strides[-2])
        if height <= 0:
            start, height = 0, 0
        if misalignment or start + height > self._view.shape[-2]:
            raise SimulationError(f"a box reaches outside {self.name}")
        return super()._box([*outer, start, column], (height, shape[1]))
