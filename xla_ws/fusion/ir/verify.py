"""Checks that an expression is well formed. The tests do so after every rewrite."""

from collections.abc import Iterator

from xla_ws import dtypes
from xla_ws.dtypes import BOOL, DType
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ArgMax,
    BlockMax,
    ChainedDot,
    Constant,
    Dot,
    Id,
    Instruction,
    Iota,
    Load,
    LocalMax,
    Max,
    Operation,
    Pick,
    Pointwise,
    Probability,
    Reduction,
    ShiftedScore,
    SquaredDeviations,
    Stack,
    Sum,
)
from xla_ws.pointwise import ALL_OPS, RELATIONS

_ARITIES: dict[type[Operation], tuple[int, ...]] = {
    Pick: (1,),
    ArgMax: (2,),
    Sum: (1, 2),
    SquaredDeviations: (2,),
    Max: (1,),
    AnyTrue: (1,),
    BlockMax: (1,),
    LocalMax: (1,),
    Probability: (2, 3),
    ShiftedScore: (2,),
    ChainedDot: (1, 2),
}
_CONVERSIONS = "convert", "bitcast_convert", "bit_field", "bit_field_as_float", "from_fp8"
_COMPARISONS = "compare", "compare_total_order"


class MalformedExpression(Exception):
    """An expression breaks a rule of the IR. That is a bug in whatever built it."""


def verify(expression: Expression) -> None:
    """Raises `MalformedExpression` at the first fault, with a listing of the expression.

    Types and axes are checked only where a result needs them, since a rule may leave behind an
    attempt that it gave up.
    """
    for fault in _faults(expression):
        raise MalformedExpression(f"{fault}\n\n{listing(expression)}")


def listing(expression: Expression) -> str:
    """A line for each instruction, such as `%2 = add(%0, %1): f32`."""
    lines = [f"%{i} = {_spelled(instruction)}" for i, instruction in expression.items()]
    return "\n".join([*lines, f"return {_ids(expression.results)}"])


def _faults(expression: Expression) -> Iterator[str]:
    """Each check takes for granted that those before it have passed."""
    for i, instruction in expression.items():
        for fault in _structure(i, instruction):
            yield f"%{i} = {_spelled(instruction)} {fault}"
    for result in expression.results:
        if not isinstance(result, Id):
            yield f"the result {result!r} is not an `Id`"
        if not 0 <= result < len(expression.instructions):
            yield f"the result %{result} is not one of the instructions"
    for i in sorted(expression.upstream(expression.results)):
        instruction = expression[i]
        for fault in (*_types(expression, instruction), *_axes(expression, instruction)):
            yield f"%{i} = {_spelled(instruction)} {fault}"


def _structure(i: Id, instruction: Instruction) -> Iterator[str]:
    if not isinstance(instruction, Operation):
        return
    for arg in instruction.args:
        if not isinstance(arg, Id):
            yield f"has the argument {arg!r}, which is not an `Id`"
        if not 0 <= arg < i:
            yield f"uses %{arg}, which does not come before it"
    if isinstance(instruction, Pointwise) and instruction.op not in ALL_OPS:
        yield "names no row of the table of pointwise operations"
    if len(instruction.args) not in (arities := _arities(instruction)):
        expected = " or ".join(map(str, arities))
        yield f"has the wrong number of arguments: {len(instruction.args)}, and not {expected}"


def _arities(operation: Operation) -> tuple[int, ...]:
    if isinstance(operation, Pointwise):
        return (ALL_OPS[operation.op].arity,)
    if isinstance(operation, Stack):
        return (operation.along.size,)
    return _ARITIES[type(operation)]


def _types(expression: Expression, instruction: Instruction) -> Iterator[str]:
    """Widths may differ, since a kernel keeps 16-bit floats in f32. Kinds of number may not."""
    match instruction:
        case Constant() if not _is_a_number(instruction):
            yield "is no literal of its type"
        case Pointwise():
            operands = [expression[arg].dtype for arg in instruction.args]
            yield from _pointwise_types(instruction, operands)
        case Probability() | ShiftedScore() | BlockMax() | AnyTrue():
            if not dtypes.is_float(instruction.dtype):
                yield "must give a float"
        case Stack(args=args, dtype=dtype):
            if any(_kind(expression[x].dtype) != _kind(dtype) for x in args):
                yield f"has an argument that is not {_kind(dtype)}"


def _pointwise_types(instruction: Pointwise, operands: list[DType]) -> Iterator[str]:
    op, result = instruction.op, _kind(instruction.dtype)
    if op in _CONVERSIONS:
        return
    if op == "select":
        condition, *operands = operands
        if condition != BOOL:
            yield f"has a condition in {dtypes.short_name(condition)}, and not in bool"
    kinds = sorted(set(map(_kind, operands)))
    if len(kinds) > 1:
        yield f"mixes {' and '.join(kinds)} operands"
    if ALL_OPS[op].template(operands[0]) is None:
        yield f"is not defined for {kinds[0]} operands"
    expected = "boolean" if op in (*_COMPARISONS, "is_finite") else kinds[0]
    if result != expected:
        yield f"must have a result that is {expected}"
    if op in _COMPARISONS and dict(instruction.attributes).get("relation") not in RELATIONS:
        yield f"needs a `relation`, one of {' '.join(RELATIONS)}"


def _axes(expression: Expression, instruction: Instruction) -> Iterator[str]:
    """An argument need not vary along the axes that are reduced: a sum of ones is a count."""
    if isinstance(instruction, Dot | Reduction) and _has_repeats(instruction.over):
        yield "reduces an axis twice"
    match instruction:
        case Probability(over=over) | ShiftedScore(over=over) if over:
            yield "keeps all of its score's axes, so it may reduce none"
        case Sum(args=(_, correction), over=over):
            if not expression.axes[correction].isdisjoint(over):
                yield "has a correction that varies along the axes that it sums"
        case ChainedDot(args=(tile, *_), over=over, along=along):
            if not expression.axes[tile].union(over).isdisjoint(along):
                yield "gives its result an axis that its tile already has"
        case Stack(args=args, along=along):
            if any(along in expression.axes[x] for x in args):
                yield "stacks along an axis that an argument already has"


def _has_repeats(axes: Axes) -> bool:
    return len(set(axes)) < len(axes)


def _is_a_number(constant: Constant) -> bool:
    try:
        value = constant.value
    except (ValueError, SyntaxError):
        return False
    return isinstance(value, float if dtypes.is_float(constant.dtype) else int)


def _kind(dtype: DType) -> str:
    if dtype == BOOL:
        return "boolean"
    return "float" if dtypes.is_float(dtype) else "integer"


def _spelled(instruction: Instruction) -> str:
    match instruction:
        case Load(input=number):
            text = f"Load(x{number})"
        case Dot(lhs=lhs, rhs=rhs):
            text = f"Dot(x{lhs.input}, x{rhs.input})"
        case Iota():
            text = "Iota"
        case Constant(literal=literal):
            text = literal
        case Pointwise(op=op, args=args):
            text = f"{op}({_ids(args)})"
        case Operation(args=args):
            text = f"{type(instruction).__name__}({_ids(args)})"
    return f"{text}: {dtypes.short_name(instruction.dtype)}"


def _ids(ids: tuple[Id, ...]) -> str:
    return ", ".join(f"%{i}" for i in ids)
