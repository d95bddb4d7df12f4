"""Which of a matmul's axes are tiled, and where that puts its operands and outputs."""

import functools
from dataclasses import dataclass, replace

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.emitters.matmul import patch_sides, patches
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.parts import placement
from xla_ws.emitters.parts.placement import Placement, tiled_run
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent, row_major
from xla_ws.fusion.ir.instructions import Dot, Groups, Id, Load
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import Result
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.targets.mma import MmaAtom, atom_for
from xla_ws.utils.integers import ceil_div

_PAIR = Axis("pair", 1, 2)
_WIDEST_FOR_THREADS = 512
"""Against a wider operand, XLA's padded copy of a misaligned one costs less than `cp.async`."""


@dataclass(frozen=True)
class Phase:
    """One main loop. `k` is cut into steps as one dimension, within a loop over `outer_k`.

    A sum of dots has a phase for each term. Any other dots share one.
    """

    dots: dict[Id, Dot]
    atom: MmaAtom
    outer_k: Axes
    k: Axes
    lhs: dict[Load, Placement]
    rhs: dict[Load, Placement]
    is_transposed: bool
    interleaved: dict[Id, int]
    """If two dots take every other column of one array, the first column of each. `rhs` then has
    that array, which one MMA multiplies whole."""

    @property
    def is_promoted(self) -> bool:
        """Whether the threads add up its steps. See `promotion`."""
        return self.atom.operand_type in dtypes.FP8 or any(x.scales for x in self.dots.values())

    @property
    def sum_type(self) -> DType:
        return dtypes.F32 if self.is_promoted else self.atom.accumulator_type

    @property
    def column_step(self) -> int:
        """How many columns of a right operand there are to each one of the tile."""
        return len(self.interleaved) or 1

    @property
    def operands(self) -> dict[Load, Placement]:
        return self.lhs | self.rhs

    def box(self, x: Load, p: MatmulParameters) -> tuple[int, ...] | None:
        """If TMA can copy an operand's patches, the box of its array that a tile is."""
        if not x.patches or self.operands[x].vector * self.atom.operand_type.itemsize != ALIGNMENT:
            return None
        pixels = self.operands[x].dimensions[0].axes
        count = p.tile_k if pixels == self.k else p.tile_m if x in self.lhs else p.tile_n
        return patches.box(x.patches, pixels, count, are_summed=pixels == self.k)

    def copied_by_threads(self, p: MatmulParameters) -> list[Load]:
        """The operands that the producer's threads copy."""
        return [x for x, placed in self.operands.items() if placed.vector and not self.box(x, p)]

    def steps(self, p: MatmulParameters) -> int:
        return extent(self.outer_k) * ceil_div(extent(self.k), p.tile_k)


@dataclass(frozen=True)
class Tiling:
    """`m` and `n` are each cut into tiles as one dimension. The `outer` axes are looped over."""

    outer: Axes
    m: Axes
    n: Axes
    phases: tuple[Phase, ...]
    outputs: dict[Result, Placement]
    row_groups: Groups | None
    """The groups of a ragged `m`."""
    contiguous: Axes = ()
    """If it is set, the side along which the epilogue wants any whole matrix to be contiguous."""


