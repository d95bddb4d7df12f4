"""What a launch asks of the GPU."""

from dataclasses import dataclass

from xla_ws.emitters.kernel import Kernel
from xla_ws.emitters.parameters import REGISTERS_PER_LANE, WARPGROUP
from xla_ws.utils.integers import ceil_div

WARP = 32


@dataclass(frozen=True)
class LaunchConfig:
    grid: int
    threads: int
    shared_memory: int
    registers: int
    """What each thread starts with, before the partitions trade."""

    @classmethod
    def of(cls, kernel: Kernel) -> "LaunchConfig":
        """Computed without compiling. The shared memory is an upper bound."""
        # Registers are traded a warpgroup at a time, so a lone producer warp brings three more.
        groups = sum(p.copies * ceil_div(p.warps, WARPGROUP) for p in kernel.partitions)
        registers = min(REGISTERS_PER_LANE // groups, 255) // 8 * 8
        return cls(kernel.program.grid, groups * WARPGROUP * WARP, kernel.shared_memory, registers)
