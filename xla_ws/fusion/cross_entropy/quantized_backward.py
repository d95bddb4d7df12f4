"""The backward fusion of a `QuantizedGradient`, which is one pass over the saved logits.

It stores the gradient in 8 bits, in each layout that the program reads, and takes its reductions.
"""

from collections.abc import Sequence

from xla_ws.dtypes import F32
from xla_ws.fusion.analysis.xla_baseline import XlaBaseline
from xla_ws.fusion.cross_entropy.agreement import Agreement
from xla_ws.fusion.cross_entropy.logits import Logits
from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Axes, Index, Inexpressible, in_order
from xla_ws.fusion.ir.instructions import Max, Sum
from xla_ws.fusion.matmul.spec import tile_space
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.hlo.graph import Node


def fusion(
    gradients: Sequence[Node], agreement: Agreement, forward_outputs: Sequence[Node]
) -> Fusion:
    """`gradients` are tiles, and reductions of tiles. The last forward output is the logits."""
    logits, saved = agreement.logits, agreement.saved
    assert saved and not saved.is_relative
    tile = logits.scores.tile
    extractor = agreement.extractor(
        logits.upstream(x if x in tile else x.operands[0] for x in gradients)
    )
    results, outputs = [], {}
    for node in gradients:
        if node in tile:
            results.append(extractor.evaluate(node, logits.at[node]))
            outputs[node] = logits.at[node]
        else:
            total, index, over = _whole_reduction(node, logits)
            terms = extractor.evaluate(node.operands[0], logits.at[node.operands[0]])
            reduction = Sum if node.attributes["reducer"] == "add" else Max
            results.append(extractor.builder.add(reduction((terms,), F32, over=over)))
            outputs[total] = index

    # The dot decides which axes are rows, although the saved logits take its place.
    expression = agreement.expression(extractor, results)
    space = tile_space(expression, logits.space.axes("scores"))
    if not space["rows"] or not space["columns"]:
        raise Inexpressible
    inputs = (*extractor.inputs, forward_outputs[-1])
    space["expression"] = saved.read(expression, len(extractor.inputs), saved.vocabulary)
    spec = CrossEntropySpec(
        **space,
        operand_type=agreement.operand_type,
        inputs=ArrayType.each(inputs),
        outputs=ArrayType.each(outputs),
        output_indices=tuple(outputs.values()),
        scaled_logits=agreement.scaled_logits,
    )
    baseline = _baseline(spec, list(outputs), forward_outputs[-1])
    return Fusion(spec, (logits.scores.first,), inputs, tuple(outputs), baseline)


def _whole_reduction(node: Node, logits: Logits) -> tuple[Node, Index, Axes]:
    """The last of the like reductions that follow each other, its index, and all that they lose.

    A maximum by rows could not share a kernel with the gradient of a bias, but that of all can.
    """
    index, over = logits.reduced(node)
    while len(node.users) == 1 and _is_reduced_alike(node, node.users[0]):
        node = node.users[0]
        index, further = indexing.reduced(node, index)
        over = in_order({*over, *further})
    return node, index, over


def _is_reduced_alike(node: Node, user: Node) -> bool:
    return user.op == "reduce" and user.attributes["reducer"] == node.attributes["reducer"]


def _baseline(spec: CrossEntropySpec, outputs: Sequence[Node], logits: Node) -> XlaBaseline:
    """XLA reads the logits once to quantize and once to reduce, and then transposes."""
    transposed = [y.bytes for y in outputs if y.op == "transpose"]
    rereads = [logits.bytes] if spec.reduced else []
    return XlaBaseline(
        (),
        spec.bytes + sum(rereads) + sum(transposed),
        epilogue_is_a_kernel=True,
        further_kernels=len(rereads) + len(transposed),
        transposed_bytes=sum(transposed),
    )
