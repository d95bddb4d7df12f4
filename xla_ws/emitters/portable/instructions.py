"""Has the threads do what TMA and `wgmma` do on Hopper: they address, mask and load each tile."""

import dataclasses
import math

from xla_ws.dtypes import F32
from xla_ws.emitters.ir.program import (
    Block,
    Copy,
    Effect,
    Fence,
    Mma,
    Statement,
    Store,
    expand,
    rewrite,
)
from xla_ws.emitters.ir.synchronized import GatherIn, Prefetch, TileIn, WarpMma
from xla_ws.emitters.ir.terms import Fragment, Pointer, Rows, Tensor, Value, Window, all_of, call
from xla_ws.targets.cards import ALIGNMENT

_LANES = 4
"""The threads that share a pixel of a box. With few, each has few pixels' coordinates to hold."""


def select_instructions(body: Block) -> Block:
    def for_mma_sync(node: object) -> object:
        if isinstance(node, Fragment) and not node.vector:
            return dataclasses.replace(node, depth=Fragment.depth, mma_version=2)
        return node

    return rewrite(expand(body, _selected), for_mma_sync)


def _selected(statement: Statement) -> Block:
    match statement:
        case Prefetch():
            return (_copy(statement.copy),)
        case Copy():
            return (_copy(statement),)
        case Store():
            return (_store(statement),)
        case Mma():
            operands = statement.lhs, statement.rhs, statement.addend
            return (WarpMma(statement.target, *operands, note=statement.note),)
        case Fence():
            return ()
    return (statement,)


def _copy(copy: Copy) -> Statement:
    tensor, window = copy.tensor, copy.window
    if isinstance(tensor, Rows):
        return GatherIn(tensor, copy.at[0], window, note=copy.note)
    if tensor.box:
        return GatherIn(_pixels(tensor, copy.at, window), copy.at[-1], window, note=copy.note)
    return TileIn(_extent(tensor, copy.at), window, note=copy.note)


def _store(store: Store) -> Statement:
    function, value = "add_tile" if store.adds else "store_tile", store.value
    if store.transposed:
        value = call("{0}.permute((1, 0))", value)
    elif store.adds:
        value = call("in_eights({0})", value)
    elif store.tensor.dtype.itemsize < F32.itemsize:
        value = call("in_fours({0}, {1})", value, Fragment(*store.shape))
    arguments = (*_extent(store.tensor, store.at), value)
    fields = ", ".join(f"{{{n}}}" for n in range(len(arguments)))
    return Effect(call(f"{function}({fields})", *arguments), note=store.note)


def _extent(tensor: Tensor, at: tuple[Value, ...]) -> tuple[Value, ...]:
    """The first arguments of the prelude's functions on tiles. They say what lies from `at` on."""
    *outer_sizes, rows, columns = tensor.shape
    end: Value = rows
    if tensor.is_ragged:
        end, at = at[0], at[1:]
    *outer, row, column = at
    is_inside = all_of(*map(_is_short_of, outer, outer_sizes))
    height = end - row if is_inside is None else call("gl.where({0}, {1}, 0)", is_inside, end - row)
    pitch = tensor.strides[-2] if rows > 1 else 0
    is_aligned = columns * tensor.dtype.itemsize % ALIGNMENT == 0
    pointer = Pointer(tensor.name, tensor.dtype)
    return pointer, _offset(tensor, at), pitch, height, columns - column, is_aligned


def _is_short_of(coordinate: Value, size: int) -> Value | None:
    if isinstance(coordinate, int) and coordinate < size:
        return None
    return call("{0} < {1}", coordinate, size)


def _offset(tensor: Tensor, at: tuple[Value, ...]) -> Value:
    """It is in 64 bits if it can outgrow 32."""
    largest = sum(size * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    if largest >= 2**31:
        at = tuple(call("gl.cast({0}, gl.int64)", x) for x in at)
    return sum((x * stride for x, stride in zip(at, tensor.strides, strict=True)), 0)


def _pixels(image: Tensor, at: tuple[Value, ...], window: Window) -> Rows:
    """The rows of a box, which can start before the image and end after it."""
    vector = ALIGNMENT // image.dtype.itemsize
    row = call("row_numbers(0, {0}, {1}, {2})", window.shape[0], vector, _LANES)
    offset: Value = 0
    inside = []
    for n, size in enumerate(image.box):
        coordinate = at[n] + row // math.prod(image.box[n + 1 :]) % size
        offset += coordinate * (image.strides[n] // vector)
        inside.append(call("is_within({0}, {1})", coordinate, image.shape[n]))
    is_inside = all_of(*inside)
    assert is_inside
    offsets = call("gl.where({0}, {1}, -1)", is_inside, offset)
    return Rows(Pointer(image.name, image.dtype), offsets, image.shape[-1], vector, _LANES)
