"""Strings the stages together for one module: read, plan, build, splice."""

import warnings
from collections.abc import Sequence
from typing import Any

from xla_ws.configs.annotation import Annotation
from xla_ws.configs.lookup import Lookup
from xla_ws.configs.unmatched import Reading
from xla_ws.errors import BuildError, Reason, XlaWsWarning
from xla_ws.fusion.analysis import merged_dots
from xla_ws.fusion.analysis.dot_nodes import is_worth_sharing
from xla_ws.fusion.plan import Skipped
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import CONVOLUTION, Graph, Node
from xla_ws.hlo.module import Module, Replacement
from xla_ws.launch.build import build_all
from xla_ws.options import Options
from xla_ws.report.dump import Dump
from xla_ws.report.report import Fused, Report, Setting
from xla_ws.selection.groups import FusionGroup, config_file, surveys
from xla_ws.targets.cards import Card


class ModuleRewriter:
    """Plans a module when it is made. `splice` then builds the kernels and puts in their calls."""

    def __init__(
        self, original: Any, options: Options, card: Card, host_callbacks: Sequence[Any] = ()
    ) -> None:
        self._dump = Dump(options.dump_to, original) if options.dump_to else None
        self._dump_module("0_original", original)
        self.module = Module(original, host_callbacks)
        self._dump_module("1_canonical", self.module.mlir)
        self._options, self._card = options, card
        self._accepted: list[FusionGroup] = []
        self._skipped: list[Skipped] = []
        self.has_met_an_error = False
        """Whether one has cost a fusion, in planning or in building. It might not another time."""
        lookup = Lookup.everywhere(card, config_file(options))
        proposed: list[tuple[Fusion, Sequence[Annotation]]] = []
        for groups, skipped in surveys(self.module, options, lookup, self._note_error):
            self._accepted += [group for group in groups if group.choices]
            self._skipped += skipped
            for group in (x for x in groups if x.is_configurable):
                proposed += zip(group.fusions, group.annotations, strict=True)
        self._left_to_xla = {skipped.dot for skipped in self._skipped}
        anchors = [(graph, x) for graph in self.module.graphs for x in graph.nodes if x.is_dot]
        anchors += [(group.graph, group.anchor) for group in self._accepted]
        self._settings = {
            x: Setting(self.module.occurrence(graph, x), graph.mesh) for graph, x in anchors
        }
        own = lookup.own if options.configs else {}  # A tuning cache is not the user's file.
        self._readings = (Reading(own, card.name, tuple(proposed)),)

    @property
    def is_faster(self) -> bool:
        """Whether XLA should get the rewritten module even with no fusion in it."""
        return self.module.is_faster and CONVOLUTION in self._options.kinds

    def preview(self) -> Report:
        """What `splice` would do. It emits each kernel, but compiles none."""
        fused = []
        for group in self._accepted:
            try:
                fused += [Fused(choice, choice.bound, group.anchor) for choice in group.choices]
            except Exception as error:
                self._give_up(group, error)
        return self._report(fused)

    def splice(self, platform: str) -> Report:
        """Replaces each accepted group with calls, unless one of its kernels fails to build."""
        fused, inputs = [], []
        choices = (choice for group in self._accepted for choice in group.choices)
        futures = iter(build_all(choices, platform, self._options.simulate))
        for group in self._accepted:
            pending = [next(futures) for _ in group.choices]
            try:
                builds = [future.result() for future in pending]
            except Exception as error:
                self._give_up(group, error)
                continue
            for choice, built in zip(group.choices, builds, strict=True):
                self._splice(group.graph, choice.fusion, built.replacement)
                fused.append(Fused(choice, built.bound, group.anchor, built.binary))
                inputs += [(group.graph, node) for node in choice.fusion.inputs]
        for graph, node in dict.fromkeys(inputs):
            self._share_with_xla(graph, node)
        self._keep_dots_apart([x.choice.fusion for x in fused])
        return self._report(fused)

    def finish(self) -> Any:
        """The module with the calls in it, for XLA to compile."""
        module = self.module.finish()
        self._dump_module("2_spliced", module)
        return module

    def _note_error(self) -> None:
        self.has_met_an_error = True

    def _dump_module(self, stage: str, module: Any) -> None:
        if self._dump:
            self._dump.module(stage, module)

    def _splice(self, graph: Graph, fusion: Fusion, replacement: Replacement) -> None:
        arrays = fusion.inputs, fusion.outputs
        self.module.splice(graph, *arrays, replacement, fusion.anchors, fusion.across)

    def _share_with_xla(self, graph: Graph, node: Node) -> None:
        """Has XLA's own dots read a kernel's input, where they would make a second copy of it."""
        if node.op == "reshard":
            self.module.share_reshard(graph, node, self._left_to_xla)
        elif is_worth_sharing(node, self._left_to_xla):
            self.module.share(graph, node)

    def _keep_dots_apart(self, fusions: Sequence[Fusion]) -> None:
        inputs = {x for fusion in fusions for x in fusion.inputs}
        outputs = {y for fusion in fusions for y in fusion.outputs}
        for graph in self.module.graphs:
            dots = (x for x in graph.nodes if x in self._left_to_xla)
            for dot, side in merged_dots.to_keep_apart(dots, inputs, outputs):
                self.module.keep_apart(graph, dot, side)

    def _report(self, fused: Sequence[Fused]) -> Report:
        report = Report(
            self._card,
            tuple(fused),
            tuple(self._skipped),
            self._settings,
            self._readings,
        )
        if self._dump:
            self._dump.kernels(report)
        return report

    def _give_up(self, group: FusionGroup, error: Exception) -> None:
        """Raises under `strict`. Otherwise warns, once for all equal failures on one line."""
        dots = list(dict.fromkeys(dot for fusion in group.fusions for dot in fusion.dots))
        source, cause = group.anchor.locate(), _root_cause(error)
        if self._options.strict:
            raise BuildError(f"the fusion at {source} failed to build: {cause}") from error
        self._note_error()
        reason = f"its kernel failed to build: {cause}"
        if not any((s.source, s.reason) == (source, reason) for s in self._skipped):
            what = "dot" if dots else "norm"
            message = f"xla_ws leaves the {what} at {source} to XLA, because {reason}"
            warnings.warn_explicit(message, XlaWsWarning, source.file, source.line)
        self._skipped += [Skipped.of(dot, Reason("build-failed", reason)) for dot in dots]


def _root_cause(error: BaseException) -> str:
    """The last line of the innermost error.

    Triton wraps an error once for each function that it was raised in. JAX chains stack traces
    to an error as if they were its causes.
    """
    innermost, cause = error, error.__cause__
    while cause is not None:
        if "StackTrace" not in type(cause).__name__:
            innermost = cause
        cause = cause.__cause__
    lines = str(innermost).strip().splitlines()
    return lines[-1] if lines else type(innermost).__name__
