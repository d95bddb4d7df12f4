"""A CTA of the portable lowering: one partition, whose warps meet at `gl.barrier()`.

Any warp may be the one to read what another has written. So an access to shared memory counts as
over only at the first barrier after it, and a copy at the first barrier after its wait.
"""

import collections
from collections.abc import Callable, Sequence

from xla_ws.simulator import tensor_cores
from xla_ws.simulator.faults import SimulationError
from xla_ws.simulator.machine import Coroutine, Machine
from xla_ws.simulator.registers import Tensor, values
from xla_ws.simulator.shared_memory import Access, View


class PortableMachine(Machine):
    """Copies land only when they are waited for."""

    def run(self, cta: int, kernel: Coroutine) -> None:
        self._groups: collections.deque[list[tuple[Access, Callable[[], None]]]]
        self._groups = collections.deque()
        super().run(cta, kernel)
        if any(self._groups):
            raise SimulationError(f"CTA {cta} ends with a copy in flight")

    def barrier(self) -> None:
        self._current.clock[self._current] += 1

    def commit_group(self) -> None:
        self._groups.append(self._current.gathers)
        self._current.gathers = []

    def wait_group(self, pending: int) -> None:
        while len(self._groups) > pending:
            for access, land in self._groups.popleft():
                land()
                access.owner = self._current
                self._finish([access])

    def write(self, view: View, value: Tensor) -> None:
        """A thread that writes the same window again writes its own elements."""
        own = [x for x in view.slot.accesses if x.is_write and not x.is_async and x.box == view.box]
        view.slot.accesses = [x for x in view.slot.accesses if x not in own]
        super().write(view, value)

    def warp_mma(self, a: Tensor, b: Tensor, addend: Tensor) -> Tensor:
        return Tensor(tensor_cores.multiplied(values(a), values(b), values(addend), adds=True))

    def _finish(self, accesses: Sequence[Access]) -> None:
        for access in accesses:
            access.finished, access.fenced = self._current.clock[self._current] + 1, True
