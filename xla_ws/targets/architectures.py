"""The generations of NVIDIA's GPUs since Ampere, each a row with its MMA instructions."""

from dataclasses import dataclass

from xla_ws.dtypes import FP8, DType
from xla_ws.targets.mma import MMA_SYNC, MMA_SYNC_IN_FP8, WGMMA, MmaAtom, find_atom

REGISTERS_PER_SM = 65536
MAX_REGISTERS_PER_THREAD = 255


@dataclass(frozen=True)
class Architecture:
    """What all the cards of one compute capability share."""

    capability: int
    """That for which a kernel's machine code is assembled, as in `sm_90`."""
    ptx: int
    """That for which its PTX is written. Portable PTX serves every later card too."""
    mmas: tuple[MmaAtom, ...]
    is_portable: bool = True
    """Whether its kernels use `mma.sync` and `cp.async`, and not Hopper's `wgmma` and TMA."""
    missing_types: tuple[DType, ...] = ()
    """Those that no instruction of it converts or multiplies."""
    f32_fmas: int = 128
    """The multiplications in full f32 that an SM does in a cycle, without its tensor cores."""

    @property
    def name(self) -> str:
        """As ptxas has it. The `a` admits the instructions that only this capability has."""
        return f"sm_{self.capability}{'' if self.is_portable else 'a'}"

    def mma(self, operand_type: DType, rhs_type: DType | None = None) -> MmaAtom | None:
        return find_atom(self.mmas, operand_type, rhs_type)

    def runs(self, other: "Architecture") -> bool:
        """Whether the PTX that is written for `other` can be assembled for this one."""
        return other.ptx <= self.capability if other.is_portable else other == self


def _with_fp8(capability: int) -> Architecture:
    return Architecture(capability, 89, MMA_SYNC + MMA_SYNC_IN_FP8)


HOPPER = Architecture(90, 90, WGMMA, is_portable=False)
ARCHITECTURES = {
    x.capability: x
    for x in (
        Architecture(80, 80, MMA_SYNC, missing_types=FP8, f32_fmas=64),
        Architecture(86, 80, MMA_SYNC, missing_types=FP8),
        _with_fp8(89),
        HOPPER,
        *map(_with_fp8, (100, 101, 103, 120, 121)),
    )
}
