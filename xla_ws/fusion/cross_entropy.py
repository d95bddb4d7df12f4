"""A projection onto a vocabulary, whose logits are reduced in the matmul's epilogue.

Under `grad` the forward kernel also stores the logits in 16 bits, and a second kernel turns them
into their gradient in place. If they are too many or too precise for that, the second kernel
multiplies again, a chunk of the vocabulary at a time. cuBLAS takes it from there.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xla_ws import dtypes
from xla_ws.dtypes import F32, DType
from xla_ws.errors import Refusal
from xla_ws.fusion import dots, exits
from xla_ws.fusion.dependence import Dependence
from xla_ws.fusion.expression import Expression, Fold, Load, Product, Steps, renumbered
from xla_ws.fusion.extract import Extractor
from xla_ws.fusion.frames import Chunks, Finish
from xla_ws.fusion.indexing import Axes, Axis, Inexpressible, Space, extent, row_major
from xla_ws.fusion.logits import Logits
from xla_ws.fusion.masks import is_evaluable
from xla_ws.fusion.matmul import Matmul, tile_space
from xla_ws.fusion.online import online
from xla_ws.fusion.region import closure
from xla_ws.fusion.scores import Scores
from xla_ws.fusion.simplify import simplified
from xla_ws.fusion.unfused import Gemm, Unfused
from xla_ws.fusion.work import Array, Fusion
from xla_ws.hlo.graph import Node
from xla_ws.options import Options

MOST_LOGITS = 2**30
"""That are kept for a gradient: 2 GiB. Beyond, a chunk holds half as many."""

_ALIGNED, _PADDED = 8, 64
"""A vocabulary that is no multiple of the first is padded to one of the second."""
_XLA_FORWARD_PASSES, _XLA_BACKWARD_PASSES = 2, 4


@dataclass(frozen=True)
class CrossEntropy(Matmul):
    kind: ClassVar[str] = "cross_entropy"


def fuse(scores: Scores, dependence: Dependence, options: Options) -> tuple[Fusion, ...]:
    """The forward kernel, then any for the gradient. Raises `Refusal` if there are none."""
    dtype = dots.operand_type(scores.first, dtypes.BF16 if options.narrow_float32 else None)
    space = Space(scores=scores.first.shape)
    try:
        return space.refined_for(
            lambda: _fuse(Logits(scores, space, dependence), dependence, dtype)
        )
    except Inexpressible:
        raise Refusal("its logits are rearranged in a way that tiles cannot follow") from None


def _fuse(logits: Logits, dependence: Dependence, dtype: DType) -> tuple[Fusion, ...]:
    dot, statistics = logits.scores.first, logits.statistics()
    if len(logits.vocabulary) != 1 or not logits.space.axes("scores")[1:]:
        raise Refusal("its softmax is not along one axis of several rows")
    _, expression = _statistics(logits, statistics, logits.coarse)
    beyond = _beyond(expression, _one_sweep(expression, logits.vocabulary))
    statistics = [x for x, i in zip(statistics, expression.results, strict=True) if i not in beyond]
    gradients = logits.gradients(statistics)
    needed = logits.are_needed({*statistics, *gradients})
    is_stored = needed or (bool(gradients) and dot.dtype == dtype and dot.size <= MOST_LOGITS)

    coarse = [*logits.coarse, *[dot] * is_stored]
    forward = _forward(logits, statistics, coarse, dtype, is_stored, needed)
    if not gradients:
        return (forward,)
    backward = _backward(logits, gradients, coarse, dtype, forward)
    if not all(map(dependence.available_to(gradients), backward.inputs)):
        raise Refusal("an operand of its gradient depends on that gradient")
    return forward, backward


def _statistics(
    logits: Logits, statistics: Sequence[Node], coarse: Collection[Node]
) -> tuple[tuple[Node, ...], Expression]:
    """The inputs, and an expression with the sums in the form that one sweep can give."""
    scores, nodes = logits.scores, logits.scores.own_nodes
    region = closure(statistics, lambda n: (x for x in n.operands if x in nodes), len(nodes))
    found = Extractor(region, logits.space, scores.first.size, logits.at, coarse=coarse)
    results = [found.evaluate(node, logits.reduced(node)[0]) for node in statistics]
    expression = _rows_first(simplified(found.steps.expression(results)), logits.vocabulary)
    if len(expression.of_type(Product)) != 1:
        raise Inexpressible
    return tuple(found.inputs), online(expression, logits.vocabulary, linear=True)


def _rows_first(expression: Expression, vocabulary: Axes) -> Expression:
    """Writes a sum over more than the vocabulary as a sum of the rows' sums."""
    steps, number = Steps(), list[int]()
    for step in expression.steps:
        step = renumbered(step, number.__getitem__)
        if isinstance(step, Fold) and step.over != vocabulary:
            rows = steps.add(dataclasses.replace(step, over=vocabulary))
            rest = tuple(axis for axis in step.over if axis not in vocabulary)
            step = dataclasses.replace(step, args=(rows,), over=rest)
        number.append(steps.add(step))
    return steps.expression(number[i] for i in expression.results)


def _one_sweep(expression: Expression, vocabulary: Axes) -> list[int]:
    """The folds of the product that need no other's final value."""
    folds = expression.of_type(Fold)
    weights = [i for i, fold in folds.items() if fold.op == "weight"][:1]
    if not weights:
        raise Refusal("it subtracts no maximum of its logits before the exponential")
    late = expression.downstream(set(folds).difference(weights), stop=weights)
    moving = expression.downstream(expression.of_type(Product)) - late
    return [i for i, x in folds.items() if x.over == vocabulary and x.args[0] in moving]


