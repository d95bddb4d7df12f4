"""Which axes are tiled if one operand is an array's patches, and how the arrays then lie.

Every array has its channels last, as with cuDNN. The transposes that this takes are then no copies
in the middle of a program, where XLA is free to choose the layouts.
"""

from dataclasses import dataclass, replace

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.emitters.matmul import patches as reading
from xla_ws.emitters.parts import placement
from xla_ws.emitters.parts.placement import Dimension, Placement
from xla_ws.fusion.ir.indexing import Axes, Index, extent, row_major, runs
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import Result
from xla_ws.targets.limits import WIDEST_TILE
from xla_ws.targets.mma import MMA_ROWS
from xla_ws.utils.integers import round_up

_FULL_TILES = 1.1
"""The most that rounding up to whole tiles may multiply a run of pixels by."""


@dataclass(frozen=True)
class Sides:
    m: Axes
    n: Axes
    k: Axes
    features: Axes
    """`m` or `n`: the side of the operand that is not in patches."""
    channels: Axes | None
    """`m`, `n` or `k`. With None, XLA writes out all the patches, and the kernel is a matmul."""
    dtype: DType

    def of_operand(self, x: Load, rows: Axes, columns: Axes) -> Placement:
        if not x.patches:
            is_copied = not x.is_converted and x.dtype != self.dtype
            in_place = placement.of_operand(x, self.dtype, rows, columns)
            if self.channels in (None, self.k) and not in_place.packed:
                return in_place
            return placement.contiguous_along(
                self.features, x.index, self.dtype, rows, columns, is_copied
            )
        if self.channels is None:
            return placement.contiguous_along(
                self.k, x.index, self.dtype, rows, columns, is_copied=True
            )
        transposed = self.channels == rows
        pixels = Dimension(columns if transposed else rows, extent(self.channels))
        vector = reading.vector_of(x.patches, self.dtype)
        return Placement((pixels, Dimension(self.channels, 1)), transposed, vector=vector)

    def of_output(self, y: Result) -> Placement:
        dtype = dtypes.in_memory(y.dtype)
        return placement.contiguous_along(self.features, y.index, dtype, self.m, self.n)


def sides_of(spec: MatmulSpec) -> Sides:
    (dot,) = spec.dots
    image = dot.lhs if dot.lhs.patches else dot.rhs
    own, features = (spec.rows, spec.columns) if image is dot.lhs else (spec.columns, spec.rows)
    assert image.patches
    channels, phases = image.patches.channels.at, reading.polyphases_of(image.patches, dot.over)
    in_place = (
        phases is not None
        and reading.vector_of(image.patches, spec.operand_type) > 0
        and channels == row_major(channels.nesting)
        and extent(channels.axes) == image.patches.channels.size
    )
    whole = Sides(spec.rows, spec.columns, dot.over, features, None, spec.operand_type)
    if in_place and set(channels.axes) <= set(dot.over):
        of_phases = {axis for x in phases or () for axis in x.axes}
        pixels = image.index.nested(axis for axis in own if axis not in of_phases)
        side, k = _run_of_pixels(pixels, features, spec), channels.nesting
    elif in_place and set(channels.axes) <= set(own) and not phases:
        side, k = channels.nesting, image.index.nested(dot.over)
    else:
        return whole
    m, n = (side, features) if image is dot.lhs else (features, side)
    return replace(whole, m=m, n=n, k=k, channels=channels.nesting)


def _run_of_pixels(pixels: Axes, features: Axes, spec: MatmulSpec) -> Axes:
    """The last ones along which the epilogue's arrays have one stride, if they fill tiles well.

    A time embedding is then one vector for a whole tile. An array that needs a copy has no say.
    """

    def is_in_place(index: Index) -> bool:
        return any(index.stride(axis) == 1 for axis in features)

    outputs = [y.index for y in spec.stored if is_in_place(y.index)]
    loads = [x.index for x in spec.expression.of_type(Load).values() if is_in_place(x.index)]
    for indices, tile in (([*outputs, *loads], WIDEST_TILE), (outputs, MMA_ROWS)):
        *_, run = (), *runs(pixels, indices)
        if round_up(extent(run), tile) <= _FULL_TILES * extent(run):
            return run
    return pixels
