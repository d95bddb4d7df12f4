"""The last stage of either operand's prologue, which gives the MMA's 16 bits."""

from xla_ws.dtypes import F32, DType
from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Var
from xla_ws.emitters.parts import pointwise, split_operands
from xla_ws.emitters.parts.prologue import PrologueEvaluator
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec


def is_decoded(operand: Load, spec: SkinnySpec) -> bool:
    """Whether the threads must work on an operand before an MMA can read it."""
    return operand.is_computed or operand.source.dtype != spec.operand_type


def narrowed(operand: Load, evaluator: PrologueEvaluator, dtype: DType) -> tuple[Block, list[Var]]:
    """The statements that give each part of a tile. Past the end of the sum it is zero."""
    result = evaluator.result_for(dtype if operand.parts == 1 else F32)
    in_bounds = evaluator.tile.columns.in_bounds if operand.is_computed else None
    value = evaluator.whole(result, in_bounds)
    if operand.parts > 1 and operand.is_computed:
        value = pointwise.rounded(value, operand.dtype)
    whole = Var(f"{evaluator.prefix}value")
    parts = split_operands.part_variables(f"{evaluator.prefix}narrow", operand.parts)
    narrowing = split_operands.narrow(parts, whole, dtype)
    return (*evaluator.statements, Let(whole, value), *narrowing), parts
