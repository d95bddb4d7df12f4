"""Shares a row out among threads.

Each thread should have many loads in flight, but with 512 threads an SM has 128 registers for each.
The numbers are fitted to an H100.
"""

import math

from xla_ws.emitters.rowwise.parameters import RowwiseParameters
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.rowwise.spec import RowwiseSpec
from xla_ws.targets.mma import WARP, WARPGROUP_THREADS
from xla_ws.utils.integers import ceil_div, round_up

VECTOR = 8
"""In 16 bits, this many columns are the widest load."""

_MOST_PADDING = 1.15
_MOST_THREADS = 512
_THREADS_PER_SM = 512
_THREADS_WITHOUT_SUMS = 768
"""A kernel with no column sums loads nothing ahead, and so needs more threads to hide its waits."""
_ELEMENTS_IN_FLIGHT = 16
_MOST_REGISTERS = 112
_TEMPORARIES = 2


def parameters(spec: RowwiseSpec) -> RowwiseParameters:
    """The most work for a thread that its registers hold, or else the least."""
    shares = (VECTOR, 2), (VECTOR, 1), (VECTOR // 2, 1), (VECTOR // 4, 1)
    candidates = [_with_share(spec, *share) for share in shares]
    if _columns_of_a_thread(spec, candidates[0]) * 2 > _ELEMENTS_IN_FLIGHT:
        del candidates[0]
    return next((p for p in candidates if fits_in_registers(spec, p)), candidates[-1])


def fits_in_registers(spec: RowwiseSpec, p: RowwiseParameters) -> bool:
    """A loaded element takes one register: in f32, or in 16 bits beside that of the next tile."""
    columns = _columns_of_a_thread(spec, p)
    elements = columns * p.tile_m * p.row_threads // (p.warps * WARP)
    tiles = elements * (len(spec.tile_loads) + _TEMPORARIES)
    return tiles + 2 * columns * len(spec.column_sums) <= _MOST_REGISTERS


def alignment(spec: RowwiseSpec) -> int:
    """How many columns a thread can move at once. Those of an interleaved tile are pairs."""
    indices = [load.index for load in spec.tile_loads]
    indices += [piece.index for y in spec.results for piece in spec.pieces(y)]
    innermost, most = spec.columns[-1], VECTOR
    for index in (x for x in indices if innermost in x.axes):
        step = 2 if spec.is_interleaved(index) else 1
        strides = (stride // step for axis, stride in index.terms if axis != innermost)
        most = math.gcd(most, VECTOR // step, innermost.size, index.offset // step, *strides)
    return most


def _with_share(spec: RowwiseSpec, columns: int, rows: int) -> RowwiseParameters:
    """Each thread takes so many columns of each subtile, in so many rows."""
    tile_n = _subtile_width(extent(spec.columns))
    row_threads = min(max(tile_n // columns, 1), _MOST_THREADS)
    threads = max(row_threads, WARPGROUP_THREADS)
    on_an_sm = _THREADS_PER_SM if spec.column_sums else _THREADS_WITHOUT_SUMS
    return RowwiseParameters(
        threads // row_threads * rows,
        tile_n,
        warps=threads // WARP,
        row_threads=row_threads,
        vector=min(tile_n // row_threads, alignment(spec)),
        ctas_per_sm=round(on_an_sm / threads),
    )


def _subtile_width(width: int) -> int:
    tile_n = 1 << (width - 1).bit_length()
    while round_up(width, tile_n) > _MOST_PADDING * width and tile_n > VECTOR:
        tile_n //= 2
    return tile_n


def _columns_of_a_thread(spec: RowwiseSpec, p: RowwiseParameters) -> int:
    return ceil_div(extent(spec.columns), p.tile_n) * p.tile_n // p.row_threads
