"""Host wrappers: what XLA runs around a kernel that computes only a part of its fusion."""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws.dtypes import F32, I32, DType
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Constant,
    Id,
    Instruction,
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
    """The kernel computes the instructions `given`, and XLA evaluates the rest from those."""

    given: tuple[Result, ...]
    columns: Axes
    across: MeshAxes
    """The devices that share out the `columns`. Each reduction along those is merged over them."""


@dataclass(frozen=True)
class ChunkLoop(Computation):
    """XLA loops over the axis `cut`, and calls the kernel for `width` positions at a time.

    Each result is a chained dot or a sum. For a chained dot the kernel stores the tile, which XLA
    then multiplies. The tile is zero past the end of `cut`, so the last chunk can be padded.
    """

    axes: Axes
    cut: Axis
    width: int
    operand_type: DType
    """The type in which the tiles are stored."""

    @property
    def count(self) -> int:
        return ceil_div(self.cut.size, self.width)

    @property
    def chunk(self) -> Axis:
        """The axis that the kernel has in place of `cut`."""
        return Axis("chunk", 1, self.width)

    def narrowed(self, axes: Axes) -> Axes:
        return tuple(self.chunk if axis == self.cut else axis for axis in axes)

    @functools.cached_property
    def sliced(self) -> dict[Load, Load]:
        """Each load that runs along `cut`, with the kernel's load of one chunk of it."""
        along = dict.fromkeys(load for load in self.expression.loads if self.cut in load.index.axes)
        return {
            load: dataclasses.replace(
                load, input=n, index=row_major(self.narrowed(load.index.nesting))
            )
            for n, load in enumerate(along, len(self.inputs) + 1)
        }

    @property
    def kernel_inputs(self) -> tuple[ArrayType, ...]:
        """The fusion's own inputs, the start of the chunk, and a chunk of each `sliced` load."""
        chunks = (ArrayType.over(x.index.nesting, x.dtype) for x in self.sliced.values())
        return *self.inputs, ArrayType((), I32), *chunks

    @functools.cached_property
    def kernel_results(self) -> dict[Id, Axes]:
        """The instructions that the kernel gives, tiles first, with the axes of each."""
        tiles, sums = {}, {}
        for result in self.results:
            instruction = self.expression[result.id]
            if isinstance(instruction, ChainedDot):
                tiles[instruction.args[0]] = self.narrowed(self.axes)
            else:
                sums[result.id] = self.narrowed(result.index.nesting)
        return tiles | sums

    @property
    def kernel_outputs(self) -> tuple[ArrayType, ...]:
        reductions = self.expression.of_type(Reduction)
        return tuple(
            ArrayType.over(axes, F32 if i in reductions else self.operand_type)
            for i, axes in self.kernel_results.items()
        )

    @property
    def kernel_expression(self) -> Expression:
        return _ChunkRewriter(self).kernel_expression()


class _ChunkRewriter(Rewriter):
    """Rewrites a loop's expression for one chunk, whose start is known only at run time.

    In chunks of 256 out of 1000 columns, `column == label` becomes `start + column == label`, and
    the tile becomes `where(start + column < 1000, tile, 0)`.
    """

    def __init__(self, loop: ChunkLoop) -> None:
        super().__init__(loop.expression.with_loads(lambda load: loop.sliced.get(load, load)))
        self._loop = loop
        self._start = self.add(Load(len(loop.inputs), Index(), I32))

    def kernel_expression(self) -> Expression:
        self.run(self._within_chunk)
        reductions = self.source.of_type(Reduction)
        results = [
            self.new_ids[i] if i in reductions else self._zero_past_the_end(self.new_ids[i])
            for i in self._loop.kernel_results
        ]
        return self.expression(results).pruned()

    def _within_chunk(self, _: Rewriter, i: Id, instruction: Instruction) -> Id | None:
        if isinstance(instruction, Iota) and self._loop.cut in instruction.index.axes:
            position = self._position(instruction.index)
            return self.add(Pointwise("convert", (position,), instruction.dtype))
        if isinstance(instruction, Reduction):
            tile = self._zero_past_the_end(instruction.args[0])
            over = self._loop.narrowed(instruction.over)
            return self.add(dataclasses.replace(instruction, args=(tile,), over=over))
        return None

    def _position(self, index: Index) -> Id:
        """The value of an index that runs along the whole of `cut`."""
        loop = self._loop
        strides = (stride for _, stride in index.terms)
        terms = sorted(zip(loop.narrowed(index.axes), strides, strict=True))
        within_chunk = self.add(Iota(Index(index.offset, tuple(terms)), I32))
        if loop.count == 1:
            return within_chunk
        stride = self._integer(index.stride(loop.cut))
        shift = self.add(Pointwise("multiply", (self._start, stride), I32))
        return self.add(Pointwise("add", (within_chunk, shift), I32))

    def _zero_past_the_end(self, tile: Id) -> Id:
        cut = self._loop.cut
        if cut.size % self._loop.width == 0:
            return tile
        is_inside = self.compare(self._position(row_major((cut,))), "<", self._integer(cut.size))
        return self.apply("select", is_inside, tile, self.constant(0))

    def _integer(self, value: int) -> Id:
        return self.add(Constant(repr(value), I32))
