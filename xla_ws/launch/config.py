"""What a launch asks of the GPU."""

from dataclasses import dataclass

from xla_ws.emitters.kernel import Kernel
from xla_ws.emitters.parameters import WARPGROUP

WARP = 32


@dataclass(frozen=True)
class LaunchConfig:
    grid: int
    threads: int
    shared_memory: int

    @classmethod
    def of(cls, kernel: Kernel) -> "LaunchConfig":
        """Computed without compiling. The shared memory is an upper bound."""
        warps = sum(partition.warps * partition.copies for partition in kernel.partitions)
        # Registers are reallocated a warpgroup at a time, so a lone producer warp brings three more.
        warps += -warps % WARPGROUP
        return cls(kernel.program.grid, warps * WARP, kernel.shared_memory)
