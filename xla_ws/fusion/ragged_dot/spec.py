"""What the kernel of a ragged dot must compute."""

from dataclasses import dataclass
from typing import ClassVar

from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Groups
from xla_ws.fusion.matmul.spec import MatmulSpec


@dataclass(frozen=True)
class RaggedDotSpec(MatmulSpec):
    """A matmul whose rows, or else whose sums, are cut into groups at run time.

    Rows past the last group have a product of zero, and so has an empty group's sum.
    """

    kind: ClassVar[str] = "ragged_dot"

    @property
    def groups(self) -> Groups:
        groups = super().groups
        assert groups
        return groups

    @property
    def bytes(self) -> int:
        """The weights of a group with no rows are not read, and a gathered array is read once."""
        loads, spared = self.expression.loads, 0.0
        if not self.groups.are_contracted:
            unused = (1 - 1 / extent(self.groups.axes)) ** extent(self.groups.ragged)
            spared = unused * sum(x.bytes for x in {dot.rhs for dot in self.dots})
        for load in loads:
            if load.gather:
                spared += load.bytes * max(1 - load.gather.rows / extent(self.groups.ragged), 0)
        return super().bytes - int(spared)

    @property
    def sizes(self) -> dict[str, int]:
        """The ragged one of `m` and `k` is that of all groups together."""
        batch = extent(axis for axis in self.batch if axis not in self.groups.axes)
        return {**super().sizes, "batch": batch, "groups": extent(self.groups.axes)}
