"""Gluon helpers of the portable lowering. The printer copies them as it does the shared ones.

A tile in global memory starts at `pointer + offset`, and has its rows `pitch` elements apart. The
array has `height` more rows and `width` more columns from there. Each row starts on a multiple of
16 bytes, and the last column ends on one if the array `is_aligned`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from xla_ws.emitters.prelude import split_columns


@gluon.jit
def whole_vectors(count: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds down to 16 bytes, by which Triton also learns that it may move so many at once."""
    vector: gl.constexpr = 128 // dtype.primitive_bitwidth
    return count // vector * vector


@gluon.jit
def tile_indices(shape: gl.constexpr, pitch: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    rows = gl.arange(0, shape[0], gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, shape[1], gl.SliceLayout(0, layout))[None, :]
    if shape[0] * pitch < 2**31:
        return rows, columns, rows * pitch + columns
    else:
        return rows, columns, rows.to(gl.int64) * pitch + columns


@gluon.jit
def copy_tile(
    pointer: gl.tensor,
    offset: gl.tensor,
    pitch: gl.constexpr,
    height: gl.tensor,
    width: gl.tensor,
    is_aligned: gl.constexpr,
    window: gl.shared_memory_descriptor,
) -> None:
    """Past the array's edge it writes zeros. `cp.async` cannot end within a vector."""
    vector: gl.constexpr = 128 // window.dtype.primitive_bitwidth
    lanes: gl.constexpr = min(window.shape[1] // vector, 32)
    threads: gl.constexpr = [32 // lanes, lanes]
    layout: gl.constexpr = gl.BlockedLayout([1, vector], threads, [gl.num_warps(), 1], [1, 0])
    rows, columns, within = tile_indices(window.shape, pitch, layout)
    addresses = pointer + whole_vectors(offset, window.dtype) + within
    if is_aligned or width >= window.shape[1]:
        mask = (rows < height) & (columns < whole_vectors(width, window.dtype))
        async_copy.async_load(window, addresses, mask, ".cg")
    else:
        window.store(gl.load(addresses, (rows < height) & (columns < width), other=0.0))


@gluon.jit
def store_tile(
    pointer: gl.tensor,
    offset: gl.tensor,
    pitch: gl.constexpr,
    height: gl.tensor,
    width: gl.tensor,
    is_aligned: gl.constexpr,
    tile: gl.tensor,
) -> None:
    rows, columns, within = tile_indices(tile.shape, pitch, tile.type.layout)
    addresses = pointer + whole_vectors(offset, tile.dtype) + within
    if is_aligned or width >= tile.shape[1]:
        gl.store(addresses, tile, (rows < height) & (columns < whole_vectors(width, tile.dtype)))
    else:
        gl.store(addresses, tile, (rows < height) & (columns < width))


@gluon.jit
def add_tile(
    pointer: gl.tensor,
    offset: gl.tensor,
    pitch: gl.constexpr,
    height: gl.tensor,
    width: gl.tensor,
    is_aligned: gl.constexpr,
    tile: gl.tensor,
) -> None:
    """A tile inside the array has no mask, for which ptxas would branch around each addition."""
    rows, columns, within = tile_indices(tile.shape, pitch, tile.type.layout)
    addresses = pointer + offset + within
    if height >= tile.shape[0] and width >= tile.shape[1]:
        gl.atomic_add(addresses, tile, sem="relaxed")
    else:
        gl.atomic_add(addresses, tile, (rows < height) & (columns < width), sem="relaxed")


@gluon.jit
def in_fours(tile: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Neighbours trade their pairs of columns, so that a store of 16 bits fills whole sectors."""
    return gl.convert_layout(tile, gl.DotOperandLayout(0, layout, 4))


@gluon.jit
def in_eights(tile: gl.tensor) -> gl.tensor:
    """Neighbours trade rows for columns, so that each addition of an f32 fills whole sectors."""
    height: gl.constexpr = tile.shape[0]
    width: gl.constexpr = tile.shape[1]
    traded = tile.reshape([height // 2, 2, width // 2, 2]).permute([0, 3, 2, 1])
    return gl.convert_layout(tile, traded.reshape([height, width]).type.layout)


@gluon.jit
def fragments(
    tile: gl.shared_memory_descriptor, side: gl.constexpr, step: gl.constexpr, acc: gl.tensor
) -> gl.tensor:
    """What one step of `mma` takes of its left (0) or its right (1) operand, by `ldmatrix`."""
    per_register: gl.constexpr = 32 // tile.dtype.primitive_bitwidth
    depth: gl.constexpr = 8 * per_register
    layout: gl.constexpr = gl.DotOperandLayout(side, acc.type.layout, per_register)
    return tile.slice(step * depth, depth, 1 - side).load(layout)


@gluon.jit
def mma(
    lhs: gl.shared_memory_descriptor, rhs: gl.shared_memory_descriptor, acc: gl.tensor
) -> gl.tensor:
    """Loads the operands a step at a time. ptxas would spill if it met all their loads first."""
    for step in gl.static_range(rhs.shape[0] * rhs.dtype.primitive_bitwidth // 256):
        acc = ampere.mma_v2(fragments(lhs, 0, step, acc), fragments(rhs, 1, step, acc), acc)
    return acc


@gluon.jit
def mma_from_registers(
    lhs: gl.tensor, rhs: gl.shared_memory_descriptor, acc: gl.tensor
) -> gl.tensor:
    steps: gl.constexpr = lhs.shape[1] // 16
    parts = split_columns(lhs, steps)
    for step in gl.static_range(steps):
        part = gl.convert_layout(parts[step], lhs.type.layout, assert_trivial=True)
        acc = ampere.mma_v2(part, fragments(rhs, 1, step, acc), acc)
    return acc
