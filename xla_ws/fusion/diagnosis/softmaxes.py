"""Why a softmax was not fused, in the terms of what the program does with it."""

from xla_ws.errors import Reason
from xla_ws.fusion.analysis.dot_nodes import origin
from xla_ws.fusion.analysis.region import is_used
from xla_ws.fusion.diagnosis.purpose import Purpose
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure

_ELSEWHERE, _SECOND_PASS = "scores-used-elsewhere", "second-pass"
_TWO_PASSES = "it takes a second pass over logits that are scaled, capped or biased"
_RETURN = "func.return"
_OUT_OF_A_REGION = (
    "stablehlo.return",
    "stablehlo.concatenate",
    "stablehlo.dynamic_update_slice",
    "concatenate",
)
"""How a residual leaves a branch, a loop, or the steps of a loop that are unrolled."""
_MOST_NAMED = 3


def sharpened(reason: Reason, scores: Scores, purpose: Purpose) -> Reason:
    if reason.name not in (_ELSEWHERE, _SECOND_PASS):
        return reason
    if purpose is Purpose.OTHER:
        return _of_a_plain_softmax(reason, scores)
    if reason.name == _ELSEWHERE:
        return Reason(_ELSEWHERE, _other_uses(scores))
    return reason


def decisive(first: Reason | None, final: Reason) -> Reason:
    """The remedy for a shared logsumexp is of no use to a softmax that has been refused before."""
    if first is None or final.name != "shared-logsumexp":
        return final
    return first if first.name in (_ELSEWHERE, _SECOND_PASS, "plain-softmax") else final


def _of_a_plain_softmax(reason: Reason, scores: Scores) -> Reason:
    readers = _readers(scores)
    if readers and all(x.op == "argmax" for x in readers):
        text = "only an argmax reads its softmax (take the argmax of the logits, which is the same)"
        return Reason("argmax-of-softmax", text)
    cause = _other_uses(scores) if reason.name == _ELSEWHERE else _TWO_PASSES
    return Reason("plain-softmax", f"its softmax is neither attention nor a loss, and {cause}")


def _other_uses(scores: Scores) -> str:
    text = "its scores or probabilities are used elsewhere too"
    readers = _readers(scores)
    if names := list(dict.fromkeys(map(_named, readers)))[:_MOST_NAMED]:
        text += f", by {' and '.join(names)}"
    if advice := _advice(readers, scores):
        text += f" ({advice})"
    return text


def _readers(scores: Scores) -> dict[Node, list[Node]]:
    """The operations that no kernel of a softmax computes, with the values that they read."""
    ours = {*scores.nodes, *scores.chained_dots}
    readers: dict[Node, list[Node]] = {}
    for node in scores.tile:
        for user in node.users:
            if user not in ours and is_used(user):
                for reader in _past_views(user):
                    readers.setdefault(reader, []).append(node)
    return readers


def _past_views(node: Node) -> list[Node]:
    """A view reads nothing itself, so its own users stand in its place."""
    reached = closure([node], lambda x: x.users if x.is_view else ())
    return [x for x in reached if not x.is_view]


def _named(reader: Node) -> str:
    if reader.op == _RETURN:
        return "the program's results"
    if reader.op == "stablehlo.return":
        return "the results of a branch or a loop"
    name, source = reader.op.rpartition(".")[2], reader.locate()
    return f"the {name} at {source}" if source.line else f"a `{name}`"


def _advice(readers: dict[Node, list[Node]], scores: Scores) -> str | None:
    """It holds only for residuals. JAX saves the exponentials, which no program asks for."""
    exponentials = set(scores.exponentials)
    savers = {x.op for x, read in readers.items() if exponentials & set(map(origin, read))}
    if _RETURN in savers:
        return "they are saved for a gradient in another program: write `jit(grad(f))`"
    if savers.intersection(_OUT_OF_A_REGION):
        return "they are saved for a gradient outside their region: put it under `jax.checkpoint`"
    return None
