"""What a row-wise kernel must compute."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from xla_ws.fusion.ir.indexing import Axis, Index, extent
from xla_ws.fusion.ir.instructions import Id, Load, Stack, Sum
from xla_ws.fusion.spec import KernelSpec, Result


@dataclass(frozen=True)
class RowwiseSpec(KernelSpec):
    """It has no dot. A CTA holds whole rows, so any instruction may use a sum over the columns.

    A result is a tile, such a row sum, or a column sum, which is over the rows. It may also be a
    `Stack` of those. The batch has the axes that some column sum keeps.
    """

    kind: ClassVar[str] = "rowwise"

    in_place: tuple[tuple[int, Load], ...] = ()
    """The outputs that take the memory of an input, each with the only load of that."""

    @property
    def overwritten(self) -> dict[int, int]:
        return {output: load.input for output, load in self.in_place}

    def pieces(self, y: Result) -> Iterator[Result]:
        """A result, or else each part of its stack with the place of that part."""
        stack = self.expression[y.id]
        if not isinstance(stack, Stack):
            yield y
            return
        for n, part in enumerate(stack.args):
            index = fixed(y.index, stack.along, n)
            yield from self.pieces(dataclasses.replace(y, id=part, index=index))

    def is_column_sum(self, i: Id) -> bool:
        return isinstance(self.expression[i], Sum) and self.has_columns(i)

    def has_columns(self, i: Id) -> bool:
        return not self.expression.axes[i].isdisjoint(self.columns)

    def has_rows(self, i: Id) -> bool:
        return not self.expression.axes[i].isdisjoint(self.rows)

    def is_interleaved(self, index: Index) -> bool:
        """Whether it takes every other element of a row, in an array that is made of pairs."""
        return index.stride(self.columns[-1]) == 2 and all(x % 2 == 0 for _, x in index.terms)

    @property
    def column_sums(self) -> list[Id]:
        return list(filter(self.is_column_sum, self.expression.of_type(Sum)))

    @property
    def tile_loads(self) -> list[Load]:
        loads = self.expression.of_type(Load).items()
        return [load for i, load in loads if self.has_rows(i) and self.has_columns(i)]

    @property
    def sizes(self) -> dict[str, int]:
        return {"batch": extent(self.batch), "m": extent(self.rows), "n": extent(self.columns)}


def fixed(index: Index, axis: Axis, position: int) -> Index:
    """An index at one position along one of its axes."""
    others = tuple(term for term in index.terms if term[0] != axis)
    return Index(index.offset + position * index.stride(axis), others)
