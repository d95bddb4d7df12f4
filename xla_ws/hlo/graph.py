"""The dataflow graph of one block, in the few kinds of node that fusion tells apart."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xla_ws.dtypes import F64, DType
from xla_ws.hlo.locations import Source
from xla_ws.hlo.sharding.mesh import Mesh, Sharding
from xla_ws.pointwise import OPS

VIEWS = frozenset({"reshape", "transpose", "slice", "broadcast"})
JOINS = frozenset({"concatenate", "pad"})
TRANSFERS = frozenset({"reshard", "all_reduce"})


@dataclass(frozen=True)
class DotAttributes:
    """The attributes of a dot. Each pair holds the left operand's dimensions, then the right's."""

    batch: tuple[tuple[int, ...], tuple[int, ...]]
    contracted: tuple[tuple[int, ...], tuple[int, ...]]
    precise: bool
    """The program asks for more than the default precision."""
    rounds_to: DType | None
    """The program asks for one pass with the operands rounded to this type."""
    pinned_by: str | None
    """The name of a frontend attribute of the dot that a fusion would break."""


@dataclass(eq=False, slots=True)
class Node:
    """One value. `op` is one of:

    - a row of `pointwise.OPS`;
    - a view: `reshape`, `transpose` (`permutation`), `slice` (`starts`, `strides`) or `broadcast`
      (`dimensions`);
    - a join of equal parts along a `dimension`: `concatenate`, or `pad`, whose first operand is
      the part at `start` and whose second fills the others;
    - `reduce` (`fold`, `dimensions`), a sum or a maximum whose second operand is its start;
    - `dot` (`dot`), `iota` (`dimension`) or `constant` (`value`, the same in every element).
      A dot may have an `obstacle`, the reason why its sharding leaves it to XLA;
    - a transfer between devices: `reshard`, or the `all_reduce` of a `dot` or a `reduce`;
    - `input` for a value from outside the block, and `result` for one of an operation's several;
    - any other operation's full name, such as `stablehlo.sort`. Its operands include the values
      that its regions capture. A dense constant may have `elements`, a function for its bytes.
    """

    op: str
    operands: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: DType
    """`object` for all that no kernel handles: tokens, tuples, dynamic shapes, other numbers."""
    attributes: Mapping[str, Any]
    position: int
    locate: Callable[[], Source]
    has_effect: bool = False
    users: list["Node"] = field(default_factory=list)
    sharding: Sharding | None = None
    """Of the array whose shard this is. None if it is no shard, or if only kernels read it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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
    def reduces_nothing(self) -> bool:
        """Whether it is a reduction over dimensions of size one."""
        return self.op == "reduce" and self.size == self.operands[0].size

    @property
    def is_known(self) -> bool:
        others = "dot", "reduce", "iota", "constant"
        return self.is_pointwise or self.is_view or self.op in JOINS or self.op in others

    def sibling(self, shape: tuple[int, ...], dtype: DType) -> "Node":
        """A new value from the same place, which one fusion leaves for another."""
        return Node("result", (), shape, dtype, {}, self.position, self.locate)

    def __repr__(self) -> str:
        return f"%{self.position} = {self.op} {self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]
    """In program order."""
    off_limits: str | None = None
    """Why nothing in this block may be rewritten."""
    mesh: Mesh | None = None
    """If the module is partitioned. Shapes are then those on one device."""

    @functools.cached_property
    def has_f64(self) -> bool:
        return any(node.dtype == F64 for node in self.nodes)

    def contract(self, calls: Sequence[tuple[Sequence[Node], Sequence[Node]]]) -> None:
        """Makes opaque calls of these inputs and outputs, and unlinks what only they needed."""
        for inputs, (first, *_) in calls:
            call = Node(
                "func.call", tuple(inputs), (), first.dtype, {}, first.position, first.locate
            )
            for node in inputs:
                node.users.append(call)
        orphans = [node for _, outputs in calls for node in outputs]
        results = set(orphans)
        while orphans:
            node = orphans.pop()
            for operand in dict.fromkeys(node.operands):
                operand.users.remove(node)
                if not operand.users and operand.is_known and operand not in results:
                    orphans.append(operand)
            node.op = "result"
