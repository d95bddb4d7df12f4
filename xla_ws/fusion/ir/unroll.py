"""Writes out the reductions along a short axis, term by term."""

import dataclasses
import functools

from xla_ws.fusion.ir.expression import Builder, Expression
from xla_ws.fusion.ir.indexing import Axis, Index
from xla_ws.fusion.ir.instructions import Id, Iota, Load, Max, Operation, Sum


def unrolled(expression: Expression, axis: Axis) -> Expression:
    """No result may vary along the axis. `sum(x[p])` becomes `x[0] + x[1] + x[2]`."""
    new = Builder()

    @functools.cache
    def at(i: Id, position: int) -> Id:
        x = expression[i]
        if position and axis not in expression.axes[i]:
            return at(i, 0)
        if isinstance(x, Sum | Max) and x.over == (axis,):
            terms = (at(x.args[0], n) for n in range(axis.size))
            op = "add" if isinstance(x, Sum) else "maximum"
            return functools.reduce(functools.partial(new.apply, op), terms)
        if isinstance(x, Operation):
            return new.add(x.with_args(at(arg, position) for arg in x.args))
        if isinstance(x, Load | Iota):
            others = tuple(term for term in x.index.terms if term[0] != axis)
            offset = x.index.offset + position * x.index.stride(axis)
            return new.add(dataclasses.replace(x, index=Index(offset, others)))
        return new.add(x)

    return new.expression([at(result, 0) for result in expression.results])
