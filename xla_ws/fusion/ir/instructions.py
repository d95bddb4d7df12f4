"""The instructions of an expression. Each gives one value for each point of a tile space."""

import ast
import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent, ravel
from xla_ws.hlo.locations import UNKNOWN, Source
from xla_ws.pointwise import ALL_OPS


class Id(int):
    """An instruction's position in its expression, by which later instructions refer to it."""

    def __bool__(self) -> NoReturn:
        raise TypeError("the first instruction's id is zero, so compare an id with None")


@dataclass(frozen=True)
class Gather:
    """Takes rows of an array by their numbers. As in XLA, one out of range is clamped."""

    indices: "Load"
    rows: int
    width: int


@dataclass(frozen=True)
class Lookup:
    """An axis of an array along which the position is loaded too. One out of range is clamped."""

    axis: Axis
    at: "Load"


@dataclass(frozen=True)
class Coordinate:
    """A position along a dimension, whose `size` elements lie `dilation` positions apart."""

    at: Index
    size: int
    dilation: int = 1
    is_repeated: bool = False
    """Whether each element fills the positions up to the next. Otherwise those are zero."""

    @property
    def can_miss(self) -> bool:
        """Whether it is sometimes past an edge or between two elements, and so finds a zero."""
        greatest = -_least(self.at * -1)
        return self.dilation > 1 or self.least < 0 or greatest >= self.size

    @property
    def least(self) -> int:
        return _least(self.at)


def _least(index: Index) -> int:
    return index.offset + sum(min(stride, 0) * (axis.size - 1) for axis, stride in index.terms)


@dataclass(frozen=True)
class Patches:
    """How a convolution reads an array: at a coordinate for each of its dimensions."""

    coordinates: tuple[Coordinate, ...]
    channel_dimension: int
    """The dimension that a kernel wants contiguous. No window slides along it."""

    @property
    def channels(self) -> Coordinate:
        return self.coordinates[self.channel_dimension]

    @property
    def pixels(self) -> tuple[Coordinate, ...]:
        """The other coordinates, with the batch among them. Those of a 1x1 window are merged."""
        others = tuple(x for d, x in enumerate(self.coordinates) if d != self.channel_dimension)
        if any(x.can_miss or extent(x.at.axes) != x.size for x in others):
            return others
        sizes = [x.size for x in others]
        return (Coordinate(ravel([x.at for x in others], sizes), math.prod(sizes)),)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(x.size for x in self.coordinates)


@dataclass(frozen=True)
class Load:
    """An element of one of the fusion's inputs."""

    input: int
    index: Index
    dtype: DType
    parts: int = 1
    """With more than one, it is a dot's f32 operand, which MMAs read as a sum of parts in bf16."""
    is_converted: bool = False
    """Whether MMAs read a copy of the whole array in their own type. See `launch/scaled/`."""
    gather: Gather | None = None
    """With one, `index` is a position in the gathered array, which is not in memory."""
    lookups: tuple[Lookup, ...] = ()
    """For the axes of `index` that are none of the tile space's, such as a cache's pages."""
    prologue: tuple["Instruction", ...] = ()
    """With one, it is a dot's operand that is not in memory, and the last of these gives it.

    `index` and `dtype` are then the operand's own, and `input` is the largest array that it reads.
    """
    patches: Patches | None = None
    """With these, `index` is a position in the array of all patches, which is not in memory."""

    @property
    def axes(self) -> Axes:
        """The axes of the tile space along which it varies."""
        looked_up = {x.axis for x in self.lookups}
        own = (axis for axis in self.index.axes if axis not in looked_up)
        return tuple(dict.fromkeys((*own, *(axis for x in self.lookups for axis in x.at.axes))))

    @property
    def sources(self) -> list["Load"]:
        """What its prologue loads, or else itself."""
        return [x for x in self.prologue if isinstance(x, Load)] if self.prologue else [self]

    @property
    def source(self) -> "Load":
        """The largest of its `sources`."""
        return max(self.sources, key=lambda load: extent(load.axes))

    @property
    def is_computed(self) -> bool:
        """Whether its prologue does more than find it in another array."""
        return len(self.prologue) > 1

    @property
    def stored_itemsize(self) -> float:
        """The bytes of its largest source for each of its elements, such as 0.5 for int4."""
        return self.source.bytes / (extent(self.index.axes) or 1)

    @property
    def within_row(self) -> Index:
        """The part of a gather's index that its indices do not replace."""
        assert self.gather
        terms = tuple(term for term in self.index.terms if term[1] < self.gather.width)
        return Index(self.index.offset % self.gather.width, terms)

    @property
    def bytes(self) -> int:
        """What the kernel reads."""
        if self.prologue:
            return sum(load.bytes for load in self.sources)
        itemsize = self.parts * dtypes.F16.itemsize if self.is_converted else self.dtype.itemsize
        if self.patches:
            return min(extent(self.axes), math.prod(self.patches.shape)) * itemsize
        return extent(self.axes) * itemsize


@dataclass(frozen=True)
class Groups:
    """How a ragged dot cuts the axes `ragged` into groups, which the `axes` count.

    Either `ragged` are rows, and each is multiplied by its own group's matrix; or else they are
    contracted, and each group has a result of its own.
    """

    sizes: Load
    axes: Axes
    ragged: Axes
    are_contracted: bool


