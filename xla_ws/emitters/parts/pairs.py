"""Prologues that stay in 16 bits, so that each instruction decodes two weights.

That serves integers which the program casts to the dot's type, and then shifts and scales in it.
Each operation rounds, as the program writes.
"""

from xla_ws.dtypes import I8, U8, DType, gluon_name
from xla_ws.emitters.ir.terms import Value, call
from xla_ws.emitters.parts import pointwise
from xla_ws.emitters.parts.prologue import PrologueEvaluator
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Id, Load, Pointwise

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*"}


def applies(operand: Load, dtype: DType) -> bool:
    """Whether all that follows the bit fields of an operand's large array is such arithmetic."""
    expression = Expression.of_prologue(operand)
    sources = (i for i, x in expression.of_type(Load).items() if x == operand.source)
    decoded = expression.downstream(sources)

    def is_paired(i: Id) -> bool:
        x = expression[i]
        if not isinstance(x, Pointwise) or x.dtype != dtype:
            return False
        if x.op in _OPERATORS or x.op == "as_written":
            return all(is_paired(arg) for arg in x.args if arg in decoded)
        is_byte = x.op == "convert" and expression[x.args[0]].dtype in (I8, U8)
        return is_byte or x.op == "bit_field_as_float"

    return operand.parts == 1 and is_paired(*expression.results)


def decoded(evaluator: PrologueEvaluator, dtype: DType) -> Value:
    """The tile of an operand to which this `applies`. Past the end of the sum it is zero."""
    expression, columns, name = evaluator.expression, evaluator.tile.columns, gluon_name(dtype)

    def field(word: Value, position: Value, width: int, is_signed: bool) -> Value:
        template = f"bit_field_in_pairs({{0}}, {{1}}, {width}, {is_signed}, {name})"
        return call(template, word, position)

    def paired(i: Id) -> Value:
        x = expression[i]
        if not isinstance(x, Pointwise) or expression.axes[i] != expression.axes[result]:
            return pointwise.narrowed(evaluator.value(i), dtype)
        if x.op == "as_written":
            return paired(*x.args)
        if x.op in _OPERATORS:
            return call(f"{{0}} {_OPERATORS[x.op]} {{1}}", *map(paired, x.args))
        if x.op == "convert" and (byte := expression[x.args[0]].dtype) in (I8, U8):
            return field(evaluator.value(*x.args), 0, 8, byte == I8)
        if x.op != "bit_field_as_float":
            return pointwise.narrowed(evaluator.value(i), dtype)
        (word, position), attributes = map(evaluator.value, x.args), dict(x.attributes)
        if not expression.axes[x.args[1]].isdisjoint(columns.axes):
            word, position = call("{0} >> {1}", word, position), 0
        return field(word, position, attributes["width"], attributes["is_signed"])

    (result,) = expression.results
    value = paired(result)
    if columns.in_bounds is None:
        return value
    return call(f"gl.where({{0}}, {{1}}, gl.full([], 0, {name}))", columns.in_bounds, value)
