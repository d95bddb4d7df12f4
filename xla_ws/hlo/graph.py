"""The dataflow graph of one block, in the few kinds of node that fusion tells apart.

Once a block has been read, its graph does not change. The planner works on a copy.
"""

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xla_ws.dtypes import EIGHT_BITS, F64, DType
from xla_ws.errors import Reason
from xla_ws.hlo.locations import Source
from xla_ws.hlo.sharding.mesh import Mesh, Sharding
from xla_ws.pointwise import OPS

VIEWS = frozenset({"reshape", "transpose", "slice", "broadcast"})
JOINS = frozenset({"concatenate", "pad"})
TRANSFERS = frozenset({"reshard", "all_reduce"})
RAGGED_DOT = "ragged dot"
CONVOLUTION = "convolution"
DOTS = frozenset({"dot", RAGGED_DOT, CONVOLUTION})
_KNOWN = frozenset({*OPS, *VIEWS, *JOINS, *DOTS, "reduce", "iota", "constant", "widen"})
LONGEST_ROW = 2**14
"""A longer row would not fit in the registers of a CTA."""


def is_along_short_rows(shape: Sequence[int], dimensions: Sequence[int]) -> bool:
    """Whether a reduction is like that of LayerNorm, and unlike that of BatchNorm or GroupNorm."""
    terms = math.prod(shape[d] for d in dimensions)
    first = min((d for d in dimensions if shape[d] > 1), default=len(shape))
    return terms == math.prod(shape[first:]) <= LONGEST_ROW


class Precision(enum.IntEnum):
    """What a dot asks of its f32 operands. Each is more than the one before."""

    DEFAULT = enum.auto()
    """XLA rounds them to TF32."""
    TF32 = enum.auto()
    """The same, but asked for by name, so that `narrow_float32` does not apply."""
    F32 = enum.auto()
    """The highest precision, or an algorithm of several passes."""
    OTHER = enum.auto()
    """An algorithm in a type that kernels lack, such as f64 or fp8."""


@dataclass(frozen=True)
class Ragged:
    """A dimension of a dot's left operand, which is cut into groups at run time."""

    dimension: int
    group_dimension: int | None
    """The right operand has a matrix for each group along this. With None, the ragged dimension is
    contracted, and the result has a matrix for each group along its first."""


@dataclass(frozen=True)
class Spatial:
    """A dimension along which a convolution's kernel slides.

    The result's position `o` and the kernel's tap `t` meet the input's element `i` where
    `i * input_dilation == o * stride + t * kernel_dilation - padding`.
    """

    input: int
    kernel: int
    result: int
    stride: int
    padding: int
    input_dilation: int
    kernel_dilation: int
    is_reversed: bool
    """Whether the taps count from the kernel's end."""


@dataclass(frozen=True)
class Convolution:
    """Each pair holds a dimension of one operand, and then the result's that runs along it."""

    batch: tuple[int, int]
    features: tuple[int, int]
    channels: tuple[int, int]
    """The input's and the kernel's dimension that are summed."""
    spatial: tuple[Spatial, ...]
    groups: int
    is_dynamic: bool
    """Whether its padding arrives at run time."""

    @property
    def stored_channels(self) -> int:
        """The input's dimension of channels in memory. In a kernel's gradient that is its batch."""
        return max(self.batch[0], self.channels[0])


@dataclass(frozen=True)
class DotAttributes:
    """The attributes of a dot. Each pair holds the left operand's dimensions, then the right's."""

    batch: tuple[tuple[int, ...], tuple[int, ...]]
    contracted: tuple[tuple[int, ...], tuple[int, ...]]
    precision: Precision
    rounds_to: DType | None
    """The program asks for one pass with the operands rounded to this type."""
    pinned_by: str | None
    """The name of a frontend attribute of the dot that a fusion would break."""
    ragged: Ragged | None = None
    partial_bytes: int = 0
    """As the program writes it, the dot gives a partial sum for each block, of this size in all."""
    convolution: Convolution | None = None


@dataclass(frozen=True)
class Start:
    """An element of an operand, which says where a part lies along one dimension of a whole."""

    operand: int
    offset: int
    strides: tuple[int, ...]
    """Its position in the operand is `offset` plus these times the coordinates in the part."""
    last: int
    """The greatest start that is in range."""


@dataclass(frozen=True)
class Indexing:
    """Where a part of an array lies, along each dimension of the whole. See `idioms/indexed.py`."""

    along: tuple[int | None, ...]
    """The dimension of the part that runs along it, if there is one."""
    starts: tuple[Start | int, ...]
    skips: bool = False
    """Whether a part that is out of range is left out. Otherwise its start is clamped."""


