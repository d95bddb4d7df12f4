"""Measures a row's sums from its own maximum, where the program uses one from elsewhere.

In a `shard_map` over the vocabulary, `r = pmax(max(s))` is known only after every device has seen
all its logits. A kernel cannot wait for that, and need not. With `m = max(s)`,

    sum(exp(s - r))     ->    sum(exp(s - m)) * exp(m - r)
    sum(c * (s - r))    ->    sum(c * (s - m)) + sum(c) * (m - r)

These hold for any `r` that is the same along the row, so the collectives stay as they are written.
"""

import functools
import itertools
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend
from xla_ws.hlo.canonicalize.dots import pointwise
from xla_ws.hlo.canonicalize.losses import projections, rows
from xla_ws.hlo.canonicalize.losses.projections import Tile
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure

_MAX_TERMS = 8
_FLOATS = *dtypes.HALVES, dtypes.F32


def localize(projection: ir.Operation) -> bool:
    """Says whether it applied. It then leaves operations that nothing uses."""
    tile = projections.tile_of(projection)
    reductions = [op for op in projections.readers(tile) if decode.name_of(op) == "reduce"]
    maximum = next(filter(projections.is_maximum, reductions), None)
    if maximum is None or len(maximum.attributes["dimensions"]) != 1:
        return False
    late = _after_leaving(maximum)
    if not all(x in late for x in tile if decode.made_by(x) == "exponential"):
        return False

    (dimension,), shape = maximum.attributes["dimensions"], maximum.operands[0].type.shape
    for op in reductions:
        terms, dimensions = op.operands[0], list(op.attributes["dimensions"])
        is_along_rows = terms.type.shape == shape and dimension in dimensions
        if terms in late and is_along_rows and not projections.is_maximum(op):
            with ir.InsertionPoint(op), op.location:
                _replace(op, _Expansion(tile, late, shape, dimension))
    return True


def _after_leaving(maximum: ir.Operation) -> Collection[ir.Value]:
    """All that follows from a row's maximum through some operation that is not elementwise."""

    def users(value: ir.Value) -> Iterator[ir.Operation]:
        return (op for op in flow.users(value) if op.block == maximum.block)

    def for_the_same_rows(value: ir.Value) -> Iterator[ir.Value]:
        return (op.result for op in users(value) if projections.is_elementwise(op))

    def results(value: ir.Value) -> Iterator[ir.Value]:
        return (result for op in users(value) for result in op.results)

    near = closure([maximum.result], for_the_same_rows)
    far = (
        y for x in near for y in results(x) if y not in near and decode.made_by(y) != "broadcast"
    )
    return closure(far, results, sys.maxsize)


def _replace(op: ir.Operation, expansion: "_Expansion") -> None:
    """Replaces a sum if its terms have a form."""
    total = expansion.row_sums(op.operands[0])
    if total is None:
        return
    dimension = expansion.dimension
    if rest := [d - (d > dimension) for d in op.attributes["dimensions"] if d != dimension]:
        total = build.reduce("add", total, build.full(0, total, ()), rest)
    total = stablehlo.convert(op.result.type, total)
    hints.assign(total, hints.of(op.result))
    frontend.replace(op, total)


@dataclass(frozen=True)
class _Term:
    """A product in f32. Its `elements` do not wait for the far maximum, and None stands for one."""

    elements: ir.Value | None
    row: ir.Value
    is_exponential: bool = False
    """Its least elements have underflowed, so nothing may weigh or mask the greatest away."""


@dataclass(frozen=True)
class _Shifted:
    """`s - r`, as `(s - m) + (m - r)`."""

    distances: ir.Value
    rest: ir.Value


type _Terms = list[_Term]


