"""Parts the two softmaxes of a distillation, so that each projection gets a kernel of its own.

    t = softmax(xt @ wt)                the teacher, which has no gradient
    s = log_softmax(x @ w)              the student
    loss = -sum(t * s)

The loss and the student's gradient follow from both. They belong to the student's kernels, which
load the teacher's logits and compute `t` from those. The teacher's kernel gives only its logits and
the statistics of their rows.
"""

from xla_ws.fusion.softmax.matcher import is_a_loss
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.softmax.several import compares_projections, other_softmaxes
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


def may_teach(scores: Scores) -> bool:
    """With no gradient, either of two softmaxes can take the teacher's part."""
    return not scores.chained_dots and bool(other_softmaxes(scores))


def as_a_teacher(scores: Scores) -> Scores:
    return Teacher(scores.first, other_softmaxes(scores))


def is_mutual(scores: Scores) -> bool:
    """Whether its tile leads into the gradients of two projections, so neither is a teacher."""
    return compares_projections(scores) and not is_a_loss(own_part(scores))
