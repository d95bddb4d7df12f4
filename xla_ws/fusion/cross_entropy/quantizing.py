"""Finds the loss whose head trains in 8 bits, and so quantizes the gradient of its logits.

    g = softmax(logits) - labels
    amax = abs(g).max()                 for the next step's scale
    g8 = clip(g / scale).astype(e5m2)   the tile ends here, and at its transpose
    dX, dW = g8 @ w8.T, x8.T @ g8

The two dots are no part of the loss. They are matmuls in 8 bits like any other.
"""

from xla_ws.dtypes import EIGHT_BITS
from xla_ws.fusion.analysis.region import is_an_amax, is_used
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure


class QuantizedGradient(Scores):
    """The part of a tile up to the `quantized` values of its gradient."""

    def __init__(self, scores: Scores, gradient: set[Node]) -> None:
        super().__init__(scores.first)
        self.quantized = [x for x in self.tile if x in gradient and x.dtype in EIGHT_BITS]
        beyond = set(_following(self.quantized, self)).difference(self.quantized)
        self.tile = {node: None for node in self.tile if node not in beyond}
        reductions = [x for x in self.reductions if x.operands[0] in self.tile]
        self.magnitudes = [x for x in reductions if is_an_amax(x) and x.operands[0] in gradient]
        """The reductions that find the gradient's greatest magnitude."""
        self.reductions = [x for x in reductions if x not in self.magnitudes]
        self.chained_dots = {}

    @property
    def stored(self) -> list[Node]:
        """The `quantized` values that the rest of the program reads."""
        return [
            node
            for node in self.quantized
            if any(user not in self.tile and is_used(user) for user in node.users)
        ]


def own_part(scores: Scores) -> Scores:
    """It is all of `scores`, unless each of their chained dots reads a quantized gradient."""
    if scores.gradient or not any(x.dtype in EIGHT_BITS for x in scores.tile):
        return scores
    probabilities = _following([x for x in scores.tile if x.op == "exponential"], scores)
    less_labels = [x for x in probabilities if x.op in ("add", "subtract")]
    part = QuantizedGradient(scores, set(_following(less_labels, scores)))
    tiles = (dot.operands[side] for dot, side in scores.chained_dots.items())
    are_quantized = all(x in part.quantized or x not in part.tile for x in tiles)
    # A scale that comes from this gradient's own maximum would take one more pass.
    is_delayed = not any(x in scores.between for x in part.magnitudes)
    return part if part.stored and are_quantized and is_delayed else scores


def _following(sources: list[Node], scores: Scores) -> dict[Node, None]:
    return closure(sources, lambda x: (y for y in x.users if y in scores.tile), len(scores.tile))
