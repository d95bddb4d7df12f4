"""How a skinny matmul's weights are cut into panels, and its epilogue into blocks.

The weights are the MMA's left operand, so a *panel* is `tile_m` rows of words, and a word may hold
several columns of the weights, its *lanes*. A CTA multiplies all the panels that one *block* of a
branch reads: for a gate, one of each matrix. With heads of 64 under a rotary embedding, a block is
32 positions, and both of its picks lie in one panel.
"""

import functools
from dataclasses import dataclass

import numpy as np

from xla_ws import dtypes
from xla_ws.emitters.parts import prologue
from xla_ws.errors import Reason
from xla_ws.fusion.ir.indexing import Axes, Index, extent, runs
from xla_ws.fusion.ir.instructions import Dot, Id, Load
from xla_ws.fusion.skinny_matmul.spec import Branch, SkinnySpec
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.targets.mma import MMA_ROWS
from xla_ws.utils.integers import ceil_div

MOST_ACCUMULATORS = 16
"""One for each lane of each panel."""
_NARROWEST_WINDOW = 16


@dataclass(frozen=True)
class Weights:
    """One dot's right operand. The `run` is what TMA can cut panels from, within the `words`."""

    operand: Load
    words: Axes
    lanes: Axes
    run: Axes
    transposed: bool
    """Whether it is contiguous along its words, and not along the sum."""

    @property
    def form(self) -> object:
        """Weights of one form can share a ring of buffers."""
        return self.operand.source.dtype, extent(self.lanes), self.transposed

    @property
    def alignment(self) -> int:
        """The columns that divide a panel's first."""
        words = ALIGNMENT // self.operand.source.dtype.itemsize if self.transposed else 1
        return words * extent(self.lanes)


@dataclass(frozen=True)
class Depth:
    """The contracted axes. A step lies within the `run`, and at one point of the others."""

    outer: Axes
    run: Axes
    revisited: Axes
    """The outer axes along which the same words hold other weights, as two halves may."""

    def steps(self, tile_k: int) -> int:
        return extent(self.outer + self.revisited) * ceil_div(extent(self.run), tile_k)


@dataclass(frozen=True)
class Window:
    """Adjacent columns of one dot that a block reads, from `offset` in the first block."""

    dot: Id
    offset: int


@dataclass(frozen=True)
class Blocks:
    branch: Branch
    column: Index
    """Where a position of the branch lies among a dot's columns, but for a pick's offset."""
    positions: int
    """How many of the branch's columns a block has."""
    span: int
    """The columns in each window."""
    windows: dict[Id, Window]
    """For each pick, the one that it lies in."""

    @property
    def count(self) -> int:
        return ceil_div(extent(self.branch.columns), self.positions)

    @property
    def distinct(self) -> list[Window]:
        return list(dict.fromkeys(self.windows.values()))


@dataclass(frozen=True)
class Tiling:
    weights: dict[Id, Weights]
    depth: Depth
    lanes: int
    width: int
    """The columns of a panel."""
    blocks: list[Blocks]

    def panels(self, blocks: Blocks) -> list[Window]:
        """Each window takes one or more, side by side."""
        offsets = range(0, blocks.span, self.width)
        return [Window(x.dot, x.offset + offset) for x in blocks.distinct for offset in offsets]

    @property
    def most_panels(self) -> int:
        return max(len(self.panels(blocks)) for blocks in self.blocks)


class Untileable(Exception):
    """Its message says why."""


def obstacle(spec: SkinnySpec) -> Reason | None:
    try:
        tiling = tiling_of(spec, MMA_ROWS)
    except Untileable as reason:
        return Reason("weight-layout", str(reason))
    if tiling.most_panels * tiling.lanes > MOST_ACCUMULATORS:
        return Reason("registers", "its epilogue reads too many columns of the weights at once")
    return None


