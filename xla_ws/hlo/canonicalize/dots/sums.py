"""Makes one dot of two that are added in attention's scores, their tangent or a loss's logits.

    q1 @ k1.T + q2 @ k2.T    ->    concatenate([q1, q2]) @ concatenate([k1, k2]).T

If the two have different scales, the shallower dot's queries take the ratio. A product that their
type cannot hold goes in as a high and a low part. The other terms of the sum are added afterwards:

    (mask + q1 @ k1.T) / 8 + q2 @ k2.T / 8    ->    the one dot / 8 + mask / 8
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.canonicalize import tiles
from xla_ws.hlo.canonicalize.losses import heads
from xla_ws.targets.limits import CACHE_LINE_HALVES, MAX_HEAD_DIMENSION

_GREATEST_RATIO = 16
"""Scales that lie further apart are no temperatures, and could take queries out of range."""
_SIGNS = {"add": (1, 1), "subtract": (1, -1)}
"""The factor of each operand in a sum."""


def join_dots(module: ir.Module) -> None:
    """It replaces dots, so it comes before any analysis that remembers them."""
    dots = (op for op in walk.dots(module) if tiles.is_scores(op.result))
    sums = [op for dot in dots for op in _sums_after(dot)]
    outer_first = dict.fromkeys(reversed(sums))
    blocks = dict.fromkeys(op.block for op in reversed(outer_first) if _join_any(module, op))
    for block in blocks:
        flow.erase_unused(block)


@dataclass(frozen=True)
class _Operand:
    value: ir.Value
    dimensions: tuple[int | None, ...]
    """The dimension of the sum that each of its own runs along. The contracted one has None."""

    @property
    def depth(self) -> int:
        return int(self.value.type.shape[self.dimensions.index(None)])

    def transposed(self, order: Sequence[int]) -> "_Operand":
        """It, once the sum has its dimensions in that order."""
        moved = (None if d is None else order.index(d) for d in self.dimensions)
        return _Operand(self.value, tuple(moved))

    def along(self, dimensions: list[int], shape: list[int]) -> ir.Value:
        """It with these dimensions of a sum of that `shape`, and then the contracted one."""
        target = build.like(self.value, [*(shape[d] for d in dimensions), self.depth])
        places = [len(dimensions) if d is None else dimensions.index(d) for d in self.dimensions]
        order = sorted(range(len(places)), key=places.__getitem__)
        upright = stablehlo.transpose(self.value, order)
        return stablehlo.broadcast_in_dim(target, upright, sorted(places))


@dataclass(frozen=True)
class _Term:
    """A dot's result as a part of a sum: transposed, widened and scaled by constants."""

    dot: ir.Operation
    operands: tuple[_Operand, _Operand]
    scale: float = 1
    path: tuple[tuple[ir.Operation, int], ...] = ()
    """The operations from the dot on, each with the number of the operand that leads there."""

    @classmethod
    def within(cls, op: ir.Operation, operand: int) -> Iterator["_Term"]:
        """The terms that reach `op` through one operand, and have no other use."""
        value, factor = op.operands[operand], _factors(op).get(operand)
        source = walk.owner(value)
        if factor is None or source is None or len(list(value.uses)) != 1:
            return
        if source.name == "stablehlo.dot_general":
            terms = list(filter(None, [cls._of_dot(source)]))
        else:
            terms = [term for n in _factors(source) for term in cls.within(source, n)]
        order = decode.meaning_of(op)[1].get("permutation", range(value.type.rank))
        for term in terms:
            lhs, rhs = (x.transposed(order) for x in term.operands)
            yield cls(term.dot, (lhs, rhs), term.scale * factor, (*term.path, (op, operand)))

    @classmethod
    def _of_dot(cls, op: ir.Operation) -> "_Term | None":
        dot = decode.dot_attributes(op)
        if dot.pinned_by or len(dot.contracted[0]) != 1:
            return None
        free = itertools.count(len(dot.batch[0]))

        def operand(side: int) -> _Operand:
            known: dict[int, int | None] = {d: n for n, d in enumerate(dot.batch[side])}
            known[dot.contracted[side][0]] = None
            own = range(op.operands[side].type.rank)
            dimensions = tuple(known[d] if d in known else next(free) for d in own)
            return _Operand(op.operands[side], dimensions)

        return cls(op, (operand(0), operand(1)))

    @property
    def depth(self) -> int:
        return self.operands[0].depth

    @property
    def swapped(self) -> "_Term":
        return dataclasses.replace(self, operands=(self.operands[1], self.operands[0]))

    def rest(self) -> ir.Value | None:
        """Builds what else comes along its path, as that enters the last sum."""
        rest = None
        for op, n in self.path[:-1]:
            operands = list(op.operands)
            if rest is not None:
                rest = build.copy(op, [*operands[:n], rest, *operands[n + 1 :]])
            elif decode.name_of(op) in _SIGNS:
                rest = _signed(operands[1 - n], op, 1 - n)
        op, n = self.path[-1]
        return None if rest is None else _signed(rest, op, n)


