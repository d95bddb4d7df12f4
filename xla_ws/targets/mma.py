"""The tensor cores' MMA instructions. An instruction is a row, and an architecture lists rows."""

from collections.abc import Iterable
from dataclasses import dataclass

from xla_ws.dtypes import BF16, E4M3, E5M2, F16, F32, I8, I32, DType
from xla_ws.errors import BuildError

WARP = 32
"""Threads in a warp."""
WARPGROUP = 4
"""Warps that issue one MMA together."""
WARPGROUP_THREADS = WARPGROUP * WARP

MMA_ROWS = 64
"""Rows of a warpgroup's MMA, whatever its operands' type."""
MMA_MAX_COLUMNS = 256


@dataclass(frozen=True)
class MmaAtom:
    """One instruction, which adds `[rows, depth] @ [depth, columns]` to an accumulator."""

    operand_type: DType
    rows: int
    max_columns: int
    depth: int
    needs_k_major: bool
    """Whether an operand in shared memory must be contiguous along the contracted dimension."""
    sass: str = ""
    """If it is asynchronous, its name in a disassembly, with `{shape}` for one as `64x128x16`."""
    rhs_type: DType | None = None
    """That of the right operand, if it is not the left one's."""
    accumulator_type: DType = F32

    @property
    def operand_types(self) -> tuple[DType, DType]:
        return self.operand_type, self.operand_type if self.rhs_type is None else self.rhs_type


WGMMA = (
    MmaAtom(BF16, MMA_ROWS, MMA_MAX_COLUMNS, 16, False, "HGMMA.{shape}.F32.BF16"),
    MmaAtom(F16, MMA_ROWS, MMA_MAX_COLUMNS, 16, False, "HGMMA.{shape}.F32"),
    MmaAtom(F32, MMA_ROWS, MMA_MAX_COLUMNS, 8, True, "HGMMA.{shape}.F32.TF32"),
    MmaAtom(E4M3, MMA_ROWS, MMA_MAX_COLUMNS, 32, True, "QGMMA.{shape}.F32.E4M3.E4M3"),
    MmaAtom(E4M3, MMA_ROWS, MMA_MAX_COLUMNS, 32, True, "QGMMA.{shape}.F32.E4M3.E5M2", E5M2),
    MmaAtom(E5M2, MMA_ROWS, MMA_MAX_COLUMNS, 32, True, "QGMMA.{shape}.F32.E5M2.E4M3", E4M3),
    MmaAtom(E5M2, MMA_ROWS, MMA_MAX_COLUMNS, 32, True, "QGMMA.{shape}.F32.E5M2.E5M2"),
    MmaAtom(I8, MMA_ROWS, MMA_MAX_COLUMNS, 32, True, "IGMMA.{shape}.S8.S8", accumulator_type=I32),
)
"""Hopper's dense warpgroup MMAs. No emitter uses TF32, but the hazard check can follow it."""

MMA_SYNC = (
    MmaAtom(BF16, 16, 8, 16, False),
    MmaAtom(F16, 16, 8, 16, False),
    MmaAtom(I8, 16, 8, 32, True, accumulator_type=I32),
)
"""The MMAs of one warp, on operands in registers."""
MMA_SYNC_IN_FP8 = (
    MmaAtom(E4M3, 16, 8, 32, True),
    MmaAtom(E4M3, 16, 8, 32, True, rhs_type=E5M2),
    MmaAtom(E5M2, 16, 8, 32, True, rhs_type=E4M3),
    MmaAtom(E5M2, 16, 8, 32, True),
)


def find_atom(
    atoms: Iterable[MmaAtom], operand_type: DType, rhs_type: DType | None = None
) -> MmaAtom | None:
    types = operand_type, operand_type if rhs_type is None else rhs_type
    return next((atom for atom in atoms if atom.operand_types == types), None)


def atom_for(operand_type: DType, rhs_type: DType | None = None) -> MmaAtom:
    """The MMA of a tile program. It is a warpgroup's, which any card can make of its warps'."""
    atom = find_atom(WGMMA, operand_type, rhs_type)
    if atom is None:
        raise BuildError(f"no MMA takes operands in {operand_type}")
    return atom
