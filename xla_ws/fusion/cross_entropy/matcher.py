"""A projection onto a vocabulary, whose logits are reduced in the matmul's epilogue.

Under `grad` the forward kernel also stores the logits in 16 bits, and a second kernel turns them
into their gradient in place. If they are too many for that, or it is in f32, the second kernel
multiplies again, a chunk of the vocabulary at a time. cuBLAS takes it from there.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xla_ws import dtypes
from xla_ws.dtypes import F32, DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.cross_entropy import saving
from xla_ws.fusion.cross_entropy.logits import Logits
from xla_ws.fusion.cross_entropy.saving import Saved, row_pitch
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axes, Axis, Inexpressible, Space, row_major
from xla_ws.fusion.ir.instructions import (
    Dot,
    Load,
    Probability,
    Reduction,
    ShiftedScore,
    Sum,
    is_evaluable,
)
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.fusion.matcher import Context
from xla_ws.fusion.matmul.matcher import GROUP, MatmulSpec, tile_space
from xla_ws.fusion.numerics import roundings
from xla_ws.fusion.softmax import shards
from xla_ws.fusion.softmax.live_outs import Contracted, LiveOut
from xla_ws.fusion.softmax.matcher import SoftmaxMatcher, is_a_loss
from xla_ws.fusion.softmax.online import online
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.fusion.wrappers import ChunkLoop, HostEpilogue
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding.mesh import MeshAxes
from xla_ws.options import Options
from xla_ws.utils.closure import closure
from xla_ws.utils.integers import ceil_div, round_up

MOST_LOGITS = 2**30
"""That are kept for a gradient: 2 GiB. Beyond, a chunk holds half as many."""
_FEW_BYTES = 2**28
"""Not worth cutting into chunks, to stay within the size of the logits in 16 bits."""

_XLA_FORWARD_PASSES, _XLA_BACKWARD_PASSES = 2, 4


@dataclass(frozen=True)
class CrossEntropySpec(MatmulSpec):
    kind: ClassVar[str] = "cross_entropy"


@dataclass(frozen=True)
class _Plan:
    """What the two kernels agree on. They round the `coarse` nodes, and `kept` is `saved`."""

    options: Options
    dtype: DType
    coarse: Collection[Node]
    kept: Node | None
    tokens: Axes = ()
    saved: Saved | None = None


class CrossEntropyMatcher(SoftmaxMatcher):
    name = "cross_entropy"

    def applies(self, scores: Scores) -> bool:
        return is_a_loss(scores)

    def fuse(self, scores: Scores, context: Context) -> Sequence[Fusion]:
        space = Space(scores=scores.first.shape)
        try:
            with shards.whole_rows(scores) as (rows, across):
                return space.refined_for(
                    lambda: _fuse(Logits(rows, space, context.dependence), context.options, across)
                )
        except Inexpressible:
            raise Refusal("its logits are rearranged in a way that tiles cannot follow") from None


def _fuse(logits: Logits, options: Options, across: MeshAxes) -> tuple[Fusion, ...]:
    narrowed = dtypes.BF16 if options.narrow_float32 else None
    dot, axes, statistics = logits.scores.first, logits.space.axes("scores"), logits.statistics()
    dtype = dot_nodes.operand_type(dot, narrowed)
    if len(logits.vocabulary) != 1 or len(axes) < 2:
        raise Refusal("its softmax is not along one axis of several rows")
    if not all(set(across) <= set(shards.partial(x)) for x in statistics):
        raise Refusal("its maximum and its sums are taken over different devices")
    plan = _Plan(options, dtype, logits.coarse, logits.post_dominators[-1])
    _, expression = _statistics(logits, statistics, plan)
    folds = _one_sweep(expression, logits.vocabulary)
    beyond = _beyond(expression, folds)
    statistics = [x for x, i in zip(statistics, expression.results, strict=True) if i not in beyond]
    gradients = logits.gradients(statistics)
    needed = logits.needed({*statistics, *gradients})
    tile_type = _tile_type([x for x in gradients if x.op == "dot"], dot, dtype, narrowed)

    fields = tile_space(expression.giving(folds), axes)
    tokens, (vocabulary,) = fields["batch"] + fields["rows"], logits.vocabulary
    may_save = gradients and tile_type == dtype and dot.size <= MOST_LOGITS
    narrow = [node for node in logits.post_dominators if node.dtype == dtype]
    if may_save and not needed and not plan.coarse and saving.peaks_with_the_scores(expression):
        saved = Saved(tokens, vocabulary, dtype, is_relative=True)
        plan = _Plan(options, dtype, (), plan.kept, tokens, saved)
    elif needed or (may_save and narrow):
        kept = needed or narrow[-1]
        saved = Saved(tokens, vocabulary, kept.dtype, is_relative=False)
        plan = _Plan(options, dtype, [*plan.coarse, kept], kept, tokens, saved)
    else:
        plan = _Plan(options, dtype, plan.coarse, None, tokens)
    forward = _forward(logits, statistics, plan, needed, across)
    if not gradients:
        return (forward,)
    backward = _backward(logits, gradients, plan, tile_type, forward.outputs)
    if not all(map(logits.dependence.available_to(gradients), backward.inputs)):
        raise Refusal("an operand of its gradient depends on that gradient")
    return forward, backward


def _tile_type(
    contractions: Sequence[Node], first: Node, dtype: DType, narrowed: DType | None
) -> DType:
    """The gradient of f32 logits stays in f32, unless it may be `narrowed`."""
    types = {dot_nodes.operand_type(dot, narrowed or F32) for dot in contractions}
    if not contractions and not narrowed:
        types = {first.dtype}
    return dtype if types <= {dtype} else F32


def _extractor(logits: Logits, region: Collection[Node], plan: _Plan) -> Extractor:
    size = logits.scores.first.size
    return Extractor(region, logits.space, size, logits.at, coarse=plan.coarse, kept=plan.kept)


def _expression(found: Extractor, results: Sequence[int], plan: _Plan) -> Expression:
    expression = simplified(found.builder.expression(results))
    return roundings.with_xlas_reciprocals(expression, plan.options)


def _statistics(
    logits: Logits, statistics: Sequence[Node], plan: _Plan
) -> tuple[tuple[Node, ...], Expression]:
    """The inputs, and an expression with the sums in the form that one sweep can give."""
    nodes = logits.scores.own_nodes
    region = closure(statistics, lambda n: (x for x in n.operands if x in nodes), len(nodes))
    found = _extractor(logits, region, plan)
    results = [found.evaluate(node, logits.reduced(node)[0]) for node in statistics]
    expression = _rows_first(_expression(found, results, plan), logits.vocabulary)
    if len(expression.of_type(Dot)) != 1:
        raise Inexpressible
    return tuple(found.inputs), online(expression, logits.vocabulary, linear=True)


def _rows_first(expression: Expression, vocabulary: Axes) -> Expression:
    """Writes a sum over more than the vocabulary as a sum of the rows' sums."""
    steps, number = Builder(), list[int]()
    for step in expression.instructions:
        step = renumbered(step, number.__getitem__)
        if isinstance(step, Reduction) and step.over != vocabulary:
            rows = steps.add(dataclasses.replace(step, over=vocabulary))
            rest = tuple(axis for axis in step.over if axis not in vocabulary)
            step = dataclasses.replace(step, args=(rows,), over=rest)
        number.append(steps.add(step))
    return steps.expression(number[i] for i in expression.results)


