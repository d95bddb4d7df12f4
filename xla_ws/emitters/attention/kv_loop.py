"""What attention's kernels share: a block keeps a tile of rows, and the columns stream past it.

The columns to visit are a range of blocks. Inside it, a shorter range needs no mask.
"""

import math
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters.attention import split_operands
from xla_ws.emitters.ir.program import Block, Copy, If, Let, Loop, Program, Statement
from xla_ws.emitters.ir.terms import Buffer, Value, Var, Window, call
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.parts import placement
from xla_ws.emitters.parts.arguments import Arguments, block_start, digits, evaluate
from xla_ws.emitters.parts.evaluator import Side
from xla_ws.emitters.parts.scheduler import BLOCK, banded, blocks_for
from xla_ws.fusion.attention.masks import Mask
from xla_ws.fusion.ir.indexing import Axes, extent, row_major
from xla_ws.fusion.ir.instructions import (
    Load,
)
from xla_ws.fusion.spec import KernelSpec
from xla_ws.utils.integers import ceil_div

COLUMN, STEP = Var("column"), Var("j")
_TILE, _ROW, _ROW_TILE = map(Var, ("tile", "row", "row_tile"))


@dataclass(frozen=True)
class AttentionTiling:
    """`queries` and `keys` are each cut into tiles. Every block has one point of `outer`."""

    outer: Axes
    queries: Axes
    keys: Axes
    mask: Mask | None
    keys_are_stationary: bool = False
    parts: Axes = ()
    """The outer axes along which blocks share out the columns of one tile."""

    @property
    def m(self) -> Axes:
        return self.keys if self.keys_are_stationary else self.queries

    @property
    def n(self) -> Axes:
        return self.queries if self.keys_are_stationary else self.keys

    @property
    def map_axes(self) -> Axes:
        """The outer axes along which the block map varies."""
        return tuple(axis for axis in self.outer if self.mask and axis in self.mask.axes)

    def tiles(self, tile_m: int) -> int:
        return extent(self.outer) * ceil_div(extent(self.m), tile_m)


def padded(axes: Axes) -> int:
    """The tile that holds a head dimension. TMA fills the rest with zeros."""
    return max(2 ** math.ceil(math.log2(extent(axes))), 32)


def along_features(axes: Axes) -> Side:
    """The side of a tile that holds a whole head dimension."""
    return Side(axes, 0, padded(axes), Var("features"))


@dataclass(frozen=True)
class BlockRange:
    """The steps of one loop over blocks of columns."""

    is_masked: bool
    start: Value
    stop: Value
    block: Value
    condition: Value | None = None

    def loop(self, columns: Side, step: Block) -> Statement:
        body = Let(COLUMN, self.block * columns.size), *step
        loop = Loop(STEP, self.start, self.stop, 1, body)
        return loop if self.condition is None else If(self.condition, (loop,))


