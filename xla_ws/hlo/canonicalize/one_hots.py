"""Takes the sum over a row that has one value at its label and another everywhere else.

    sum(f(iota == label))  ->  where(0 <= label < n, f(True) + (n - 1) * f(False), n * f(False))

The gradient of `log_softmax` has one, and XLA would visit every element.
"""

import itertools

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.pointwise import OPS

_DEPTH = 10


def close_sums(block: ir.Block) -> None:
    for op in walk.operations(block):
        _, given = decode.meaning_of(op if op.name == "stablehlo.reduce" else None)
        if given.get("reducer") == "add" and len(given["dimensions"]) == 1:
            row = _Row(op.operands[0], given["dimensions"][0])
            if row.length > 1 and row.is_two_valued(op.operands[0]) and len(row.labels) <= 1:
                with ir.InsertionPoint(op), op.location:
                    frontend.replace(op, row.total())
                op.erase()


class _Row:
    def __init__(self, terms: ir.Value, dimension: int) -> None:
        self.labels: set[ir.Value] = set()
        self._terms, self._dimension, self._kept = terms, dimension, list(terms.type.shape)
        self.length = self._kept.pop(dimension)
        self._tests: set[ir.Value] = set()

    def is_two_valued(self, value: ir.Value, depth: int = _DEPTH) -> bool:
        if self._is_level(value):
            return True
        name, given = decode.meaning_of(walk.owner(value))
        if name not in OPS or not depth:
            return False
        operands = list(value.owner.operation.operands)
        for iota, label in (operands, operands[::-1]) if given.get("relation") == "==" else ():
            if flow.counts_along(iota, self._dimension) and self._is_level(label):
                self.labels.add(label)
                self._tests.add(value)
                return True
        return all(self.is_two_valued(x, depth - 1) for x in operands)

    def total(self) -> ir.Value:
        one, other = (_widened(self._with(self._terms, is_label)) for is_label in (True, False))
        for label in (_without(x, self._dimension) for x in self.labels):
            one = stablehlo.select(build.within(label, 0, self.length), one, other)
        total = stablehlo.add(one, stablehlo.multiply(build.full(self.length - 1, other), other))
        return stablehlo.convert(build.like(self._terms, self._kept), total)

    def _with(self, value: ir.Value, is_label: bool) -> ir.Value:
        if value in self._tests:
            return build.full(is_label, value, self._kept)
        if self._is_level(value):
            return _without(value, self._dimension)
        op = value.owner.operation
        if gate := _gate(op):
            condition, kept = (self._with(x, is_label) for x in gate)
            return stablehlo.select(condition, kept, build.full(0, kept))
        return build.again(op, self._kept, [self._with(x, is_label) for x in op.operands])

    def _is_level(self, value: ir.Value) -> bool:
        """Whether it is the same all along a row."""
        return not value.type.rank or flow.source(value, self._dimension) is None


def _gate(op: ir.Operation) -> tuple[ir.Value, ir.Value] | None:
    """The operands of `convert(condition) * x`. XLA makes that a select, so `0 * inf` is 0."""
    for flag, x in itertools.permutations(op.operands) if op.name == "stablehlo.multiply" else ():
        if decode.meaning_of(walk.owner(flag))[0] == "convert":
            (condition,) = flag.owner.operation.operands
            if decode.array_type(condition)[1] == dtypes.BOOL:
                return condition, x
    return None


def _without(value: ir.Value, dimension: int) -> ir.Value:
    """A broadcast, less a dimension that it adds."""
    if not (shape := value.type.shape):
        return value
    if shape.pop(dimension) == 1:
        return build.reshaped(value, shape)
    op = value.owner.operation
    inner, dimensions = op.operands[0], list(op.attributes["broadcast_dimensions"])
    if dimension in dimensions:
        inner = _without(inner, dimensions.index(dimension))
    kept = [d - (d > dimension) for d in dimensions if d != dimension]
    return stablehlo.broadcast_in_dim(build.like(value, shape), inner, kept)


def _widened(value: ir.Value) -> ir.Value:
    shape, dtype = decode.array_type(value)
    wide = ir.RankedTensorType.get(shape, ir.F32Type.get())
    return stablehlo.convert(wide, value) if dtype in dtypes.HALVES else value