@dataclass(frozen=True)
class Dot:
    """The product of two operands in memory, summed over some axes."""

    lhs: Load
    rhs: Load
    dtype: DType
    over: Axes
    source: Source = field(default=UNKNOWN, compare=False)
    groups: Groups | None = None
    scales: tuple[Load, ...] = ()
    """They multiply each term, and are the same for a whole block of terms."""

    @property
    def swapped(self) -> "Dot":
        return dataclasses.replace(self, lhs=self.rhs, rhs=self.lhs)


@dataclass(frozen=True)
class Iota:
    """The position that an index map gives, as a number."""

    index: Index
    dtype: DType


@dataclass(frozen=True)
class Constant:
    literal: str
    """The value is kept as text, under which 0.0 and -0.0 differ and NaN equals itself."""
    dtype: DType

    @property
    def value(self) -> float | int:
        if dtypes.is_float(self.dtype):
            return float(self.literal)
        return ast.literal_eval(self.literal)


class Operation:
    """An instruction whose arguments are earlier instructions."""

    args: tuple[Id, ...]
    dtype: DType
    source: Source

    def with_args(self, args: Iterable[Id]) -> Self:
        if (args := tuple(args)) == self.args:
            return self
        return dataclasses.replace(self, args=args)  # type: ignore[type-var]


@dataclass(frozen=True)
class Pointwise(Operation):
    """`op` names a row of the table in `xla_ws.pointwise`."""

    op: str
    args: tuple[Id, ...]
    dtype: DType
    attributes: tuple[tuple[str, Any], ...] = ()
    source: Source = field(default=UNKNOWN, compare=False)


@dataclass(frozen=True)
class Stack(Operation):
    """A result that has each argument at its own position `along` one more axis."""

    args: tuple[Id, ...]
    dtype: DType
    along: Axis
    source: Source = field(default=UNKNOWN, compare=False)


@dataclass(frozen=True, kw_only=True)
class Pick(Operation):
    """An element of a dot that has axes of its own: the one in this `row` and `column`."""

    args: tuple[Id, ...]
    dtype: DType
    row: Index
    column: Index
    source: Source = field(default=UNKNOWN, compare=False)


@dataclass(frozen=True)
class Reduction(Operation):
    """An operation that needs more than one point of the tile. Its result lacks the axes `over`."""

    args: tuple[Id, ...]
    dtype: DType
    over: Axes = ()
    source: Source = field(default=UNKNOWN, compare=False)


@dataclass(frozen=True)
class Sum(Reduction):
    """The sum of its first argument.

    If a `ShiftedScore` is a factor of that, a second argument is the same sum without the factor.
    The sum is corrected by it whenever the row max grows.
    """


@dataclass(frozen=True)
class SquaredDeviations(Reduction):
    """The sum of `(x - mean(x)) ** 2`. Its arguments are `x` and the `Sum` of that."""


@dataclass(frozen=True)
class Max(Reduction):
    """The greatest value of its argument."""


@dataclass(frozen=True)
class ArgMax(Reduction):
    """The least value of its second argument where its first is greatest. A NaN is the greatest."""


@dataclass(frozen=True)
class AnyTrue(Reduction):
    """One if its argument, which is one or zero, is one anywhere. Otherwise it is zero."""


@dataclass(frozen=True)
class BlockMax(Reduction):
    """The greatest value within one block of columns, or zero if that is infinity."""


@dataclass(frozen=True)
class LocalMax(Reduction):
    """A `Max` over so few columns that they are one subtile, whose other values can then use it."""


@dataclass(frozen=True, kw_only=True)
class Probability(Reduction):
    """`exp((score - row_max) * scale)`, which is not yet normalized.

    Its arguments are the score and the row max. In an online softmax the latter is the running
    maximum, so that this depends on the blocks before it, although it loses no axis. If there is a
    third argument, the row sum, the result is divided by it.
    """

    scale: float = 1.0
    is_moderate: bool = False
    """Whether the scores hold no penalty that would overflow when it is scaled."""


@dataclass(frozen=True)
class ShiftedScore(Reduction):
    """`score - row_max`, with the same arguments as the `Probability` whose logarithm it is."""


@dataclass(frozen=True, kw_only=True)
class ChainedDot(Reduction):
    """A dot of a computed tile with `values`, whose axes `along` take the place of those summed.

    A second argument is a bound on the tile, by which it is scaled into the range of f16.
    """

    values: Load
    along: Axes
    is_wide: bool = False
    """Whether the tile must keep the accuracy and the range of TF32."""
    wide_parts: int = 2
    """How many parts in bf16 a wide tile is split into. Three have the accuracy of f32."""

    def tile_parts(self, operand_type: DType) -> int:
        """How many parts the tile is rounded to. In f16, one has the accuracy of TF32."""
        is_split = self.is_wide and operand_type == dtypes.BF16
        return self.wide_parts if is_split else 1


type Instruction = Load | Dot | Iota | Constant | Operation


def is_evaluable(instruction: Instruction) -> bool:
    """Whether it can be handed back to XLA."""
    if isinstance(instruction, Pointwise):
        is_built_in = instruction.op in ("convert", "compare", "finite_abs", "as_written")
        return is_built_in or ALL_OPS[instruction.op].lax is not None
    return not isinstance(instruction, Operation) or isinstance(instruction, Sum | Max)
