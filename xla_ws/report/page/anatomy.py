"""A kernel's partitions, lines and pipelines, with their colours and links on the page."""

from collections.abc import Iterator

from xla_ws.emitters.hopper.pipelines import find_pipelines
from xla_ws.emitters.ir.program import Statement, find
from xla_ws.emitters.ir.synchronized import Barrier, Partition
from xla_ws.emitters.ir.terms import Buffer
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.passes.printer import listing
from xla_ws.emitters.passes.roles import assign_roles
from xla_ws.report.page.markup import hue


class Anatomy:
    """What the views of one kernel share: its code, its barriers and its shared memory."""

    def __init__(self, name: str, bound: BoundKernel) -> None:
        self.name, self.kernel = name, bound.kernel
        self.partitions = bound.kernel.partitions[::-1]
        """The producer comes first."""
        self.lines = {p.name: list(listing(p)) for p in self.partitions}
        bodies = tuple(p.body for p in self.partitions)
        buffers, barriers = find(Buffer, bodies), find(Barrier, bodies)
        body = bound.kernel.program.body
        self.pipelines = find_pipelines(assign_roles(body), bound.parameters) if barriers else []
        """A portable kernel has none, since all of its warps both copy and compute."""

        self._groups: dict[str, int] = {}
        for n, pipeline in enumerate(self.pipelines):
            parts = pipeline.full.name, pipeline.empty.name, *(x.name for x in pipeline.buffers)
            self._groups |= dict.fromkeys(parts, n)
        for name in (*(x.name for x in buffers), *(x.name for x in barriers)):
            self._groups.setdefault(name, len(set(self._groups.values())))
        self.buffers = sorted(buffers, key=self.group)
        self.barriers = sorted(barriers, key=self.group)

    def group(self, memory: Buffer | Barrier) -> int:
        """The buffers and barriers of a pipeline share a number. Any other has its own."""
        return self._groups[memory.name]

    def style(self, memory: Buffer | Barrier) -> str:
        return hue(self.group(memory))

    def guarded(self, barrier: Barrier) -> list[Buffer]:
        return [x for x in self.buffers if self.group(x) == self.group(barrier)]

    def statements(self, partition: Partition) -> Iterator[tuple[int, Statement]]:
        """A partition's statements, each with the number of its line."""
        numbered = enumerate(self.lines[partition.name], 1)
        return ((n, statement) for n, (_, statement) in numbered if statement)

    def anchor(self, partition: str, line: int) -> str:
        return f"{self.name}-{partition}-{line}"
