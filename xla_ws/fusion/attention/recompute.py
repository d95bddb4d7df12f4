"""Makes the backward pass's arithmetic on a tile as short as a hand-written kernel's.

JAX writes `(dP / l - t) * E * scale`. Here a value is carried as a tile times a monomial in values
of its row, so that the `l`s cancel, and what is left is `(dP * a + b) * exp2(s * c + d)`. Then XLA
prepares the vectors, such as `b` and `d`, ahead of the kernel.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.dtypes import F32
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent, in_order, row_major
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Load,
    Max,
    Operation,
    Probability,
    Reduction,
    is_evaluable,
)
from xla_ws.fusion.softmax import softmax_scale
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.utils.integers import round_up

LOG2_E = math.log2(math.e)
_LARGEST_OFFSET = 256.0
"""That an FMA may subtract in a softmax's exponent. Its rounding moves the result by 1e-5."""

VECTOR_PITCH = ALIGNMENT // F32.itemsize
"""Elements that divide the distance between two vectors, as TMA needs."""


@dataclass(frozen=True)
class _Scaled:
    """`tile * constant`, times each step of `powers` to its power. A missing tile is one."""

    tile: int | None = None
    constant: float = 1.0
    powers: tuple[tuple[int, int], ...] = ()

    def times(self, other: "_Scaled", power: int = 1) -> "_Scaled":
        """By the other's monomial alone."""
        powers = collections.Counter(dict(self.powers))
        powers.update({step: n * power for step, n in other.powers})
        left = tuple(sorted((step, n) for step, n in powers.items() if n))
        return _Scaled(self.tile, self.constant * other.constant**power, left)


def shortened(masked: Expression, unmasked: Expression, keys: Axes, queries: Axes) -> Expression:
    """One expression with the results of each variant in turn.

    The masked one is right for scores of any size. If the other is not, one more result follows:
    whether a head has a maximum that is too large for it.
    """
    steps = Builder()
    careful = _Algebra(masked, keys, steps, subtracts_first=True)
    results = [*careful.results, *_Algebra(unmasked, keys, steps, subtracts_first=False).results]
    scores = [weight.args[0] for weight in unmasked.of_type(Probability).values()]
    left = {fill for score in scores for fill in softmax_scale.fills(unmasked, score)}
    for weight in masked.of_type(Probability).values():
        if weight.is_moderate:
            fills = [x for x in softmax_scale.fills(masked, weight.args[0]) if x not in left]
            top = careful.copy_of(weight.args[1])
            results.append(_has_a_large_maximum(steps, top, weight.scale, fills, queries))
    return steps.expression(results).pruned()


def _has_a_large_maximum(
    steps: Builder, top: int, scale: float, fills: Sequence[float], queries: Axes
) -> int:
    """1 or 0. The `fills` are in no block without the mask, so they do not count as a maximum."""
    for fill in (-math.inf, *fills):
        is_filled = steps.compare(top, "==", steps.constant(fill))
        top = steps.apply("select", is_filled, steps.constant(0), top)
    limit = steps.constant(_LARGEST_OFFSET / (scale * LOG2_E))
    is_large = steps.compare(steps.apply("abs", top), ">", limit)
    flags = steps.apply("select", is_large, steps.constant(1), steps.constant(0))
    return steps.add(Max((flags,), F32, over=queries))


