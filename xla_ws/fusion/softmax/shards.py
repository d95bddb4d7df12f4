"""What communication between devices means for a fusion."""

import contextlib
from collections.abc import Iterator

from xla_ws.errors import Reason
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding.mesh import MeshAxes, spelled


def partial(node: Node) -> MeshAxes:
    """The mesh axes over which a dot's or a reduction's result has yet to be all-reduced."""
    return node.sharding.partial if node.sharding else ()


@contextlib.contextmanager
def whole_rows(scores: Scores) -> Iterator[tuple[Scores, MeshAxes]]:
    """The scores as if their rows' reductions gave the results of all devices, and those devices.

    It hides the all-reduces, so a fusion that computes such a reduction must do its own. They are
    relabelled in the planner's copy of the graph, and only until the block ends.
    """
    row_max = next(x for x in scores.reductions if x.attributes["reducer"] == "maximum")
    across = partial(row_max)
    rows = (x for x in scores.reductions if partial(x) == across and x.size == row_max.size)
    hidden = [user for x in rows for user in x.users if user.op == "all_reduce"]
    for node in hidden:
        node.op = "reshape"
    try:
        yield Scores(scores.first) if hidden else scores, across
    finally:
        for node in hidden:
            node.op = "all_reduce"


def split_softmax(scores: Scores) -> Reason | None:
    """The reason for a refusal, if the forward pass's rows are split between devices."""
    for reduction in scores.reductions:
        axes = partial(reduction)
        if axes and reduction not in scores.after_gradient:
            return Reason(
                "sharded-softmax",
                f"its keys are sharded over {spelled(axes)}, so no device has a whole row of scores"
                " (shard the batch, the heads or the queries)",
            )
    return None


def interruption(scores: Scores) -> Reason | None:
    """The reason for a refusal, if communication comes between a dot and what follows it."""
    if axes := partial(scores.first):
        text = f"its sum is split over {spelled(axes)}, so an all-reduce comes before any epilogue"
        return Reason("communication", text)
    if any(user.op == "reshard" for node in scores.tile for user in node.users):
        return Reason("communication", "what follows from it is resharded on the way")
    return None
