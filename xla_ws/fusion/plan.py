"""Decides the fate of every dot in a graph."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.errors import FinalRefusal, Refusal
from xla_ws.fusion import attention, cross_entropy, dots, logits, matmul, shards
from xla_ws.fusion.dependence import Dependence
from xla_ws.fusion.scores import Scores
from xla_ws.fusion.work import Array, Fusion
from xla_ws.hlo.graph import Graph, Node
from xla_ws.hlo.locations import Source
from xla_ws.options import Options

_SOFTMAXES = {
    "attention": (lambda scores: bool(scores.contractions), attention.fuse),
    "cross_entropy": (logits.is_a_loss, cross_entropy.fuse),
}
"""The kinds that reach from one dot to others, and so are planned before any matmul."""

_SCALINGS = "convert", "multiply", "divide", "negate", "select"


@dataclass(frozen=True)
class Skipped:
    source: Source
    operands: tuple[Array, ...]
    reason: str
    dot: Node = dataclasses.field(compare=False)

    @classmethod
    def of(cls, dot: Node, reason: str) -> "Skipped":
        return cls(dot.locate(), Array.each(dot.operands), reason, dot)


def plan(
    graph: Graph, options: Options, accept: Callable[[Sequence[Fusion]], None]
) -> list[Skipped]:
    """Offers each dot's fusions to `accept`, which raises `Refusal` if they do not pay.

    Those in one offer stand or fall together. Accepted fusions are contracted in `graph`.
    """
    if graph.off_limits:
        return [Skipped.of(dot, graph.off_limits) for dot in _dots(graph)]
    dependence = Dependence(graph)
    has_f64 = any(node.dtype == dtypes.F64 for node in graph.nodes)
    near_misses: dict[Node, str] = {}
    settled: dict[Node, str] = {}  # The dots that are not to be offered as matmuls.

    def take(*fusions: Fusion) -> None:
        offered = [dot for fusion in fusions for dot in fusion.dots]
        if reason := next(filter(None, map(settled.get, offered)), None):
            raise Refusal(reason)
        try:
            accept([dataclasses.replace(x, mesh=graph.mesh) for x in fusions])
        except FinalRefusal as refusal:
            settled.update(dict.fromkeys(offered, str(refusal)))
            raise
        for fusion in fusions:
            dependence.contract((*fusion.dots, *fusion.outputs), fusion.inputs)
        graph.contract([(fusion.inputs, fusion.outputs) for fusion in fusions])

    for dot in (dot for dot in _dots(graph) if dot not in near_misses and dot not in settled):
        scores, reason = Scores(dot), None
        for kind, (applies, fuse) in _SOFTMAXES.items():
            if kind in options.kinds and applies(scores):
                try:
                    if has_f64:
                        _check_precision(scores)
                    take(*fuse(scores, dependence, options))
                    break
                except Refusal as refusal:
                    reason = f"not fused as {kind}: {refusal}"
        else:
            if reason and scores.has_softmax:
                missed = list(filter(None, (dot, scores.gradient, *scores.contractions)))
                if obstacle := graph.mesh and _obstacle(scores):
                    settled.update(dict.fromkeys(missed, obstacle))
                for node in missed:
                    near_misses.setdefault(node, reason)

    skipped = []
    for dot in _dots(graph):
        try:
            if dot in settled:
                raise Refusal(settled[dot])
            _take_a_matmul(dot, dependence, options, take)
        except Refusal as refusal:
            skipped.append(Skipped.of(dot, settled.get(dot) or near_misses.get(dot, str(refusal))))
    return skipped


def _check_precision(scores: Scores) -> None:
    """A kernel may work in f32 on what is only scaled in f64, as by labels or a NumPy scalar."""
    wide = (x for x in scores.nodes if x.dtype == dtypes.F64 and not x.is_view)
    if any(x.op not in _SCALINGS and x.attributes.get("fold") != "add" for x in wide):
        raise Refusal("it works on its scores in f64, where a kernel would use f32")


def _obstacle(scores: Scores) -> str | None:
    """Why its sharding keeps a softmax out of a kernel, if it does."""
    split = None if logits.is_a_loss(scores) else shards.split_softmax(scores)
    return split or shards.interruption(scores)


def _dots(graph: Graph) -> Iterator[Node]:
    """Lazily, so that it passes over those that a fusion has taken meanwhile."""
    return (node for node in graph.nodes if node.op == "dot")


def _take_a_matmul(
    dot: Node, dependence: Dependence, options: Options, take: Callable[[Fusion], None]
) -> None:
    if "matmul" not in options.kinds:
        raise Refusal('"matmul" is not among the kinds asked for')
    narrowed = dtypes.BF16 if options.narrow_float32 else None
    refusals = []
    for fusion in matmul.candidates(dot, dependence, lambda d: dots.operand_type(d, narrowed)):
        try:
            return take(fusion)
        except FinalRefusal:
            raise
        except Refusal as refusal:
            refusals.append(refusal)
    if refusals and dot.sharding and (interruption := shards.interruption(Scores(dot))):
        raise Refusal(f"{interruption}, and {refusals[0]}")
    raise refusals[0] if refusals else Refusal("nothing uses its result")
