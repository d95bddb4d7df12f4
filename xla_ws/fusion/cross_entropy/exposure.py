"""Finds out whether a program can see the relative error of a small logit.

A softmax cannot: to it, a logit of 1e-12 is as good as zero. The same holds for a row's maximum or
its label's logit, as long as those are only exponentiated, or added to a logsumexp. A program that
logs each token's greatest logit sees all of its digits.
"""

from collections.abc import Sequence

from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

_MAX_NODES = 512


def shows_small_logits(scores: Scores, statistics: Sequence[Node]) -> bool:
    """Whether one of the `statistics` is of the logits alone, and leaves the block as such."""
    exponentials = (x for x in scores.tile if x.op == "exponential")
    of_softmax = closure(exponentials, lambda x: x.users, len(scores.nodes) + _MAX_NODES)

    def hides(user: Node) -> bool:
        if user.op in ("add", "subtract"):
            return any(operand in of_softmax for operand in user.operands)
        return user.op in ("exponential", "is_finite")

    raw = [x for x in statistics if x not in of_softmax]
    reached = closure(raw, lambda x: (user for user in x.users if not hides(user)), _MAX_NODES)
    return len(reached) >= _MAX_NODES or any(not x.users and not x.is_known for x in reached)
