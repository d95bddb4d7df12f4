"""Which nearby nodes a value depends on, with the fusions chosen so far contracted."""

import collections
from collections.abc import Iterable, Sequence

from xla_ws.hlo.graph import Node


class Ancestry:
    """Unlike `Dependence` it answers for any node, by a search that program order keeps short.

    A fusion's output waits for all of its inputs, which may come later in the program. So each node
    has the position of the latest one that it waits for.
    """

    def __init__(self) -> None:
        self._inputs: dict[Node, Sequence[Node]] = {}
        self._outputs = collections.defaultdict[Node, list[Node]](list)
        self._delayed_to: dict[Node, int] = {}

    def contract(self, outputs: Sequence[Node], inputs: Sequence[Node]) -> None:
        self._inputs.update(dict.fromkeys(outputs, inputs))
        for node in inputs:
            self._outputs[node] += outputs
        ready = max(map(self._latest, inputs), default=0)
        pending = list(outputs)
        while pending:
            node = pending.pop()
            if self._latest(node) < ready:
                self._delayed_to[node] = ready
                pending += (*node.users, *self._outputs.get(node, ()))

    def of(self, nodes: Iterable[Node], since: int) -> set[Node]:
        """`nodes` and their ancestors. It may leave out those before the position `since`."""
        found, pending = set(), list(nodes)
        while pending:
            node = pending.pop()
            if node not in found and self._latest(node) >= since:
                found.add(node)
                pending += self._inputs.get(node, node.operands)
        return found

    def _latest(self, node: Node) -> int:
        return self._delayed_to.get(node, node.position)
