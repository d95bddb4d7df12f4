"""A small tile space, and a builder of expressions over it that draws their inputs."""

import numpy as np

from tests.support.expressions import TileSpace
from xla_ws.dtypes import F32
from xla_ws.fusion.ir.expression import Builder
from xla_ws.fusion.ir.indexing import Axis, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Load,
    Max,
    Pointwise,
    Sum,
)

QUERIES, KEYS, FEATURES = AXES = Axis("scores", 6, 4), Axis("scores", 1, 6), Axis("inner", 1, 3)
SPACE = TileSpace(AXES)


class Program(Builder):
    """Builds an expression together with random inputs for it."""

    def __init__(self):
        super().__init__()
        self.inputs = []
        self._random = np.random.default_rng(0)

    def array(self, *axes, dtype=F32, values=None):
        """A load of a new input, which is not yet an instruction."""
        shape = SPACE.shape(axes)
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
        return SPACE.evaluate(expression, self.inputs)


def ops(expression):
    """The names of its pointwise operations, in order."""
    return [x.op for x in expression.of_type(Pointwise).values()]
