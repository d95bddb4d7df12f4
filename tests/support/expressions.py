"""An evaluator in NumPy, which says what an expression means."""

import numpy as np

from xla_ws import dtypes
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ChainedDot,
    Constant,
    Dot,
    Iota,
    Load,
    Max,
    Pointwise,
    Probability,
    ShiftedScore,
    Sum,
)

_OPS = {
    "add": np.add,
    "subtract": np.subtract,
    "difference": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "abs": np.abs,
    "finite_abs": lambda x: np.where(np.isfinite(x), abs(x), 0),
    "minimum": np.minimum,
    "exponential": np.exp,
    "fast_exp2": np.exp2,
    "log": np.log,
    "tanh": np.tanh,
    "sine": np.sin,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "logistic": lambda x: 0.5 + np.tanh(x / 2) / 2,
    "select": np.where,
    "convert": lambda x: x.astype(np.float64),
    "as_written": lambda x: x,
}
_RELATIONS = {"==": np.equal, "<=": np.less_equal, "<": np.less, ">": np.greater}


class TileSpace:
    """Every array has a dimension for each of `axes`, of size one if it does not vary along it."""

    def __init__(self, axes):
        self._axes = axes

    def shape(self, axes):
        """The shape of an array that varies along `axes`."""
        return [axis.size if axis in axes else 1 for axis in self._axes]

    def evaluate(self, expression, inputs, operand=lambda x: x):
        """The results in float64. `operand` is applied to all that an MMA reads, and may round."""
        values = {}
        with np.errstate(all="ignore"):
            for i in sorted(expression.upstream(expression.results)):
                args = [values[arg] for arg in getattr(expression[i], "args", ())]
                values[i] = self._value(expression[i], args, inputs, operand)
        return [values[i] for i in expression.results]

    def _value(self, x, args, inputs, operand):
        match x:
            case Load():
                return inputs[x.input]
            case Constant():
                dtype = np.float64 if dtypes.is_float(x.dtype) else x.dtype
                return np.full(self.shape(()), x.value, dtype)
            case Iota():
                (axis,) = x.index.axes
                return np.arange(axis.size).reshape(self.shape([axis]))
            case Dot():
                lhs, rhs = operand(inputs[x.lhs.input]), operand(inputs[x.rhs.input])
                return self._reduced(np.sum, lhs * rhs, x.over)
            case ChainedDot():
                lhs, rhs = operand(args[0]), operand(inputs[x.values.input])
                total = self._reduced(np.sum, lhs * rhs, x.over)
                return total / args[1] if len(args) > 1 else total
            case Sum():
                return self._reduced(np.sum, args[0], x.over)
            case Max() | AnyTrue():
                return self._reduced(np.max, args[0], x.over)
            case Probability():
                score, row_max, *row_sum = args
                return np.exp(_shifted(score, row_max) * x.scale) / (row_sum[0] if row_sum else 1)
            case ShiftedScore():
                return _shifted(*args)
            case Pointwise(op="compare"):
                return _RELATIONS[dict(x.attributes)["relation"]](*args)
            case Pointwise():
                return _OPS[x.op](*args)
        raise NotImplementedError(x)

    def _reduced(self, function, x, over):
        x = np.broadcast_to(x, np.broadcast_shapes(x.shape, self.shape(over)))
        return function(x, tuple(map(self._axes.index, over)), keepdims=True)


def _shifted(score, row_max):
    return score - np.where(row_max == -np.inf, 0, row_max)
