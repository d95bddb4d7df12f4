"""Asks the CUDA driver what JAX does not pass on. It never starts the driver: JAX does that."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

_LIBRARY = "libcuda.so.1"
_SUCCESS = 0

# Values of CUdevice_attribute. Clocks are in kHz, and the width is in bits.
_CLOCK_RATE = 13
_MEMORY_CLOCK_RATE = 36
_GLOBAL_MEMORY_BUS_WIDTH = 37


@dataclass(frozen=True)
class Peaks:
    bandwidth: float
    """Bytes a second that the memory's bus can carry."""
    clock: float
    """Cycles a second under boost."""


def major_version() -> int | None:
    """The newest major release of CUDA whose cubins the driver loads, if there is a driver."""
    version = _integer("cuDriverGetVersion")
    return version // 1000 if version else None


def peaks(device_kind: str) -> Peaks | None:
    """The peaks of this host's GPU or MIG slice of that name, if JAX has opened one."""
    for ordinal in range(_integer("cuDeviceGetCount") or 0):
        device = _integer("cuDeviceGet", ordinal)
        if device is None or _name(device) != device_kind:
            continue
        clock = _integer("cuDeviceGetAttribute", _CLOCK_RATE, device)
        memory_clock = _integer("cuDeviceGetAttribute", _MEMORY_CLOCK_RATE, device)
        bus_width = _integer("cuDeviceGetAttribute", _GLOBAL_MEMORY_BUS_WIDTH, device)
        if clock and memory_clock and bus_width:
            transfers = 2 * memory_clock * 1e3  # Data moves on both edges of the clock.
            return Peaks(bandwidth=transfers * bus_width / 8, clock=clock * 1e3)
    return None


@functools.cache
def _library() -> Any:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return None


def _integer(function: str, *arguments: int) -> int | None:
    """What a function writes through its first argument, unless it fails."""
    library = _library()
    if library is None:
        return None
    result = ctypes.c_int()
    status = getattr(library, function)(ctypes.pointer(result), *arguments)
    return result.value if status == _SUCCESS else None


def _name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    _library().cuDeviceGetName(name, len(name), device)
    return name.value.decode()
