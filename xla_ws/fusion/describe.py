"""A fusion's expression, in words that its author will recognize."""

import ast
import collections

from xla_ws import dtypes
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Constant,
    Dot,
    Iota,
    Load,
    Operation,
    Probability,
    Reduction,
    ShiftedScore,
)
from xla_ws.fusion.spec import Computation

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "or": "|"}
_NAMES = {
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "logistic": "sigmoid",
    "maximum": "max",
    "minimum": "min",
    "select": "where",
    "not": "invert",
}
_FOLDS = {"add": "sum", "maximum": "amax", "any": "any", "peak": "peak"}
_LONGEST_TERM = 120


def describe(spec: Computation) -> list[str]:
    """An assignment for each value used twice, and for each output. Inputs are `x0`, ..."""
    expression = spec.expression
    uses = expression.uses()
    views: dict[int, list[Load]] = collections.defaultdict(list)

    def load(step: Load) -> str:
        """A second view of an input is `x1_b`."""
        if step not in (seen := views[step.input]):
            seen.append(step)
        return f"x{step.input}" + (f"_{chr(ord('a') + n % 26)}" if (n := seen.index(step)) else "")

    lines: list[str] = []
    terms: list[str] = []
    for i, step in enumerate(expression.instructions):
        match step:
            case Load():
                term = load(step)
            case Dot():
                term = f"({load(step.lhs)} @ {load(step.rhs)})"
            case Iota():
                term = "iota"
            case Constant():
                term = f"{float(step.literal):.6g}" if dtypes.is_float(step.dtype) else step.literal
            case ChainedDot():
                tile = ", ".join(terms[arg] for arg in step.args)
                tile = f"within({tile})" if step.args[1:] else tile
                term = f"({tile} @ {load(step.values)})"
            case Probability():
                score, top, *total = (terms[arg] for arg in step.args)
                term = f"({' / '.join([f'exp({score} - {top})', *total])})"
            case ShiftedScore():
                term = f"({terms[step.args[0]]} - {terms[step.args[1]]})"
            case Reduction():
                term = f"{_FOLDS[step.op]}({terms[step.args[0]]})"
            case Operation():
                term = _applied(step, [terms[arg] for arg in step.args])
        if isinstance(step, Dot | Operation) and (uses[i] > 1 or len(term) > _LONGEST_TERM):
            lines.append(f"t{len(lines)} = {term}")
            term = f"t{len(lines) - 1}"
        terms.append(term)
    lines += [f"y{n} = {terms[result]}" for n, result in enumerate(expression.results)]
    return [ast.unparse(ast.parse(line)) for line in lines]


def _applied(step: Operation, args: list[str]) -> str:
    if symbol := _INFIX.get(step.op) or dict(getattr(step, "attributes", ())).get("relation"):
        return f"({args[0]} {symbol} {args[1]})"
    if step.op == "negate":
        return f"(-{args[0]})"
    if step.op in ("as_written", "kept"):
        return args[0]
    name = dtypes.short_name(step.dtype) if step.op == "convert" else _NAMES.get(step.op, step.op)
    return f"{name}({', '.join(args)})"
