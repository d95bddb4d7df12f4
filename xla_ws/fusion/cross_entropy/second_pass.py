"""The reason for logits that XLA would have to read again, with a remedy where there is one."""

from collections.abc import Collection, Iterable

from xla_ws.errors import Reason
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

SECOND_PASS = Reason(
    "second-pass", "it takes a second pass over logits that are scaled, capped or biased"
)
_ADVICE = "if their maximum only keeps the exponentials in range, put it under `stop_gradient`"


def reason(scores: Scores, maxima: Iterable[Node], readers: Collection[Node]) -> Reason:
    """`stop_gradient` helps if the `readers` serve only the gradient of the logits' `maxima`."""
    ties = (x for x in _entries(maxima, scores) if x.op == "compare")
    gradient = closure(ties, lambda x: (y for y in x.users if y in scores.tile))
    if all(x in scores.between for x in readers) and _entries(readers, scores) <= set(gradient):
        return Reason(SECOND_PASS.name, f"{SECOND_PASS.text} ({_ADVICE})")
    return SECOND_PASS


def _entries(reductions: Iterable[Node], scores: Scores) -> set[Node]:
    """The nodes at which the results of some reductions come back into the tile."""
    on_the_way = closure(reductions, lambda x: (y for y in x.users if y in scores.between))
    return {y for x in on_the_way for y in x.users if y in scores.tile}
