"""Stand-ins for a kernel's arguments: pointers and TMA descriptors over flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_ws.simulator.faults import SimulationError
from xla_ws.simulator.registers import Tensor, values


@dataclass(frozen=True)
class Pointer:
    name: str
    memory: np.ndarray
    written: np.ndarray
    offset: Any = 0

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.name, self.memory, self.written, self.offset + values(offset))

    def load(self, mask: Any = True, other: int = 0) -> Tensor:
        offset, mask = self._checked(mask)
        loaded = self.memory[np.where(mask, offset, 0)]
        return Tensor(np.where(mask, loaded, self.memory.dtype.type(other)))

    def store(self, value: Tensor, mask: Any = True) -> None:
        offset, mask = self._checked(mask)
        self.memory[offset[mask]] = np.broadcast_to(values(value), mask.shape)[mask]
        self.written[offset[mask]] = True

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
        if len(shape) > 5 or strides[-1] != 1 or any(stride % 16 for stride in byte_strides[:-1]):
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
