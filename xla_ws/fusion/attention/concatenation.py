"""Finds the gradient of a packed QKV projection, which the program concatenates from dQ, dK and dV.

A kernel can store dK and dV where the concatenation has them. XLA then only converts dQ into it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xla_ws.fusion.analysis.region import must_be_stored
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Axis, Index, Inexpressible, Space, row_major
from xla_ws.fusion.softmax.live_outs import LiveOut
from xla_ws.fusion.spec import ArrayType


@dataclass(frozen=True)
class Concatenation:
    """An array that joins some of a kernel's outputs. It is transposed if the program does so."""

    array: ArrayType
    dimension: int
    """Along which the parts were joined, before any transpose."""
    permutation: tuple[int, ...]
    outputs: tuple[int, ...]
    """The number of the output that each part is."""
    indices: tuple[Index, ...]
    """Where the array has each part's elements, with `part_axis` in place of its offset."""

    @property
    def part_axis(self) -> Axis:
        return _part_axis(len(self.outputs))


def find(live_outs: Mapping[int, LiveOut]) -> Concatenation | None:
    """There is one if a kernel stores each of its parts once, and XLA would write it to memory."""
    numbers = {y.node: n for n, y in live_outs.items() if len(y.node.users) == 1}
    users = (node.users[0] for node in numbers)
    join = next((x for x in users if x.op == "concatenate"), None)
    if join is None or len(numbers.keys() & join.operands) < len(join.operands):
        return None
    array, permutation = join, tuple(range(len(join.shape)))
    if [user.op for user in join.users] == ["transpose"]:
        array = join.users[0]
        permutation = tuple(array.attributes["permutation"])
    if not must_be_stored(array, ()):
        return None

    def placed(index: Index) -> Index:
        first, second = (indexing.after(array, indexing.joined(join, index, n)) for n in range(2))
        stride = second.offset - first.offset
        return first + row_major((_part_axis(len(join.operands)),)) * stride

    outputs = tuple(numbers[node] for node in join.operands)
    try:
        # The kernel's axes are settled, so this space has none to cut.
        indices = Space().refined_for(lambda: tuple(placed(live_outs[n].index) for n in outputs))
    except Inexpressible:
        return None
    dimension = join.attributes["dimension"]
    return Concatenation(
        ArrayType(array.shape, array.dtype), dimension, permutation, outputs, indices
    )


def _part_axis(count: int) -> Axis:
    return Axis("part", 1, count)
