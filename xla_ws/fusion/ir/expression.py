"""An expression over a tile space, as a list of steps that refer to earlier ones by number.

Expressions are compared by structure, so that equal fusions share a kernel.
"""

import ast
import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent
from xla_ws.hlo.locations import UNKNOWN, Source
from xla_ws.pointwise import ALL_OPS, is_fragile


@dataclass(frozen=True)
class Load:
    """An element of one of the fusion's inputs."""

    input: int
    index: Index
    dtype: DType
    is_split: bool = False
    """It is a dot's f32 operand, which MMAs read as a high and a low part in bf16."""

    @property
    def bytes(self) -> int:
        return extent(self.index.axes) * self.dtype.itemsize


@dataclass(frozen=True)
class Product:
    """A dot: `lhs * rhs`, summed over some axes."""

    lhs: Load
    rhs: Load
    dtype: DType
    over: Axes
    source: Source = field(default=UNKNOWN, compare=False)

    @property
    def swapped(self) -> "Product":
        return dataclasses.replace(self, lhs=self.rhs, rhs=self.lhs)


@dataclass(frozen=True)
class Iota:
    index: Index
    dtype: DType


@dataclass(frozen=True)
class Constant:
    literal: str
    """Text, under which 0.0 and -0.0 differ and NaN equals itself."""
    dtype: DType

    @property
    def value(self) -> float | int:
        return (
            float(self.literal) if dtypes.is_float(self.dtype) else ast.literal_eval(self.literal)
        )


@dataclass(frozen=True)
class Apply:
    op: str
    args: tuple[int, ...]
    dtype: DType
    attributes: tuple[tuple[str, Any], ...] = ()
    source: Source = field(default=UNKNOWN, compare=False)


@dataclass(frozen=True)
class Fold(Apply):
    """A step that looks along the axes `over`, which go.

    `op` is `add`, `maximum` or `any`. Or it is `weight`, which keeps its axes: `exp(score - top)`,
    where `top` is the greatest score so far, divided by a third argument if there is one.
    So does `distance`: `score - top`. A sum with that as a factor has a second argument, the same
    sum without it, by which it is corrected as `top` grows. A `peak` is the greatest within a group
    of columns, or zero if that is infinity: see `Matmul.grouped`.
    """

    over: Axes = ()

    @property
    def scale(self) -> float:
        """What a `weight` multiplies its exponent by: see `softmax_scale`."""
        return float(dict(self.attributes).get("scale", 1.0))

    @property
    def is_moderate(self) -> bool:
        """Whether a `weight`'s scores hold no penalty that would overflow when it is scaled."""
        return bool(dict(self.attributes).get("is_moderate"))


@dataclass(frozen=True, kw_only=True)
class Contraction(Fold):
    """A dot of a tile with `values`, whose axes `along` take the place of those summed.

    A second argument keeps its operands within the range of f16: see `ranges`.
    """

    values: Load
    along: Axes
    is_wide: bool = False
    """The tile must keep the accuracy and the range of TF32: see `precision`."""


@dataclass(frozen=True, kw_only=True)
class Stack(Apply):
    """A result that has each argument at its own position `along` one more axis."""

    along: Axis


type Step = Load | Product | Iota | Constant | Apply


def _axes(step: Step, earlier: Sequence[frozenset[Axis]]) -> frozenset[Axis]:
    match step:
        case Contraction():
            return earlier[step.args[0]].union(step.values.index.axes).difference(step.over)
        case Fold():
            return frozenset().union(*(earlier[arg] for arg in step.args)).difference(step.over)
        case Apply():
            return frozenset().union(*(earlier[arg] for arg in step.args))
        case Product():
            return frozenset(step.lhs.index.axes + step.rhs.index.axes).difference(step.over)
        case Constant():
            return frozenset()
    return frozenset(step.index.axes)


def is_evaluable(step: Step) -> bool:
    """Whether it can be handed back to XLA."""
    if not isinstance(step, Apply) or step.op in ("convert", "compare", "finite_abs", "as_written"):
        return True
    return step.op in ALL_OPS and ALL_OPS[step.op].lax is not None


def renumbered[T: Step](step: T, number: Callable[[int], int]) -> T:
    """`step`, with new numbers for its arguments."""
    if isinstance(step, Apply):
        return dataclasses.replace(step, args=tuple(map(number, step.args)))
    return step


