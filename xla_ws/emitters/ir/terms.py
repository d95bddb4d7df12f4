"""The values of a tile program: scalars, register tiles, and views of shared and global memory."""

import dataclasses
import math
from dataclasses import dataclass

from xla_ws.dtypes import F32, DType

type Value = Term | int

ROW_THREADS = 16
"""The threads that usually share a row of a `Fragment` with a `vector`."""


class Term:
    """Arithmetic on terms builds terms. Scalars are never negative, so `//` and `%` are C's too."""

    def __add__(self, other: Value) -> Value:
        return self if other == 0 else Call("{0} + {1}", (self, other))

    def __radd__(self, other: int) -> Value:
        return self + other

    def __sub__(self, other: Value) -> Value:
        return self if other == 0 else Call("{0} - {1}", (self, other))

    def __mul__(self, other: Value) -> Value:
        if other == 0:
            return 0
        return self if other == 1 else Call("{0} * {1}", (self, other))

    def __floordiv__(self, other: Value) -> Value:
        return self if other == 1 else Call("{0} // {1}", (self, other))

    def __mod__(self, other: Value) -> Value:
        return 0 if other == 1 else Call("{0} % {1}", (self, other))

    def __rmul__(self, other: int) -> Value:
        return self * other

    def __rsub__(self, other: int) -> Value:
        return Call("{0} - {1}", (other, self))

    def __rfloordiv__(self, other: int) -> Value:
        return 0 if other == 0 else Call("{0} // {1}", (other, self))

    def __rmod__(self, other: int) -> Value:
        return 0 if other == 0 else Call("{0} % {1}", (other, self))


@dataclass(frozen=True)
class Var(Term):
    name: str


@dataclass(frozen=True)
class Call(Term):
    """A pure Gluon expression. `{0}`, `{1}`, ... stand for the arguments."""

    template: str
    args: tuple[Value, ...] = ()


def call(template: str, *args: Value) -> Call:
    return Call(template, args)


def all_of(*conditions: Value | None) -> Value | None:
    """The conjunction of the conditions that are not None, or None if there is none."""
    present = tuple(c for c in conditions if c is not None)
    if len(present) < 2:
        return next(iter(present), None)
    template = " & ".join(f"{{{i}}}" for i in range(len(present)))
    return Call(template, present)


@dataclass(frozen=True)
class Fragment(Term):
    """A tile's layout in registers. By default it is that of an MMA's result."""

    rows: int
    columns: int
    vector: int = 0
    """If it is set, each thread has this many adjacent columns, and `row_threads` share a row."""
    repeats: int = 1
    """Each column stands for this many adjacent ones of a wider tile, and lies where those do."""
    row_threads: int = ROW_THREADS
    depth: int = 16
    """That of the MMA instruction whose result it is. It moves no value to another thread."""
    mma_version: int = 3
    """Triton's number for that instruction: 3 for `wgmma`, and 2 for `mma.sync`."""

    @classmethod
    def by_rows(cls, rows: int, columns: int, longest: int = 8) -> "Fragment":
        """For a tile that no MMA has made, and that threads load or store in vectors."""
        return cls(rows, columns, vector=min(max(columns // ROW_THREADS, 1), longest))

    def thinned(self, repeats: int) -> "Fragment":
        return dataclasses.replace(self, columns=self.columns // repeats, repeats=repeats)

    @property
    def whole(self) -> "Fragment":
        """The inverse of `thinned`."""
        return dataclasses.replace(self, columns=self.columns * self.repeats, repeats=1)


@dataclass(frozen=True)
class Zeros(Term):
    fragment: Fragment
    dtype: DType = F32


@dataclass(frozen=True)
class Arange(Term):
    """The numbers of a tile's rows (axis 0) or columns (axis 1), shaped to broadcast against it."""

    fragment: Fragment
    axis: int


@dataclass(frozen=True)
class Pointer(Term):
    """A kernel argument that threads load from or store to."""

    name: str
    dtype: DType
    is_workspace: bool = False
    """Whether it is an output that only the kernel reads, and so need not fill."""


@dataclass(frozen=True)
class Tensor(Term):
    """A kernel argument that is copied in boxes of its last two dimensions, as TMA does it."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_ragged: bool = False
    """Whether each box says where its rows end, in a first coordinate before the others."""
    has_gaps: bool = False
    """Whether it is an output of which the kernel leaves some for XLA to fill in."""
    box: tuple[int, ...] = ()
    """If it is set, a tile's rows are a box of this shape in all the dimensions but the last."""


@dataclass(frozen=True)
class Rows(Term):
    """Some rows of a matrix in global memory, which threads copy, where TMA cannot."""

    pointer: Pointer
    offsets: Value
    """Where each row starts, in vectors. One that is negative reads as zeros."""
    width: int
    vector: int
    """How many elements a thread copies at a time. It divides the width."""
    lanes: int
    """How many threads share a row."""


@dataclass(frozen=True)
class Buffer:
    """A tile in shared memory. A pass makes it a ring of several slots."""

    name: str
    dtype: DType
    shape: tuple[int, int]
    slots: int = 1
    fill: float | None = None
    """The value of every element, for a buffer that nothing writes."""
    feeds_mmas: bool = False
    """Whether it does so even if none reads it, because threads make their operand of it."""
    is_resident: bool = False
    """Whether the consumer fills all its slots and keeps them, behind barriers of its own."""
    has_whole_rows: bool = False
    """Whether no window cuts its rows, so that they can be swizzled over more than 64 elements."""

    @property
    def has_a_pipeline(self) -> bool:
        return self.fill is None and not self.is_resident

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def whole(self) -> "Window":
        return Window(self, self.dtype, (0, 0), self.shape)


@dataclass(frozen=True)
class Window(Term):
    """A rectangle of a buffer's slot. `start` and `shape` are as stored, before any transpose."""

    buffer: Buffer
    dtype: DType
    start: tuple[Value, Value]
    shape: tuple[int, int]
    transposed: bool = False
    slot: Value = 0
    overlaid: bool = False
    """Whether it takes over the slot's first bytes, with a type and a shape of its own."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def rows(self) -> int:
        return self.shape[1] if self.transposed else self.shape[0]

    @property
    def T(self) -> "Window":
        return dataclasses.replace(self, transposed=not self.transposed)

    def part(self, axis: int, number: Value, count: int) -> "Window":
        """One of `count` equal parts along an axis of the window as it is seen."""
        if self.transposed:
            axis = 1 - axis
        start, shape = list(self.start), list(self.shape)
        shape[axis] //= count
        start[axis] += number * shape[axis]
        return dataclasses.replace(self, start=(start[0], start[1]), shape=(shape[0], shape[1]))


@dataclass(frozen=True)
class Read(Term):
    """A window's values in registers. A window of one row broadcasts over the fragment's."""

    window: Window
    fragment: Fragment
