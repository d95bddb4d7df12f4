"""Matches a projection onto a vocabulary, whose logits are reduced in the matmul's epilogue.

Under `grad` the forward kernel also stores the logits in 16 bits, and a second kernel turns them
into their gradient in place. If they are too many for that, or the gradient is in f32, the second
kernel multiplies again, a chunk of the vocabulary at a time. cuBLAS takes it from there.
If the program quantizes that gradient, the second kernel does so too. See `quantizing`.

Operands in f32 are multiplied in scaled f16. The gradient of their logits needs the range of f32.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from xla_ws.dtypes import EIGHT_BITS, F32, DType
from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import dot_nodes, quantized, scaled
from xla_ws.fusion.cross_entropy import (
    backward,
    forward,
    quantized_backward,
    quantizing,
    saving,
    teachers,
)
from xla_ws.fusion.cross_entropy.agreement import Agreement
from xla_ws.fusion.cross_entropy.exposure import shows_small_logits
from xla_ws.fusion.cross_entropy.forward import Statistics
from xla_ws.fusion.cross_entropy.logits import Logits
from xla_ws.fusion.cross_entropy.quantizing import QuantizedGradient
from xla_ws.fusion.cross_entropy.saving import SavedLogits
from xla_ws.fusion.cross_entropy.second_pass import SECOND_PASS
from xla_ws.fusion.cross_entropy.spec import ScaledLogits
from xla_ws.fusion.ir.indexing import Inexpressible, Space
from xla_ws.fusion.ir.instructions import Probability
from xla_ws.fusion.matcher import Context, Miss
from xla_ws.fusion.matmul.spec import tile_space
from xla_ws.fusion.softmax import shards
from xla_ws.fusion.softmax.matcher import SoftmaxMatcher, is_a_loss
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.softmax.several import other_softmaxes
from xla_ws.fusion.softmax.slope import slope
from xla_ws.fusion.softmax.sources import dots_before
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding.mesh import MeshAxes
from xla_ws.options import Options

_NO_SLOPE = Reason(
    "unbounded-slope",
    "its f32 logits go through a function whose slope has no known bound (apply a learned"
    " temperature to an operand of the dot)",
)
_MUTUAL = Reason(
    "two-students",
    "its loss compares two softmaxes and has a gradient through both projections",
)
_CIRCULAR = Reason("circular-operand", "an operand of its gradient depends on that gradient")
_MIXED_TERMS = Reason(
    "mixed-terms",
    "its logits add a 16-bit dot to an f32 one, so their gradient is needed in both types (cast the"
    " f32 term to 16 bits before the sum)",
)


class CrossEntropyMatcher(SoftmaxMatcher):
    name = "cross_entropy"

    def applies(self, scores: Scores) -> bool:
        return is_a_loss(_own_part(scores)) or teachers.is_mutual(scores)

    def fuse(self, scores: Scores, context: Context) -> Sequence[Fusion]:
        if teachers.is_mutual(scores):
            raise Refusal(*_MUTUAL)
        try:
            return _fuse_part(scores, _own_part, context)
        except Refusal as refusal:
            if refusal.reason != SECOND_PASS or not teachers.may_teach(scores):
                raise
        return _fuse_part(scores, teachers.as_a_teacher, context)

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        for group in super().match(anchor, context):
            yield group
            if teachers.may_teach(scores := Scores(anchor)):
                lesser = _fuse_part(scores, teachers.as_a_teacher, context)
                if [x.spec for x in lesser] != [x.spec for x in group]:
                    yield lesser

    def explain(
        self, anchor: Node, context: Context, reason: Reason, was_legal: bool
    ) -> Miss | None:
        """A teacher and its student each get a verdict of their own."""
        if reason == _MIXED_TERMS and scaled.applies(anchor, context.options):
            return None  # The loss may yet fuse with the 16-bit term, which gives a reason if not.
        miss, scores = super().explain(anchor, context, reason, was_legal), Scores(anchor)
        if miss is None or not other_softmaxes(scores):
            return miss
        return dataclasses.replace(miss, anchors=[anchor, *teachers.own_part(scores).chained_dots])


def _own_part(scores: Scores) -> Scores:
    part = quantizing.own_part(scores)
    return teachers.own_part(scores) if part is scores or not is_a_loss(part) else part


def _fuse_part(
    scores: Scores, part_of: Callable[[Scores], Scores], context: Context
) -> list[Fusion]:
    space = Space(scores=scores.first.shape)
    try:
        with shards.whole_rows(scores) as (rows, across):
            part = part_of(rows)
            fuse = _fuse_quantized if isinstance(part, QuantizedGradient) else _fuse
            return space.refined_for(
                lambda: fuse(Logits(part, space, context.dependence), context, across)
            )
    except Inexpressible:
        raise Refusal(
            "scores-rearranged", "its logits are rearranged in a way that tiles cannot follow"
        ) from None


def _fuse(logits: Logits, context: Context, across: MeshAxes) -> list[Fusion]:
    """`across` are the devices that share out the vocabulary."""
    dot, wanted, options = logits.scores.first, logits.statistics(), context.options
    operand_type = scaled.operand_type(dot, options)
    _check_rows(logits, wanted, across)

    # A trial extraction shows which statistics the kernel can give, and how to save the logits.
    tentative = Agreement(logits, options, operand_type, logits.rounded, logits.post_dominators[-1])
    trial = Statistics.of(wanted, tentative)
    statistics = trial.computable()
    gradients = logits.gradients(statistics)
    for_xla = logits.read_by_xla({*statistics, *gradients})
    tile_type = _tile_type(gradients, logits.scores, options)
    loads_as_much = _loads_as_much(trial, logits)
    fits = dot.size <= saving.MAX_LOGITS or loads_as_much
    may_save = bool(gradients) and tile_type == operand_type and fits
    must_save = for_xla
    if scaled.applies(dot, options):
        are_exposed = bool(for_xla) or shows_small_logits(logits.scores, statistics)
        scaled_logits = _scaled_logits(trial, are_exposed)
        tentative = dataclasses.replace(tentative, scaled_logits=scaled_logits)
        if are_exposed and gradients:
            must_save = dot
    agreement = _with_saving(tentative, trial, must_save, may_save)
    if gradients and loads_as_much and not agreement.saved:
        agreement = _with_saving(tentative, trial, dot, may_save)

    first = forward.fusion(statistics, agreement, for_xla, bool(gradients), across)
    if not gradients:
        return [first]
    second = backward.fusion(gradients, agreement, tile_type, first.outputs)
    if not all(map(logits.dependence.available_to(gradients), second.inputs)):
        raise Refusal(*_CIRCULAR)
    return [first, second]


def _fuse_quantized(logits: Logits, context: Context, across: MeshAxes) -> list[Fusion]:
    """Only the forward kernel multiplies, in 8 bits if XLA would.

    It saves the logits as they are, since an error of its own would change how the gradient is
    rounded. Chunks would bound nothing, because the whole gradient is stored.
    """
    scores, wanted, options = logits.scores, logits.statistics(), context.options
    assert isinstance(scores, QuantizedGradient)
    operand_type = _type_of_a_quantized_head(scores.first, options)
    _check_rows(logits, wanted, across)
    wide_enough = [x for x in logits.post_dominators if x.dtype not in EIGHT_BITS]
    narrowest = min(reversed(wide_enough), key=lambda node: node.dtype.itemsize)
    tentative = Agreement(logits, options, operand_type, logits.rounded, narrowest)
    trial = Statistics.of(wanted, tentative)
    statistics = trial.computable()
    gradients = [*scores.stored, *logits.gradients(statistics), *scores.magnitudes]
    readers = (user for node in scores.stored for user in node.users)
    for_xla = logits.read_by_xla({*statistics, *gradients, *readers})
    if operand_type not in EIGHT_BITS and scaled.applies(scores.first, options):
        scaled_logits = _scaled_logits(trial, are_exposed=True)
        tentative = dataclasses.replace(tentative, scaled_logits=scaled_logits)
    agreement = _with_saving(tentative, trial, for_xla or narrowest, may_save=False)

    first = forward.fusion(statistics, agreement, for_xla, True, across)
    second = quantized_backward.fusion(gradients, agreement, first.outputs)
    earlier = context.ancestry.of(second.inputs, since=min(x.position for x in second.outputs))
    if not earlier.isdisjoint(second.outputs):
        raise Refusal(*_CIRCULAR)
    return [first, second]


def _type_of_a_quantized_head(dot: Node, options: Options) -> DType:
    dot_nodes.check(dot)
    pair = quantized.operands(dot)
    if pair and quantized.is_8_bit_for_xla(dot):
        return pair[0].elements.dtype
    return scaled.operand_type(dot, options)


def _check_rows(logits: Logits, statistics: Sequence[Node], across: MeshAxes) -> None:
    if len(logits.vocabulary) != 1 or len(logits.space.axes("scores")) < 2:
        raise Refusal("softmax-shape", "its softmax is not along one axis of several rows")
    if not all(set(across) <= set(shards.partial(node)) for node in statistics):
        raise Refusal(
            "sharded-softmax", "its maximum and its sums are taken over different devices"
        )


def _loads_as_much(statistics: Statistics, logits: Logits) -> bool:
    """Whether another projection's result is in memory, so that chunks would bound nothing."""
    size = logits.scores.first.size
    arrays = (x for x in statistics.inputs if x.size == size)
    return any(dots_before([x]) or (x.op == "result" and x.operands) for x in arrays)


