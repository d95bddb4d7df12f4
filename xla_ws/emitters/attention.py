"""The tile program of attention: a block keeps a tile of queries, and the keys stream past it.

Each step issues this block's `q @ k` and the last block's `p @ v`, so that the second runs under
the softmax. Blocks of keys that need the mask come first, then those that do not.
"""

import functools
import math
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters import placement, pointwise
from xla_ws.emitters.arguments import Arguments, Positions, block_start, digits, evaluate
from xla_ws.emitters.epilogue import Epilogue
from xla_ws.emitters.evaluator import PIECE, Evaluator, Side, quote
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.placement import Placement
from xla_ws.emitters.program import Block, Copy, Let, Loop, Mma, MmaWait, Program
from xla_ws.emitters.softmax import Softmax
from xla_ws.emitters.terms import Buffer, Fragment, Value, Var, Window, Zeros, call
from xla_ws.emitters.tiling import tiled_run
from xla_ws.fusion import masks
from xla_ws.fusion.attention import Attention
from xla_ws.fusion.expression import Load
from xla_ws.fusion.indexing import Axes, extent, row_major

_ROW, _KEY, _LAST_KEY, _J = map(Var, ("row", "key", "last_key", "j"))
_SCORES, _WIDE_WEIGHTS, _WEIGHTS, _ACC = map(Var, ("scores", "wide_weights", "weights", "acc"))


@dataclass(frozen=True)
class Layout:
    """`m` is cut into tiles of queries. The `outer` axes are looped over."""

    outer: Axes
    m: Axes
    queries: Placement
    keys: Placement
    values: Placement
    output: Placement
    mask: masks.Mask | None

    @property
    def map_axes(self) -> Axes:
        """The outer axes along which the block map varies."""
        return tuple(axis for axis in self.outer if self.mask and axis in self.mask.axes)


@functools.lru_cache(maxsize=256)
def layout(work: Attention) -> Layout:
    (product,), stored = work.products, work.output_indices[0]
    m = tiled_run(work.rows, [product.lhs.index, stored])

    def operand(load: Load, rows: Axes, columns: Axes) -> Placement:
        return placement.of_input(load.index, load.dtype, work.operand_type, rows, columns)

    return Layout(
        outer=work.batch + tuple(axis for axis in work.rows if axis not in m),
        m=m,
        queries=operand(product.lhs, m, work.contracted),
        keys=operand(product.rhs, work.contracted, work.columns),
        values=operand(work.values, work.columns, work.features),
        output=placement.of_output(stored, work.outputs[0].dtype, m, work.features),
        mask=masks.find(work.expression),
    )


def padded(axes: Axes) -> int:
    """The tile that holds a head dimension. TMA fills the rest with zeros."""
    return max(2 ** math.ceil(math.log2(extent(axes))), 32)


