"""Works out more of what XLA's algebraic simplifier would, even where values are rounded.

Keras writes a square as `pow(x, 2)`, whose gradient is `where(2 == 0, 0, 2 * pow(x, 2 - 1))`. That
becomes `2 * x`. Config keys name such operations, so only kernels that have no key are folded.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.instructions import Constant, Id, Instruction, Pointwise
from xla_ws.pointwise import RELATIONS

_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "convert": float,
}
_RECIPROCALS = 1e-30, 1e30


def folded(expression: Expression) -> Expression:
    return expression.rewrite(_fold).pruned()


def _fold(new: Rewriter, _: Id, x: Instruction) -> Id | None:
    if not isinstance(x, Pointwise):
        return None
    values = [arg.value if isinstance(arg := new[i], Constant) else None for i in x.args]
    if None not in values and (constant := _constant(x, values)):
        return new.add(constant)
    match x.op, values:
        case "select", [bool(condition), _, _]:
            return x.args[1] if condition else x.args[2]
        case "power", [_, 1]:
            return x.args[0]
        case "power", [_, 2]:
            return new.add(Pointwise("square", x.args[:1], x.dtype, source=x.source))
        case "divide", [_, float(divisor)] if x.dtype == dtypes.F32 and _has_a_reciprocal(divisor):
            args = x.args[0], new.constant(1 / divisor)
            return new.add(Pointwise("multiply", args, x.dtype, source=x.source))
    return None


def _constant(x: Pointwise, values: list[Any]) -> Constant | None:
    if x.op == "compare":
        return Constant(repr(RELATIONS[dict(x.attributes)["relation"]](*values)), x.dtype)
    if x.op not in _ARITHMETIC or not dtypes.is_float(x.dtype):
        return None
    with np.errstate(all="ignore"):
        rounded = np.asarray(_ARITHMETIC[x.op](*values)).astype(x.dtype)
    return Constant(repr(float(rounded)), x.dtype)


def _has_a_reciprocal(divisor: float) -> bool:
    least, most = _RECIPROCALS
    return least < abs(divisor) < most
