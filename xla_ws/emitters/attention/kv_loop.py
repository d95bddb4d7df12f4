"""What attention's kernels share: a CTA holds a tile of rows, and blocks of columns stream past.

In the forward pass the rows are queries, and this is FlashAttention's KV loop. The backward pass
may hold the keys instead. A tile visits one range of blocks, in which a shorter range is full and
so needs no mask:

    skipped | masked | full | masked | skipped
           low   full_low  full_high  high
"""

import dataclasses
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters.attention import cache, key_range
from xla_ws.emitters.attention.parameters import AttentionParameters
from xla_ws.emitters.attention.scheduler import ROW, ROW_TILE, TileScheduler
from xla_ws.emitters.attention.tiling import AttentionTiling, padded
from xla_ws.emitters.ir.program import Block, If, Let, Loop, Program, Statement
from xla_ws.emitters.ir.terms import Value, Var, Window, call
from xla_ws.emitters.parts import placement, split_operands
from xla_ws.emitters.parts.addressing import linearize, tma_coordinates
from xla_ws.emitters.parts.arguments import BLOCK_MAP, Arguments
from xla_ws.emitters.parts.evaluator import Evaluator, copy_to_shared
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.emitters.scaled import flags
from xla_ws.fusion.attention.key_range import KeyRange
from xla_ws.fusion.attention.spec import AttentionBackwardSpec, AttentionSpec
from xla_ws.fusion.ir.indexing import extent, row_major
from xla_ws.fusion.ir.instructions import ChainedDot, Load
from xla_ws.targets.limits import MAX_HEAD_DIMENSION, WIDEST_PAIRED_ACCUMULATOR
from xla_ws.utils.integers import ceil_div

STEP = Var("j")
COLUMN, PREVIOUS_COLUMN = Var("column"), Var("previous_column")
"""The first column of this step's block, and of the last step's."""

_FULL_HIGH = Var("full_high")
_MAP_ENTRY = Var("low"), Var("full_low"), _FULL_HIGH, Var("high")
"""What the block map holds for each tile of rows."""


@dataclass(frozen=True)
class Bounds:
    low: Value
    full_low: Value
    full_high: Value
    high: Value

    @property
    def masked_count(self) -> Value:
        return self.high - self.low - (self.full_high - self.full_low)

    def masked_block(self, n: Value) -> Value:
        """The block that is number `n` among the masked ones."""
        if isinstance(self.low, int):  # With no block map, the masked blocks are the last.
            return self.full_high + n
        block, full_count = self.low + n, self.full_high - self.full_low
        return block + call("gl.where({0} < {1}, 0, {2})", block, self.full_low, full_count)


@dataclass(frozen=True)
class BlockRange:
    """One loop over blocks of columns. `block` is in terms of `STEP`."""

    is_masked: bool
    start: Value
    stop: Value
    block: Value
    condition: Value | None = None

    @property
    def note(self) -> str:
        return "The masked blocks." if self.is_masked else "The full blocks, which need no mask."

    def loop(self, columns: Side, step: Block) -> Statement:
        body = Let(COLUMN, self.block * columns.size), *step
        loop = Loop(STEP, self.start, self.stop, 1, body, note=self.note)
        return loop if self.condition is None else If(self.condition, (loop,))


@dataclass(frozen=True)
class Operand:
    """A tile in shared memory, with one copy and one window for each of its parts."""

    copies: Block
    parts: list[Window]


