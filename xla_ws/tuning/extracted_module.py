"""An offer cut out of its program, so that it can run alone: as XLA has it, and as kernels."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xla_ws import dtypes, options
from xla_ws.fusion.analysis.copies import Copy
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import HostEpilogue
from xla_ws.hlo.graph import Node
from xla_ws.hlo.standalone import excerpt
from xla_ws.judging import race
from xla_ws.launch import build
from xla_ws.launch.choice import Choice
from xla_ws.launch.cuda.compiler import Binary
from xla_ws.launch.host.wrappers import Function
from xla_ws.selection.groups import FusionGroup
from xla_ws.utils.closure import closure

type Executable = Callable[..., Any]
"""Runs a function several times. The first of its results is that function's."""

_PERIOD = 1_000_003
"""Of a large array's random elements. It is prime, so no two rows are alike."""
_FP8 = np.dtype(jnp.float8_e4m3fn)
"""It stands in for each narrow type that the graph does not name."""


class ExtractedModule:
    """Both versions start from the sources of the `copies`, and else from the fusions' inputs."""

    def __init__(self, offer: FusionGroup) -> None:
        self.fusions = fusions = offer.fusions
        outputs = [y for fusion in fusions for y in fusion.outputs]
        inputs = list(dict.fromkeys(x for f in fusions for x in f.inputs if x not in outputs))
        # The kernels may rely on what ties an input to another one, or to an earlier result.
        sources = {x: _sources(x, {*inputs, *outputs}) for x in inputs if len(fusions) > 1}
        derived = {
            x: parts
            for x, parts in sources.items()
            if x not in parts and (set(parts) <= set(inputs) or set(parts) & set(outputs))
        }
        copies = {x.node: x for fusion in fusions for x in fusion.copies if x.node not in derived}
        self.copies = [x for x in copies.values() if _can_be_timed(x, {*inputs, *outputs})]
        starts = {copy.node: _starts(copy) for copy in self.copies}
        self._in_fp8 = {x for parts in starts.values() for x in parts if _widens_fp8(x)}
        derived |= {x: parts for x, parts in starts.items() if x not in parts}
        wanted = dict.fromkeys((*inputs, *(x for parts in derived.values() for x in parts)))
        given = [x for x in wanted if x not in derived and x not in outputs]
        self._results = [y for y in outputs if y.op != "result"]
        unread = (x for x in excerpt.between(given, self._results) if not excerpt.is_plain(x))
        self._arguments = [*given, *unread]
        self.types = [
            jax.ShapeDtypeStruct(x.shape, _FP8 if x in self._in_fp8 else x.dtype)
            for x in self._arguments
        ]
        self._xla = offer.module.excerpt(offer.graph, self._arguments, self._results)
        self._preludes: list[tuple[list[Node], list[Node], Function]] = []
        known = self._arguments
        for fusion in fusions:
            new = [x for x in dict.fromkeys(fusion.inputs) if x in derived and x not in known]
            self._preludes.append((known, new, offer.module.excerpt(offer.graph, known, new)))
            known = [*known, *new, *(y for y in fusion.outputs if y in self._results)]

    def arguments(self) -> list[Array]:
        """The same at every call. They mask nothing out, so that all the work is done."""
        scales = {x: scale for fusion in self.fusions for x, scale in _operands(fusion)}
        for copy in (x for x in self.copies if x.node in scales):
            scales |= {x: scales[copy.node] for x in _starts(copy) if _holds_elements(x, copy)}
        last = self.fusions[0].spec.sizes["n"] - 1
        random = np.random.default_rng(0)
        drawn = (_drawn(x, scales.get(x), last, random) for x in self._arguments)
        return [jax.device_put(x.astype(t.dtype)) for x, t in zip(drawn, self.types, strict=True)]

    def xla(self, *arguments: Array) -> list[Array]:
        return self._xla(*self._as_nodes(arguments))

    def exact(self, *arguments: Array) -> list[Array]:
        """XLA's version with its floats widened."""
        wide = self._xla.widened
        return wide(*(x.astype(t.dtype) for x, t in zip(arguments, wide.arguments, strict=True)))

    def ours(self, kernels: Sequence[Function]) -> Function:
        """The counterpart of `xla`, with a function for each fusion."""
        return lambda *xs: list(map(self.values(kernels, xs).__getitem__, self._results))

    def values(self, kernels: Sequence[Function], arguments: Sequence[Array]) -> dict[Node, Array]:
        """All that the fusions read and write."""
        values = dict(zip(self._arguments, self._as_nodes(arguments), strict=True))
        for fusion, kernel, (known, new, prelude) in zip(
            self.fusions, kernels, self._preludes, strict=True
        ):
            if new:
                values |= zip(new, jax.jit(prelude)(*map(values.get, known)), strict=True)
            values |= zip(fusion.outputs, kernel(*map(values.get, fusion.inputs)), strict=True)
        return values

    def _as_nodes(self, arguments: Sequence[Array]) -> list[Array]:
        """An excerpt cannot hold fp8, so that is widened before it."""
        return [x.astype(node.dtype) for x, node in zip(arguments, self._arguments, strict=True)]


def function_of(choice: Choice, binary: Binary | None) -> Function:
    """On one device, which has no other to merge its rows with."""
    wrapper = choice.launched.wrapper
    alone = (
        dataclasses.replace(wrapper, across=()) if isinstance(wrapper, HostEpilogue) else wrapper
    )
    return build.as_function(choice.bound, binary, alone)


def executable(
    function: Function, types: Sequence[Any], repeats: int, flags: dict[str, Any] | None = None
) -> Executable:
    with options.own_settings():
        return jax.jit(race.repeated(function, repeats)).lower(*types).compile(flags)


def _sources(node: Node, others: set[Node]) -> list[Node]:
    """What it is made from with no dot: some of the `others`, and further values."""

    def is_open(x: Node) -> bool:
        return (x is node or x not in others) and excerpt.is_plain(x) and x.op != "dot"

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
    is_whole = all(_widens_fp8(x) or x in copy.sources for x in starts)
    return is_whole and others.isdisjoint(set(starts) - {copy.node})


def _widens_fp8(node: Node) -> bool:
    if node.op != "stablehlo.convert":
        return False
    return node.operands[0].dtype.kind == "O" and dtypes.is_float(node.dtype)


def _holds_elements(source: Node, copy: Copy) -> bool:
    """Whether it is the array that the copy is of, and not a scale or an offset."""
    return source.size == max(x.size for x in _starts(copy))


def _operands(fusion: Fusion) -> Iterator[tuple[Node, float]]:
    """With the deviation at which a product's is one."""
    for load in fusion.whole.expression.operands:
        yield fusion.inputs[load.input], (fusion.spec.sizes["k"] or 1) ** -0.25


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
        elements = random.integers(max(np.iinfo(node.dtype).min, -1), 1, count, endpoint=True)
    elif not dtypes.is_float(node.dtype):
        elements = np.full(count, min(last, np.iinfo(node.dtype).max))
    elif scale:
        elements = random.normal(0, scale, count)
    else:
        elements = random.uniform(0.5, 1.5, count)
    return np.resize(elements.astype(node.dtype), node.shape)