def _beyond(expression: Expression, given: Collection[int]) -> set[int]:
    """The steps that XLA cannot evaluate from those given."""
    steps = enumerate(expression.steps)
    hard = (
        i for i, x in steps if i not in given and (isinstance(x, Product) or not is_evaluable(x))
    )
    return expression.downstream(hard, stop=given)


def _forward(
    logits: Logits,
    statistics: Sequence[Node],
    coarse: Collection[Node],
    dtype: DType,
    is_stored: bool,
    needed: bool,
) -> Fusion:
    """Its last output is the logits as the kernel stores them, if it does."""
    dot, axes, (vocabulary,) = logits.scores.first, logits.space.axes("scores"), logits.vocabulary
    inputs, whole = _statistics(logits, statistics, coarse)
    (product,), folds = whole.of_type(Product), _one_sweep(whole, logits.vocabulary)
    fields = tile_space(Expression(whole.steps, (*[product] * is_stored, *folds)).pruned(), axes)
    tokens = fields["batch"] + fields["rows"]
    given = [(Array.over(tokens, F32), row_major(tokens))] * len(folds)
    outputs = [(node, logits.reduced(node)[0]) for node in statistics]
    if is_stored:
        pitch = _padded(vocabulary.size)
        shape = (*(axis.size for axis in tokens), pitch)
        index = row_major(tokens) * pitch + row_major(logits.vocabulary)
        given.insert(0, (Array(shape, dot.dtype), index))
        outputs += [(dot, logits.at[dot])] * needed + [(dot.sibling(shape, dot.dtype), index)]

    arrays, indices = zip(*given, strict=True)
    work = CrossEntropy(
        **fields,
        operand_type=dtype,
        inputs=Array.each(inputs),
        outputs=arrays,
        output_indices=indices,
    )
    nodes, indices = zip(*outputs, strict=True)
    steps = zip(work.results, (*[product] * is_stored, *folds), strict=True)
    frame = Finish(
        Expression(whole.steps, (*whole.results, *[product] * (needed + is_stored))),
        work.inputs,
        Array.each(nodes),
        indices,
        tuple(dataclasses.replace(y, step=step) for y, step in steps),
    )
    baseline = Unfused((Gemm.of(dot),), _XLA_FORWARD_PASSES * dot.bytes, True)
    return Fusion(work, (dot,), inputs, nodes, baseline, frame)


def _backward(
    logits: Logits,
    gradients: Sequence[Node],
    coarse: Collection[Node],
    dtype: DType,
    forward: Fusion,
) -> Fusion:
    scores, dot, (vocabulary,) = logits.scores, logits.scores.first, logits.vocabulary
    contractions = [node for node in gradients if node.op == "dot"]
    if {dots.operand_type(x, dtypes.BF16) for x in contractions} != {dtype}:
        raise Refusal("its gradient is in f32, and could underflow in f16")
    tiles = (x.operands[scores.contractions.get(x, 0)] for x in gradients)
    region = logits.upstream(tiles)
    found = Extractor(region, logits.space, dot.size, logits.at, coarse=coarse)
    results, leaving = [], []
    step: Fold
    for node in gradients:
        if node in contractions:
            use = exits.Contracted.of(node, scores.contractions[node], logits.at, logits.space)
            step, index = use.step(found), use.result_at
        else:
            (index, over), (tile, _) = logits.reduced(node), node.operands
            step = Fold("add", (found.evaluate(tile, logits.at[tile]),), F32, over=over)
        results.append(found.steps.add(step))
        leaving.append(exits.Exit.after(node, index, region))

    expression, inputs = simplified(found.steps.expression(results)), tuple(found.inputs)
    tokens, is_stored = forward.work.batch + forward.work.rows, forward.outputs[-1].op == "result"
    frame = Chunks(
        expression,
        Array.each(inputs),
        Array.each(y.node for y in leaving),
        tuple(y.index for y in leaving),
        axes=(*tokens, vocabulary),
        cut=vocabulary,
        width=_padded(vocabulary.size) if is_stored else _chunk(tokens, vocabulary),
        operand_type=dtype,
    )
    fields = tile_space(frame.kernel_expression, frame.narrowed(frame.axes))
    indices = tuple(map(row_major, frame.kernel_steps.values()))
    saved = None
    if is_stored:
        saved = Load(len(inputs), indices[0], dot.dtype)
        inputs += forward.outputs[-1:]
        whole = expression.with_steps(dict.fromkeys(expression.of_type(Product), saved))
        frame = dataclasses.replace(frame, expression=whole, inputs=Array.each(inputs))
    work = CrossEntropy(
        **{**fields, "expression": frame.kernel_expression} if saved else fields,
        operand_type=dtype,
        inputs=frame.kernel_inputs,
        outputs=frame.kernel_outputs,
        output_indices=indices,
        overwrites=saved if dot.dtype == dtype else None,
    )
    traffic = _XLA_BACKWARD_PASSES * dot.bytes
    baseline = Unfused(tuple(map(Gemm.of, contractions)), traffic, True)
    return Fusion(
        work, tuple(contractions), inputs, tuple(y.node for y in leaving), baseline, frame
    )


def _padded(size: int) -> int:
    return size + (-size % _PADDED if size % _ALIGNED else 0)


def _chunk(tokens: Axes, vocabulary: Axis) -> int:
    """Equal chunks, each of whole tiles if it can be."""
    logits = extent(tokens) * vocabulary.size
    if logits <= MOST_LOGITS:
        return _padded(vocabulary.size)
    width = -(-vocabulary.size // -(-2 * logits // MOST_LOGITS))
    return width + -width % (4 * _PADDED if width > 32 * _PADDED else _PADDED)
