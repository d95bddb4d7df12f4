"""A planned module as plain dataflow, with each fusion in the place of what it computes."""

import collections
import graphlib
import heapq
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jax.extend.mlir import ir

from xla_ws.hlo import walk
from xla_ws.hlo.graph import Node
from xla_ws.hlo.locations import Source, user_source
from xla_ws.hlo.regions import pairs
from xla_ws.hlo.regions.pairings import PAIRINGS
from xla_ws.utils.closure import closure


@dataclass(frozen=True)
class Site:
    """Where a fusion stands, and what it reads and gives. A lone dot has its own operands."""

    dot: Node
    inputs: Sequence[Node] = ()
    outputs: Sequence[Node] = ()


@dataclass(eq=False)
class Step:
    """A vertex of the outline."""

    reads: list["Step"] = field(default_factory=list, init=False, repr=False)


@dataclass(eq=False)
class Operation(Step):
    """An operation of XLA's that is no dot, and holds none."""

    name: str


@dataclass(eq=False)
class Decision(Step):
    """A fusion, or a dot that is left to XLA."""

    site: int


@dataclass(eq=False)
class Region(Step):
    """A function, a loop, a branch or a `shard_map`."""

    name: str
    source: Source
    blocks: list[list[Step]]
    """The blocks that hold a dot. In each, a step comes after all that it reads."""
    is_joined: bool
    """Whether it is one of a `pairs.Pair`, whose forward region holds the steps of both."""


class Boundary(Step):
    """Where the forward part of a joined region ends."""


class Reader:
    def __init__(self, values: Mapping[Node, ir.Value], sites: Sequence[Site]) -> None:
        self._values = values
        self._sites: dict[ir.Operation, dict[int, Site]] = collections.defaultdict(dict)
        for number, site in enumerate(sites):
            self._sites[values[site.dot].owner.operation][number] = site
        self._holders: set[ir.Operation] = set()
        """The dots of the sites, and the operations whose regions hold those."""
        for op in self._sites:
            while op is not None and op not in self._holders:
                self._holders.add(op)
                op = op.parent

    def step(self, op: ir.Operation) -> Step:
        name, is_function = _name(op), op.name == "func.func"
        if name == "xla_ws.boundary":
            return Boundary()
        is_joined = op.name in PAIRINGS and pairs.is_joined(op)
        if is_function or is_joined or (len(op.regions) and op in self._holders):
            blocks = [self._block(x) for x in walk.blocks(op) if is_function or self._has_a_dot(x)]
            return Region(name, user_source(op.location), blocks, is_joined)
        return Operation(name)

    def _has_a_dot(self, block: ir.Block) -> bool:
        return not self._holders.isdisjoint(walk.operations(block))

    def _block(self, block: ir.Block) -> list[Step]:
        inputs: dict[Step, Sequence[Hashable]] = {}
        producers: dict[Hashable, Step] = {}
        roots: list[Step] = []
        for op in walk.operations(block):
            step = self.step(op)
            for number, site in self._sites.get(op, {}).items():
                decision = Decision(number)
                roots.append(decision)
                if site.outputs:
                    inputs[decision] = self._keys(site.inputs)
                    producers |= dict.fromkeys(self._keys(site.outputs), decision)
                else:
                    step = decision
            inputs[step] = walk.inputs(op)
            for result in op.results:
                producers.setdefault(result, step)
            if not isinstance(step, Operation) or not len(op.results) or walk.has_effect(op):
                roots.append(step)
        for step, keys in inputs.items():
            step.reads = list(dict.fromkeys(producers[x] for x in keys if x in producers))
        live = closure(roots, lambda step: step.reads, len(inputs))
        return _in_order([step for step in inputs if step in live])

    def _keys(self, nodes: Iterable[Node]) -> list[Hashable]:
        """The values of the nodes. What one fusion leaves for another has none, and is its node."""
        return [self._values.get(node, node) for node in nodes]


def _name(op: ir.Operation) -> str:
    key = {"func.func": "sym_name", "stablehlo.custom_call": "call_target_name"}.get(op.name)
    if key:
        return op.attributes[key].value_bytes.decode(errors="backslashreplace")
    return op.name.partition(".")[2]


def _in_order(steps: list[Step]) -> list[Step]:
    """Keeps the given order, except that a step waits for what it reads."""
    position = {step: i for i, step in enumerate(steps)}
    sorter = graphlib.TopologicalSorter(
        {position[x]: [position[y] for y in x.reads] for x in steps}
    )
    sorter.prepare()
    ready: list[int] = []
    result = []
    while sorter.is_active():
        for i in sorter.get_ready():
            heapq.heappush(ready, i)
        first = heapq.heappop(ready)
        sorter.done(first)
        result.append(steps[first])
    return result
