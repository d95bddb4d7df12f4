"""What a skinny matmul's kernel must compute."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from xla_ws.fusion.ir.indexing import Axes, Index, extent
from xla_ws.fusion.ir.instructions import Id, Load, Lookup, Pick
from xla_ws.fusion.spec import KernelSpec, Split, Splitter

_SHORTEST_PART = 16
"""The terms of one MMA."""


@dataclass(frozen=True)
class Branch:
    """Some results that share a tile space, as the queries, the keys or the values each do."""

    outputs: tuple[int, ...]
    rows: Axes
    columns: Axes
    picks: tuple[Id, ...]
    """All that they read of the dots. These differ only in their dot and in their first column."""


@dataclass(frozen=True)
class Update:
    """An output that takes over an input's memory, and writes only a part of it."""

    output: int
    input: int
    lookups: tuple[Lookup, ...]
    skips: bool
    """Whether it writes nothing where a lookup is out of range."""


@dataclass(frozen=True, kw_only=True)
class SkinnySpec(KernelSpec):
    """Its dots share their left operand, and each has `columns` of its own.

    The results do not lie in that space, but in those of the `branches`. They `Pick` the dots'
    elements, in whatever order the program rearranges them.
    """

    kind: ClassVar[str] = "skinny_matmul"

    branches: tuple[Branch, ...]
    updates: tuple[Update, ...] = ()
    parts: int = 1
    """The CTAs that share a sum. The last of them to finish runs the epilogue."""

    @property
    def activations(self) -> Load:
        return self.dots[0].lhs

    @property
    def picks(self) -> dict[Id, Pick]:
        return self.expression.of_type(Pick)

    def columns_of(self, weights: Load) -> Axes:
        return tuple(axis for axis in self.columns if axis in weights.index.axes)

    @property
    def overwritten(self) -> dict[int, int]:
        return {x.output: x.input for x in self.updates}

    def update_of(self, output: int) -> Update | None:
        return next((x for x in self.updates if x.output == output), None)

    @property
    def sizes(self) -> dict[str, int]:
        return {**super().sizes, "n": sum(extent(self.columns_of(x.rhs)) for x in self.dots)}

    @property
    def size(self) -> int:
        return extent(self.rows) * self.sizes["n"]

    @property
    def bytes(self) -> int:
        read = sum(load.bytes for load in self.expression.loads)
        written = (
            extent(self._own_axes(y.output, y.index)) * y.dtype.itemsize for y in self.results
        )
        return read + sum(written)

    def _own_axes(self, output: int, index: Index) -> Axes:
        update = self.update_of(output)
        return Load(0, index, self.operand_type, lookups=update.lookups if update else ()).axes


@dataclass(frozen=True)
class InKernelSplitter(Splitter):
    spec: SkinnySpec

    def obstacle(self, parts: int) -> str | None:
        terms = extent(self.spec.contracted)
        return f"it has only {terms} terms" if parts * _SHORTEST_PART > terms else None

    def split(self, parts: int) -> Split:
        return Split(dataclasses.replace(self.spec, parts=parts))