def _signed(value: ir.Value, total: ir.Operation, operand: int) -> ir.Value:
    """`value`, with the sign that an operand has in a sum."""
    return value if _factors(total)[operand] > 0 else stablehlo.negate(value)


def _factors(op: ir.Operation) -> dict[int, float]:
    """If it only adds, moves, widens or scales operands: their numbers, each with its factor."""
    name = decode.name_of(op)
    if name in _SIGNS:
        return dict(enumerate(_SIGNS[name]))
    if name == "transpose" or (name == "convert" and _loses_nothing(op)):
        return {0: 1}
    if name == "negate":
        return {0: -1}
    if name in ("multiply", "divide") and (number := flow.number(op.operands[1])):
        return {0: number if name == "multiply" else 1 / number}
    if name == "multiply" and (number := flow.number(op.operands[0])):
        return {1: number}
    return {}


def _loses_nothing(convert: ir.Operation) -> bool:
    source, target = (decode.array_type(x)[1] for x in (convert.operands[0], convert.result))
    return target in (source, dtypes.F32)


def _sums_after(op: ir.Operation) -> Iterator[ir.Operation]:
    """Those that its result is a term of, from the innermost on."""
    while len(users := flow.users(op.result)) == 1 and _factors(users[0]):
        op = users[0]
        if decode.name_of(op) in _SIGNS:
            yield op


def _join_any(module: ir.Module, op: ir.Operation) -> bool:
    """Replaces a sum if it pays to join a term of each side, and says whether it did."""
    pairs = itertools.product(_Term.within(op, 0), _Term.within(op, 1))
    return any(_are_alike(*pair) and _join(module, op, *pair) for pair in pairs)


def _join(module: ir.Module, op: ir.Operation, first: _Term, second: _Term) -> bool:
    if second.depth > first.depth:
        first, second = second, first
    shape, ratio = op.result.type.shape, second.scale / first.scale
    parts = _parts(ratio, decode.array_type(first.operands[0].value)[1])
    if parts is None:
        return False

    def elements(other: _Term) -> int:
        return sum(math.prod(shape[d] for d in side) for side in _sides(first, other))

    second = min(second, second.swapped, key=elements)
    depth = first.depth + parts * second.depth
    copied, size, padding = elements(second) * depth, math.prod(shape), 0
    if heads.is_a_head(first.dot):
        padding = -depth % CACHE_LINE_HALVES
        if not heads.may_join(module, (first.dot, second.dot), copied, size):
            return False
    elif not _is_in_attention(op.result) or depth > MAX_HEAD_DIMENSION or copied > 2 * size:
        return False
    with ir.InsertionPoint(op), first.dot.location:
        total = stablehlo.convert(op.result.type, _one_dot(first, second, parts, padding, shape))
        if first.scale != 1:
            total = stablehlo.multiply(total, build.full(first.scale, total))
        for term in (first, second):
            if (rest := term.rest()) is not None:
                total = stablehlo.add(total, rest)
    frontend.replace(op, total)
    return True


