"""Writes a fusion's expression as Python, in words that the program's author will recognize.

Config files hold this text, and the keys of version 1 are matched by it. So its words must stay.
"""

import ast
import collections
import dataclasses

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ArgMax,
    BlockMax,
    ChainedDot,
    Constant,
    Dot,
    Groups,
    Instruction,
    Iota,
    Load,
    LocalMax,
    Max,
    Operation,
    Pick,
    Pointwise,
    Probability,
    ShiftedScore,
    SquaredDeviations,
    Stack,
    Sum,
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
OPERATION_NAMES: dict[type[Operation], str] = {
    Sum: "sum",
    SquaredDeviations: "squared_deviations",
    Max: "amax",
    AnyTrue: "any",
    ArgMax: "argmax",
    BlockMax: "peak",
    LocalMax: "block_max",
    Stack: "stack",
}
"""The keys in config files use these names too."""
_LONGEST_TERM = 120


def describe(spec: Computation) -> list[str]:
    """An assignment for each value that is long or used twice, and for each output.

    The inputs are `x0`, `x1` and so on. A gated matmul reads:

        t0 = x0 @ x1
        y0 = t0 * sigmoid(t0) * (x0 @ x2)
    """
    names = _Names()
    results = names.terms(spec.expression)
    lines = [*names.lines, *(f"y{n} = {term}" for n, term in enumerate(results))]
    # Parsing each line and writing it again drops the parentheses that it does not need.
    return [ast.unparse(ast.parse(line)) for line in lines]


class _Names:
    """The first view of an input is `x1`, and a second is `x1_b`. A computed value is `t0`."""

    def __init__(self) -> None:
        self._views: dict[int, list[Load]] = collections.defaultdict(list)
        self._prologues: dict[Load, str] = {}
        self.lines: list[str] = []

    def terms(self, expression: Expression) -> list[str]:
        """Those of its results."""
        uses = expression.uses()
        terms: list[str] = []
        for i, instruction in expression.items():
            args = instruction.args if isinstance(instruction, Operation) else ()
            term = _term(instruction, [terms[arg] for arg in args], self)
            is_computed = isinstance(instruction, Dot | Operation)
            is_named = is_computed and (uses[i] > 1 or len(term) > _LONGEST_TERM)
            terms.append(self._assigned(term) if is_named else term)
        return [terms[result] for result in expression.results]

    def _assigned(self, term: str) -> str:
        if term.isidentifier():
            return term
        variable = f"t{len(self.lines)}"
        self.lines.append(f"{variable} = {term}")
        return variable

    def __getitem__(self, load: Load) -> str:
        if load.prologue:
            if load not in self._prologues:
                (term,) = self.terms(Expression.of_prologue(load))
                self._prologues[load] = self._assigned(term) if load.is_computed else term
            return self._prologues[load]
        load = dataclasses.replace(load, is_converted=False)
        views = self._views[load.input]
        if load not in views:
            views.append(load)
        n = views.index(load)
        name = f"x{load.input}" if n == 0 else f"x{load.input}_{chr(ord('a') + n % 26)}"
        indices = [load.gather.indices] if load.gather else [x.at for x in load.lookups]
        return f"{name}[{', '.join(self[x] for x in indices)}]" if indices else name


def _term(instruction: Instruction, args: list[str], inputs: _Names) -> str:
    match instruction:
        case Load():
            return inputs[instruction]
        case Iota():
            return "iota"
        case Constant(literal=literal, dtype=dtype):
            return f"{float(literal):.6g}" if dtypes.is_float(dtype) else literal
        case Dot(lhs=lhs, rhs=rhs, groups=Groups(sizes=sizes), scales=scales):
            return f"ragged_dot({', '.join(inputs[x] for x in (lhs, rhs, sizes, *scales))})"
        case Dot(lhs=lhs, rhs=rhs, scales=scales) if scales:
            return f"scaled_dot({', '.join(inputs[x] for x in (lhs, rhs, *scales))})"
        case Dot(lhs=lhs, rhs=rhs) if lhs.patches or rhs.patches:
            image, kernel = (lhs, rhs) if lhs.patches else (rhs, lhs)
            return f"conv({inputs[image]}, {inputs[kernel]})"
        case Dot(lhs=lhs, rhs=rhs):
            return f"({inputs[lhs]} @ {inputs[rhs]})"
        case ChainedDot(values=values):
            tile = args[0] if len(args) == 1 else f"within({', '.join(args)})"
            return f"({tile} @ {inputs[values]})"
        case Probability():
            score, row_max, *row_sum = args
            return f"({' / '.join([f'exp({score} - {row_max})', *row_sum])})"
        case ShiftedScore():
            return f"({args[0]} - {args[1]})"
        case Pick(column=column):
            return f"{args[0]}[:, {column.offset}:]" if column.offset else args[0]
        case Stack():
            return f"{OPERATION_NAMES[Stack]}({', '.join(args)})"
        case Pointwise():
            return _pointwise(instruction, args)
    return f"{OPERATION_NAMES[type(instruction)]}({args[0]})"


def _pointwise(instruction: Pointwise, args: list[str]) -> str:
    op = instruction.op
    if symbol := _INFIX.get(op) or dict(instruction.attributes).get("relation"):
        return f"({args[0]} {symbol} {args[1]})"
    if op == "negate":
        return f"(-{args[0]})"
    if op in ("as_written", "kept"):
        return args[0]
    attributes = dict(instruction.attributes)
    if op in ("bit_field", "bit_field_as_float") and attributes["width"] == 8:  # A plain byte.
        return (
            args[0] if op == "bit_field" else f"{dtypes.short_name(instruction.dtype)}({args[0]})"
        )
    if op in ("bit_field", "bit_field_as_float"):
        return f"{'i' if attributes['is_signed'] else 'ui'}{attributes['width']}({args[0]})"
    if op == "saturate_to_fp8":
        return f"{dtypes.short_name(instruction.dtype)}(saturate({args[0]}))"
    converts = op in ("convert", "to_fp8")
    name = dtypes.short_name(instruction.dtype) if converts else _NAMES.get(op, op)
    return f"{name}({', '.join(args)})"
