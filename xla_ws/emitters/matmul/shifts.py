"""Keeps a sum with scales by blocks inside the range of f32.

A partial sum in e4m3 reaches 2**24, so the product of its scales is that much less than the result.
It can underflow where the result does not, and it can overflow beside a partial sum of zero. So
each row of an accumulator counts in a power of two, which its scales give before the main loop:

    shift = the greatest power of two under which no block can overflow
    for k in range(steps):
        acc += partial * (shift * lhs_scale[row, k] * rhs_scale[k])
    acc /= shift
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from xla_ws import dtypes
from xla_ws.emitters.ir.program import Block, Let, Loop
from xla_ws.emitters.ir.register_tiles import relabelled
from xla_ws.emitters.ir.terms import Arange, Fragment, Value, Var, call
from xla_ws.emitters.matmul import main_loop, promotion
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Phase
from xla_ws.emitters.parts import pointwise, thread_access
from xla_ws.emitters.parts.addressing import delinearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Dot, Load

_BLOCKS_AT_ONCE = 32
_LIMIT = 126
"""The greatest exponent of a power of two whose reciprocal is normal too."""
_BIAS = 126
"""That of `biased_exponent`."""

_FIRST, _BLOCKS, _ROWS = Var("first_block"), Var("blocks"), Var("block_rows")


class Shifts:
    """Those of a tile's accumulators. With one scale to a block, none is needed."""

    def __init__(
        self, phases: Sequence[Phase], p: MatmulParameters, arguments: Arguments, tile: Tile
    ) -> None:
        self._phases, self._p, self._arguments, self._tile = phases, p, arguments, tile
        self._fragment = Fragment(p.tile_m, _BLOCKS_AT_ONCE)
        self.variables: Mapping[Var, Var] = {
            part: Var(f"{part.name}_shift")
            for phase in phases
            for part, _, dot in self._parts(phase)
            if len(dot.scales) > 1
        }
        """What holds the shift of each part of an accumulator that has one."""

    def find(self) -> Block:
        """What comes before a tile's main loops."""
        if not self.variables:
            return ()
        fragment = promotion.fragment_of(self._phases[0], self._p)
        starts = range(0, self._p.tile_n, fragment.columns)
        highest = call("gl.full_like({0}, {1}, dtype=gl.int32)", _ROWS, _LIMIT)
        shifts = {
            shift: call("power_of_two(gl.maximum({0}, {1}))", _room(part), -_LIMIT)
            for part, shift in self.variables.items()
        }
        return (
            Let(_ROWS, self._tile.rows.start + Arange(self._fragment, 0)),
            *(Let(_column(n), self._tile.columns.start + x) for n, x in enumerate(starts)),
            *(Let(_room(part), highest) for part in self.variables),
            *map(self._over_blocks, self._phases),
            *(Let(shift, relabelled(value, fragment)) for shift, value in shifts.items()),
        )

    def undo(self) -> Block:
        return tuple(
            Let(part, part * call("reciprocal_of_power({0})", shift))
            for part, shift in self.variables.items()
        )

    def _parts(self, phase: Phase) -> list[tuple[Var, int, Dot]]:
        """Each with its number within its accumulator, and the dot that the phase adds to it."""
        return [
            (part, n, dot)
            for acc, dots in main_loop.accumulators(phase, self._p).items()
            for n, part in enumerate(promotion.parts(acc, phase, self._p))
            for dot in dots.values()
        ]

    def _over_blocks(self, phase: Phase) -> Loop:
        """Lowers each part's room to what the phase's blocks leave."""
        count, blocks = extent(phase.outer_k), _FIRST + Arange(self._fragment, 1)
        if count % _BLOCKS_AT_ONCE:
            blocks = call("gl.minimum({0}, {1})", blocks, count - 1)
        updates = (
            Let(_room(part), call("gl.minimum({0}, {1})", _room(part), room))
            for part, n, dot in self._parts(phase)
            if part in self.variables
            for room in self._rooms(phase, dot, n)
        )
        return Loop(_FIRST, 0, count, _BLOCKS_AT_ONCE, (Let(_BLOCKS, blocks), *updates))

    def _rooms(self, phase: Phase, dot: Dot, part: int) -> Iterator[Value]:
        """For each product of scales on the way, and for the sum, how often it can be doubled.

        Scales that differ by column are applied last, and are too many to read twice. They leave
        the size of the sum unknown, so it is never shifted up.
        """
        by_column = promotion.column_scales(phase, self._tile.columns.axes, self._p.tile_n)
        exponents = [self._exponent(phase, x, part) for x in dot.scales if x not in by_column]
        for count, biased in enumerate(itertools.accumulate(exponents), 1):
            limit = _LIMIT - self._sum_exponent(dot) if count == len(exponents) else _LIMIT
            yield limit + count * _BIAS - call("gl.max({0}, 1, keep_dims=True)", biased)
        if not by_column.isdisjoint(dot.scales):
            yield 0

    def _sum_exponent(self, dot: Dot) -> int:
        """A bound on the sum of every phase's terms, with no scales."""
        term = dtypes.largest(dot.lhs.dtype) * dtypes.largest(dot.rhs.dtype)
        return math.ceil(math.log2(term * extent(dot.over) * len(self._phases)))

    def _exponent(self, phase: Phase, scale: Load, part: int) -> Value:
        tile = self._tile
        blocks = Tile(
            {**tile.outer, **delinearize(_BLOCKS, phase.outer_k)},
            dataclasses.replace(tile.rows, indices=_ROWS),
            dataclasses.replace(tile.columns, indices=_column(part)),
        )
        loaded = thread_access.loaded(scale, self._arguments, blocks)
        exponent = call("biased_exponent({0})", pointwise.widened(loaded, scale.dtype))
        is_by_blocks = not set(scale.axes).isdisjoint(phase.outer_k)
        return exponent if is_by_blocks else call("spread({0}, {1})", exponent, _BLOCKS)


def _column(part: int) -> Var:
    """The first of a part, which stands for them all."""
    return Var(f"part_column{part}")


def _room(part: Var) -> Var:
    """The exponent of its shift, as far as the blocks so far allow."""
    return Var(f"{part.name}_room")