@functools.lru_cache(maxsize=256)
def tiling_of(spec: SkinnySpec, tile_m: int) -> Tiling:
    dots, depth = spec.expression.of_type(Dot), _depth(spec)
    weights = {i: _weights(spec, dot.rhs, depth) for i, dot in dots.items()}
    thinning = {extent(prologue.constant_along(x.rhs.source, depth.run)) for x in dots.values()}
    if len({x.form for x in weights.values()}) > 1 or len(thinning) > 1:
        raise Untileable("its weights are stored in different ways")
    lanes = extent(next(iter(weights.values())).lanes)
    width = tile_m * lanes

    narrowest = [_blocks(spec, branch, weights, width) for branch in spec.branches]
    most = max(len(x.distinct) for x in narrowest)
    # Blocks with fewer windows get wider ones, so that all CTAs have as much to do.
    blocks = [_blocks(spec, x.branch, weights, most // len(x.distinct) * width) for x in narrowest]
    return Tiling(weights, depth, lanes, width, blocks)


def _depth(spec: SkinnySpec) -> Depth:
    axes = spec.dots[0].rhs.index.nested(spec.contracted)
    sources = [dot.rhs.source for dot in spec.dots]
    shared = (prologue.innermost_run(x, axes) + prologue.constant_along(x, axes) for x in sources)
    run = min(shared, key=len)
    others = axes[: len(axes) - len(run)]
    outer = tuple(axis for axis in others if axis in sources[0].axes)
    return Depth(outer, run, tuple(axis for axis in others if axis not in outer))


def _weights(spec: SkinnySpec, operand: Load, depth: Depth) -> Weights:
    source, columns = operand.source, spec.columns_of(operand)
    lanes = prologue.constant_along(source, columns)
    words, run = columns[: len(columns) - len(lanes)], prologue.innermost_run(source, columns)
    counts = extent(lanes), extent(prologue.constant_along(source, depth.run))
    is_packed_evenly = all(n.bit_count() == 1 and n <= dtypes.bits(source.dtype) for n in counts)
    placed = prologue.placement_of(source, words, depth.run)
    if not (run and is_packed_evenly and placed) or source.dtype.itemsize > dtypes.F32.itemsize:
        raise Untileable("a kernel cannot read its weights where they lie")
    return Weights(operand, words, lanes, run, placed.transposed)


def _blocks(spec: SkinnySpec, branch: Branch, weights: dict[Id, Weights], span: int) -> Blocks:
    """The widest blocks, up to a `span`, all of whose windows TMA can read."""
    while span >= _NARROWEST_WINDOW:
        blocks = _blocks_within(spec, branch, span)
        if all(_is_readable(blocks, x, weights[x.dot]) for x in blocks.distinct):
            return blocks
        span //= 2
    raise Untileable("its epilogue reads the columns in pieces that tiles cannot follow")


def _blocks_within(spec: SkinnySpec, branch: Branch, span: int) -> Blocks:
    picks = {i: spec.picks[i] for i in branch.picks}
    column = Index(0, picks[branch.picks[0]].column.terms)
    positions, reach = _most_within(runs(branch.columns, [column]), column, span)

    windows: dict[Id, Window] = {}
    ends = []
    last = None
    for i, pick in sorted(picks.items(), key=lambda item: (item[1].args, item[1].column.offset)):
        (dot,), offset = pick.args, pick.column.offset
        if last is None or last.dot != dot or offset + reach > last.offset + span:
            last = Window(dot, offset)
        windows[i] = last
        ends.append(offset + reach - last.offset)
    return Blocks(branch, column, positions, max(ends), windows)


def _most_within(outermost_first: list[Axes], column: Index, span: int) -> tuple[int, int]:
    """How many adjacent positions lie within `span` columns, and how many columns they reach."""
    positions = reach = 1
    for run in reversed(outermost_first):
        stride, size = column.stride(run[-1]), extent(run)
        count = min((span - reach) // stride + 1, size)
        while size % count and run != outermost_first[0]:
            count -= 1
        positions, reach = positions * count, reach + stride * (count - 1)
        if count < size:
            break
    return positions, reach


def _is_readable(blocks: Blocks, window: Window, weights: Weights) -> bool:
    """Whether in every block it starts where TMA can, and stays within one run."""
    firsts = np.arange(blocks.count) * blocks.positions
    digits = np.unravel_index(firsts, [axis.size for axis in blocks.branch.columns])
    strides = map(blocks.column.stride, blocks.branch.columns)
    starts = window.offset + sum(map(np.multiply, digits, strides))
    run = extent(weights.run + weights.lanes)
    stays_within = weights.run == weights.words or np.all(starts % run + blocks.span <= run)
    return bool(stays_within and np.all(starts % run % weights.alignment == 0))
