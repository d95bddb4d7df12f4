"""A fusion group cut out of its program, to run alone: as XLA has it, and as kernels."""

import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xla_ws import dtypes, options
from xla_ws.fusion.analysis.copies import Copy
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import HostEpilogue
from xla_ws.hlo.decode import UNHANDLED
from xla_ws.hlo.graph import Node
from xla_ws.hlo.standalone import excerpt
from xla_ws.judging import race
from xla_ws.launch import build
from xla_ws.launch.choice import Choice
from xla_ws.launch.cuda.compiler import Binary
from xla_ws.launch.host.code import Function
from xla_ws.selection.groups import FusionGroup
from xla_ws.utils.closure import closure

type Executable = Callable[..., Any]
"""Runs a function several times. The first of its results is that function's."""

_PERIOD = 1_000_003
"""A large array's random elements repeat after so many. It is prime, so no rows are alike."""


class _Prelude(NamedTuple):
    """Computes a fusion's derived inputs from all that is known before it."""

    known: list[Node]
    new: list[Node]
    function: Function


class ExtractedModule:
    """A fusion group as a program of its own, in XLA's version and in ours.

    Both start from the sources of the `copies`, or else from the fusions' inputs.
    """

    def __init__(self, group: FusionGroup) -> None:
        self.fusions = fusions = group.fusions
        outputs = [y for fusion in fusions for y in fusion.outputs]
        inputs = list(dict.fromkeys(x for f in fusions for x in f.inputs if x not in outputs))

        # A derived input is not drawn at random, but computed from the nodes that it maps to.
        derived = _tied(inputs, outputs) if len(fusions) > 1 else {}
        derived |= {
            x.inputs[prologue.input]: [x.inputs[n] for n in prologue.sources]
            for x in fusions
            for prologue in x.spec.prologues
        }
        copies = {x.node: x for fusion in fusions for x in fusion.copies if x.node not in derived}
        self.copies = [x for x in copies.values() if _can_be_timed(x, {*inputs, *outputs})]
        starts = {copy.node: _starts(copy) for copy in self.copies}
        derived |= {x: nodes for x, nodes in starts.items() if x not in nodes}

        # The arguments are the inputs that are drawn, and what XLA's version reads beside them.
        wanted = dict.fromkeys((*inputs, *(x for nodes in derived.values() for x in nodes)))
        drawn = [x for x in wanted if x not in derived and x not in outputs]
        self._results = [y for y in outputs if y.op != "result"]
        unread = (
            x for x in excerpt.between(drawn, self._results) if not excerpt.is_computed(x, drawn)
        )
        self._arguments = [*drawn, *unread]

        self.types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._arguments]
        self.updated = {
            self._results.index(x.outputs[y]): self._arguments.index(x.inputs[n])
            for x in fusions
            for y, n in x.spec.overwritten.items()
        }
        """For each result that is an argument updated in place, that argument's number."""
        self._xla = group.module.excerpt(group.graph, self._arguments, self._results)
        self._preludes = list(self._cut_preludes(group, derived))

    def _cut_preludes(self, group: FusionGroup, derived: Container[Node]) -> Iterator[_Prelude]:
        known = self._arguments
        for fusion in self.fusions:
            new = [x for x in dict.fromkeys(fusion.inputs) if x in derived and x not in known]
            yield _Prelude(known, new, group.module.excerpt(group.graph, known, new))
            known = [*known, *new, *(y for y in fusion.outputs if y in self._results)]

    def arguments(self) -> list[Array]:
        """Random inputs, the same at every call. They mask nothing, so that all work is done."""
        scales = {x: scale for fusion in self.fusions for x, scale in _operands(fusion)}
        for copy in (x for x in self.copies if x.node in scales):
            scales |= {x: scales[copy.node] for x in _starts(copy) if _holds_elements(x, copy)}
        last = self.fusions[0].spec.sizes["n"] - 1
        random = np.random.default_rng(0)
        routing = {x: y for fusion in self.fusions for x, y in _routing(fusion, random)}
        drawn = (
            routing[x] if x in routing else _drawn(x, scales.get(x), last, random)
            for x in self._arguments
        )
        return [jax.device_put(x.astype(t.dtype)) for x, t in zip(drawn, self.types, strict=True)]

    def xla(self, *arguments: Array) -> list[Array]:
        return self._xla(*arguments)

    def exact(self, *arguments: Array) -> list[Array]:
        """XLA's version with its floats widened."""
        wide = self._xla.widened
        return wide(*(x.astype(t.dtype) for x, t in zip(arguments, wide.arguments, strict=True)))

    def ours(self, kernels: Sequence[Function]) -> Function:
        """The counterpart of `xla`, with a function for each fusion."""

        def run(*arguments: Array) -> list[Array]:
            values = self.values(kernels, arguments)
            return [values[y] for y in self._results]

        return run

    def values(self, kernels: Sequence[Function], arguments: Sequence[Array]) -> dict[Node, Array]:
        """All that the fusions read and write."""
        values = dict(zip(self._arguments, arguments, strict=True))
        for fusion, kernel, (known, new, prelude) in zip(
            self.fusions, kernels, self._preludes, strict=True
        ):
            if new:
                values |= zip(new, jax.jit(prelude)(*map(values.get, known)), strict=True)
            values |= zip(fusion.outputs, kernel(*map(values.get, fusion.inputs)), strict=True)
        return values


