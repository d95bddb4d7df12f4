"""Decides the fate of every anchor in a graph: it joins a fusion, or stays with XLA for a reason.

An anchor is an operation at which some matcher starts, such as a dot.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xla_ws.errors import FinalRefusal, Reason, Refusal, XlaWsError, XlaWsWarning
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.copies import find_copies
from xla_ws.fusion.contracted_graph import ContractedGraph
from xla_ws.fusion.diagnosis import products, softmaxes
from xla_ws.fusion.diagnosis.purpose import Purpose, purpose_of
from xla_ws.fusion.matcher import Context, Matcher, Miss
from xla_ws.fusion.spec import Fusion, Shortfall
from xla_ws.hlo.graph import Graph, Node
from xla_ws.hlo.locations import Source
from xla_ws.options import Options

type Accept = Callable[[Sequence[Fusion]], None]
"""Takes a fusion group, or raises `Refusal` if the group does not pay."""
type IsStored = Callable[[Fusion], bool]
"""Whether the user has an entry for a fusion."""


@dataclass(frozen=True)
class Skipped:
    """An anchor that is left to XLA."""

    source: Source
    operands: tuple[str, ...]
    reason: str
    reason_name: str
    dot: Node = dataclasses.field(compare=False)
    scores: Node | None = dataclasses.field(default=None, compare=False)
    """If it is a part of attention or of a loss, the dot that gives the scores."""

    @classmethod
    def of(cls, dot: Node, reason: Reason, scores: Node | None = None) -> "Skipped":
        operands = dot_nodes.type_names(dot)[:2] if dot.is_dot else ()
        return cls(dot.locate(), operands, reason.text, reason.name, dot, scores)


def plan(
    graph: Graph,
    matchers: Sequence[Matcher],
    options: Options,
    accept: Accept,
    is_stored: IsStored | None = None,
    on_error: Callable[[], None] = lambda: None,
) -> list[Skipped]:
    """Proposes the matchers' fusion groups to `accept`, and returns the anchors that are left.

    Both refer to the nodes of `graph`, which does not change. `on_error` hears of our own faults.
    """
    if graph.off_limits:
        return [Skipped.of(dot, graph.off_limits) for dot in _anchors(graph, _for_dots(matchers))]
    return _Planner(graph, matchers, options, accept, is_stored, on_error).run()


class _Planner:
    def __init__(
        self,
        graph: Graph,
        matchers: Sequence[Matcher],
        options: Options,
        accept: Accept,
        is_stored: IsStored | None,
        on_error: Callable[[], None],
    ) -> None:
        self._is_stored, self._on_error = is_stored, on_error
        self._matchers, self._options, self._accept = matchers, options, accept
        self._contracted = contracted = ContractedGraph(graph)
        self._context = Context(
            contracted.graph,
            contracted.dependence,
            options,
            ancestry=contracted.ancestry,
            kept_in_f32=contracted.kept_in_f32,
        )
        self._reasons: dict[Node, Reason] = {}
        """The first reason that each anchor was given, which is that of the largest pattern."""
        self._final_reasons: dict[Node, Reason] = {}
        """The anchors that no fusion may take any more."""
        self._shortfalls: dict[Node, Shortfall] = {}
        self._converted: set[Node] = set()
        self._proposed: set[Node] = set()
        """The row sums that have been in a group. Each would only lead to the same group again."""
        self._warned: set[str] = set()

    def run(self) -> list[Skipped]:
        enabled = [matcher for matcher in self._matchers if matcher.name in self._options.kinds]
        patterns = [matcher for matcher in _for_dots(enabled) if not matcher.is_fallback]
        fallbacks = [matcher for matcher in enabled if matcher.is_fallback]

        # An anchor that has a reason already belongs to a pattern which was refused as a whole.
        for anchor in _anchors(self._context.graph, patterns):
            if anchor not in self._reasons:
                self._fuse(anchor, patterns)

        skipped = []
        for anchor in _anchors(self._context.graph, _for_dots(self._matchers)):
            if not self._fuse(anchor, fallbacks):
                skipped.append(self._skipped(anchor))

        self._contracted.drop_unread_operands()
        between_dots = [matcher for matcher in enabled if not matcher.takes_dots]
        for anchor in _anchors(self._context.graph, between_dots):
            if anchor not in self._proposed:
                self._fuse(anchor, between_dots)
        return skipped

    def _fuse(self, anchor: Node, matchers: Sequence[Matcher]) -> bool:
        """Fuses `anchor` if it can, and says whether it did."""
        if anchor in self._final_reasons:
            return False
        try:
            with self._errors_as_refusals(anchor):
                group = self._accepted_group(anchor, matchers)
        except Refusal as refusal:
            self._note(Miss([anchor], refusal.reason))
            return False
        if group is None:
            return False
        # An error here would leave no graph to carry on with, so it is not made a refusal.
        self._contracted.contract(group)
        self._context.scores.clear()
        self._converted.update(x.inputs[n] for x in group for n in x.whole.converted_inputs)
        return True

    def _accepted_group(self, anchor: Node, matchers: Sequence[Matcher]) -> Sequence[Fusion] | None:
        """The first group that is accepted. If there is none, the last matcher to miss says why."""
        misses: list[Miss | None] = []
        for matcher in matchers:
            if anchor.op not in matcher.anchors:
                continue
            if shortfall := matcher.shortfall(anchor, self._context):
                self._shortfalls.setdefault(anchor, Shortfall(shortfall))
            refusals = []
            try:
                for group in matcher.match(anchor, self._context):
                    if self._is_overruled(group, anchor, matchers):
                        continue
                    refusal = self._propose(group)
                    if refusal is None:
                        return group
                    refusals.append(refusal)
                    if isinstance(refusal, FinalRefusal):
                        break
            except Refusal as illegal:
                misses.append(self._miss(matcher, anchor, illegal.reason, was_legal=False))
            else:
                if refusals:
                    misses.append(self._miss(matcher, anchor, refusals[0].reason, was_legal=True))
        if miss := next((x for x in misses if x and x.stands), misses[-1] if misses else None):
            self._note(miss)
            self._note_softmax(miss)
        return None

    def _miss(self, matcher: Matcher, anchor: Node, reason: Reason, was_legal: bool) -> Miss | None:
        """A matcher's explanation. It calls a softmax attention or a loss only if it is one."""
        miss = matcher.explain(anchor, self._context, reason, was_legal)
        if miss is None or matcher.is_fallback:
            return miss
        if not (scores := self._context.scores_of(anchor)).has_softmax:
            return miss
        purpose = purpose_of(scores)
        reason = softmaxes.sharpened(reason, scores, purpose)
        if purpose is Purpose.OTHER and not miss.is_final:
            return dataclasses.replace(miss, reason=reason)
        miss = matcher.explain(anchor, self._context, reason, was_legal) or miss
        # Attention whose values are its keys has the form of a loss, and is tried as one next.
        miss = dataclasses.replace(miss, scores=anchor, stands=purpose is Purpose.ATTENTION)
        if miss.stands:
            self._note_softmax(miss)
        return miss

    def _note_softmax(self, miss: Miss) -> None:
        if miss.scores:
            shortfall = Shortfall(miss.reason, self._contracted.original(miss.scores))
            for anchor in miss.anchors:
                self._shortfalls.setdefault(anchor, shortfall)

    def _is_overruled(
        self, group: Sequence[Fusion], anchor: Node, matchers: Sequence[Matcher]
    ) -> bool:
        """Whether the user has an entry for a plainer fusion at `anchor`, and none for this one."""
        deferring = [self._completed(x) for x in group if x.defers and self._is_stored]
        if not self._is_stored or not deferring or any(map(self._is_stored, deferring)):
            return False
        shared = [x.spec for x in group if not x.defers]
        for matcher in (x for x in matchers if anchor.op in x.anchors):
            with contextlib.suppress(Refusal):
                others = matcher.match(anchor, self._context)
                plain = (other for other in others if not any(x.defers for x in other))
                plainer = (x for other in plain for x in other if x.spec not in shared)
                if any(map(self._is_stored, map(self._completed, plainer))):
                    return True
        return False

    def _propose(self, group: Sequence[Fusion]) -> Refusal | None:
        """Why the group is refused, or None if it is accepted."""
        self._proposed.update(total for fusion in group for total in fusion.row_sums)
        anchors = [dot for fusion in group for dot in fusion.dots]
        for anchor in anchors:
            if anchor in self._final_reasons:
                return Refusal(*self._final_reasons[anchor])
        try:
            self._accept([self._completed(fusion) for fusion in group])
        except Refusal as refusal:
            if isinstance(refusal, FinalRefusal):
                self._note(Miss(anchors, refusal.reason, is_final=True))
            return refusal
        return None

    def _completed(self, fusion: Fusion) -> Fusion:
        """A matcher's fusion as `accept` gets it."""
        whole, kernel = fusion.whole.expression, fusion.spec.expression
        copies = find_copies(fusion.inputs, fusion.dots, whole, kernel) if fusion.dots else ()
        shared = (n for n in fusion.whole.converted_inputs if fusion.inputs[n] in self._converted)
        fusion = dataclasses.replace(
            fusion,
            mesh=self._context.graph.mesh,
            copies=copies,
            converted_before=frozenset(shared),
            shortfall=next(filter(None, map(self._shortfalls.get, fusion.dots)), None),
        )
        return self._contracted.in_original(fusion)

    def _note(self, miss: Miss) -> None:
        for anchor in miss.anchors:
            self._reasons.setdefault(anchor, miss.reason)
            if miss.is_final:
                self._final_reasons[anchor] = miss.reason

    def _skipped(self, anchor: Node) -> Skipped:
        reason, scores = self._reason(anchor), None
        if shortfall := self._shortfalls.get(anchor):
            scores = shortfall.scores
            if anchor not in self._final_reasons:
                reason = shortfall.reason
        reason = reason if scores else products.sharpened(reason, anchor)
        return Skipped.of(self._contracted.original(anchor), reason, scores)

    def _reason(self, anchor: Node) -> Reason:
        if final := self._final_reasons.get(anchor):
            return softmaxes.decisive(self._reasons.get(anchor), final)
        if reason := self._reasons.get(anchor):
            return reason
        last_resort = [matcher for matcher in self._matchers if anchor.op in matcher.anchors][-1]
        if last_resort.name not in self._options.kinds:
            return Reason("kind-disabled", f'"{last_resort.name}" is not among the kinds asked for')
        return Reason("no-kind", "it fits no kind of fusion")

    @contextlib.contextmanager
    def _errors_as_refusals(self, anchor: Node) -> Iterator[None]:
        """Makes a fault of ours cost one fusion, with one warning for all anchors on a line."""
        try:
            yield
        except (Refusal, XlaWsError, Warning):
            raise
        except Exception as error:
            source = anchor.locate()
            if self._options.strict:
                error.add_note(f"xla_ws was planning the {anchor.op} at {source}.")
                raise
            self._on_error()
            reason = f"planning its fusion met an internal error: {error!r}"
            message = f"xla_ws gives up a fusion of the {anchor.op} at {source}, because {reason}"
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn_explicit(message, XlaWsWarning, source.file, source.line)
            raise Refusal("internal-error", reason) from error


def _for_dots(matchers: Sequence[Matcher]) -> list[Matcher]:
    return [matcher for matcher in matchers if matcher.takes_dots]


def _anchors(graph: Graph, matchers: Sequence[Matcher]) -> Iterator[Node]:
    """They are found lazily, so as to pass over those that a fusion has taken meanwhile."""
    ops = {op for matcher in matchers for op in matcher.anchors}
    return (node for node in graph.nodes if node.op in ops)
