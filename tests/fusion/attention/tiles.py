"""Small attention expressions, built directly, with random inputs for them."""

import numpy as np

from tests.support.expressions import TileSpace
from xla_ws.dtypes import BF16, F32
from xla_ws.fusion.ir.expression import Builder
from xla_ws.fusion.ir.indexing import Axis, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Iota,
    Load,
    Max,
    Probability,
    Sum,
)

HEAD, QUERY, KEY = Axis("scores", 60, 8), Axis("scores", 10, 6), Axis("scores", 1, 10)
FEATURE = Axis("inner4", 1, 4)
AXES = HEAD, QUERY, KEY, FEATURE
SPACE = TileSpace(AXES)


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
            values = np.random.default_rng(number).standard_normal(SPACE.shape(axes))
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
        return SPACE.evaluate(self.expression([i]), self.inputs)[0]
