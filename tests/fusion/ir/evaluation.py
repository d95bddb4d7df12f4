"""A small tile space, and an evaluator in NumPy that says what an expression over it means."""

import operator

import numpy as np

from xla_ws import dtypes
from xla_ws.dtypes import F32
from xla_ws.fusion.ir.expression import Builder
from xla_ws.fusion.ir.indexing import Axis, row_major
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ChainedDot,
    Constant,
    Dot,
    Load,
    Max,
    Pointwise,
    Probability,
    ShiftedScore,
    Sum,
)

QUERIES, KEYS, FEATURES = AXES = Axis("scores", 6, 4), Axis("scores", 1, 6), Axis("inner", 1, 3)

_OPS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "abs": np.abs,
    "minimum": np.minimum,
    "exponential": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "logistic": lambda x: 0.5 + np.tanh(x / 2) / 2,
    "select": np.where,
    "convert": lambda x: x.astype(np.float64),
    "as_written": lambda x: x,
}
_RELATIONS = {"==": operator.eq, ">": operator.gt}


class Program(Builder):
    """Builds an expression together with random inputs for it."""

    def __init__(self):
        super().__init__()
        self.inputs = []
        self._random = np.random.default_rng(0)

    def array(self, *axes, dtype=F32, values=None):
        """A load of a new input, which is not yet an instruction."""
        shape = [axis.size if axis in axes else 1 for axis in AXES]
        values = self._random.standard_normal(shape) if values is None else values
        self.inputs.append(np.reshape(values, shape))
        return Load(len(self.inputs) - 1, row_major(axes), dtype)

    def load(self, *axes, **given):
        return self.add(self.array(*axes, **given))

    def dot(self, dtype=F32, rhs=None):
        lhs = self.array(QUERIES, FEATURES)
        return self.add(Dot(lhs, rhs or self.array(KEYS, FEATURES), dtype, (FEATURES,)))

    def chained_dot(self, tile, values=None):
        values = values or self.array(KEYS, FEATURES)
        return self.add(ChainedDot((tile,), F32, (KEYS,), values=values, along=(FEATURES,)))

    def sum(self, tile):
        return self.add(Sum((tile,), F32, (KEYS,)))

    def max(self, tile):
        return self.add(Max((tile,), F32, (KEYS,)))

    def typed(self, op, dtype, *args):
        return self.add(Pointwise(op, args, dtype))

    def assert_same(self, actual, expected):
        """That two expressions give the same results for these inputs, NaN among them."""
        for x, y in zip(self.evaluate(actual), self.evaluate(expected), strict=True):
            np.testing.assert_allclose(*np.broadcast_arrays(x, y), rtol=1e-6, atol=1e-12)

    def evaluate(self, expression):
        """In float64, with no rounding. Each result has a dimension for each of `AXES`."""
        values = []
        with np.errstate(all="ignore"):
            for instruction in expression.instructions:
                args = [values[arg] for arg in getattr(instruction, "args", ())]
                values.append(self._value(instruction, args))
        return [values[i] for i in expression.results]

    def _value(self, instruction, args):
        match instruction:
            case Load(input=n):
                return self.inputs[n]
            case Constant(value=value, dtype=dtype):
                return np.full((1, 1, 1), value, np.float64 if dtypes.is_float(dtype) else dtype)
            case Dot(lhs=lhs, rhs=rhs, over=over):
                return _reduced(np.sum, self.inputs[lhs.input] * self.inputs[rhs.input], over)
            case ChainedDot(values=values, over=over):
                return _reduced(np.sum, args[0] * self.inputs[values.input], over)
            case Sum(over=over):
                return _reduced(np.sum, args[0], over)
            case Max(over=over) | AnyTrue(over=over):
                return _reduced(np.max, args[0], over)
            case Probability(scale=scale):
                return np.exp(_shifted(*args) * scale)
            case ShiftedScore():
                return _shifted(*args)
            case Pointwise(op="compare", attributes=attributes):
                return _RELATIONS[dict(attributes)["relation"]](*args)
        return _OPS[instruction.op](*args)


def ops(expression):
    """The names of its pointwise operations, in order."""
    return [x.op for x in expression.of_type(Pointwise).values()]


def _shifted(score, row_max):
    return score - np.where(row_max == -np.inf, 0, row_max)


def _reduced(function, x, over):
    shape = [axis.size if axis in over else n for axis, n in zip(AXES, x.shape, strict=True)]
    return function(np.broadcast_to(x, shape), tuple(map(AXES.index, over)), keepdims=True)
