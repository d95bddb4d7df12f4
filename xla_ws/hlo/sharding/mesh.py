"""How the devices of a mesh share out an array."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, order=True)
class MeshAxis:
    """A prime factor of a named axis, so that a reshape never has to cut one in two."""

    name: str
    outer: int
    """The product of the factors before it."""
    size: int
    whole: int
    """The size of the named axis."""

    def __str__(self) -> str:
        """A part of an axis is spelled as Shardy spells it."""
        return self.name if self.size == self.whole else f"{self.name}:({self.outer}){self.size}"


type MeshAxes = tuple[MeshAxis, ...]


def factors(name: str, whole: int) -> MeshAxes:
    """The prime factors of a named axis, smallest first."""
    found, outer = [], 1
    while outer < whole:
        size = next(n for n in range(2, whole + 1) if whole // outer % n == 0)
        found.append(MeshAxis(name, outer, size, whole))
        outer *= size
    return tuple(found)


def joined(axes: MeshAxes) -> list[MeshAxis]:
    """Puts neighbouring factors of one named axis together again."""
    runs: list[MeshAxis] = []
    for axis in axes:
        if runs and (runs[-1].name, runs[-1].outer * runs[-1].size) == (axis.name, axis.outer):
            last = runs.pop()
            axis = MeshAxis(axis.name, last.outer, last.size * axis.size, axis.whole)
        runs.append(axis)
    return runs


def count(axes: Iterable[MeshAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def without(axes: MeshAxes, others: MeshAxes) -> MeshAxes:
    return tuple(axis for axis in axes if axis not in others)


def spelled(axes: MeshAxes) -> str:
    names = [str(axis) for axis in joined(axes)]
    return names[0] if len(names) == 1 else f"({','.join(names)})"


@dataclass(frozen=True)
class Sharding:
    dimensions: tuple[MeshAxes, ...]
    """The axes that cut each dimension, outermost first."""
    partial: MeshAxes = ()
    """Devices along these hold parts of a sum or of a maximum."""

    @classmethod
    def replicated(cls, rank: int) -> "Sharding":
        return cls(((),) * rank)

    @property
    def axes(self) -> MeshAxes:
        return sum(self.dimensions, ())

    def local(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(n // count(axes) for n, axes in zip(shape, self.dimensions, strict=True))

    def whole(self, local: Sequence[int]) -> tuple[int, ...]:
        return tuple(n * count(axes) for n, axes in zip(local, self.dimensions, strict=True))

    def holds(self, other: "Sharding") -> bool:
        """Whether each device's shard contains its shard under `other`."""
        pairs = zip(self.dimensions, other.dimensions, strict=True)
        return not self.partial and all(mine == theirs[: len(mine)] for mine, theirs in pairs)

    def reshaped(self, before: Sequence[int], after: Sequence[int]) -> "Sharding":
        """The same shards in another shape, less any axis that would not cut it into blocks.

        An axis is known by its *span*, the number of consecutive elements that it shares out. In
        `[8@x, 4]`, an `x` of two devices spans 32. So in the shape `[2, 16]` it cuts the 2.
        """
        by_span: dict[int, MeshAxis] = {}
        for d, axes in enumerate(self.dimensions):
            by_span |= {math.prod(before[d:]) // count(axes[:n]): x for n, x in enumerate(axes)}
        dimensions = []
        for d, size in enumerate(after):
            taken, stride = [], math.prod(after[d + 1 :])
            while size * stride > 0:
                axis = by_span.get(size * stride)
                if axis is None or size % axis.size:
                    break
                taken.append(axis)
                size //= axis.size
            dimensions.append(tuple(taken))
        return Sharding(tuple(dimensions))


@dataclass(frozen=True)
class Mesh:
    symbol: str
    sizes: tuple[tuple[str, int], ...]
    device_ids: tuple[int, ...]
    """Empty if the devices are in order."""
    manual: frozenset[str] = frozenset()
    """The axes of the `shard_map`s around a block, along which its shapes are local already."""

    @property
    def free(self) -> dict[str, int]:
        """The sizes of the axes that are not manual."""
        return {name: size for name, size in self.sizes if name not in self.manual}

    def groups(self, axes: MeshAxes) -> np.ndarray:
        """A row for each set of devices that differ only along `axes`."""
        every = [axis for name, size in self.sizes for axis in factors(name, size)]
        grid = np.reshape(self.device_ids or np.arange(count(every)), [x.size for x in every])
        order = sorted(range(len(every)), key=lambda d: every[d] in axes)
        return grid.transpose(order).reshape(-1, count(axes))