@dataclass(eq=False, slots=True)
class Node:
    """One value. `op` is one of:

    - a row of `pointwise.OPS`, among them `to_fp8` for a conversion to fp8;
    - `widen`, a conversion from one of `dtypes.STORAGE_ONLY`;
    - a view: `reshape`, `transpose` (`permutation`), `slice` (`starts`, `strides`) or `broadcast`
      (`dimensions`);
    - a join of equal parts along a `dimension`: `concatenate`, or `pad`, whose first operand is
      the part at `start` and whose second fills the others;
    - `reduce` (`reducer`, `dimensions`), a sum or a maximum whose second operand is its start;
    - `argmax` (`dimensions`), the position of the first greatest element of its first operand;
    - `dot` (`dot`), `iota` (`dimension`) or `constant` (`value`, the same in every element).
      A dot may have an `obstacle`, the reason why its sharding leaves it to XLA, and the
      names of its `types`, if no kernel handles one of them;
    - `ragged dot`, which is like a `dot`, and has the sizes of its groups as a third operand;
    - `convolution`, which is like a `dot` of its input's patches with its kernel;
    - a transfer between devices: `reshard`, or the `all_reduce` of a `dot` or a `reduce`;
    - `input` for a value from outside the block, and `result` for one of an operation's several;
    - any other operation's full name, such as `stablehlo.sort`. Its operands include the values
      that its regions capture. A dense constant may have `elements`, a function for its bytes,
      and a gather of whole rows has `takes_rows`. One that `reads` or `writes` a part of its first
      operand has an `Indexing` under that name. A reversal has the dimensions that it `reverses`.
    """

    op: str
    operands: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: DType
    """`object` for all that no kernel handles: tokens, tuples, dynamic shapes, other numbers."""
    attributes: Mapping[str, Any]
    position: int
    """It grows in program order."""
    locate: Callable[[], Source]
    """Finds the line of the user's program that it comes from."""
    has_effect: bool = False
    users: list["Node"] = field(default_factory=list)
    sharding: Sharding | None = None
    """That of the whole array. It is None if this is no shard, or if only kernels read it."""
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_pointwise(self) -> bool:
        return self.op in OPS

    @property
    def is_view(self) -> bool:
        return self.op in VIEWS

    @property
    def is_dot(self) -> bool:
        """Whether it is a dense one, a ragged one or a convolution."""
        return self.op in DOTS

    @property
    def factors(self) -> tuple["Node", ...]:
        """The two operands that a dot multiplies."""
        return self.operands[:2]

    @property
    def contracted_shape(self) -> list[int]:
        """The sizes of the dimensions that a dot sums."""
        return [self.operands[0].shape[d] for d in self.attributes["dot"].contracted[0]]

    @property
    def contracted_size(self) -> int:
        return math.prod(self.contracted_shape)

    @property
    def number(self) -> float | None:
        """The value of every element, if it is a constant or a view of one."""
        if self.is_view:
            return self.operands[0].number
        return self.attributes["value"] if self.op == "constant" else None

    @property
    def reduces_nothing(self) -> bool:
        """Whether it is a reduction over dimensions of size one."""
        return self.op == "reduce" and self.size == self.operands[0].size

    @property
    def is_known(self) -> bool:
        """Whether a kernel could compute it."""
        return self.op in _KNOWN

    def sibling(self, shape: tuple[int, ...], dtype: DType) -> "Node":
        """A new value from the same place, which one fusion leaves for another."""
        return Node("result", (), shape, dtype, {}, self.position, self.locate)

    def __repr__(self) -> str:
        return f"%{self.position} = {self.op} {self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]
    """In program order."""
    off_limits: Reason | None = None
    """Why nothing in this block may be rewritten."""
    mesh: Mesh | None = None
    """The mesh of a partitioned module. Shapes are then those on one device."""

    @functools.cached_property
    def has_f64(self) -> bool:
        return any(node.dtype == F64 for node in self.nodes)

    @functools.cached_property
    def quantizes(self) -> bool:
        return any(node.is_pointwise and node.dtype in EIGHT_BITS for node in self.nodes)

    def copy(self) -> "Graph":
        """A graph of new nodes, which can be rewired without harm to these."""
        twins = {
            x: Node(x.op, (), x.shape, x.dtype, x.attributes, x.position, x.locate, x.has_effect)
            for x in self.nodes
        }
        for node, twin in twins.items():
            twin.operands = tuple(map(twins.__getitem__, node.operands))
            twin.users = list(map(twins.__getitem__, node.users))
            twin.sharding = node.sharding
        return Graph(list(twins.values()), self.off_limits, self.mesh)