class _Algebra:
    """Scores are copied as they are, so that they are the forward pass's."""

    def __init__(
        self, source: Expression, keys: Axes, steps: Builder, subtracts_first: bool
    ) -> None:
        self._source, self._steps, self._subtracts_first = source, steps, subtracts_first
        self._plain: list[int] = []
        self._forms: list[_Scaled] = []
        self._affine: set[int] = set()
        weights = source.of_type(Probability)
        late = source.downstream([*weights, *list(source.of_type(Dot))[1:]])
        for i, step in enumerate(source.instructions):
            copy = steps.add(renumbered(step, self._plain.__getitem__))
            is_row = source.axes[i].isdisjoint(keys)
            form = _Scaled(None, powers=((copy, 1),)) if is_row else _Scaled(copy)
            if isinstance(step, Constant) and dtypes.is_float(step.dtype):
                form = _Scaled(None, step.value) if 1e-10 < abs(step.value) < 1e10 else form
            elif isinstance(step, Reduction) and i in weights:
                form = _Scaled(copy := self._weight(step))
            elif isinstance(step, Operation) and step.dtype == F32 and (i in late or is_row):
                form = self._form(step) or form
                copy = copy if is_row else self._value(form)
            self._plain.append(copy)
            self._forms.append(form)
        self.results = [self._plain[i] for i in source.results]

    def copy_of(self, step: int) -> int:
        return self._plain[step]

    def _weight(self, weight: Reduction) -> int:
        """One FMA and one exp2, after a subtraction if the scores may be large."""
        apply, constant = self._steps.apply, self._steps.constant
        tile, top, *totals = (self._plain[arg] for arg in weight.args)
        base, slope = self._steps.base(top), weight.scale * LOG2_E
        terms = [apply("multiply", apply("log", total), constant(-LOG2_E)) for total in totals]
        if self._subtracts_first or not weight.is_moderate:
            tile = apply("difference", tile, base)
        else:
            terms.append(apply("multiply", base, constant(-slope)))
        power = apply("multiply", tile, constant(slope))
        if terms:
            power = apply("add", power, functools.reduce(functools.partial(apply, "add"), terms))
        return apply("fast_exp2", power)

    def _form(self, step: Operation) -> _Scaled | None:
        if isinstance(step, Reduction):
            return None
        a, b, *_ = (self._forms[arg] for arg in step.args * 2)
        if step.op == "negate":
            return a.times(_Scaled(None, -1))
        if step.op == "multiply":
            tiles = [x.tile for x in (a, b) if x.tile is not None]
            tile = (
                self._steps.apply("multiply", *tiles)
                if len(tiles) == 2
                else next(iter(tiles), None)
            )
            return dataclasses.replace(a.times(b), tile=tile)
        if step.op == "divide" and b.tile is None:
            return a.times(b, -1)
        if step.op in ("add", "subtract"):
            b = b.times(_Scaled(None, -1)) if step.op == "subtract" else b
            return self._sum(a, b) if a.tile is not None else self._sum(b, a)
        if step.op == "select":
            return self._cleared(step)
        return None

    def _sum(self, a: _Scaled, b: _Scaled) -> _Scaled | None:
        """Takes out the first's monomial, if that cannot be zero."""
        if factored := self._factored(a, b) or self._factored(b, a):
            return factored
        is_safe = a.powers == b.powers or (b.tile is None and all(n < 0 for _, n in a.powers))
        if a.tile is None or not is_safe:
            return None
        total = self._steps.apply("add", a.tile, self._value(b.times(a, -1)))
        if b.tile is None and isinstance(self._steps[a.tile], Dot):
            self._affine.add(total)
        return dataclasses.replace(a, tile=total)

    def _factored(self, a: _Scaled, b: _Scaled) -> _Scaled | None:
        """`E * dP + E * t` as `E * (dP + t)`. JAX 0.12 writes the former."""
        product = None if a.tile is None else self._steps[a.tile]
        if (
            not isinstance(product, Operation)
            or product.op != "multiply"
            or b.tile not in product.args
        ):
            return None
        other = product.args[1 - product.args.index(b.tile)]
        offset = dataclasses.replace(b.times(a, -1), tile=None)
        divisors = {step for step, power in b.powers if power < 0}
        if any(power < 0 and step not in divisors for step, power in offset.powers):
            return None
        inner = self._sum(_Scaled(other), offset)
        assert inner and inner.tile is not None and b.tile is not None
        return dataclasses.replace(a, tile=self._steps.apply("multiply", inner.tile, b.tile))

    def _cleared(self, step: Operation) -> _Scaled | None:
        """A constant passes through a select whose other branch is zero."""
        args = [self._plain[arg] for arg in step.args]
        for kept, cleared in ((1, 2), (2, 1)):
            form, other = self._forms[step.args[kept]], self._steps[args[cleared]]
            if isinstance(other, Constant) and other.value == 0 and form.tile is not None:
                args[kept] = self._value(dataclasses.replace(form, constant=1.0))
                return _Scaled(self._steps.apply("select", *args), form.constant)
        return None

    def _value(self, form: _Scaled) -> int:
        if form.tile is not None and (form.constant, form.powers) == (1, ()):
            return form.tile
        factor = self._steps.constant(form.constant)
        for step, power in sorted(form.powers, key=lambda item: -item[1]):
            for _ in range(abs(power)):
                factor = self._steps.apply("multiply" if power > 0 else "divide", factor, step)
        if form.tile is None:
            return factor
        sunk = self._sunk(form.tile, factor)
        return self._steps.apply("multiply", form.tile, factor) if sunk is None else sunk

    def _sunk(self, tile: int, factor: int) -> int | None:
        """`tile * factor`, if an addition in it can take the factor and become an FMA."""
        step, apply = self._steps[tile], self._steps.apply
        if not isinstance(step, Operation):
            return None
        if tile in self._affine:
            return apply("add", *(apply("multiply", arg, factor) for arg in step.args))
        places = range(2) if step.op == "multiply" else range(0)
        if step.op == "select" and isinstance(self._steps[factor], Constant):
            zero = self._steps.constant(0)
            places = range(1, 3) if zero in step.args else places
        for n in places:
            if (sunk := self._sunk(step.args[n], factor)) is not None:
                return apply(step.op, *step.args[:n], sunk, *step.args[n + 1 :])
        return None


def prepared(
    expression: Expression, keys: Axes, queries: Axes, first_input: int
) -> tuple[Expression, dict[Load, int]]:
    """Loads what is the same for all keys, in place of computing it. Also gives each load's step.

    The loads read new inputs, numbered from `first_input`, in which `queries` are contiguous.
    """
    steps, on_tile = expression.instructions, expression.downstream(expression.of_type(Dot))
    beyond_xla = expression.downstream(i for i, x in enumerate(steps) if not is_evaluable(x))
    loaded = expression.downstream(expression.of_type(Load))
    ready = {
        i
        for i in loaded - on_tile - beyond_xla
        if isinstance(steps[i], Operation)
        and steps[i].dtype == F32
        and expression.axes[i].isdisjoint(keys)
    }
    read = sorted(expression.upstream(expression.results, stop=ready) & ready)
    loads = {
        i: Load(first_input + n, _vector(expression.axes[i], queries), F32)
        for n, i in enumerate(read)
    }
    changed = tuple(loads.get(i, step) for i, step in enumerate(steps))
    return Expression(changed, expression.results).pruned(), {x: i for i, x in loads.items()}


def _vector(axes: frozenset[Axis], queries: Axes) -> Index:
    if axes.isdisjoint(queries):
        return row_major(in_order(axes))
    pitch = round_up(extent(queries), VECTOR_PITCH)
    return row_major(in_order(axes.difference(queries))) * pitch + row_major(queries)