def _are_alike(first: _Term, second: _Term) -> bool:
    def arithmetic(term: _Term) -> tuple[object, ...]:
        dot, values = decode.dot_attributes(term.dot), (*term.dot.operands, term.dot.result)
        return dot.precision, dot.rounds_to, *(decode.array_type(x)[1] for x in values)

    has_one_type = len({decode.array_type(x.value)[1] for x in first.operands}) == 1
    return has_one_type and arithmetic(first) == arithmetic(second)


def _is_in_attention(total: ir.Value) -> bool:
    """Whether it goes into a dot, through an exponential or as a factor of one."""
    tile = tiles.after(total)
    last = [x for x in tile if "dot" in map(decode.name_of, flow.users(x))]
    return any(decode.made_by(y) == "exponential" for x in last for y in tiles.before(x))


def _parts(ratio: float, dtype: dtypes.DType) -> int | None:
    """How many arrays of a type hold its elements times `ratio`. f16 lacks the range for any."""
    if ratio == 1:
        return 1
    if (
        dtype not in (dtypes.BF16, dtypes.F32)
        or not 1 / _GREATEST_RATIO <= abs(ratio) <= _GREATEST_RATIO
    ):
        return None
    is_a_power_of_two = math.frexp(abs(ratio))[0] == 0.5
    return 1 if is_a_power_of_two or dtype == dtypes.F32 else 2


def _sides(first: _Term, second: _Term) -> list[list[int]]:
    """The dimensions of the sum along which each side of the joined dot varies."""
    pairs = zip(first.operands, second.operands, strict=True)
    merged = (dict.fromkeys(a.dimensions + b.dimensions) for a, b in pairs)
    return [[d for d in side if d is not None] for side in merged]


def _one_dot(first: _Term, second: _Term, parts: int, padding: int, shape: list[int]) -> ir.Value:
    """The sum, in units of the first term's scale. It has `padding` more terms that are zero."""
    rows, columns = _sides(first, second)
    lhs, more_lhs = (x.operands[0].along(rows, shape) for x in (first, second))
    rhs, more_rhs = (x.operands[1].along(columns, shape) for x in (first, second))
    scaled = _scaled(more_lhs, second.scale / first.scale, parts)
    lhs = _side_by_side([lhs, *scaled], padding)
    rhs = _side_by_side([rhs, *[more_rhs] * parts], padding)

    batch = [d for d in rows if d in columns]
    order = [*batch, *(d for d in rows + columns if d not in batch)]
    numbers = stablehlo.DotDimensionNumbers.get(
        list(map(rows.index, batch)), list(map(columns.index, batch)), [len(rows)], [len(columns)]
    )
    attributes = {name: first.dot.attributes[name] for name in first.dot.attributes}
    attributes["dot_dimension_numbers"] = numbers
    result = build.like(first.dot.result, [shape[d] for d in order])
    dot = ir.Operation.create(first.dot.name, [result], [lhs, rhs], attributes)
    return stablehlo.transpose(dot.result, [order.index(d) for d in range(len(shape))])


def _side_by_side(arrays: list[ir.Value], padding: int) -> ir.Value:
    *shape, _ = arrays[0].type.shape
    zeros = [build.full(0, arrays[0], [*shape, padding])] if padding else []
    return stablehlo.concatenate([*arrays, *zeros], len(shape))


def _scaled(x: ir.Value, ratio: float, parts: int) -> list[ir.Value]:
    if ratio == 1:
        return [x]
    wide = build.in_f32(x)
    product = stablehlo.multiply(wide, build.full(ratio, wide))
    if parts == 1:
        return [stablehlo.convert(x.type, product)]
    high = stablehlo.reduce_precision(product, 8, 7)  # XLA would drop a pair of conversions.
    return [stablehlo.convert(x.type, y) for y in (high, stablehlo.subtract(product, high))]