class Sweep:
    def __init__(
        self,
        spec: KernelSpec,
        plan: AttentionTiling,
        p: BlockLevelParameters,
        arguments: Arguments,
        sms: int,
        starts_masked: bool = False,
        masks_all: Load | None = None,
    ) -> None:
        """`masks_all` is a scalar, one or zero. If it is one, no block goes without the mask."""
        self._sms = sms
        self._spec, self._plan, self._arguments = spec, plan, arguments
        self.rows = Side(plan.m, _ROW, p.tile_m, Var("rows"))
        self.columns = Side(plan.n, COLUMN, p.tile_n, Var("columns"))
        self._row_tiles = tiles = ceil_div(extent(plan.m), p.tile_m)
        self._count, self._persistent = plan.tiles(p.tile_m), p.persistent

        # Under a causal mask the first keys and the last queries have most to do. So they lead
        # a band of heads; or in a loop over tiles, each goes with one that has as much less.
        self._paired = p.persistent and plan.mask is not None and self._count > sms
        tile = _TILE if p.persistent else BLOCK
        order: Block = ()
        head, rank = tile // tiles, tile % tiles
        if plan.mask and not p.persistent and p.band > 1:
            order, head, rank = banded(tile, extent(plan.outer), tiles, p.band)
        if self._paired:
            rank = call("gl.where({0} % 2 == 0, {0} // 2, {1} - {0} // 2)", rank, tiles - 1)
        positions = digits(head, plan.outer)
        self.outer = {axes: Var(f"batch{n}") for n, axes in enumerate(positions)}
        loading, whole = self._bounds(starts_masked)
        sharing, (self._low, full_low, full_high, high) = self._share(*whole)
        self._all_or_none: Value | None = None
        """The number of blocks, if `masks_all` alone decides which of them need the mask."""
        if masks_all:
            if (full_low, full_high) == (self._low, high):
                self._all_or_none = high
            flag = arguments.pointer(masks_all) + evaluate(masks_all.index, self.outer)
            # Not a select: LLVM would branch on it, and ptxas then gives up its uniform registers.
            end = full_high - call("gl.load({0}).to(gl.int32)", flag) * (full_high - full_low)
            sharing += (Let(full_high := Var("full_high"), end),)
        self._start: Block = (
            *order,
            *(Let(self.outer[axes], at) for axes, at in positions.items()),
            Let(_ROW_TILE, rank if plan.keys_are_stationary else tiles - 1 - rank),
            Let(_ROW, _ROW_TILE * p.tile_m),
            *loading,
            *sharing,
        )
        self.full = full_low, full_high
        self.masked = high - self._low - (full_high - full_low)
        """How many blocks need the mask."""
        self._has_blocks = call("{0} < {1}", self._low, high)

    def program(self, one_tile: Block) -> Program:
        body, count, grid = (*self._start, *one_tile), self._count, self._count
        if self._paired:
            grid, pair = min(ceil_div(count, 2), self._sms), Var("pair")
            both = Loop(_TILE, pair, call("gl.minimum({0}, {1})", pair + 2, count), 1, body)
            body = (Loop(pair, BLOCK * 2, count, 2 * grid, (both,)),)
        elif self._persistent:
            grid = blocks_for(count, self._sms)
            body = (Loop(_TILE, BLOCK, count, grid, body),)
        return Program(self._spec.kind, self._arguments.in_order, body, grid)

    def ranges(self) -> list[BlockRange]:
        """The blocks that need the mask, and then the others."""
        masked = BlockRange(True, 0, self.masked, self.masked_block(STEP))
        ranges = [x for x in (masked, BlockRange(False, *self.full, STEP)) if x.start != x.stop]
        if self._all_or_none is None:
            return ranges
        # With constant bounds, a loop needs fewer registers.
        return [
            BlockRange(x.is_masked, 0, self._all_or_none, STEP, call("{0} < {1}", x.start, x.stop))
            for x in ranges
        ]

    def unless_idle(self, steps: Block) -> Block:
        """A part can be left without a block."""
        return (If(self._has_blocks, steps),) if self._plan.parts else steps

    def masked_block(self, j: Value) -> Value:
        low, (full_low, full_high) = self._low, self.full
        if isinstance(low, int):
            return full_high + j
        return (
            low + j + call("gl.where({0} < {1}, 0, {2})", low + j, full_low, full_high - full_low)
        )

    def operand(self, name: str, load: Load, side: Side, inner: Axes) -> tuple[Block, list[Window]]:
        """The parts of a tile along one side, with all of a head dimension for its columns."""
        dtype, shape = self._spec.operand_type, (side.size, padded(inner))
        placed = placement.of_input(load.index, load.dtype, dtype, side.axes, inner)
        start, copies, windows = block_start(placed, self.outer, side.start, 0), [], []
        for n, part in enumerate(split_operands.part_names(name, load.is_split)):
            tensor = self._arguments.tensor(load, dtype, placed, part, n if load.is_split else None)
            stored = Buffer(part, tensor.dtype, shape[::-1] if placed.transposed else shape).whole
            copies.append(Copy(tensor, start, stored))
            windows.append(stored.T if placed.transposed else stored)
        return tuple(copies), windows

    def _bounds(self, starts_masked: bool) -> tuple[Block, tuple[Value, ...]]:
        plan, blocks = self._plan, ceil_div(extent(self._plan.n), self.columns.size)
        if plan.mask is None:
            full: Value = blocks - (starts_masked or self.columns.inside is not None)
            if plan.keys_are_stationary and self.rows.inside is not None:
                full = call("gl.where({0} < {1}, {2}, 0)", _ROW_TILE, self._row_tiles - 1, full)
            return (), (0, 0, full, blocks)
        names = tuple(map(Var, ("low", "full_low", "full_high", "high")))
        which = evaluate(row_major(plan.map_axes) * (self._row_tiles * len(names)), self.outer)
        entry = self._arguments.block_map(dtypes.I32) + which + _ROW_TILE * len(names)
        return tuple(Let(x, call("gl.load({0})", entry + n)) for n, x in enumerate(names)), names

    def _share(self, *bounds: Value) -> tuple[Block, tuple[Value, ...]]:
        """This part's even share of the blocks. At least one of them counts as masked."""
        if not (parts := self._plan.parts):
            return (), bounds
        low, full_low, full_high, high = bounds
        names = first, full_first, full_last, last = tuple(
            map(Var, ("first", "full_first", "full_last", "last"))
        )
        part, clamp = self.outer[parts], "gl.minimum(gl.maximum({0}, {1}), {2})"
        return (
            Let(first, low + (high - low) * part // extent(parts)),
            Let(last, low + (high - low) * (part + 1) // extent(parts)),
            Let(full_first, call(clamp, full_low, first, last)),
            Let(full_last, call(clamp, full_high, full_first, last)),
            Let(full_last, call("gl.minimum({0}, {1})", full_last, full_first + last - first - 1)),
        ), names
