"""Turns an attention into a forward kernel, and hands what is left to `backward`.

Attention is a dot, an expression with reductions along its rows, and a chained dot that sums over
the keys. No tile of the forward pass reaches memory. The forward kernel computes all that one KV
loop can give: the row max, the row sum and the output.
"""

import dataclasses
from collections.abc import Collection, Sequence

from xla_ws import dtypes
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.analysis.region import passes
from xla_ws.fusion.analysis.xla_baseline import Gemm, XlaBaseline
from xla_ws.fusion.attention import backward, saved_output
from xla_ws.fusion.attention.backward import Dq
from xla_ws.fusion.attention.cutting import Cutter, Output, row_axes
from xla_ws.fusion.attention.numerics import precision
from xla_ws.fusion.attention.numerics.arithmetic import Arithmetic, choose, dots_of
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import ChainedDot, Dot, Id, Probability, Reduction
from xla_ws.fusion.numerics import roundings
from xla_ws.fusion.softmax import live_outs, softmax_scale
from xla_ws.fusion.softmax.live_outs import Extracted
from xla_ws.fusion.softmax.online import online
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Node
from xla_ws.options import Options
from xla_ws.utils.closure import closure

_FORWARD_ACCUMULATORS = 1
"""The online softmax rescales one output, so the forward kernel has one chained dot."""

_XLA_PASSES_WITH_SOFTMAX = 3
"""XLA reads the scores twice and writes the probabilities, on top of the two dots' own traffic."""
_XLA_PASSES_WITHOUT_SOFTMAX = 2
_FEW_ELEMENTS = 256
"""In a result with fewer, rounding errors do not average out."""
_NEARBY = 256
"""The nodes after a gradient among which such a result is looked for."""


def fuse(scores: Scores, dependence: Dependence, options: Options, dq: Dq) -> tuple[Fusion, ...]:
    """The forward kernel, then any for the backward pass. Raises `Refusal` if there are none."""
    extracted = live_outs.extract(scores)
    exact_row_term = _needs_exact_row_term(scores, extracted)
    extracted = _with_online_softmax(extracted, options, exact_row_term)

    def kernels(arithmetic: Arithmetic, dtype: dtypes.DType) -> tuple[Fusion, ...]:
        marked = extracted
        if dtype == dtypes.F16:
            marked = precision.with_bounded_tiles(scores, marked)
        if arithmetic is not Arithmetic.NARROWED:
            marked = precision.with_wide_operands(scores, marked, arithmetic, dtype, exact_row_term)
        if arithmetic in (Arithmetic.MIXED, Arithmetic.NARROWED):
            marked = saved_output.with_rounding_error(marked)
        cutter = Cutter(marked, scores.first, arithmetic, dtype, exact_row_term)
        return _both_passes(scores, cutter, dependence, dq)

    try:
        return kernels(*choose(scores, extracted, options.narrow_float32))
    except precision.OutOfRange:
        if not any(map(dot_nodes.is_wide, dots_of(scores, extracted))):
            raise
    return kernels(Arithmetic.TWO_PARTS, dtypes.BF16)


def _both_passes(
    scores: Scores, cutter: Cutter, dependence: Dependence, dq: Dq
) -> tuple[Fusion, ...]:
    reductions = _reductions_of_one_kv_loop(cutter.extracted)
    now, later = _outputs_of_each_pass(cutter.extracted, reductions)
    saved = _save_for_backward(cutter, reductions, later)
    forward = _forward_fusion(scores, cutter, reductions, [*now, *saved])
    if not all(map(dependence.available_to([scores.first]), forward.inputs)):
        raise Refusal("circular-operand", "an operand of its softmax depends on the scores")
    return forward, *backward.fuse(scores, cutter, later, dependence, dq)


def _needs_exact_row_term(scores: Scores, extracted: Extracted) -> bool:
    """Whether D must be summed as the program writes it, from `P * dP`, and not from `dO * O`.

    O comes from a P that was rounded to 16 bits, so `dO * O` gives a whole row of dS one error.
    That averages out neither in the row's own sum, nor in a gradient of only a few numbers, such
    as that of a temperature.
    """
    return any(
        set(extracted.keys).isdisjoint(x.index.axes) or _is_summed_to_a_few(x.node)
        for x in extracted.live_outs
        if x.source.op != "dot" and x.source in scores.after_gradient
    )


def _is_summed_to_a_few(gradient: Node) -> bool:
    followers = closure([gradient], lambda node: filter(passes, node.users), _NEARBY)
    return any(node.size < _FEW_ELEMENTS for node in followers)


def _with_online_softmax(extracted: Extracted, options: Options, exact_row_term: bool) -> Extracted:
    expression = roundings.in_the_scores(extracted.expression, options)
    expression = online(expression, extracted.keys, extracted.has_output, exact_row_term)
    return dataclasses.replace(extracted, expression=softmax_scale.factored(expression))


def _reductions_of_one_kv_loop(extracted: Extracted) -> set[Id]:
    """The reductions over the keys that need neither dP nor another's final value.

    P is no obstacle, since an online softmax computes it from the running maximum.
    """
    expression = extracted.expression
    probabilities = expression.of_type(Probability)
    if len(probabilities) > 1:
        raise Refusal("softmax-form", "it takes the exponential of two different scores")
    reductions = {i: x for i, x in expression.of_type(Reduction).items() if i not in probabilities}
    _, *dp = expression.of_type(Dot)
    too_late = expression.downstream([*reductions, *dp], stop=probabilities)
    ready = [
        i for i, x in reductions.items() if x.over == extracted.keys and x.args[0] not in too_late
    ]
    chained_dots = [i for i in ready if isinstance(expression[i], ChainedDot)]
    return set(ready).difference(chained_dots[_FORWARD_ACCUMULATORS:])