@dataclass(frozen=True)
class Expression:
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def of_type[T](self, kind: type[T]) -> dict[int, T]:
        return {i: step for i, step in enumerate(self.steps) if isinstance(step, kind)}

    def folds(self, op: str) -> dict[int, Fold]:
        return {i: fold for i, fold in self.of_type(Fold).items() if fold.op == op}

    @property
    def operands(self) -> list[Load]:
        """Those of the products, then the values of the contractions."""
        sides = (x for step in self.of_type(Product).values() for x in (step.lhs, step.rhs))
        values = (step.values for step in self.of_type(Contraction).values())
        return list(dict.fromkeys((*sides, *values)))

    @property
    def loads(self) -> list[Load]:
        """The `operands`, then the steps that are loads."""
        return [*self.operands, *self.of_type(Load).values()]

    @property
    def weight(self) -> int | None:
        """The first fold that is a `weight`. With no softmax there is none."""
        return next(iter(self.folds("weight")), None)

    def uses(self) -> collections.Counter[int]:
        """How often each step is an argument or a result."""
        args = (arg for step in self.of_type(Apply).values() for arg in step.args)
        return collections.Counter((*args, *self.results))

    @functools.cached_property
    def axes(self) -> list[frozenset[Axis]]:
        """The axes that each step depends on."""
        axes: list[frozenset[Axis]] = []
        for step in self.steps:
            axes.append(_axes(step, axes))
        return axes

    @functools.cached_property
    def rounded(self) -> frozenset[int]:
        """The steps that must be rounded to their written type, because a fragile one follows.

        `floor(x @ w)` in f32 would differ by whole units from the program's, and
        `sqrt(1 - x @ w)` could be NaN where the program's is zero.
        """
        folds = self.of_type(Fold)
        applied = (step for i, step in self.of_type(Apply).items() if i not in folds)
        operands = (arg for x in applied if is_fragile(x.op, x.dtype) for arg in x.args)
        return frozenset(self.upstream(operands, stop=folds).difference(folds))

    def form(self, number: int) -> tuple[str, int]:
        """The template that evaluates an `Apply` step, and its cost."""
        step = self.steps[number]
        assert isinstance(step, Apply)
        op = ALL_OPS[step.op]
        if op.bfloat16 and step.dtype == dtypes.BF16 and number not in self.rounded:
            return op.bfloat16
        return op.template(self.steps[step.args[0]].dtype) or "", op.cost

    def upstream(self, roots: Iterable[int], stop: Container[int] = ()) -> set[int]:
        """`roots`, and all the steps that they are computed from, going no further than `stop`."""
        needed = set(roots)
        for i, step in reversed(self.of_type(Apply).items()):
            if i in needed and i not in stop:
                needed.update(step.args)
        return needed

    def downstream(self, roots: Iterable[int], stop: Container[int] = ()) -> set[int]:
        """`roots`, and all the steps that are computed from them, short of `stop`."""
        reached = set(roots)
        for i, step in self.of_type(Apply).items():
            if i not in stop and not reached.isdisjoint(step.args):
                reached.add(i)
        return reached

    def pruned(self) -> "Expression":
        number = {old: new for new, old in enumerate(sorted(self.upstream(self.results)))}
        steps = tuple(renumbered(self.steps[old], number.__getitem__) for old in number)
        return Expression(steps, tuple(number[result] for result in self.results))

    def giving(self, results: Iterable[int]) -> "Expression":
        return Expression(self.steps, tuple(results)).pruned()

    def with_steps(self, changes: Mapping[int, Step]) -> "Expression":
        return Expression(tuple(changes.get(i, x) for i, x in enumerate(self.steps)), self.results)

    def with_loads(self, change: Callable[[Load], Load]) -> "Expression":
        """Changes every load, the operands of dots among them."""

        def changed(step: Step) -> Step:
            match step:
                case Product():
                    return dataclasses.replace(step, lhs=change(step.lhs), rhs=change(step.rhs))
                case Contraction():
                    return dataclasses.replace(step, values=change(step.values))
            return change(step) if isinstance(step, Load) else step

        return Expression(tuple(map(changed, self.steps)), self.results)


class Steps:
    """An expression in the making. Equal steps get one number."""

    def __init__(self) -> None:
        self.axes: list[frozenset[Axis]] = []
        self._steps: list[Step] = []
        self._numbers: dict[Step, int] = {}

    def __getitem__(self, number: int) -> Step:
        return self._steps[number]

    def add(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self._steps)
            self._steps.append(step)
            self.axes.append(_axes(step, self.axes))
        return self._numbers[step]

    def apply(self, op: str, *args: int) -> int:
        return self.add(Apply(op, args, dtypes.F32))

    def constant(self, value: float) -> int:
        return self.add(Constant(repr(float(value)), dtypes.F32))

    def compare(self, a: int, relation: str, b: int) -> int:
        return self.add(Apply("compare", (a, b), dtypes.BOOL, (("relation", relation),)))

    def base(self, top: int) -> int:
        """What a softmax subtracts: a row's maximum, or zero where that is minus infinity."""
        is_empty = self.compare(top, "==", self.constant(-math.inf))
        return self.apply("select", is_empty, self.constant(0), top)

    def expression(self, results: Iterable[int] = ()) -> Expression:
        return Expression(tuple(self._steps), tuple(results))
