"""What a launch asks of the GPU."""

from dataclasses import dataclass

from xla_ws.emitters import registers
from xla_ws.emitters.kernel import Kernel
from xla_ws.targets.mma import WARPGROUP, WARPGROUP_THREADS
from xla_ws.utils.integers import ceil_div


@dataclass(frozen=True)
class LaunchConfig:
    grid: int
    threads: int
    shared_memory: int
    registers: int
    """What each thread starts with, before the partitions trade."""

    @classmethod
    def of(cls, kernel: Kernel) -> "LaunchConfig":
        """Computed without compiling. For the shared memory, see `shared_memory.bytes_needed`."""
        # Registers are traded a warpgroup at a time, so a lone producer warp brings three more.
        warpgroups = sum(p.copies * ceil_div(p.warps, WARPGROUP) for p in kernel.partitions)
        share = (
            registers.without_trading if kernel.architecture.is_portable else registers.at_launch
        )
        return cls(
            grid=kernel.program.grid,
            threads=warpgroups * WARPGROUP_THREADS,
            shared_memory=kernel.shared_memory,
            registers=share(warpgroups * kernel.program.ctas_per_sm),
        )
