"""The MMA instruction that the emitters use."""

from xla_ws.dtypes import DType
from xla_ws.errors import BuildError
from xla_ws.targets.cards import HOPPER
from xla_ws.targets.mma import MmaAtom


def atom_for(operand_type: DType, rhs_type: DType | None = None) -> MmaAtom:
    atom = HOPPER.mma(operand_type, rhs_type)
    if atom is None:
        raise BuildError(f"Hopper has no MMA for operands in {operand_type}")
    return atom
