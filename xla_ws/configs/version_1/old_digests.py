"""Finds the fusions that the digests in version 1 attributes stand for.

Such a digest is of an expression's text, which may since have changed, and it cannot be read. But
`annotate` listed a dot's records in the order in which their fusions were proposed. So the records
that no fusion claims go in order to the fusions that have none, if there are equally many.
"""

import collections
import functools
from collections.abc import Sequence

from xla_ws.configs import annotation
from xla_ws.configs.annotation import AttributeOf
from xla_ws.configs.keys.subject import Subject
from xla_ws.errors import Refusal
from xla_ws.fusion.plan import plan
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.annotations import CONFIG
from xla_ws.hlo.graph import Graph, Node
from xla_ws.hlo.module import Module
from xla_ws.launch.kinds import MATCHERS
from xla_ws.options import Options

type _Stored = tuple[str, ...]
"""The digests in one attribute, for one kind of fusion."""


def find(module: Module, options: Options) -> dict[str, str]:
    """Each digest that no fusion has any more, with the one that its fusion has today."""
    uses = collections.defaultdict[_Stored, list[list[Subject]]](list)
    for graph in module.graphs:
        attribute_of = functools.partial(module.attribute, graph, CONFIG)
        if any(_has_old_digests(node, attribute_of) for node in graph.nodes if node.op == "dot"):
            for candidates in _candidates(graph, options):
                if stored := _stored(candidates[0], attribute_of):
                    uses[stored].append(list(map(Subject.of, candidates)))

    renamed: dict[str, str] = {}
    for stored, fusions in uses.items():
        claimed, unknown = set[str](), dict[str, None]()
        for subjects in fusions:
            own = {f(x) for x in subjects for f in (annotation.digest, annotation.old_digest)}
            claimed |= own
            if own.isdisjoint(stored):
                unknown[annotation.old_digest(subjects[0])] = None
        unclaimed = [digest for digest in stored if digest not in claimed]
        if len(unclaimed) == len(unknown):
            renamed.update(zip(unclaimed, unknown, strict=True))
    return renamed


def _has_old_digests(dot: Node, attribute_of: AttributeOf) -> bool:
    attribute = attribute_of(dot)
    written = annotation.parse(attribute, dot.locate()) if attribute is not None else ()
    return any(x.fusion and x.version in (None, 1) for x in written)


def _stored(fusion: Fusion, attribute_of: AttributeOf) -> _Stored:
    written = annotation.parse(attribute_of(fusion.dots[0]), fusion.dots[0].locate())
    own = (x for x in written if x.version in (None, 1) and x.is_for_kind(fusion.spec.kind))
    return tuple(dict.fromkeys(x.fusion for x in own if x.fusion))


def _candidates(graph: Graph, options: Options) -> list[list[Fusion]]:
    """Each fusion that planning proposes, with the smaller ones that a matmul falls back on.

    It refuses them all, so that planning goes on to the next.
    """
    found: list[list[Fusion]] = []
    matmuls: dict[Node, list[Fusion]] = {}

    def refuse(fusions: Sequence[Fusion]) -> None:
        for fusion in fusions:
            if fusion.spec.kind != "matmul":
                found.append([fusion])
            else:
                matmuls.setdefault(fusion.dots[0], []).append(fusion)
        raise Refusal("no-kind", "it is only listed")

    plan(graph, [matcher for matcher in MATCHERS if matcher.takes_dots], options, refuse)
    return [*found, *matmuls.values()]
