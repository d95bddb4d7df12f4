"""The backward fusion. Its kernel gives the gradient of the logits, which cuBLAS multiplies.

The kernel either turns the saved logits into their gradient, or multiplies again for one chunk of
the vocabulary at a time.
"""

import dataclasses
from collections.abc import Sequence

from xla_ws.dtypes import F32, DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.cross_entropy import saving
from xla_ws.fusion.cross_entropy.agreement import Agreement
from xla_ws.fusion.cross_entropy.saving import SavedLogits
from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axis, row_major
from xla_ws.fusion.ir.instructions import ChainedDot, Load, Sum
from xla_ws.fusion.matmul.spec import GROUP, tile_space
from xla_ws.fusion.softmax.live_outs import ChainedDotNode, LiveOut
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.hlo.graph import Node
from xla_ws.targets.limits import CACHE_LINE_HALVES
from xla_ws.utils.integers import ceil_div, round_up

_FEW_BYTES = 2**28
"""A gradient that is no larger than this is not worth cutting into chunks."""
_XLA_PASSES = 4
"""How often XLA's version moves an array as large as the logits, beside the dots' own traffic."""


def fusion(
    gradients: Sequence[Node],
    agreement: Agreement,
    tile_type: DType,
    forward_outputs: Sequence[Node],
) -> Fusion:
    """The fusion for `gradients`, whose kernel stores the logits' gradient as `tile_type`."""
    logits, saved = agreement.logits, agreement.saved
    dot, (vocabulary,) = logits.scores.first, logits.vocabulary
    inputs, expression, live_outs = _extract(gradients, agreement, tile_type)
    outputs = tuple(y.node for y in live_outs)
    loop = ChunkLoop(
        expression,
        ArrayType.each(inputs),
        ArrayType.each(outputs),
        tuple(y.index for y in live_outs),
        axes=(*agreement.tokens, vocabulary),
        cut=vocabulary,
        width=saved.row_pitch if saved else _chunk_width(dot.size, vocabulary, tile_type),
        operand_type=tile_type,
    )

    # The dot decides which axes are rows, even where saved logits then take its place.
    space = tile_space(loop.kernel_expression, loop.narrowed(loop.axes))
    overwrites = None
    if saved:
        if not space["rows"] or not space["columns"]:
            raise Refusal(
                "softmax-shape",
                "no two tokens share a head, so its gradient would fill one row of a tile",
            )
        overwrites = _overwritten(saved, loop)
        saved_nodes = forward_outputs[-len(saved.arrays(vocabulary)) :]
        expression = saved.read(expression, len(inputs), loop.chunk)
        inputs = (*inputs, *saved_nodes)
        loop = dataclasses.replace(loop, expression=expression, inputs=ArrayType.each(inputs))
        space["expression"] = loop.kernel_expression
    spec = CrossEntropySpec(
        **space,
        operand_type=agreement.operand_type,
        inputs=loop.kernel_inputs,
        outputs=loop.kernel_outputs,
        output_indices=tuple(map(row_major, loop.kernel_results.values())),
        overwrites=overwrites,
        grouped=loop.chunk if saved and saved.is_relative else None,
        scaled_logits=agreement.scaled_logits,
        is_transposed=loop.chunk in space["rows"],
    )

    dots = tuple(node for node in gradients if node.op == "dot")
    gemms = tuple(map(Gemm.of, dots))
    baseline = XlaBaseline(
        gemms,
        _XLA_PASSES * dot.bytes,
        epilogue_is_a_kernel=True,
        spared_memory=dot.bytes if overwrites else 0,
    )
    return Fusion(spec, dots or (dot,), inputs, outputs, baseline, loop)


def _overwritten(saved: SavedLogits, loop: ChunkLoop) -> Load | None:
    """The saved logits, if their gradient can take their memory. They follow the loop's inputs."""
    if saved.dtype != loop.operand_type:
        return None
    _, index = saved.arrays(loop.chunk)[0]
    return Load(len(loop.inputs), index, saved.dtype)


def _extract(
    gradients: Sequence[Node], agreement: Agreement, tile_type: DType
) -> tuple[tuple[Node, ...], Expression, list[LiveOut]]:
    """The inputs, among them the rows' statistics; the expression; and where its results go."""
    logits = agreement.logits
    sides = logits.scores.chained_dots
    region = logits.upstream(node.operands[sides.get(node, 0)] for node in gradients)
    extractor = agreement.extractor(region)
    results, live_outs = [], []
    for node in gradients:
        if node in sides:
            chained = ChainedDotNode.of(node, sides[node], logits.at, logits.space)
            index = chained.result_at
            results.append(extractor.builder.add(_chained_dot(chained, extractor, tile_type)))
        else:
            index, over = logits.reduced(node)
            tile = node.operands[0]
            terms = extractor.evaluate(tile, logits.at[tile])
            results.append(extractor.builder.add(Sum((terms,), F32, over=over)))
        live_outs.append(LiveOut.after(node, index, region))
    return tuple(extractor.inputs), agreement.expression(extractor, results), live_outs


def _chained_dot(chained: ChainedDotNode, extractor: Extractor, tile_type: DType) -> ChainedDot:
    """A dot with values in f32 shares the others' tile, if the program only widens that for it."""
    tile, index = chained.tile
    if tile_type == F32 or not widens(tile, tile_type) or not dot_nodes.is_wide(chained.dot):
        return chained.instruction(extractor)
    narrow = dataclasses.replace(chained, tile=(tile.operands[0], index))
    return dataclasses.replace(narrow.instruction(extractor), is_wide=True)


def widens(node: Node, dtype: DType) -> bool:
    """Whether it is a conversion from `dtype` to f32."""
    return node.op == "convert" and (node.operands[0].dtype, node.dtype) == (dtype, F32)


def _chunk_width(logits: int, vocabulary: Axis, dtype: DType) -> int:
    """The width of equal chunks: whole tiles, or if the chunks are narrow, whole cache lines.

    A chunk takes no more memory than all the logits would in 16 bits, and at most half of what
    saved logits may take.
    """
    most_bytes = min(saving.MAX_LOGITS, max(2 * logits, _FEW_BYTES))
    chunks = ceil_div(logits * dtype.itemsize, most_bytes)
    width = ceil_div(vocabulary.size, chunks)
    return round_up(width, GROUP if width > 8 * GROUP else CACHE_LINE_HALVES)