def _outputs_of_each_pass(
    extracted: Extracted, reductions: Collection[Id]
) -> tuple[list[Output], list[Output]]:
    """The outputs that follow from the forward kernel's `reductions` alone, and the others."""
    expression = extracted.expression
    _, *dp = expression.of_type(Dot)
    unfinished = set(expression.of_type(Reduction))
    unfinished -= {*reductions, *expression.of_type(Probability)}
    too_late = expression.downstream([*unfinished, *dp])

    outputs = [Output(i, x) for i, x in zip(expression.results, extracted.live_outs, strict=True)]
    if (
        extracted.has_output
        and outputs[0].id in too_late
        and not _quantizes_probabilities(expression)
    ):
        raise Refusal(
            "softmax-form",
            "what it does between its softmax and its second dot takes a pass of its own",
        )
    return [y for y in outputs if y.id not in too_late], [y for y in outputs if y.id in too_late]


def _quantizes_probabilities(expression: Expression) -> bool:
    """How each is rounded depends on the final row max, so `P @ V` gets a kernel like dQ's."""
    late = expression.downstream(expression.of_type(Probability))
    has_gradient = len(expression.of_type(Dot)) > 1
    return not has_gradient and any(expression[i].dtype in dtypes.EIGHT_BITS for i in late)


def _save_for_backward(
    cutter: Cutter, reductions: Collection[Id], later: Sequence[Output]
) -> list[Output]:
    """An output for each of `reductions` that the backward pass needs: m, l and `P @ V`, say."""
    extracted = cutter.extracted
    error, saved = saved_output.rounding_error(extracted.expression), []
    at_hand = {*reductions}
    if error is not None:
        output = Output(extracted.expression.results[0], extracted.live_outs[0])
        cutter.keep(output)
        saved.append(cutter.save(error, output.live_out.index.nesting))
        at_hand.update((output.id, error))
    needed = extracted.expression.upstream([y.id for y in later], stop=at_hand)
    for i in sorted(needed.intersection(reductions)):
        x = extracted.expression[i]
        axes = (
            _output_axes(extracted) + x.along if isinstance(x, ChainedDot) else row_axes(extracted)
        )
        saved.append(cutter.save(i, axes))
    return saved


def _output_axes(extracted: Extracted) -> Axes:
    """The row axes, in the order in which the output should lie in memory.

    The row term reads the saved O beside dO, so if there is a dO, they lie alike.
    """
    s, *dp = extracted.expression.of_type(Dot).values()
    if dp:
        model = dp[0].lhs.index
    elif extracted.has_output:
        model = extracted.live_outs[0].index
    else:
        model = s.lhs.index
    return model.nested(row_axes(extracted))


def _forward_fusion(
    scores: Scores, cutter: Cutter, reductions: Collection[Id], outputs: Sequence[Output]
) -> Fusion:
    if not outputs:
        raise Refusal(*live_outs.NO_SUM)
    extracted = cutter.extracted
    batch, queries = _batch_and_queries(extracted, reductions)
    fields, inputs = cutter.cut(outputs)
    spec = AttentionSpec(batch=batch, rows=queries, columns=extracted.keys, **fields)

    sources = [y.live_out.source for y in outputs]
    dots = scores.first, *(x for x in extracted.output_dots if x in sources)
    if spec.operand_type == dtypes.F16:
        precision.check_f16_forward(spec, scores, dots[-1])
    if not scores.has_softmax and not _has_heads(spec):
        raise Refusal("softmax-form", "it is an MLP")

    xla_passes = _XLA_PASSES_WITH_SOFTMAX if scores.has_softmax else _XLA_PASSES_WITHOUT_SOFTMAX
    gemms = tuple(map(Gemm.of, dots))
    size = scores.first.bytes
    baseline = XlaBaseline(gemms, xla_passes * size, epilogue_is_a_kernel=True, spared_memory=size)
    return Fusion(spec, dots, inputs, tuple(y.live_out.node for y in outputs), baseline)


def _batch_and_queries(extracted: Extracted, reductions: Collection[Id]) -> tuple[Axes, Axes]:
    """An axis counts among the queries if Q varies along it, and neither K nor V does.

    So in grouped-query attention the heads of one group are queries, and share a tile.
    """
    expression = extracted.expression
    s, *_ = expression.of_type(Dot).values()
    values = [x.values for i, x in expression.of_type(ChainedDot).items() if i in reductions]
    kv_axes = {axis for load in (s.rhs, *values) for axis in load.index.axes}

    axes = _output_axes(extracted)
    queries = tuple(axis for axis in axes if axis in s.lhs.index.axes and axis not in kv_axes)
    return tuple(axis for axis in axes if axis not in queries), queries


def _has_heads(spec: AttentionSpec) -> bool:
    """Without a softmax, only layout tells attention from an MLP.

    An MLP's weights are the same for the whole batch, or are contiguous along the would-be keys.
    """
    _, keys, *values = (load.index for load in spec.expression.operands)
    keys_are_contiguous = any(x.stride(axis) == 1 for x in (keys, *values) for axis in spec.columns)
    return not set(spec.batch).isdisjoint(keys.axes) and not keys_are_contiguous