class KvLoop:
    def __init__(
        self,
        spec: AttentionSpec | AttentionBackwardSpec,
        tiling: AttentionTiling,
        p: AttentionParameters,
        sms: int,
        starts_masked: bool = False,
        masks_all: Load | None = None,
    ) -> None:
        """With `starts_masked`, at least one block counts as masked even if there is no mask.

        `masks_all` is one or zero for each head. Where it is one, every block counts as masked.
        """
        self.arguments, self.tiling = Arguments(), tiling
        is_wide = extent(spec.contracted) > MAX_HEAD_DIMENSION
        widths = (padded(x.along) for x in spec.expression.of_type(ChainedDot).values())
        is_crowded = sum(widths) > MAX_HEAD_DIMENSION + WIDEST_PAIRED_ACCUMULATOR
        self._has_many_mmas = spec.arithmetic.splits_all or is_wide or is_crowded
        self._spec, self._scheduler = spec, TileScheduler(tiling, p, sms)
        self.rows = Side(tiling.m, ROW, p.tile_m, Var("rows"))
        self.columns = Side(tiling.n, COLUMN, p.tile_n, Var("columns"))
        self.tile = Tile(self._scheduler.outer, self.rows, self.columns)

        self._finding_bounds: list[Statement] = []
        self.key_range = tiling.key_range_for(p.consumers)
        if self.key_range:
            bounds = self._from_key_range(self.key_range)
        else:
            bounds = self._from_block_map() if tiling.mask else self._with_no_mask(starts_masked)
        self.shared_bounds = bounds
        """Those of all the CTAs that share a tile."""
        if tiling.parts:
            bounds = self._own_share(bounds)
        self._is_all_or_none = False
        """Whether `masks_all` alone decides which blocks are masked."""
        if masks_all is not None:
            self._is_all_or_none = (bounds.full_low, bounds.full_high) == (bounds.low, bounds.high)
            bounds = self._all_masked_if(masks_all, bounds)
        self.bounds = bounds

    def program(self, one_tile: Block) -> Program:
        """A fallback takes only the heads that are flagged."""
        one_tile = (*self._finding_bounds, *one_tile)
        if self._spec.is_conditional:
            one_tile = (
                If(flags.is_set(self.arguments, self._spec.batch, self.tile.outer), one_tile),
            )
        body, grid = self._scheduler.over_tiles(one_tile)
        return Program(self._spec.kind, self.arguments.in_order, body, grid)

    def ranges(self) -> list[BlockRange]:
        """The masked blocks and then the full ones, without a range that is surely empty."""
        bounds = self.bounds
        masked = BlockRange(True, 0, bounds.masked_count, bounds.masked_block(STEP))
        full = BlockRange(False, bounds.full_low, bounds.full_high, STEP)
        ranges = [x for x in (masked, full) if x.start != x.stop]
        if not self._is_all_or_none:
            return ranges
        # With constant bounds, a loop needs fewer registers.
        return [
            BlockRange(x.is_masked, 0, bounds.high, STEP, call("{0} < {1}", x.start, x.stop))
            for x in ranges
        ]

    def unless_idle(self, steps: Block) -> Block:
        """Guards `steps` if CTAs share out the blocks, since one can then be left with none."""
        if not self.tiling.parts:
            return steps
        return (If(call("{0} < {1}", self.bounds.low, self.bounds.high), steps),)

    def operand(self, name: str, load: Load, side: Side, features: Side) -> Operand:
        """A tile along one side, with a head dimension for its columns."""
        dtype, shape = self._spec.operand_type, (side.size, features.size)
        if load.prologue:
            tile = Tile(self.tile.outer, side, features)
            loading, decoded = cache.loaded(name, load, self.arguments, tile, dtype)
            return Operand(loading, [decoded])
        placed = placement.of_operand(load, dtype, side.axes, features.axes)
        start = tma_coordinates(placed, self.tile.outer, side.start, features.start)
        copies, windows = [], []
        for n, part_name in enumerate(split_operands.part_names(name, load.parts)):
            part = n if load.parts > 1 else None
            tensor = self.arguments.tensor(load, dtype, placed, part_name, part)
            copy, window = copy_to_shared(part_name, tensor, start, shape, placed.transposed)
            copies.append(copy)
            windows.append(window)
        return Operand(tuple(copies), windows)

    def readdressed(self, parts: list[Window], column: Value = COLUMN) -> list[Window]:
        """Parts that stay in one slot, with addresses that each step has to work out afresh.

        The compilers would keep a descriptor in registers for each MMA instruction that reads
        them, and those of many would spill. So the slot gains a zero that seems to vary.
        """
        if not self._has_many_mmas:
            return parts
        zero = call("gl.minimum({0}, gl.program_id(1))", column)
        return [dataclasses.replace(part, slot=zero) for part in parts]

    def _with_no_mask(self, starts_masked: bool) -> Bounds:
        """Only a block that reaches past the last key or the last column needs masking."""
        blocks = ceil_div(extent(self.tiling.n), self.columns.size)
        last_is_masked = starts_masked or self.columns.in_bounds is not None
        full: Value = blocks - 1 if last_is_masked else blocks
        if self.tiling.keys_are_stationary and self.rows.in_bounds is not None:
            last_tile = self.tiling.row_tiles(self.rows.size) - 1
            full = call("gl.where({0} < {1}, {2}, 0)", ROW_TILE, last_tile, full)
        return Bounds(0, 0, full, blocks)

    def _from_key_range(self, kept: KeyRange) -> Bounds:
        expression = self._spec.expression
        evaluator = Evaluator(expression, self.arguments, self.tile, self.columns.size, "b")
        self._finding_bounds += key_range.finding(kept, evaluator, *_MAP_ENTRY)
        return Bounds(*_MAP_ENTRY)

    def _from_block_map(self) -> Bounds:
        per_map = self.tiling.row_tiles(self.rows.size) * len(_MAP_ENTRY)
        own_map = linearize(row_major(self.tiling.map_axes) * per_map, self.tile.outer)
        entry = self.arguments.table(BLOCK_MAP, dtypes.I32) + own_map + ROW_TILE * len(_MAP_ENTRY)
        for n, variable in enumerate(_MAP_ENTRY):
            self._finding_bounds.append(Let(variable, call("gl.load({0})", entry + n)))
        return Bounds(*_MAP_ENTRY)

    def _own_share(self, whole: Bounds) -> Bounds:
        """This CTA's even share of the blocks. At least one of them counts as masked."""
        part, parts = self.tile.outer[self.tiling.parts], extent(self.tiling.parts)
        low, full_low, full_high, high = (Var(f"own_{x.name}") for x in _MAP_ENTRY)
        blocks, clamp = whole.high - whole.low, "gl.minimum(gl.maximum({0}, {1}), {2})"
        self._finding_bounds += [
            Let(low, whole.low + blocks * part // parts),
            Let(high, whole.low + blocks * (part + 1) // parts),
            Let(full_low, call(clamp, whole.full_low, low, high)),
            Let(full_high, call(clamp, whole.full_high, full_low, high)),
            Let(full_high, call("gl.minimum({0}, {1})", full_high, full_low + high - low - 1)),
        ]
        return Bounds(low, full_low, full_high, high)

    def _all_masked_if(self, flag: Load, bounds: Bounds) -> Bounds:
        address = self.arguments.pointer(flag) + linearize(flag.index, self.tile.outer)
        is_set = call("gl.load({0}).to(gl.int32)", address)
        # LLVM would branch on a select, and ptxas would then give up its uniform registers.
        full_high = bounds.full_high - is_set * (bounds.full_high - bounds.full_low)
        self._finding_bounds.append(Let(_FULL_HIGH, full_high))
        return dataclasses.replace(bounds, full_high=_FULL_HIGH)