def _tile_type(gradients: Sequence[Node], scores: Scores, options: Options) -> DType:
    """The type of the logits' gradient. If that is f32 it stays so, unless it may be narrowed."""
    first = scores.first
    dots = [x for x in gradients if x.op == "dot"]
    if not scaled.applies(first, options):
        narrow = scaled.operand_type(first, options)
        dots = [x for x in dots if not _only_widens(x, scores, narrow, options)] or dots
    types = {scaled.operand_type(x, options) for x in (first, *dots)}
    if not dots and not options.narrow_float32:
        types.add(first.dtype)
    are_wide = [scaled.applies(x, options) for x in dots]
    if any(are_wide) and not all(are_wide) and len(dots_before(scores.tile)) > 1:
        raise Refusal(*_MIXED_TERMS)
    is_wide = scaled.applies(first, options) or any(are_wide)
    return F32 if is_wide or len(types) > 1 else types.pop()


def _only_widens(dot: Node, scores: Scores, dtype: DType, options: Options) -> bool:
    """Whether a dot is in f32 only for its values, and its tile has no more bits than `dtype`."""
    tile = dot.operands[scores.chained_dots[dot]]
    return scaled.applies(dot, options) and backward.widens(tile, dtype)


def _scaled_logits(statistics: Statistics, are_exposed: bool) -> ScaledLogits:
    expression = statistics.expression
    bounds = []
    for probability in expression.of_type(Probability).values():
        bound = slope(expression, probability.args[0])
        if bound is None:
            raise Refusal(*_NO_SLOPE)
        bounds.append(bound * probability.scale)
    return ScaledLogits(max(bounds), are_exposed)


def _with_saving(
    tentative: Agreement, trial: Statistics, must_save: Node | None, may_save: bool
) -> Agreement:
    """Settles whether the logits are saved as distances, saved as they are, or not saved."""
    logits, dtype = tentative.logits, tentative.operand_type
    (vocabulary,) = logits.vocabulary
    space = tile_space(trial.expression.giving(trial.in_kernel), logits.space.axes("scores"))
    tokens = space["batch"] + space["rows"]
    agreement = dataclasses.replace(tentative, tokens=tokens)

    is_unrounded = not must_save and not logits.rounded
    if may_save and is_unrounded and saving.can_be_relative(trial.expression):
        saved = SavedLogits(tokens, vocabulary, dtype, is_relative=True)
        return dataclasses.replace(agreement, saved=saved)

    narrow = [node for node in logits.post_dominators if node.dtype == dtype]
    if must_save or (may_save and narrow):
        node = must_save or narrow[-1]
        saved = SavedLogits(tokens, vocabulary, node.dtype, is_relative=False)
        rounded = [*logits.rounded, node]
        return dataclasses.replace(agreement, rounded=rounded, marked=node, saved=saved)

    return dataclasses.replace(agreement, marked=None)