def emit(work: Attention, p: BlockLevelParameters, _: int) -> tuple[Program, Arguments]:
    plan, arguments, (product,) = layout(work), Arguments(), work.products
    row_tiles, width = -(-extent(plan.m) // p.tile_m), padded(work.features)
    block = call("gl.program_id(0)")
    positions = digits(block // row_tiles, plan.outer)
    outer = {axes: Var(f"batch{n}") for n, axes in enumerate(positions)}
    # Under a causal mask the last rows have the most to do, so they start first.
    row_tile = Var("row_tile")
    origin = (
        *(Let(outer[a], at) for a, at in positions.items()),
        Let(row_tile, row_tiles - 1 - block % row_tiles),
        Let(_ROW, row_tile * p.tile_m),
    )

    def operand(
        name: str, load: Load, placed: Placement, shape: tuple[int, int], *at: Value
    ) -> tuple[Copy, Window]:
        tensor = arguments.tensor(load, work.operand_type, placed, name)
        stored = Buffer(name, tensor.dtype, shape[::-1] if placed.transposed else shape).whole
        copy = Copy(tensor, block_start(placed, outer, *at), stored)
        return copy, stored.T if placed.transposed else stored

    copy_q, q = operand("queries", product.lhs, plan.queries, (p.tile_m, p.tile_k), _ROW, 0)
    copy_k, k = operand("keys", product.rhs, plan.keys, (p.tile_k, p.tile_n), 0, _KEY)
    copy_v, v = operand("values", work.values, plan.values, (p.tile_n, width), _LAST_KEY, 0)
    tile, wide = Fragment(p.tile_m, p.tile_n), Fragment(p.tile_m, width)
    first_dot = copy_k, Mma(_SCORES, q, k, Zeros(tile), False, note=quote(product.source))
    second_dot = copy_v, Mma(_ACC, _WEIGHTS, v, _ACC)

    rows = Side(plan.m, _ROW, p.tile_m, Var("rows"))
    keys = Side(work.columns, _KEY, p.tile_n, Var("columns"))
    unmasked = masks.unmasked(work.expression, plan.mask) if plan.mask else work.expression
    partial, full = (
        Softmax(e, Evaluator(e, arguments, outer, rows, keys, p.tile_n, prefix), _SCORES, inside)
        for e, inside, prefix in ((work.expression, keys.inside, "v"), (unmasked, None, "u"))
    )

    # Weights cross from one step to the next in f32: in 16 bits, LLVM would unpack each pair.
    operand_layout = call("gl.DotOperandLayout(0, {0}, 2)", wide)
    narrow = pointwise.narrowed(_WIDE_WEIGHTS, work.operand_type)
    pack = Let(_WEIGHTS, call("gl.convert_layout({0}, {1})", narrow, operand_layout))

    def steps(softmax: Softmax, start: Value, stop: Value, key_block: Value) -> Block:
        body = (
            Let(_LAST_KEY, _KEY),
            Let(_KEY, key_block * p.tile_n),
            pack,
            *first_dot,
            *second_dot,
            MmaWait(1, (_SCORES,)),
            *softmax.step,
            MmaWait(0, (_ACC, _WEIGHTS)),
            Let(_WIDE_WEIGHTS, softmax.weights),
            *softmax.rescale(_ACC, wide),
        )
        return (Loop(_J, start, stop, 1, body),) if start != stop else ()

    bounds, (low, full_low, full_high, high) = _key_blocks(work, p, arguments, outer, row_tile)
    masked = high - low - (full_high - full_low)

    def masked_block(j: Value) -> Value:
        if isinstance(full_high, int):
            return full_high
        return (
            low + j + call("gl.where({0} < {1}, 0, {2})", low + j, full_low, full_high - full_low)
        )

    body = (
        *origin,
        *bounds,
        copy_q,
        *dict.fromkeys((*partial.start, *full.start)),
        Let(_ACC, Zeros(wide)),
        Let(_KEY, masked_block(0) * p.tile_n),
        *first_dot,
        MmaWait(0, (_SCORES,)),
        *partial.step,
        Let(_WIDE_WEIGHTS, partial.weights),
        *steps(partial, 1, masked, masked_block(_J)),
        *steps(full, full_low, full_high, _J),
        Let(_LAST_KEY, _KEY),
        pack,
        *second_dot,
        MmaWait(0, (_ACC, _WEIGHTS)),
        *_finish(work, p, arguments, outer, rows, partial),
    )
    bindings = (*arguments.inputs, *arguments.outputs)
    grid = extent(plan.outer) * row_tiles
    return Program("attention", tuple(b.argument for b in bindings), body, grid), arguments


def _key_blocks(
    work: Attention, p: BlockLevelParameters, arguments: Arguments, outer: Positions, tile: Value
) -> tuple[Block, tuple[Value, ...]]:
    """The range of blocks to visit, and inside it a shorter range that needs no mask."""
    plan, blocks = layout(work), -(-extent(work.columns) // p.tile_n)
    if plan.mask is None:
        return (), (0, 0, blocks - 1, blocks)
    names = tuple(map(Var, ("low", "full_low", "full_high", "high")))
    per_map = -(-extent(plan.m) // p.tile_m) * len(names)
    which = evaluate(row_major(plan.map_axes) * per_map, outer)
    entry = arguments.block_map(dtypes.I32) + which + tile * len(names)
    return tuple(Let(name, call("gl.load({0})", entry + n)) for n, name in enumerate(names)), names


def _finish(
    work: Attention,
    p: BlockLevelParameters,
    arguments: Arguments,
    outer: Positions,
    rows: Side,
    softmax: Softmax,
) -> Block:
    features = Side(work.features, 0, padded(work.features), Var("features"))
    epilogue = Epilogue(work.expression, arguments, outer, rows, features, p.piece)
    convert = "gl.convert_layout({0}, {1}, assert_trivial=True)"
    for number, running in softmax.running.items():
        epilogue.bind(number, call(convert, running, epilogue.fragment), varies=False)
    pieces = Var("acc_pieces")
    epilogue.bind(
        softmax.contraction, call(convert, call("{0}[{1}]", pieces, PIECE), epilogue.fragment)
    )

    epilogue.store(*work.results[0], layout(work).output)
    for result in work.results[1:]:
        epilogue.store_rows(*result)
    split = Let(pieces, call("split_columns({0}, {1})", _ACC, epilogue.pieces))
    return (*epilogue.preamble, split, *epilogue.run(range(epilogue.pieces)))