def _one_sweep(expression: Expression, vocabulary: Axes) -> list[int]:
    """The folds along the vocabulary that need no other's final value."""
    folds = expression.of_type(Reduction)
    weights = list(expression.of_type(Probability))[:1]
    if not weights:
        raise Refusal("it subtracts no maximum of its logits before the exponential")
    top = folds[weights[0]].args[1]
    running = [
        *weights,
        *(i for i, x in expression.of_type(ShiftedScore).items() if x.args[1] == top),
    ]
    late = expression.downstream(set(folds).difference(running), stop=running)
    early = {i for i, axes in enumerate(expression.axes) if axes.issuperset(vocabulary)} - late
    ready = [i for i, x in folds.items() if x.over == vocabulary and x.args[0] in early]
    return sorted({*ready, *(companion for i in ready for companion in folds[i].args[1:])})


def _beyond(expression: Expression, given: Collection[int]) -> set[int]:
    """The steps that XLA cannot evaluate from those given."""
    steps = enumerate(expression.instructions)
    hard = (i for i, x in steps if i not in given and (isinstance(x, Dot) or not is_evaluable(x)))
    return expression.downstream(hard, stop=given)


def _forward(
    logits: Logits,
    statistics: Sequence[Node],
    plan: _Plan,
    needed: Node | None,
    across: MeshAxes,
) -> Fusion:
    """What it saves comes last among its outputs."""
    dot, (vocabulary,) = logits.scores.first, logits.vocabulary
    tokens, saved = plan.tokens, plan.saved
    inputs, whole = _statistics(logits, statistics, plan)
    folds = _one_sweep(whole, logits.vocabulary)
    whole, kept = saved.written(whole) if saved else (whole, [])
    arrays = saved.arrays(vocabulary) if saved else []
    given = arrays + [(ArrayType.over(tokens, F32), row_major(tokens))] * len(folds)
    spec = CrossEntropySpec(
        **tile_space(whole.giving((*kept, *folds)), logits.space.axes("scores")),
        operand_type=plan.dtype,
        inputs=ArrayType.each(inputs),
        outputs=tuple(array for array, _ in given),
        output_indices=tuple(index for _, index in given),
        grouped=vocabulary if saved and saved.is_relative else None,
    )

    outputs = [(node, logits.reduced(node)[0]) for node in statistics]
    results = list(whole.results)
    if needed:
        outputs.append((needed, logits.at[needed]))
        results.append(kept[0])
    outputs += [(dot.sibling(array.shape, array.dtype), index) for array, index in arrays]
    nodes, indices = zip(*outputs, strict=True)
    steps = zip(spec.results, (*kept, *folds), strict=True)
    wrapper = HostEpilogue(
        Expression(whole.instructions, (*results, *kept)),
        spec.inputs,
        ArrayType.each(nodes),
        indices,
        tuple(dataclasses.replace(y, id=step) for y, step in steps),
        logits.vocabulary,
        across,
    )
    baseline = XlaBaseline((Gemm.of(dot),), _XLA_FORWARD_PASSES * dot.bytes, True)
    return Fusion(spec, (dot,), inputs, nodes, baseline, wrapper, across)


