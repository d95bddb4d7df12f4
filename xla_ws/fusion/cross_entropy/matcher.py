"""Matches a projection onto a vocabulary, whose logits are reduced in the matmul's epilogue.

Under `grad` the forward kernel also stores the logits in 16 bits, and a second kernel turns them
into their gradient in place. If they are too many for that, or the gradient is in f32, the second
kernel multiplies again, a chunk of the vocabulary at a time. cuBLAS takes it from there.

Operands in f32 are multiplied in scaled f16. The gradient of their logits needs the range of f32.
"""

import dataclasses
from collections.abc import Sequence

from xla_ws.dtypes import F32, DType
from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import scaled
from xla_ws.fusion.cross_entropy import backward, forward, saving
from xla_ws.fusion.cross_entropy.agreement import Agreement
from xla_ws.fusion.cross_entropy.exposure import shows_small_logits
from xla_ws.fusion.cross_entropy.forward import Statistics
from xla_ws.fusion.cross_entropy.logits import Logits
from xla_ws.fusion.cross_entropy.saving import SavedLogits
from xla_ws.fusion.cross_entropy.spec import ScaledLogits
from xla_ws.fusion.ir.indexing import Inexpressible, Space
from xla_ws.fusion.ir.instructions import Probability
from xla_ws.fusion.matcher import Context
from xla_ws.fusion.matmul.spec import tile_space
from xla_ws.fusion.softmax import shards
from xla_ws.fusion.softmax.matcher import SoftmaxMatcher, is_a_loss
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.softmax.slope import slope
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding.mesh import MeshAxes
from xla_ws.options import Options

_NO_SLOPE = Reason(
    "unbounded-slope",
    "its f32 logits go through a function whose slope has no known bound (apply a learned"
    " temperature to an operand of the dot)",
)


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
            raise Refusal(
                "scores-rearranged", "its logits are rearranged in a way that tiles cannot follow"
            ) from None


def _fuse(logits: Logits, options: Options, across: MeshAxes) -> list[Fusion]:
    """`across` are the devices that share out the vocabulary."""
    dot, wanted = logits.scores.first, logits.statistics()
    operand_type = scaled.operand_type(dot, options)
    _check_rows(logits, wanted, across)

    # A trial extraction shows which statistics the kernel can give, and how to save the logits.
    tentative = Agreement(logits, options, operand_type, logits.rounded, logits.post_dominators[-1])
    trial = Statistics.of(wanted, tentative)
    statistics = trial.computable()
    gradients = logits.gradients(statistics)
    for_xla = logits.read_by_xla({*statistics, *gradients})
    tile_type = _tile_type(gradients, dot, options)
    may_save = bool(gradients) and tile_type == operand_type and dot.size <= saving.MAX_LOGITS
    must_save = for_xla
    if scaled.applies(dot, options):
        are_exposed = bool(for_xla) or shows_small_logits(logits.scores, statistics)
        scaled_logits = _scaled_logits(trial, are_exposed)
        tentative = dataclasses.replace(tentative, scaled_logits=scaled_logits)
        if are_exposed and gradients:
            must_save = dot
    agreement = _with_saving(tentative, trial, must_save, may_save)

    first = forward.fusion(statistics, agreement, for_xla, across)
    if not gradients:
        return [first]
    second = backward.fusion(gradients, agreement, tile_type, first.outputs)
    if not all(map(logits.dependence.available_to(gradients), second.inputs)):
        raise Refusal("circular-operand", "an operand of its gradient depends on that gradient")
    return [first, second]


def _check_rows(logits: Logits, statistics: Sequence[Node], across: MeshAxes) -> None:
    if len(logits.vocabulary) != 1 or len(logits.space.axes("scores")) < 2:
        raise Refusal("softmax-shape", "its softmax is not along one axis of several rows")
    if not all(set(across) <= set(shards.partial(node)) for node in statistics):
        raise Refusal(
            "sharded-softmax", "its maximum and its sums are taken over different devices"
        )


def _tile_type(gradients: Sequence[Node], first: Node, options: Options) -> DType:
    """The type of the logits' gradient. If that is f32 it stays so, unless it may be narrowed."""
    dots = [x for x in gradients if x.op == "dot"]
    types = {scaled.operand_type(x, options) for x in (first, *dots)}
    if not dots and not options.narrow_float32:
        types.add(first.dtype)
    is_wide = any(scaled.applies(x, options) for x in (first, *dots))
    return F32 if is_wide or len(types) > 1 else types.pop()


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
