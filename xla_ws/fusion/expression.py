"""An expression over a tile space, as a list of steps that refer to earlier ones by number.

Expressions are compared by structure, so that equal fusions share a kernel.
"""

import ast
import dataclasses
import functools
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.fusion.indexing import Axes, Axis, Index, extent
from xla_ws.hlo.locations import UNKNOWN, Source
from xla_ws.pointwise import OPS, is_fragile


@dataclass(frozen=True)
class Load:
    """An element of one of the fusion's inputs."""

    input: int
    index: Index
    dtype: DType

    @property
    def bytes(self) -> int:
        return extent(self.index.axes) * self.dtype.itemsize


@dataclass(frozen=True)
class Product:
    """A dot: `lhs * rhs`, summed over the contracted axes."""

    lhs: Load
    rhs: Load
    dtype: DType
    source: Source = field(default=UNKNOWN, compare=False)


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
    """A step that looks along a whole row: the axes `over` go, and the axes `along` come.

    `op` is `add` or `maximum`; `contract`, a dot with the fusion's values; or `weight`, which is
    `exp(score - top)` for the greatest score so far and keeps its axes.
    """

    over: Axes = ()
    along: Axes = ()


type Step = Load | Product | Iota | Constant | Apply


@dataclass(frozen=True)
class Expression:
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def of_type[T](self, kind: type[T]) -> dict[int, T]:
        return {i: step for i, step in enumerate(self.steps) if isinstance(step, kind)}

    @functools.cached_property
    def axes(self) -> list[frozenset[Axis]]:
        """The axes that each step depends on."""
        axes: list[frozenset[Axis]] = []
        for step in self.steps:
            match step:
                case Fold():
                    axes.append(axes[step.args[0]].difference(step.over).union(step.along))
                case Apply():
                    axes.append(frozenset().union(*(axes[arg] for arg in step.args)))
                case Product():
                    axes.append(frozenset(step.lhs.index.axes + step.rhs.index.axes))
                case Constant():
                    axes.append(frozenset())
                case _:
                    axes.append(frozenset(step.index.axes))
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
        op = OPS[step.op]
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

    def pruned(self) -> "Expression":
        number = {old: new for new, old in enumerate(sorted(self.upstream(self.results)))}
        steps = tuple(
            dataclasses.replace(step, args=tuple(number[arg] for arg in step.args))
            if isinstance(step := self.steps[old], Apply)
            else step
            for old in number
        )
        return Expression(steps, tuple(number[result] for result in self.results))
