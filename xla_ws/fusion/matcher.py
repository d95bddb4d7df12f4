"""What the planner needs to know of a kind of fusion."""

import abc
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from xla_ws.errors import Reason
from xla_ws.fusion.analysis.ancestry import Ancestry
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.analysis.prologue import Prologues
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Graph, Node
from xla_ws.options import Options


@dataclass(frozen=True)
class Context:
    """What a matcher may consult. In the graph, each fusion accepted so far is an opaque call."""

    graph: Graph
    dependence: Dependence
    options: Options
    prologues: Prologues = field(default_factory=Prologues)
    ancestry: Ancestry = field(default_factory=Ancestry)
    kept_in_f32: Container[Node] = ()
    scores: dict[Node, Scores] = field(default_factory=dict)
    """What `scores_of` has found. The planner clears it whenever the graph changes."""

    def scores_of(self, dot: Node) -> Scores:
        if dot not in self.scores:
            self.scores[dot] = Scores(dot)
        return self.scores[dot]


@dataclass(frozen=True)
class Miss:
    """Why some anchors were not fused. The report shows the reason if no fallback takes them."""

    anchors: Sequence[Node]
    reason: Reason
    is_final: bool = False
    """Whether they stay with XLA, whatever else might match them."""
    stands: bool = False
    """Whether it is the reason to give even if a later matcher misses too."""
    scores: Node | None = None
    """If they are attention or a loss, the dot that gives the scores. The planner fills it in."""


class Matcher(abc.ABC):
    """Finds one kind of fusion in a graph, which it leaves as it found it."""

    name: ClassVar[str]
    """The kind, as the option `kinds` spells it."""
    anchors: ClassVar[frozenset[str]]
    """The operations at which a match can start. Each one that is left to XLA gets a reason."""
    is_fallback: ClassVar[bool] = False
    """Whether it waits until the other matchers have seen every anchor.

    A fallback would otherwise take an anchor that a larger pattern needs.
    """
    takes_dots: ClassVar[bool] = True
    """Otherwise it gets what the others have left, and an anchor that it leaves needs no reason."""

    @abc.abstractmethod
    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        """The legal fusion groups that start at `anchor`, best first.

        The fusions of a group stand or fall together, and the planner stops at the first group
        that is accepted. If the pattern is not there, this yields nothing. If it is there and no
        kernel can compute it, this raises `Refusal`.
        """

    def explain(
        self, anchor: Node, context: Context, reason: Reason, was_legal: bool
    ) -> Miss | None:
        """What to tell the user of a refusal, or None if it is not worth telling.

        If `was_legal`, the reason is why the best group did not pay. Otherwise `match` raised it.
        """
        return Miss([anchor], reason)

    def shortfall(self, anchor: Node, context: Context) -> Reason | None:
        """Why any fusion at `anchor` would gain much less than its user expects, if it would."""
        return None
