"""Parts the two softmaxes of a distillation, so that each projection gets a kernel of its own.

    t = softmax(xt @ wt)                the teacher, which has no gradient
    s = log_softmax(x @ w)              the student
    loss = -sum(t * s)

The loss and the student's gradient follow from both. They belong to the student's kernels, which
load the teacher's logits and compute `t` from those. The teacher's kernel gives only its logits and
the statistics of their rows.
"""

from xla_ws.fusion.softmax.matcher import is_a_loss, multiplies_only
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.softmax.sources import dots_before
from xla_ws.hlo.graph import Node


class Teacher(Scores):
    """The part of a tile that does not follow from any of the `students`."""

    def __init__(self, first: Node, students: list[Scores]) -> None:
        super().__init__(first)
        self.theirs = {node for student in students for node in student.tile}
        self.tile = {node: None for node in self.tile if node not in self.theirs}
        self.reductions = [x for x in self.reductions if x.operands[0] in self.tile]
        self.chained_dots = {
            dot: side for dot, side in self.chained_dots.items() if dot.operands[side] in self.tile
        }


def own_part(scores: Scores) -> Scores:
    """It is all of `scores`, unless they lead into the gradient of another loss."""
    if is_a_loss(scores) or not scores.has_softmax:
        return scores
    students = list(filter(is_a_loss, other_softmaxes(scores)))
    return Teacher(scores.first, students) if students else scores


def as_a_teacher(scores: Scores) -> Scores:
    return Teacher(scores.first, other_softmaxes(scores))


def is_mutual(scores: Scores) -> bool:
    """Whether its tile leads into the gradients of two projections, so neither is a teacher."""
    projections = dots_before(scores.tile) if scores.has_softmax else []
    if len(projections) < 2 or not other_softmaxes(scores):
        return False
    return not is_a_loss(own_part(scores)) and multiplies_only(scores, projections)


def other_softmaxes(scores: Scores) -> list[Scores]:
    """Those of the dots that join the tile after they have had a maximum of their own."""

    def has_its_own_maximum(other: Scores) -> bool:
        maxima = (x for x in other.reductions if x.attributes["reducer"] == "maximum")
        return any(x not in scores.reductions for x in maxima)

    others = (Scores(dot) for dot in dots_before(scores.tile) if dot is not scores.first)
    return list(filter(has_its_own_maximum, others))
