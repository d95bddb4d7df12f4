"""What XLA runs around a kernel that computes only the heart of its fusion."""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws.dtypes import F32, I32, DType
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Constant,
    Iota,
    Load,
    Pointwise,
    Reduction,
)
from xla_ws.fusion.spec import ArrayType, Computation, Result
from xla_ws.hlo.sharding.mesh import MeshAxes
from xla_ws.utils.integers import ceil_div


@dataclass(frozen=True)
class HostEpilogue(Computation):
    """The kernel gives the steps `given`, and XLA evaluates the rest."""

    given: tuple[Result, ...]
    columns: Axes
    across: MeshAxes
    """The devices that share out the `columns`. Each fold along those is merged over them."""


@dataclass(frozen=True)
class ChunkLoop(Computation):
    """The kernel gives tiles and their sums for `width` positions of the axis `cut` at a time.

    XLA contracts the tiles. Past the end of `cut` they are zero, so they can be padded.
    """

    axes: Axes
    cut: Axis
    width: int
    operand_type: DType

    @property
    def count(self) -> int:
        return ceil_div(self.cut.size, self.width)

    @property
    def chunk(self) -> Axis:
        return Axis("chunk", 1, self.width)

    def narrowed(self, axes: Axes) -> Axes:
        return tuple(self.chunk if axis == self.cut else axis for axis in axes)

    @functools.cached_property
    def sliced(self) -> dict[Load, Load]:
        """Each load that runs along `cut`, with the kernel's load of one chunk of it."""
        along = dict.fromkeys(load for load in self.expression.loads if self.cut in load.index.axes)
        return {
            load: Load(n, row_major(self.narrowed(load.index.nesting)), load.dtype)
            for n, load in enumerate(along, len(self.inputs) + 1)
        }

    @property
    def kernel_inputs(self) -> tuple[ArrayType, ...]:
        """The fusion's own, the position of the chunk, and the chunks of the `sliced`."""
        chunks = (ArrayType.over(x.index.nesting, x.dtype) for x in self.sliced.values())
        return *self.inputs, ArrayType((), I32), *chunks

    @functools.cached_property
    def kernel_results(self) -> dict[int, Axes]:
        """The steps that the kernel gives, tiles first, with the axes of each."""
        results = {y.id: self.expression.instructions[y.id] for y in self.results}
        tiles = (x.args[0] for x in results.values() if isinstance(x, ChainedDot))
        sums = (y for y in self.results if not isinstance(results[y.id], ChainedDot))
        return {
            **dict.fromkeys(tiles, self.narrowed(self.axes)),
            **{y.id: self.narrowed(y.index.nesting) for y in sums},
        }

    @property
    def kernel_outputs(self) -> tuple[ArrayType, ...]:
        folds = self.expression.of_type(Reduction)
        return tuple(
            ArrayType.over(axes, F32 if step in folds else self.operand_type)
            for step, axes in self.kernel_results.items()
        )

    @property
    def kernel_expression(self) -> Expression:
        steps, number = Builder(), list[int]()
        start = steps.add(Load(len(self.inputs), Index(), I32))

        def position(index: Index) -> int:
            terms = tuple(
                sorted(zip(self.narrowed(index.axes), dict(index.terms).values(), strict=True))
            )
            local = steps.add(Iota(Index(index.offset, terms), I32))
            if self.count == 1:
                return local
            stride = steps.add(Constant(repr(index.stride(self.cut)), I32))
            shift = steps.add(Pointwise("multiply", (start, stride), I32))
            return steps.add(Pointwise("add", (local, shift), I32))

        def inside(tile: int) -> int:
            if self.cut.size % self.width == 0:
                return tile
            at = position(row_major((self.cut,)))
            within = steps.compare(at, "<", steps.add(Constant(repr(self.cut.size), I32)))
            return steps.apply("select", within, tile, steps.constant(0))

        for step in self.expression.with_loads(lambda x: self.sliced.get(x, x)).instructions:
            if isinstance(step, Iota) and self.cut in step.index.axes:
                step = Pointwise("convert", (position(step.index),), step.dtype)
            elif isinstance(step, Reduction):
                tile = inside(number[step.args[0]])
                step = dataclasses.replace(step, args=(tile,), over=self.narrowed(step.over))
            else:
                step = renumbered(step, number.__getitem__)
            number.append(steps.add(step))
        folds = self.expression.of_type(Reduction)
        results = [number[i] if i in folds else inside(number[i]) for i in self.kernel_results]
        return steps.expression(results).pruned()
