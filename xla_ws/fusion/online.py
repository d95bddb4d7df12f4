"""Rewrites a row's reductions so that one pass over its tiles computes them.

A softmax needs its row's maximum and sum before it can give any element. But each element is a
product of two parts,

    exp(s - r) * g = (exp(s - top) * g) * exp(top - r)

where `top` is the row's greatest `s`, `r` is any value of the row, and `g` any of the tile. The
first part can be summed as the tiles go by, rescaled whenever `top` grows. The second is the same
along the row, so it multiplies the finished sum.
"""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.dtypes import BOOL, F32
from xla_ws.errors import Refusal
from xla_ws.fusion.expression import Apply, Constant, Expression, Fold, Step
from xla_ws.fusion.indexing import Axes


@dataclass(frozen=True)
class _Shifted:
    """`score`, less each shift in turn. Their sum would lose `log(l)` beside a maximum of -1e9."""

    score: int
    shifts: tuple[int, ...]


@dataclass(frozen=True)
class _Scaled:
    """`tile * factor`. A missing part is one."""

    tile: int | None
    factor: int | None = None
    is_weighted: bool = False
    """`tile` is proportional to `exp(s - top)`."""
    has_zeros: bool = False
    """A select has cleared elements, and they must stay zero even if the factor is NaN."""


def online(expression: Expression, keys: Axes) -> Expression:
    """An equal expression, in which a tile's values depend on a fold only through one `weight`."""
    return _Rewrite(expression, keys).result


class _Rewrite:
    def __init__(self, source: Expression, keys: Axes) -> None:
        self._source, self._keys = source, keys
        self._steps: dict[Step, int] = {}
        self._forms: list[int | _Shifted | _Scaled] = []
        late: set[int] = set()
        for i, step in enumerate(source.steps):
            args = step.args if isinstance(step, Apply) else ()
            if isinstance(step, Fold) or late.intersection(args):
                late.add(i)
            if isinstance(step, Fold):
                self._forms.append(self._fold(step))
            elif isinstance(step, Apply) and i in late and not self._is_row(i):
                self._forms.append(self._late_tile(step))
            elif isinstance(step, Apply):
                self._forms.append(self._add(dataclasses.replace(step, args=self._plain(args))))
            else:
                self._forms.append(self._add(step))
        if sum(isinstance(step, Fold) and step.op == "weight" for step in self._steps) > 1:
            raise Refusal("it takes the exponential of two different scores")
        self.result = Expression(tuple(self._steps), self._plain(source.results)).pruned()

    def _fold(self, step: Fold) -> int:
        form = self._forms[step.args[0]]
        if isinstance(form, int):
            return self._maximum(form) if step.op == "maximum" else self._over(step, form)
        if isinstance(form, _Shifted) or step.op == "maximum" or form.tile is None:
            raise Refusal("a reduction of its scores needs a pass of its own")
        total = self._over(step, form.tile)
        scaled = total if form.factor is None else self._apply("multiply", total, form.factor)
        if not form.has_zeros:
            return scaled
        zero = self._add(Constant("0.0", F32))
        is_zero = self._add(Apply("compare", (total, zero), BOOL, (("relation", "=="),)))
        return self._apply("select", is_zero, zero, scaled)

    def _late_tile(self, step: Apply) -> _Shifted | _Scaled:
        first, *rest = (self._forms[arg] for arg in step.args)
        if step.op == "convert" and dtypes.is_float(step.dtype) and not isinstance(first, int):
            return first
        if step.op == "subtract" and isinstance(rest[0], int) and self._is_row(step.args[1]):
            if isinstance(first, int):
                return _Shifted(first, (rest[0],))
            if isinstance(first, _Shifted):
                return _Shifted(first.score, (*first.shifts, rest[0]))
        if step.op == "exponential" and isinstance(first, _Shifted):
            top = self._maximum(first.score)
            weight = self._add(Fold("weight", (self._narrowest(first.score), top), F32))
            power = functools.reduce(functools.partial(self._apply, "subtract"), first.shifts, top)
            factor = self._apply("exponential", power)
            return _Scaled(weight, factor, is_weighted=True)
        if step.op in ("multiply", "divide"):
            return self._product(step.op, *map(self._scaled, step.args))
        if step.op == "select" and isinstance(first, int):
            for kept, cleared in ((1, 2), (2, 1)):
                other, form = self._source.steps[step.args[cleared]], rest[kept - 1]
                if other == Constant("0.0", step.dtype) and isinstance(form, _Scaled):
                    if form.tile is None:
                        break
                    args = {kept: form.tile, cleared: self._add(other)}
                    tile = self._apply("select", first, args[1], args[2])
                    return dataclasses.replace(form, tile=tile, has_zeros=True)
        raise Refusal(f"`{step.op}` of its normalized scores cannot be done in one pass")

    def _scaled(self, number: int) -> _Scaled:
        form = self._forms[number]
        if isinstance(form, _Shifted):
            raise Refusal("it scales its scores after subtracting their maximum")
        if isinstance(form, int):
            return _Scaled(None, form) if self._is_row(number) else _Scaled(form)
        return form

    def _product(self, op: str, a: _Scaled, b: _Scaled) -> _Scaled:
        if b.is_weighted and (a.is_weighted or op == "divide"):
            raise Refusal("it is not linear in its probabilities")

        def combined(x: int | None, y: int | None) -> int | None:
            if y is None or (x is None and op == "multiply"):
                return x if y is None else y
            return self._apply(op, self._add(Constant("1.0", F32)) if x is None else x, y)

        flags = a.is_weighted or b.is_weighted, a.has_zeros or b.has_zeros
        return _Scaled(combined(a.tile, b.tile), combined(a.factor, b.factor), *flags)

    def _maximum(self, score: int) -> int:
        return self._add(Fold("maximum", (self._narrowest(score),), F32, over=self._keys))

    def _narrowest(self, number: int) -> int:
        """The value before any widening, so that equal maxima are found equal."""
        steps = list(self._steps)
        while isinstance(step := steps[number], Apply) and (step.op, step.dtype) == (
            "convert",
            F32,
        ):
            if steps[step.args[0]].dtype not in dtypes.HALVES:
                break
            number = step.args[0]
        return number

    def _over(self, fold: Fold, tile: int) -> int:
        return self._add(dataclasses.replace(fold, args=(tile,)))

    def _plain(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        forms = [self._forms[number] for number in numbers]
        return tuple(form for form in forms if isinstance(form, int))

    def _is_row(self, number: int) -> bool:
        return self._source.axes[number].isdisjoint(self._keys)

    def _apply(self, op: str, *args: int) -> int:
        return self._add(Apply(op, args, F32))

    def _add(self, step: Step) -> int:
        return self._steps.setdefault(step, len(self._steps))
