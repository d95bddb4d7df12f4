"""Matches a dot whose result goes on, element for element, into a second dot."""

from collections.abc import Sequence

from xla_ws.fusion.attention import forward
from xla_ws.fusion.matcher import Context
from xla_ws.fusion.softmax.matcher import SoftmaxMatcher
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import Fusion


class AttentionMatcher(SoftmaxMatcher):
    name = "attention"

    def applies(self, scores: Scores) -> bool:
        return bool(scores.chained_dots)

    def fuse(self, scores: Scores, context: Context) -> Sequence[Fusion]:
        return forward.fuse(scores, context.dependence, context.options)
