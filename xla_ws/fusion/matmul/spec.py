"""What a matmul kernel must compute, and which axes are its rows and which its columns."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypedDict

from xla_ws.fusion.ir.expression import Expression, remembered
from xla_ws.fusion.ir.indexing import Axes, Axis, Inexpressible, extent
from xla_ws.fusion.ir.instructions import Dot, Groups, Id, Load, LocalMax, Pointwise, Reduction
from xla_ws.fusion.ir.widening import is_widening
from xla_ws.fusion.spec import KernelSpec, Result
from xla_ws.targets.limits import WIDEST_TILE
from xla_ws.utils.integers import ceil_div

GROUP = WIDEST_TILE
"""The positions of a `grouped` axis that share a value."""


@dataclass(frozen=True)
class MatmulSpec(KernelSpec):
    """A result is a tile, a `Stack` of tiles, or a reduction over a block or all the columns."""

    kind: ClassVar[str] = "matmul"

    overwrites: Load | None = None
    """An input that lies as the first output does, and gives it its memory."""
    grouped: Axis | None = None
    """A row or a column axis. An index may also run along `groups_of` it."""
    is_transposed: bool = False
    """Whether its dot must have the bits of another kernel's, whose rows are its columns."""

    @functools.cached_property
    def phases(self) -> list[dict[Id, Dot]]:
        """The dots of each main loop.

        `silu(x @ w) * (x @ u)` has one loop with two accumulators. `x @ w + y @ u` has two loops,
        one after the other, that add to one accumulator.
        """
        dots = self.expression.of_type(Dot)
        if not dots or _can_share_an_accumulator(self.expression):
            return [{i: dot} for i, dot in dots.items()]
        return [dots]

    @property
    def groups(self) -> Groups | None:
        """If its dots are ragged, they all have these."""
        return next((dot.groups for dot in self.dots), None)

    @property
    def block(self) -> Axes:
        """The last of the columns, if the epilogue finds a scale for each block of those."""
        return next((x.over for x in self.expression.of_type(LocalMax).values()), ())

    @property
    def stored(self) -> list[Result]:
        return [y for y in self.results if y not in self.reduced and y not in self.of_blocks]

    @functools.cached_property
    def reduced(self) -> list[Result]:
        reductions = self.expression.of_type(Reduction).keys() - self.expression.of_type(LocalMax)
        return [y for y in self.results if y.id in reductions]

    @functools.cached_property
    def of_blocks(self) -> list[Result]:
        """The results that have one value for each `block`."""
        others = (y for y in self.results if self.block and y not in self.reduced)
        return [y for y in others if set(self.block).isdisjoint(y.index.axes)]

    @property
    def sizes(self) -> dict[str, int]:
        leading_dots = (next(iter(phase.values())) for phase in self.phases)
        return {**super().sizes, "k": sum(extent(dot.over) for dot in leading_dots)}


def groups_of(axes: Axes, size: int = GROUP) -> Axis:
    """An axis that counts off the positions of `axes` by `size`. The last group may be short."""
    return Axis("group", 1, ceil_div(extent(axes), size))


class TileSpace(TypedDict):
    """Some fields of a `KernelSpec`. The expression's dots have the rows on their left."""

    batch: Axes
    rows: Axes
    columns: Axes
    contracted: Axes
    expression: Expression


@remembered
def tile_space(expression: Expression, axes: Axes) -> TileSpace:
    """Sorts `axes` into rows, columns and batch, and swaps the dots' operands to agree with that.

    The columns are the side that is reduced, since a thread holds many columns of one row. With
    no reduction they are the side along which the output runs. So `(x @ w).T` is computed as
    `w.T @ x.T`, and so is the dot in `(x @ w).sum(0)`.
    """
    dots = expression.of_type(Dot)
    reductions = expression.of_type(Reduction).values()
    reduced = [set(x.over) for x in reductions if x.over and not isinstance(x, LocalMax)]
    may_be_columns = set(axes).intersection(*reduced)

    def rows_and_columns(oriented: Sequence[Dot]) -> tuple[Axes, Axes]:
        left = {axis for dot in oriented for axis in dot.lhs.index.axes}
        # Ragged rows are rows even if they are all alike, as in the gradient of a sum.
        left.update(axis for dot in oriented if dot.groups for axis in dot.groups.ragged)
        right = {axis for dot in oriented for axis in dot.rhs.index.axes}
        rows, columns = left - right, (right - left) & may_be_columns
        return tuple(a for a in axes if a in rows), tuple(a for a in axes if a in columns)

    def merit(oriented: Sequence[Dot]) -> tuple[int, Sequence[bool]]:
        """The smallest batch is best, and after that the innermost columns."""
        rows, columns = rows_and_columns(oriented)
        return extent(rows + columns), [axis in columns for axis in reversed(axes)]

    def sums_some_columns(dot: Dot) -> bool:
        own = set(dot.rhs.index.axes).difference(dot.lhs.index.axes)
        return bool(own & may_be_columns and own - may_be_columns)

    orientations = list(itertools.product(*map(_orientations, dots.values())))
    if len(dots) == 1 and all(sums_some_columns(dot) for (dot,) in orientations):
        # GroupNorm sums some of each side. Either way there is a batch, so the longer sum decides.
        best = max(orientations, key=lambda x: (extent(rows_and_columns(x)[1]), merit(x)))
    else:
        best = max(orientations, key=merit)
    rows, columns = rows_and_columns(best)
    if reduced and not columns:
        raise Inexpressible
    return TileSpace(
        batch=tuple(axis for axis in axes if axis not in rows + columns),
        rows=rows,
        columns=columns,
        contracted=best[0].over,
        expression=expression.with_instructions(dict(zip(dots, best, strict=True))),
    )


def _orientations(dot: Dot) -> tuple[Dot, ...]:
    """Ragged rows stay rows, since only those can start anywhere."""
    return (dot,) if dot.groups and not dot.groups.are_contracted else (dot, dot.swapped)


@remembered
def _can_share_an_accumulator(expression: Expression) -> bool:
    """Their operands must also lie alike, since the dots then share a ring of buffers."""
    layouts = {
        (_is_k_major(dot.lhs, dot), _is_k_major(dot.rhs, dot), bool(dot.scales))
        for dot in expression.of_type(Dot).values()
    }
    return _only_adds_its_dots(expression) and len(layouts) == 1


def _is_k_major(operand: Load, dot: Dot) -> bool:
    return any(operand.index.stride(axis) == 1 for axis in dot.over)


def _only_adds_its_dots(expression: Expression) -> bool:
    """Whether nothing sees a dot's result, or rounds it, before all of them are added."""
    dots, uses = expression.of_type(Dot), expression.uses()
    dots_in_sum = dict.fromkeys(dots, 1)
    for i, instruction in expression.of_type(Pointwise).items():
        is_linear = instruction.op == "add" or is_widening(instruction)
        terms = [arg for arg in instruction.args if arg in dots_in_sum]
        are_private = all(uses[term] == 1 and term not in expression.rounded for term in terms)
        if terms and is_linear and are_private:
            dots_in_sum[i] = sum(dots_in_sum[term] for term in terms)
    return len(dots) in dots_in_sum.values()
