"""Finds the softmaxes of other dots that meet a tile, as a teacher's meets its student's."""

from xla_ws.fusion.softmax.matcher import multiplies_only
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.softmax.sources import dots_before


def compares_projections(scores: Scores) -> bool:
    """Whether it meets another softmax, and its dots give only the projections' gradients."""
    projections = dots_before(scores.tile) if scores.has_softmax else []
    if len(projections) < 2 or not other_softmaxes(scores):
        return False
    return multiplies_only(scores, projections)


def other_softmaxes(scores: Scores) -> list[Scores]:
    """Those of the dots that join the tile after they have had a maximum of their own."""

    def has_its_own_maximum(other: Scores) -> bool:
        maxima = (x for x in other.reductions if x.attributes["reducer"] == "maximum")
        return any(x not in scores.reductions for x in maxima)

    others = (Scores(dot) for dot in dots_before(scores.tile) if dot is not scores.first)
    return list(filter(has_its_own_maximum, others))
