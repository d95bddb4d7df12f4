"""Small attention expressions that are written by hand, and their values in NumPy."""

import numpy as np

from xla_ws.dtypes import BF16, F32
from xla_ws.fusion.ir.expression import Builder
from xla_ws.fusion.ir.indexing import Axis, row_major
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
    Sum,
)

HEAD, QUERY, KEY = Axis("scores", 60, 8), Axis("scores", 10, 6), Axis("scores", 1, 10)
FEATURE = Axis("inner4", 1, 4)
AXES = HEAD, QUERY, KEY, FEATURE
"""Every array here has a dimension for each of these, of size one if it does not vary along it."""


def shape(axes):
    return [axis.size if axis in axes else 1 for axis in AXES]


class Attention(Builder):
    """Starts with `s = Q @ K.T`. `inputs` holds an array for each load, and may be changed."""

    def __init__(self, dtype=BF16):
        super().__init__()
        self.inputs = {}
        self.q = self.array(HEAD, QUERY, FEATURE, dtype=dtype)
        self.k = self.array(HEAD, KEY, FEATURE, dtype=dtype)
        self.v = self.array(HEAD, KEY, FEATURE, dtype=dtype)
        self.do = self.array(HEAD, QUERY, FEATURE)
        self.s = self.add(Dot(self.q, self.k, F32, (FEATURE,)))

    def array(self, *axes, dtype=F32, values=None):
        number = len(self.inputs)
        if values is None:
            values = np.random.default_rng(number).standard_normal(shape(axes))
        self.inputs[number] = values
        return Load(number, row_major(axes), dtype)

    def load(self, *axes, **options):
        return self.add(self.array(*axes, **options))

    def position(self, axis):
        return self.add(Iota(row_major((axis,)), F32))

    def causal(self):
        return self.compare(self.position(KEY), "<=", self.position(QUERY))

    def where(self, condition, *branches):
        ids = (self.constant(x) if isinstance(x, float) else x for x in branches)
        return self.apply("select", condition, *ids)

    def times(self, value, constant):
        return self.apply("multiply", value, self.constant(constant))

    def probability(self, score, **fields):
        return self.add(Probability((score, self.row_max(score)), F32, **fields))

    def row_max(self, tile):
        return self.add(Max((tile,), F32, over=(KEY,)))

    def row_sum(self, tile):
        return self.add(Sum((tile,), F32, over=(KEY,)))

    def dp(self):
        return self.add(Dot(self.do, self.v, F32, (FEATURE,)))

    def chained(self, tile, values):
        over = KEY if KEY in values.index.axes else QUERY
        return self.add(ChainedDot((tile,), F32, (over,), values=values, along=(FEATURE,)))

    def saved(self, row):
        """A load of a row value, as a later kernel has it."""
        return self.load(HEAD, QUERY, values=self.value(row))

    def value(self, i):
        return evaluate(self.expression([i]), self.inputs)[0]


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
    "log": np.log,
    "fast_exp2": np.exp2,
    "tanh": np.tanh,
    "sine": np.sin,
    "convert": lambda x: x,
    "select": np.where,
}
_RELATIONS = {"==": np.equal, "<=": np.less_equal, "<": np.less, ">": np.greater}


def evaluate(expression, inputs, operand=lambda x: x):
    """The results in float64. `operand` is applied to all that an MMA reads, and may round it."""
    values = {}

    def reduced(function, x, over):
        x = np.broadcast_to(x, np.broadcast_shapes(x.shape, shape(over)))
        return function(x, tuple(map(AXES.index, over)), keepdims=True)

    def value_of(x):
        match x:
            case Load():
                return inputs[x.input]
            case Constant():
                return np.full(shape(()), x.value)
            case Iota():
                (axis,) = x.index.axes
                return np.arange(axis.size).reshape(shape([axis]))
            case Dot():
                return reduced(np.sum, operand(value_of(x.lhs)) * operand(value_of(x.rhs)), x.over)
        args = [values[arg] for arg in x.args]
        match x:
            case Pointwise(op="compare"):
                return _RELATIONS[dict(x.attributes)["relation"]](*args)
            case Pointwise():
                return _OPS[x.op](*args)
            case Probability():
                score, row_max, *row_sum = args
                base = np.where(row_max == -np.inf, 0, row_max)
                return np.exp((score - base) * x.scale) / (row_sum[0] if row_sum else 1)
            case ChainedDot():
                total = reduced(np.sum, operand(args[0]) * operand(value_of(x.values)), x.over)
                return total / args[1] if len(args) > 1 else total
            case Sum():
                return reduced(np.sum, args[0], x.over)
            case Max() | AnyTrue():
                return reduced(np.max, args[0], x.over)
        raise NotImplementedError(x)

    with np.errstate(all="ignore"):
        for i in sorted(expression.upstream(expression.results)):
            values[i] = value_of(expression[i])
    return [values[i] for i in expression.results]
