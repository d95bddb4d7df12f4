"""Decides the fate of every dot in a graph."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.errors import FinalRefusal, Refusal, XlaWsError, XlaWsWarning
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.attention import forward as attention
from xla_ws.fusion.cross_entropy import logits
from xla_ws.fusion.cross_entropy import matcher as cross_entropy
from xla_ws.fusion.matmul import matcher as matmul
from xla_ws.fusion.softmax import shards
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.hlo.graph import Graph, Node
from xla_ws.hlo.locations import Source
from xla_ws.options import Options
from xla_ws.utils.closure import closure

_SOFTMAXES = {
    "attention": (lambda scores: bool(scores.chained_dots), attention.fuse),
    "cross_entropy": (logits.is_a_loss, cross_entropy.fuse),
}
"""The kinds that reach from one dot to others, and so are planned before any matmul."""

_SCALINGS = "convert", "multiply", "divide", "negate", "select"


@dataclass(frozen=True)
class Skipped:
    source: Source
    operands: tuple[ArrayType, ...]
    reason: str
    dot: Node = dataclasses.field(compare=False)

    @classmethod
    def of(cls, dot: Node, reason: str) -> "Skipped":
        return cls(dot.locate(), ArrayType.each(dot.operands), reason, dot)


def plan(
    graph: Graph, options: Options, accept: Callable[[Sequence[Fusion]], None]
) -> list[Skipped]:
    """Offers each dot's fusions to `accept`, which raises `Refusal` if they do not pay.

    Those in one offer stand or fall together. Accepted fusions are contracted in `graph`.
    """
    if graph.off_limits:
        return [Skipped.of(dot, graph.off_limits) for dot in _dots(graph)]
    planner = _Planner(graph, options, accept)
    for dot in _dots(graph):
        planner.fuse_softmax(dot)
    return [skipped for dot in _dots(graph) if (skipped := planner.fuse_matmul(dot))]


class _Planner:
    def __init__(
        self, graph: Graph, options: Options, accept: Callable[[Sequence[Fusion]], None]
    ) -> None:
        self._graph, self._options, self._accept = graph, options, accept
        self._dependence = Dependence(graph)
        self._has_f64 = any(node.dtype == dtypes.F64 for node in graph.nodes)
        self._near_misses: dict[Node, str] = {}
        self._settled: dict[Node, str] = {}  # The dots that are not to be offered as matmuls.
        self._warned: set[str] = set()

    def fuse_softmax(self, dot: Node) -> None:
        if dot in self._near_misses or dot in self._settled:
            return
        try:
            with self._errors_as_refusals(dot):
                fusions = self._accepted_softmax(dot)
        except Refusal as refusal:
            self._near_misses[dot] = str(refusal)
            return
        if fusions:
            self._contract(fusions)

    def fuse_matmul(self, dot: Node) -> Skipped | None:
        try:
            with self._errors_as_refusals(dot):
                fusion = self._accepted_matmul(dot)
        except Refusal as refusal:
            reason = self._settled.get(dot) or self._near_misses.get(dot, str(refusal))
            return Skipped.of(dot, reason)
        self._contract([fusion])
        return None

    def _accepted_softmax(self, dot: Node) -> Sequence[Fusion] | None:
        scores, reason = Scores(dot), None
        for kind, (applies, fuse) in _SOFTMAXES.items():
            if kind in self._options.kinds and applies(scores):
                try:
                    if self._has_f64:
                        _check_precision(scores)
                    fusions = fuse(scores, self._dependence, self._options)
                    self._offer(fusions)
                    return fusions
                except Refusal as refusal:
                    reason = f"not fused as {kind}: {refusal}"
        if reason and scores.has_softmax:
            missed = list(filter(None, (dot, scores.gradient, *scores.chained_dots)))
            if obstacle := self._graph.mesh and _obstacle(scores):
                self._settled.update(dict.fromkeys(missed, obstacle))
            for node in missed:
                self._near_misses.setdefault(node, reason)
        return None

    def _accepted_matmul(self, dot: Node) -> Fusion:
        if dot in self._settled:
            raise Refusal(self._settled[dot])
        if "matmul" not in self._options.kinds:
            raise Refusal('"matmul" is not among the kinds asked for')
        narrowed = dtypes.BF16 if self._options.narrow_float32 else None
        refusals = []
        for fusion in matmul.candidates(
            dot,
            self._dependence,
            lambda d: dot_nodes.operand_type(d, narrowed),
            self._options,
        ):
            try:
                self._offer([fusion])
                return fusion
            except FinalRefusal:
                raise
            except Refusal as refusal:
                refusals.append(refusal)
        if refusals and dot.sharding and (interruption := shards.interruption(Scores(dot))):
            raise Refusal(f"{interruption}, and {refusals[0]}")
        raise refusals[0] if refusals else Refusal("nothing uses its result")

    def _offer(self, fusions: Sequence[Fusion]) -> None:
        offered = [dot for fusion in fusions for dot in fusion.dots]
        if reason := next(filter(None, map(self._settled.get, offered)), None):
            raise Refusal(reason)
        try:
            self._accept([dataclasses.replace(x, mesh=self._graph.mesh) for x in fusions])
        except FinalRefusal as refusal:
            self._settled.update(dict.fromkeys(offered, str(refusal)))
            raise

    def _contract(self, fusions: Sequence[Fusion]) -> None:
        """The only step that changes the graph. An error in it leaves nothing to carry on with."""
        for fusion in fusions:
            self._dependence.contract((*fusion.dots, *fusion.outputs), fusion.inputs)
        self._graph.contract([(fusion.inputs, fusion.outputs) for fusion in fusions])

    @contextlib.contextmanager
    def _errors_as_refusals(self, dot: Node) -> Iterator[None]:
        """Makes a fault of ours cost one fusion, with one warning for the copies on a line."""
        try:
            yield
        except (Refusal, XlaWsError, Warning):
            raise
        except Exception as error:
            source = dot.locate()
            if self._options.strict:
                error.add_note(f"xla_ws was planning the dot at {source}.")
                raise
            reason = f"planning its fusion met an internal error: {error!r}"
            message = f"xla_ws gives up a fusion of the dot at {source}, because {reason}"
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn_explicit(message, XlaWsWarning, source.file, source.line)
            raise Refusal(reason) from error


def _check_precision(scores: Scores) -> None:
    """A kernel may work in f32 on what is only scaled in f64, as by labels or a NumPy scalar."""
    wide = [x for x in scores.nodes if x.dtype == dtypes.F64 and not x.is_view]
    sums = [x for x in wide if x.attributes.get("reducer") == "add"]
    if any(x.op not in _SCALINGS and x not in sums for x in wide):
        raise Refusal("it works on its scores in f64, where a kernel would use f32")
    terms = closure(sums, lambda x: x.operands if x.dtype == dtypes.F64 else ())
    if any(x.dtype == dtypes.F64 and not x.is_known for x in terms):
        raise Refusal("it sums its scores times an array in f64, which could leave f32's range")


def _obstacle(scores: Scores) -> str | None:
    """Why its sharding keeps a softmax out of a kernel, if it does."""
    split = None if logits.is_a_loss(scores) else shards.split_softmax(scores)
    return split or shards.interruption(scores)


def _dots(graph: Graph) -> Iterator[Node]:
    """Lazily, so that it passes over those that a fusion has taken meanwhile."""
    return (node for node in graph.nodes if node.op == "dot")
