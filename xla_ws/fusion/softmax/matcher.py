"""What the matchers share whose pattern is a softmax of a dot's result."""

import abc
from collections.abc import Iterable, Iterator, Sequence

from xla_ws import dtypes
from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.matcher import Context, Matcher, Miss
from xla_ws.fusion.softmax import shards
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.softmax.sources import dots_before, parts_of
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

_SCALINGS = "convert", "multiply", "divide", "negate", "select"


class SoftmaxMatcher(Matcher):
    """It finds at most one group at a dot: the forward pass, with the backward pass if any."""

    anchors = frozenset({"dot"})

    @abc.abstractmethod
    def applies(self, scores: Scores) -> bool:
        """A quick test of whether the pattern may be there."""

    @abc.abstractmethod
    def fuse(self, scores: Scores, context: Context) -> Sequence[Fusion]:
        """The forward fusion, then any for the gradient. Raises `Refusal` if there are none."""

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        scores = context.scores_of(anchor)
        if self.applies(scores):
            if context.graph.has_f64:
                _check_precision(scores)
            yield self.fuse(scores, context)

    def explain(
        self, anchor: Node, context: Context, reason: Reason, was_legal: bool
    ) -> Miss | None:
        """The reason goes to every dot around the softmax. With no softmax, nobody expects one."""
        scores = context.scores_of(anchor)
        if not scores.has_softmax:
            return None
        dots = [dot for dot in (anchor, scores.gradient, *scores.chained_dots) if dot]
        if context.graph.mesh and (obstacle := _sharding_obstacle(scores)):
            return Miss(dots, obstacle, is_final=True)
        return Miss(dots, Reason(reason.name, f"not fused as {self.name}: {reason.text}"))


def is_a_loss(scores: Scores) -> bool:
    """Whether it is a softmax whose values meet in dots only with the operands they came from."""
    maxima = [x.operands[0] for x in scores.reductions if x.attributes["reducer"] == "maximum"]
    if not maxima or not scores.has_softmax:
        return False
    # A second softmax may add a term to the first one's logits, as an adapter does to its base.
    late = closure(scores.exponentials, lambda x: (y for y in x.users if y in scores.tile))
    logits = [maxima[0], *(x for x in maxima[1:] if x not in late)]
    return multiplies_only(scores, dots_before(logits))


def multiplies_only(scores: Scores, projections: Iterable[Node]) -> bool:
    """Whether each chained dot multiplies the tile by an operand of one of the `projections`."""
    own = {x for dot in projections for operand in dot.operands for x in parts_of(operand)}
    values = (dot.operands[1 - side] for dot, side in scores.chained_dots.items())
    return all(dot_nodes.origin(x) in own for x in values)


def _check_precision(scores: Scores) -> None:
    """A kernel may work in f32 on what is only scaled in f64, as by labels or a NumPy scalar."""
    wide = [x for x in scores.nodes if x.dtype == dtypes.F64 and not x.is_view]
    sums = [x for x in wide if x.attributes.get("reducer") == "add"]
    if any(x.op not in _SCALINGS and x not in sums for x in wide):
        raise Refusal("f64-scores", "it works on its scores in f64, where a kernel would use f32")
    terms = closure(sums, lambda x: x.operands if x.dtype == dtypes.F64 else ())
    if any(x.dtype == dtypes.F64 and not x.is_known for x in terms):
        raise Refusal(
            "f64-scores", "it sums its scores times an array in f64, which could leave f32's range"
        )


def _sharding_obstacle(scores: Scores) -> Reason | None:
    """Why its sharding keeps a softmax out of a kernel. A loss may have its rows split up."""
    split = None if is_a_loss(scores) else shards.split_softmax(scores)
    return split or shards.interruption(scores)