@dataclass(frozen=True)
class Counts:
    """How many tiles lie along `m`, along `n` and in all, and the steps of each main loop.

    Where groups decide them, these are for one group that has everything.
    """

    m: int
    n: int
    tiles: int
    steps: tuple[int, ...]

    @classmethod
    def of(cls, tiling: Tiling, p: MatmulParameters) -> "Counts":
        m, n = ceil_div(extent(tiling.m), p.tile_m), ceil_div(extent(tiling.n), p.tile_n)
        steps = tuple(phase.steps(p) for phase in tiling.phases)
        return cls(m, n, extent(tiling.outer) * m * n, steps)

    def deferred_subtiles(self, p: MatmulParameters, sms: int) -> int:
        """How many subtiles are deferred. Each needs a step of a next tile to run under."""
        if not self.steps or self.tiles <= sms:
            return 0
        return min(min(p.deferred, p.tile_n) // p.piece, self.steps[0])


@functools.lru_cache(maxsize=256)
def tiling_of(spec: MatmulSpec) -> Tiling:
    """Tiles along the axes that let TMA use the operands and the first output where they lie."""
    if any(x.patches for x in spec.expression.operands):
        return _with_patches(spec)
    first_output = [y.index for y in spec.stored[:1]]
    m = tiled_run(spec.rows, [dot.lhs.index for dot in spec.dots] + first_output)
    row_groups = spec.groups if spec.groups and not spec.groups.are_contracted else None
    if row_groups:
        m = row_groups.ragged
    n = tiled_run(spec.columns, [dot.rhs.index for dot in spec.dots] + first_output)
    if spec.block and n[-len(spec.block) :] != spec.block:
        n = spec.columns
    return Tiling(
        outer=_outer(spec, m + n),
        m=m,
        n=n,
        phases=tuple(_phase(spec, dots, m, n) for dots in spec.phases),
        outputs={y: _of_output(y, m, n, is_ragged=bool(row_groups)) for y in spec.stored},
        row_groups=row_groups,
    )


def _with_patches(spec: MatmulSpec) -> Tiling:
    sides = patch_sides.sides_of(spec)
    (dots,), m, n, k = spec.phases, sides.m, sides.n, sides.k
    (dot,) = dots.values()
    phase = Phase(
        dots,
        atom_for(spec.operand_type),
        outer_k=tuple(axis for axis in dot.over if axis not in k),
        k=k,
        lhs={dot.lhs: sides.of_operand(dot.lhs, m, k)},
        rhs={dot.rhs: sides.of_operand(dot.rhs, k, n)},
        is_transposed=False,
        interleaved={},
    )
    outputs = {y: sides.of_output(y) for y in spec.stored}
    return Tiling(_outer(spec, m + n), m, n, (phase,), outputs, None, sides.features)


def _outer(spec: MatmulSpec, tiled: Axes) -> Axes:
    return spec.batch + tuple(axis for axis in spec.rows + spec.columns if axis not in tiled)


def _of_output(y: Result, m: Axes, n: Axes, is_ragged: bool) -> Placement:
    dtype = dtypes.in_memory(y.dtype)
    placed = placement.of_output(y.index, dtype, m, n)
    return placement.with_ragged_rows(placed, y.index, dtype, m, n) if is_ragged else placed


def _phase(spec: MatmulSpec, dots: dict[Id, Dot], m: Axes, n: Axes) -> Phase:
    first, dtype = next(iter(dots.values())), spec.operand_type
    if dtype in dtypes.EIGHT_BITS:
        return _phase_in_8_bits(dots, m, n)
    lhs, rhs = [dot.lhs for dot in dots.values()], [dot.rhs for dot in dots.values()]
    k = tiled_run(first.lhs.index.nested(first.over), [load.index for load in lhs + rhs])
    groups = first.groups
    in_lhs = in_rhs = None  # Which side of each operand is ragged.
    if groups and groups.are_contracted:
        k, in_lhs, in_rhs = groups.ragged, 1, 0
    elif groups:
        in_lhs = 0

    def placed(x: Load, rows: Axes, columns: Axes, other: Axes, ragged: int | None) -> Placement:
        """`other` is the side that the operand lacks, along which it is loaded again and again."""
        by_tma = _for_tma(x, dtype, rows, columns, ragged)
        by_threads = placement.for_threads(x.index, dtype, rows, columns)
        if x.gather:
            assert by_threads, "the matcher gathers only whole, aligned rows"
            return by_threads
        is_better = by_tma.packed and _beats_a_copy(x, dtype, other)
        return (
            by_threads
            if is_better and by_threads and _starts_aligned(by_threads, groups)
            else by_tma
        )

    interleaved, whole = _interleaved(dots, dtype, k, n)
    return Phase(
        dots,
        atom_for(dtype),
        outer_k=tuple(axis for axis in first.over if axis not in k),
        k=k,
        lhs={x: placed(x, m, k, spec.columns, in_lhs) for x in lhs},
        rhs=whole or {x: placed(x, k, n, spec.rows, in_rhs) for x in rhs},
        is_transposed=spec.is_transposed,
        interleaved=interleaved,
    )


def _phase_in_8_bits(dots: dict[Id, Dot], m: Axes, n: Axes) -> Phase:
    """Both operands must be K-major. No step reaches across the blocks that have a scale each."""
    first = next(iter(dots.values()))
    blocks = {axis for dot in dots.values() for x in dot.scales for axis in x.index.axes}
    within = first.lhs.index.nested(axis for axis in first.over if axis not in blocks)
    k = tiled_run(within, [x.index for dot in dots.values() for x in (dot.lhs, dot.rhs)])

    def lhs(load: Load) -> Placement:
        if load.gather and (by_threads := placement.for_threads(load.index, load.dtype, m, k)):
            return by_threads
        placed = placement.of_k_major(load, m, k)
        return (
            placement.with_ragged_rows(placed, load.index, load.dtype, m, k)
            if first.groups
            else placed
        )

    return Phase(
        dots,
        atom_for(first.lhs.dtype, first.rhs.dtype),
        outer_k=tuple(axis for axis in first.over if axis not in k),
        k=k,
        lhs={dot.lhs: lhs(dot.lhs) for dot in dots.values()},
        rhs={
            dot.rhs: replace(placement.of_k_major(dot.rhs, n, k), transposed=True)
            for dot in dots.values()
        },
        is_transposed=False,
        interleaved={},
    )


def _interleaved(
    dots: dict[Id, Dot], dtype: DType, k: Axes, n: Axes
) -> tuple[dict[Id, int], dict[Load, Placement]]:
    """`y[:, ::2]` and `y[:, 1::2]` would each need a copy of their weights, and `y` needs none."""
    if len(dots) != 2 or not n:
        return {}, {}
    even, odd = sorted(dots.values(), key=lambda dot: dot.rhs.index.offset)
    is_pair = even.lhs == odd.lhs and odd.rhs == replace(even.rhs, index=even.rhs.index + Index(1))
    is_summed_in_groups = even.groups and even.groups.are_contracted
    if not is_pair or is_summed_in_groups or even.rhs.dtype != dtype or even.rhs.gather:
        return {}, {}
    whole = replace(even.rhs, index=even.rhs.index + row_major((_PAIR,)))
    placed = placement.in_place(whole.index, dtype, k, (*n, _PAIR))
    if placed is None or placed.transposed:
        return {}, {}
    return {i: int(dot is odd) for i, dot in dots.items()}, {whole: placed}


def _for_tma(x: Load, dtype: DType, rows: Axes, columns: Axes, ragged: int | None) -> Placement:
    """`ragged` is 0 if the rows are, and 1 if the columns are."""
    if ragged is None:
        return placement.of_operand(x, dtype, rows, columns)
    major, minor = (columns, rows) if ragged else (rows, columns)
    placed = placement.of_operand(x, dtype, major, minor)
    placed = placement.with_ragged_rows(placed, x.index, dtype, major, minor)
    return replace(placed, transposed=bool(ragged))


def _beats_a_copy(x: Load, dtype: DType, other: Axes) -> bool:
    """Threads slow each step by a share, and a relayout copy is made once for all the steps."""
    last = x.index.offset + sum(stride * (axis.size - 1) for axis, stride in x.index.terms)
    has_the_type = x.is_converted or x.dtype == dtype
    return has_the_type and last < 2**30 and extent(other) <= _WIDEST_FOR_THREADS


def _starts_aligned(by_threads: Placement, groups: Groups | None) -> bool:
    """A ragged side starts anywhere, so it cannot be the contiguous one."""
    return not groups or by_threads.dimensions[-1].axes != groups.ragged
