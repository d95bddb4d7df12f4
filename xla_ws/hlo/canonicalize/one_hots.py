"""Gives a closed form to the sum of a row with one value at its label and another elsewhere.

    sum(f(iota == label))    ->    where(0 <= label < n, f(True), f(False)) + (n - 1) * f(False)

The gradient of `log_softmax` has such a sum, and XLA would visit every element for it.
"""

import itertools

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.canonicalize.losses import rows
from xla_ws.pointwise import OPS

_DEPTH = 10


def close_sums(block: ir.Block) -> None:
    for op in walk.named(block, "stablehlo.reduce"):
        dimensions = op.attributes["dimensions"]
        if len(dimensions) != 1:
            continue
        row = _Row(op.operands[0], dimensions[0])
        if row.has_closed_form() and decode.meaning_of(op)[1].get("reducer") == "add":
            with ir.InsertionPoint(op), op.location:
                frontend.replace(op, row.total())
            op.erase()


class _Row:
    """The terms of a sum along one dimension."""

    def __init__(self, terms: ir.Value, dimension: int) -> None:
        self._terms, self._dimension = terms, dimension
        self._sum_shape = list(terms.type.shape)
        self._length = self._sum_shape.pop(dimension)
        self._labels: dict[ir.Value, ir.Value] = {}
        """Maps each `iota == label` that the terms depend on to its label."""

    def has_closed_form(self) -> bool:
        if self._length < 2 or not self._is_two_valued(self._terms, _DEPTH):
            return False
        return len(set(self._labels.values())) <= 1

    def total(self) -> ir.Value:
        """Builds the closed form, in f32 if the terms have 16 bits."""
        at_label = _widened(self._one_term(self._terms, is_at_label=True))
        elsewhere = _widened(self._one_term(self._terms, is_at_label=False))
        for label in set(self._labels.values()):  # There is at most one.
            is_in_row = build.within(rows.without(label, self._dimension), 0, self._length)
            at_label = stablehlo.select(is_in_row, at_label, elsewhere)
        others = stablehlo.multiply(build.full(self._length - 1, elsewhere), elsewhere)
        total = stablehlo.add(at_label, others)
        return stablehlo.convert(build.like(self._terms, self._sum_shape), total)

    def _is_two_valued(self, value: ir.Value, depth: int) -> bool:
        """Whether it varies along the row only through `iota == label`. Notes the labels."""
        if self._is_uniform(value):
            return True
        op = walk.owner(value)
        if op is None or depth == 0 or op.name.partition(".")[2] not in OPS:
            return False
        if (label := self._label_of(op)) is not None:
            self._labels[value] = label
            return True
        # Decoding is slow, and few values get that far.
        are_two_valued = all(self._is_two_valued(x, depth - 1) for x in op.operands)
        return are_two_valued and decode.name_of(op) in OPS

    def _label_of(self, op: ir.Operation) -> ir.Value | None:
        """None unless `op` is `iota == label`, in either order."""
        if op.name != "stablehlo.compare" or decode.meaning_of(op)[1].get("relation") != "==":
            return None
        for iota, label in itertools.permutations(op.operands):
            if flow.counts_along(iota, self._dimension) and self._is_uniform(label):
                return label
        return None

    def _one_term(self, value: ir.Value, is_at_label: bool) -> ir.Value:
        """Builds the element of `value` at each row's label, or the one that all others equal."""
        if value in self._labels:
            return build.full(is_at_label, value, self._sum_shape)
        if self._is_uniform(value):
            return rows.without(value, self._dimension)
        op = value.owner.operation
        if gate := _gate(op):
            condition, passed = (self._one_term(x, is_at_label) for x in gate)
            return stablehlo.select(condition, passed, build.full(0, passed))
        operands = [self._one_term(x, is_at_label) for x in op.operands]
        return build.pointwise_like(op, self._sum_shape, operands)

    def _is_uniform(self, value: ir.Value) -> bool:
        """Whether it is the same all along a row."""
        return rows.is_uniform(value, self._dimension)


def _gate(op: ir.Operation) -> tuple[ir.Value, ir.Value] | None:
    """The operands of `convert(condition) * x`. XLA makes that a select, so `0 * inf` is 0."""
    if op.name != "stablehlo.multiply":
        return None
    for flag, x in itertools.permutations(op.operands):
        if decode.made_by(flag) == "convert":
            (condition,) = flag.owner.operation.operands
            if decode.array_type(condition)[1] == dtypes.BOOL:
                return condition, x
    return None


def _widened(value: ir.Value) -> ir.Value:
    shape, dtype = decode.array_type(value)
    wide = ir.RankedTensorType.get(shape, ir.F32Type.get())
    return stablehlo.convert(wide, value) if dtype in dtypes.HALVES else value