def _backward(
    logits: Logits,
    gradients: Sequence[Node],
    plan: _Plan,
    tile_type: DType,
    left: Sequence[Node],
) -> Fusion:
    """`left` are the forward fusion's outputs."""
    dot, (vocabulary,), saved = logits.scores.first, logits.vocabulary, plan.saved
    contractions = tuple(node for node in gradients if node.op == "dot")
    inputs, expression, leaving = _gradients(logits, gradients, plan)
    wrapper = ChunkLoop(
        expression,
        ArrayType.each(inputs),
        ArrayType.each(y.node for y in leaving),
        tuple(y.index for y in leaving),
        axes=(*plan.tokens, vocabulary),
        cut=vocabulary,
        width=row_pitch(vocabulary.size) if saved else _chunk(dot.size, vocabulary, tile_type),
        operand_type=tile_type,
    )
    fields, overwrites = tile_space(wrapper.kernel_expression, wrapper.narrowed(wrapper.axes)), None
    if saved and not (fields["rows"] and fields["columns"]):
        raise Refusal("no two tokens share a head, so its gradient would fill one row of a tile")
    if saved:
        arrays = saved.arrays(wrapper.chunk)
        expression = saved.read(expression, len(inputs), wrapper.chunk)
        if saved.dtype == tile_type:
            overwrites = Load(len(inputs), arrays[0][1], tile_type)
        inputs += tuple(left[-len(arrays) :])
        wrapper = dataclasses.replace(wrapper, expression=expression, inputs=ArrayType.each(inputs))
        fields["expression"] = wrapper.kernel_expression
    spec = CrossEntropySpec(
        **fields,
        operand_type=plan.dtype,
        inputs=wrapper.kernel_inputs,
        outputs=wrapper.kernel_outputs,
        output_indices=tuple(map(row_major, wrapper.kernel_results.values())),
        overwrites=overwrites,
        grouped=wrapper.chunk if saved and saved.is_relative else None,
    )
    baseline = XlaBaseline(
        tuple(map(Gemm.of, contractions)), _XLA_BACKWARD_PASSES * dot.bytes, True
    )
    return Fusion(
        spec, contractions or (dot,), inputs, tuple(y.node for y in leaving), baseline, wrapper
    )


def _gradients(
    logits: Logits, gradients: Sequence[Node], plan: _Plan
) -> tuple[tuple[Node, ...], Expression, list[LiveOut]]:
    """The inputs, among them the rows' statistics; the expression; and where its results go."""
    sides = logits.scores.chained_dots
    region = logits.upstream(x.operands[sides.get(x, 0)] for x in gradients)
    found = _extractor(logits, region, plan)
    results, leaving = [], []
    for node in gradients:
        if node in sides:
            use = Contracted.of(node, sides[node], logits.at, logits.space)
            index, result = use.result_at, found.builder.add(use.step(found))
        else:
            (index, over), (tile, _) = logits.reduced(node), node.operands
            terms = found.evaluate(tile, logits.at[tile])
            result = found.builder.add(Sum((terms,), F32, over=over))
        results.append(result)
        leaving.append(LiveOut.after(node, index, region))
    return tuple(found.inputs), _expression(found, results, plan), leaving


def _chunk(logits: int, vocabulary: Axis, dtype: DType) -> int:
    """The width of equal chunks: whole tiles, or if they are narrow, whole cache lines."""
    most_bytes = min(MOST_LOGITS, max(2 * logits, _FEW_BYTES))
    width = ceil_div(vocabulary.size, ceil_div(logits * dtype.itemsize, most_bytes))
    return round_up(width, GROUP if width > 8 * GROUP else 64)