class _Expansion:
    """Builds the values of a tile as sums of terms. A `late` value waits for the far maximum."""

    def __init__(
        self, tile: Tile, late: Collection[ir.Value], shape: list[int], dimension: int
    ) -> None:
        self.dimension = dimension
        self._tile, self._late, self._shape = tile, late, shape
        self._kept = [d for d in range(len(shape)) if d != dimension]
        self._form = functools.cache(self._new_form)

    def row_sums(self, value: ir.Value) -> ir.Value | None:
        terms = self._terms(value)
        return functools.reduce(stablehlo.add, map(self._sum, terms)) if terms else None

    def _sum(self, term: _Term) -> ir.Value:
        """A sum of nothing stays zero, even if the row's factor is not finite."""
        elements = self._elements(term)
        total = build.reduce("add", elements, build.full(0, elements, ()), [self.dimension])
        is_zero = build.compare(total, "EQ", self._constant(0))
        return stablehlo.select(is_zero, total, stablehlo.multiply(total, term.row))

    def _terms(self, value: ir.Value) -> _Terms | None:
        form = self._form(value)
        if isinstance(form, _Shifted):
            return [_Term(form.distances, self._constant(1)), _Term(None, form.rest)]
        return form

    def _new_form(self, value: ir.Value) -> _Shifted | _Terms | None:
        if decode.array_type(value)[1] not in _FLOATS:
            return None
        if self._is_row(value):
            return [_Term(None, self._row(value))]
        if value not in self._late:
            return [_Term(_in_f32(value), self._constant(1))]
        op = value.owner.operation
        match "convert" if op.name in hints.CONSTRAINTS else decode.name_of(op), list(op.operands):
            case "convert", [x]:
                return self._form(x)
            case "subtract", [x, r] if self._is_row(r) and (shifted := self._shifted(x)):
                return _Shifted(shifted.distances, stablehlo.subtract(shifted.rest, self._row(r)))
            case "exponential", [x] if isinstance(form := self._form(x), _Shifted):
                elements, row = map(stablehlo.exponential, (form.distances, form.rest))
                return [_Term(elements, row, is_exponential=True)]
            case "negate", [x]:
                return self._negated(x)
            case "add", [x, y]:
                return _added(self._terms(x), self._terms(y))
            case "subtract", [x, y]:
                return _added(self._terms(x), self._negated(y))
            case "multiply", [x, y]:
                return _product(self._terms(x), self._terms(y))
            case "divide", [x, r] if self._is_row(r):
                reciprocal = stablehlo.divide(self._constant(1), self._row(r))
                return _product(self._terms(x), [_Term(None, reciprocal)])
            case "select", [condition, x, y] if condition not in self._late:
                return self._selected(condition, x, y)
        return None

    def _shifted(self, value: ir.Value) -> _Shifted | None:
        """Logits that are all minus infinity are measured from the lowest finite number."""
        if value in self._late:
            form = self._form(value)
            return form if isinstance(form, _Shifted) else None
        if value not in self._tile:
            return None
        logits = _in_f32(value)
        start = build.full(float("-inf"), logits, ())
        maximum = build.reduce("maximum", logits, start, [self.dimension])
        maximum = stablehlo.maximum(maximum, self._constant(-dtypes.F32_MAX))
        repeated = stablehlo.broadcast_in_dim(logits.type, maximum, self._kept)
        return _Shifted(stablehlo.subtract(logits, repeated), maximum)

    def _negated(self, value: ir.Value) -> _Terms | None:
        return _product(self._terms(value), [_Term(None, self._constant(-1))])

    def _selected(
        self, condition: ir.Value, if_true: ir.Value, if_false: ir.Value
    ) -> _Terms | None:
        """A select between some terms and zero applies to each of them."""
        if flow.is_zero(if_false):
            terms = self._terms(if_true)
        elif flow.is_zero(if_true):
            terms, condition = self._terms(if_false), stablehlo.not_(condition)
        else:
            return None
        if any(term.is_exponential for term in terms or ()):
            return None

        def selected(term: _Term) -> _Term:
            elements = self._elements(term)
            return _Term(
                stablehlo.select(condition, elements, self._constant(0, self._shape)), term.row
            )

        return terms and list(map(selected, terms))

    def _elements(self, term: _Term) -> ir.Value:
        return self._constant(1, self._shape) if term.elements is None else term.elements

    def _is_row(self, value: ir.Value) -> bool:
        return rows.is_uniform(value, self.dimension)

    def _row(self, value: ir.Value) -> ir.Value:
        return _in_f32(rows.without(value, self.dimension))

    def _constant(self, number: float, shape: list[int] | None = None) -> ir.Value:
        """By default it has one element for each row."""
        scalar = build.scalar(number, ir.F32Type.get())
        shape = shape or [self._shape[d] for d in self._kept]
        return stablehlo.broadcast_in_dim(build.like(scalar, shape), scalar, [])


def _added(left: _Terms | None, right: _Terms | None) -> _Terms | None:
    return left + right if left and right and len(left) + len(right) <= _MAX_TERMS else None


def _product(left: _Terms | None, right: _Terms | None) -> _Terms | None:
    if not left or not right or len(left) * len(right) > _MAX_TERMS:
        return None
    pairs = list(itertools.product(left, right))
    if any(_weighs(a, b) or _weighs(b, a) for a, b in pairs):
        return None

    def product(a: _Term, b: _Term) -> _Term:
        factors = [x for x in (a.elements, b.elements) if x is not None]
        elements = functools.reduce(stablehlo.multiply, factors) if factors else None
        is_exponential = a.is_exponential or b.is_exponential
        return _Term(elements, stablehlo.multiply(a.row, b.row), is_exponential)

    return list(itertools.starmap(product, pairs))


def _weighs(factor: _Term, term: _Term) -> bool:
    return term.is_exponential and factor.elements is not None


def _in_f32(value: ir.Value) -> ir.Value:
    return pointwise.converted(value, ir.F32Type.get())
