"""Strings the stages together for one module: read, plan, build, splice."""

import warnings
from collections.abc import Sequence
from typing import Any

from xla_ws.configs.annotation import Annotation
from xla_ws.configs.lookup import Lookup
from xla_ws.configs.unmatched import Reading
from xla_ws.errors import BuildError, XlaWsWarning
from xla_ws.fusion.analysis.dot_nodes import is_worth_sharing
from xla_ws.fusion.plan import Skipped
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Graph
from xla_ws.hlo.module import Module
from xla_ws.launch.build import build_all
from xla_ws.launch.choice import Choice
from xla_ws.options import Options
from xla_ws.report.report import Fused, Report
from xla_ws.selection.groups import config_file, surveys
from xla_ws.targets.cards import Card


class Rewriter:
    def __init__(
        self, original: Any, options: Options, card: Card, host_callbacks: Sequence[Any] = ()
    ) -> None:
        self.module = Module(original, host_callbacks)
        self._options, self._card = options, card
        self._chosen: list[tuple[Graph, Sequence[Choice]]] = []
        self._skipped: list[Skipped] = []
        lookup = Lookup.everywhere(card, config_file(options))
        offered: list[tuple[Fusion, Sequence[Annotation]]] = []
        for offers, skipped in surveys(self.module, options, lookup):
            self._chosen += [(offer.graph, offer.choices) for offer in offers if offer.choices]
            self._skipped += skipped
            for offer in offers:
                offered += zip(offer.fusions, offer.annotations, strict=True)
        own = lookup.own if options.configs else {}  # A tuning cache is not the user's file.
        self._readings = (Reading(own, card.name, tuple(offered)),)

    def preview(self) -> Report:
        """What `splice` would do. It emits each kernel, but compiles none."""
        fused = []
        for _, group in self._chosen:
            try:
                fused += [Fused(choice, choice.bound) for choice in group]
            except Exception as error:
                self._give_up(group, error)
        return Report(self._card.name, tuple(fused), tuple(self._skipped), self._readings)

    def splice(self, platform: str) -> Report:
        fused, inputs = [], []
        choices = (choice for _, group in self._chosen for choice in group)
        futures = iter(build_all(choices, platform, self._options.simulate))
        for graph, group in self._chosen:
            pending = [next(futures) for _ in group]
            try:
                builds = [future.result() for future in pending]
            except Exception as error:
                self._give_up(group, error)
                continue
            for choice, built in zip(group, builds, strict=True):
                f = choice.fusion
                self.module.splice(
                    graph, f.inputs, f.outputs, built.replacement, f.dots[0], f.across
                )
                fused.append(Fused(choice, built.bound, built.binary))
                inputs += [(graph, x) for x in f.inputs]
        for graph, node in dict.fromkeys(inputs):
            if node.op == "reshard":
                self.module.share_reshard(graph, node)
            elif is_worth_sharing(node):
                self.module.share(graph, node)
        return Report(self._card.name, tuple(fused), tuple(self._skipped), self._readings)

    def _give_up(self, group: Sequence[Choice], error: Exception) -> None:
        """Raises under `strict`. Otherwise warns, once for the copies of a fusion on one line."""
        dots = list(dict.fromkeys(dot for choice in group for dot in choice.fusion.dots))
        source, cause = dots[0].locate(), _root_cause(error)
        reason = f"its kernel failed to build: {cause}"
        message = f"xla_ws leaves the dot at {source} to XLA, because {reason}"
        if self._options.strict:
            raise BuildError(f"the fusion at {source} failed to build: {cause}") from error
        if not any((s.source, s.reason) == (source, reason) for s in self._skipped):
            warnings.warn_explicit(message, XlaWsWarning, source.file, source.line)
        self._skipped += [Skipped.of(dot, reason) for dot in dots]


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each function it was raised in. JAX chains stack traces."""
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
        error = error if "StackTrace" in type(cause).__name__ else cause
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
