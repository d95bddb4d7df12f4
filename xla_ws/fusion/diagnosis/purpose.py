"""What a program does with a softmax. That decides only how the report speaks of it."""

import enum
from collections.abc import Iterable

from xla_ws.fusion.analysis.region import is_used
from xla_ws.fusion.softmax.matcher import is_a_loss
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.softmax.several import compares_projections
from xla_ws.hlo.graph import TRANSFERS, Node
from xla_ws.utils.closure import closure

_LOGARITHMS = "log", "log2", "log_plus_one"
_PICKS = "stablehlo.gather", "stablehlo.dynamic_slice"


class Purpose(enum.Enum):
    LOSS = enum.auto()
    ATTENTION = enum.auto()
    OTHER = enum.auto()
    """Such as a router's, or a sampler's."""


def purpose_of(scores: Scores) -> Purpose:
    """`is_a_loss` asks only for the form of one, which attention to a latent cache has too."""
    if is_a_loss(scores) and (_reduces_logarithms(scores) or _is_differentiated(scores)):
        return Purpose.LOSS
    if not scores.chained_dots and not scores.has_block_scales:
        return Purpose.OTHER
    return Purpose.LOSS if compares_projections(scores) else Purpose.ATTENTION


def _reduces_logarithms(scores: Scores) -> bool:
    """Whether it takes a logsumexp, or sums or picks some of its log-probabilities."""

    def users(node: Node) -> Iterable[Node]:
        return (x for x in node.users if x.is_pointwise or x.is_view or x.op in TRANSFERS)

    after_sums = closure(filter(_is_sum, scores.reductions), users)
    logarithms = [x for x in after_sums if x.op in _LOGARITHMS and is_used(x)]
    in_the_tile = [x for x in closure(logarithms, users) if x in scores.tile]
    if not in_the_tile:
        return bool(logarithms)
    readers = (user for node in in_the_tile for user in node.users)
    return any(_is_sum(x) or x.op in _PICKS for x in readers)


def _is_differentiated(scores: Scores) -> bool:
    """Under `grad` the logarithm is gone. The labels are subtracted, and no dot brings a dP."""
    after = closure(scores.exponentials, lambda x: (y for y in x.users if y in scores.tile))
    subtracts_labels = any(x.op in ("add", "subtract") for x in after)
    if scores.gradient or not scores.chained_dots:
        return False
    return subtracts_labels or len(scores.chained_dots) > 1


def _is_sum(node: Node) -> bool:
    return node.op == "reduce" and node.attributes["reducer"] == "add"