def function_of(choice: Choice, binary: Binary | None) -> Function:
    """The fusion's function on one device, which has no other to merge its rows with."""
    wrapper = choice.launched.wrapper
    if isinstance(wrapper, HostEpilogue):
        wrapper = dataclasses.replace(wrapper, across=())
    return build.as_function(choice.bound, binary, wrapper)


def executable(
    function: Function,
    types: Sequence[Any],
    repeats: int,
    flags: dict[str, Any] | None = None,
    updated: Mapping[int, int] = {},
) -> Executable:
    with options.own_settings():
        return jax.jit(race.repeated(function, repeats, updated)).lower(*types).compile(flags)


def _tied(inputs: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, list[Node]]:
    """The inputs that follow from other inputs or from an earlier result, with their sources.

    The kernels may rely on such a tie, as a backward pass relies on the forward pass's output.
    """
    sources = {x: _sources(x, {*inputs, *outputs}) for x in inputs}
    return {
        x: nodes
        for x, nodes in sources.items()
        if x not in nodes and (set(nodes) <= set(inputs) or set(nodes) & set(outputs))
    }


def _sources(node: Node, others: set[Node]) -> list[Node]:
    """What it is made from with no dot: some of the `others`, and further values."""

    def is_open(x: Node) -> bool:
        return (x is node or x not in others) and excerpt.is_plain(x) and not x.is_dot

    return _leaves(node, is_open)


def _starts(copy: Copy) -> list[Node]:
    """Its sources, or the nodes on the way from them that an excerpt cannot hold."""
    return _leaves(copy.node, lambda x: x not in copy.sources and excerpt.is_plain(x))


def _leaves(root: Node, is_open: Callable[[Node], bool]) -> list[Node]:
    """The first nodes that are not open, on each way back from `root`."""
    found = closure([root], lambda x: x.operands if is_open(x) else (), limit=2**62)
    return [x for x in found if not is_open(x)]


def _can_be_timed(copy: Copy, others: set[Node]) -> bool:
    """Whether it is an operand that an excerpt can compute. The cost model prices the others."""
    if not copy.operand_bytes or copy.is_shared or copy.replaces_source:
        return False
    starts = _starts(copy)
    is_whole = all(x in copy.sources and x.dtype != UNHANDLED for x in starts)
    return is_whole and others.isdisjoint(set(starts) - {copy.node})


def _holds_elements(source: Node, copy: Copy) -> bool:
    """Whether it is the array that the copy is of, and not a scale or an offset."""
    return source.size == max(x.size for x in _starts(copy))


def _operands(fusion: Fusion) -> Iterator[tuple[Node, float]]:
    """Each dot operand, with the standard deviation that gives the dot's result one of 1."""
    for load in fusion.whole.expression.operands:
        yield fusion.inputs[load.input], (fusion.spec.sizes["k"] or 1) ** -0.25


def _routing(fusion: Fusion, random: np.random.Generator) -> Iterator[tuple[Node, np.ndarray]]:
    """The sizes of a ragged dot's groups and the indices of any gathers, as a fair router gives."""
    for groups in {dot.groups for dot in fusion.spec.dots if dot.groups}:
        sizes, count = fusion.inputs[groups.sizes.input], extent(groups.axes)
        drawn = random.multinomial(extent(groups.ragged), [1 / count] * count)
        yield sizes, np.resize(drawn, sizes.shape)
    for gather in (load.gather for load in fusion.spec.expression.loads if load.gather):
        indices = fusion.inputs[gather.indices.input]
        yield indices, random.integers(gather.rows, size=indices.shape)
    sources = (load.source for load in fusion.spec.expression.operands)
    for pages in (lookup for load in sources for lookup in load.lookups):
        table = fusion.inputs[pages.at.input]
        yield table, np.resize(random.permutation(pages.axis.size), table.shape)


def _drawn(node: Node, scale: float | None, last: int, random: np.random.Generator) -> np.ndarray:
    """Operands have a `scale`. Another integer may be a label, a length or a segment.

    Other floats may meet a root or a log.
    """
    if read := node.attributes.get("elements"):
        return np.frombuffer(read(), node.dtype).reshape(node.shape)
    count = min(node.size, _PERIOD)
    elements: np.ndarray
    if node.dtype == dtypes.BOOL:
        elements = random.random(count) < 0.9
    elif scale and not dtypes.is_float(node.dtype):
        elements = random.integers(max(jnp.iinfo(node.dtype).min, -1), 1, count, endpoint=True)
    elif not dtypes.is_float(node.dtype):
        elements = np.full(count, min(last, jnp.iinfo(node.dtype).max))
    elif scale:
        elements = random.normal(0, scale, count)
    else:
        elements = random.uniform(0.5, 1.5, count)
    return np.resize(elements.astype(node.dtype), node.shape)
