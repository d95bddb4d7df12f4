"""The inputs that XLA would compute inside its own kernels, and has to write for one of ours.

XLA's loop fusions take in nearly every producer. Its GEMM fusions take in conversions, scales,
views and joins, but no gather, no update, and no arithmetic on several computed arrays.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.fusion.analysis import dot_nodes, region
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Load
from xla_ws.hlo.graph import DOTS, JOINS, VIEWS, Node
from xla_ws.pointwise import OPS
from xla_ws.utils.closure import closure

_MAX_NODES = 64
"""How far a search through the graph goes."""
_LARGE = 4
"""An array counts as large beside one that has at most this many times its elements."""

_VIEWS = {*VIEWS, "broadcast_in_dim", "dynamic_slice"}
_INDEXED = {"gather", "dynamic_update_slice", "dynamic_slice"}
"""Their first operand is the array, and the others are small."""
_IN_GEMMS = {*OPS, *_VIEWS, *JOINS, "constant", "iota"}
"""The producers that XLA takes into a GEMM fusion."""
_IN_LOOPS = {*_IN_GEMMS, *_INDEXED, "reverse"}
"""The producers that XLA takes into a loop fusion."""
_CONSUMERS = {*_IN_LOOPS, "reduce", "func.call"}
"""A call is a fusion of ours, in whose place XLA would have had a kernel of its own."""


@dataclass(frozen=True)
class Copy:
    """In `x @ w.astype(bf16)` with `w` in int8, the bf16 array is a copy with the source `w`."""

    node: Node
    sources: tuple[Node, ...]
    """The arrays in memory that it is computed from."""
    source_bytes: int
    """What is read of those."""
    read_bytes: int
    """What the fusion reads of the copy."""
    operand_bytes: int
    """The size of the dots' operands that are views of it. It is zero if no dot reads it."""
    replaces_source: bool = False
    """XLA would write a narrower source, and the same kernel can write the copy in its place."""
    is_shared: bool = False
    """It is already written for another fusion."""

    @property
    def traffic(self) -> int:
        """The bytes that XLA moves to make it."""
        if self.replaces_source:
            return self.node.bytes - self.source_bytes
        return self.node.bytes + self.source_bytes

    @property
    def is_of_fp8(self) -> bool:
        """Whether a source is in fp8, or in another of the types that no kernel handles."""
        return any(_is_opaque(x) and _is_large(x, self.node) for x in self.sources)

    def __str__(self) -> str:
        """Config files store this, so it is the same in every program that makes such a copy."""
        name, percent = dtypes.short_name(self.node.dtype), self.source_bytes / self.node.bytes
        return f"{name}[{','.join(map(str, self.node.shape))}] from {percent:.0%} of its bytes"


def find_copies(
    inputs: Sequence[Node], fused: Sequence[Node], whole: Expression, kernel: Expression
) -> tuple[Copy, ...]:
    """The copies for a fusion of the dots `fused`.

    The dots' operands are those of the `whole` fusion, and other loads count only in its `kernel`.
    """
    # A converted operand is copied whatever it comes from, and `launch/scaled/cost` prices that.
    operands = [load for load in whole.operands if not load.is_converted]
    every_load = {*operands, *kernel.of_type(Load).values()}
    found = []
    for number, node in enumerate(inputs):
        loads = {load for load in every_load if load.input == number}
        if not loads:
            continue
        read = min(sum(load.bytes for load in loads), node.bytes)
        if loads.isdisjoint(operands):
            found.append(_of_other_input(node, read))
        else:
            found.append(_of_operand(node, read, fused))
    return tuple(copy for copy in found if copy)


def _of_operand(node: Node, read: int, fused: Sequence[Node]) -> Copy | None:
    """An operand of a dot, which XLA may compute in the prologue of its GEMM."""
    uses = [(dot, x) for dot in fused for x in dot.factors if node in dot_nodes.lineage(x)]
    is_in_a_loop = bool(uses) and all(_has_a_vector(dot) for dot, _ in uses)

    @functools.cache
    def is_absorbed(x: Node) -> bool:
        if not _is_computed_on_the_fly(x, by_dots=True) or _quantizes(x):
            return False
        return is_in_a_loop or _fits_a_gemm(x) or not _is_large(x, node)

    if not is_absorbed(node) or _is_in_place(node, is_absorbed):
        return None
    sources = _sources(node, is_absorbed)
    source_bytes = sum(sources.values())
    replaces_source = any(_is_written_beside(x, node) for x in sources)
    has_other_readers = _is_shared(node) or not set(dot_nodes.readers(node)).issubset(fused)
    # XLA writes it once for several dots, unless each would read less from the sources.
    if source_bytes >= node.bytes and (replaces_source or has_other_readers):
        return None
    operand_bytes = sum(x.bytes for _, x in uses) or read
    return Copy(
        node, tuple(sources), source_bytes, read, operand_bytes, replaces_source, _is_shared(node)
    )


def _of_other_input(node: Node, read: int) -> Copy | None:
    """An input of an epilogue or of a mask, which XLA would compute in a loop fusion."""

    @functools.cache
    def is_absorbed(x: Node) -> bool:
        is_private = x is node or len(x.users) == 1 or _is_broadcast(x)
        return is_private and _is_computed_on_the_fly(x, by_dots=False)

    if not is_absorbed(node) or _is_in_place(node, is_absorbed):
        return None
    is_summed = any(map(region.is_a_statistic, region.following(node, _MAX_NODES)))
    if is_summed and node.dtype in dtypes.HALVES and len(node.users) > 1:
        return None  # XLA writes it in the pass that it takes for those sums.
    sources = _sources(node, is_absorbed)
    # Both versions read the sources, and XLA may never write wider ones.
    source_bytes = min(sum(sources.values()), node.bytes)
    return Copy(node, tuple(sources), source_bytes, read, 0, is_shared=_is_shared(node))


def _sources(root: Node, is_absorbed: Callable[[Node], bool]) -> dict[Node, int]:
    """Where the computation of `root` starts, with the bytes that it reads there."""

    def operands(node: Node) -> Sequence[Node]:
        if not is_absorbed(node):
            return ()
        return node.operands[:1] if _name(node) in _INDEXED else node.operands

    reached = closure([root], operands, _MAX_NODES)
    elements = {root: root.size}
    sources = {}
    for node in sorted(reached, key=lambda x: -x.position):
        count = min(elements.get(node, root.size), node.size)
        if is_absorbed(node) and all(x in reached for x in operands(node)):
            for operand in operands(node):
                elements[operand] = elements.get(operand, 0) + count
        else:
            sources[node] = count * _itemsize(node)
    return sources


def _is_computed_on_the_fly(node: Node, by_dots: bool) -> bool:
    """Whether XLA can fuse it into all its users. `by_dots` says whether a dot can be one."""
    if _name(node) not in _IN_LOOPS or node.op == "stablehlo.constant" or _updates_in_place(node):
        return False
    names = map(_short_name, {user.op for user in _users(node)})
    return all(name in _CONSUMERS or (by_dots and name in DOTS) for name in names)


def _fits_a_gemm(node: Node) -> bool:
    if _name(node) not in OPS:
        return _name(node) in _IN_GEMMS
    arrays = {x for x in node.operands if not _is_broadcast(x)}
    return len(arrays) <= 1 or all(_viewed(x).op == "input" for x in arrays)


def _is_in_place(node: Node, is_absorbed: Callable[[Node], bool]) -> bool:
    """Whether it is one run of an array in memory. XLA hands a call such a slice with no copy."""
    while is_absorbed(node):
        if not _is_contiguous_view(node):
            return False
        node = node.operands[0]
    return True


def _is_contiguous_view(node: Node) -> bool:
    if node.op == "transpose":
        order = [d for d in node.attributes["permutation"] if node.operands[0].shape[d] > 1]
        return order == sorted(order)
    if _name(node) in ("slice", "dynamic_slice"):
        first = next((d for d, size in enumerate(node.shape) if size > 1), len(node.shape))
        is_dense = set(node.attributes.get("strides", ())) <= {1}
        return is_dense and node.shape[first + 1 :] == node.operands[0].shape[first + 1 :]
    return node.op == "reshape"


def _updates_in_place(node: Node) -> bool:
    """Whether it updates a whole array in memory, as a cache's new entry does."""
    if _name(node) != "dynamic_update_slice":
        return False
    *_, whole = _behind(node.operands[0], ("reshape", "dynamic_update_slice"))
    return _name(whole) not in _IN_LOOPS


def _is_written_beside(source: Node, copy: Node) -> bool:
    """Whether XLA runs a kernel for `source` that can write `copy` too, as a norm's does."""
    if _name(source) == "reduce":
        return _is_large(source.operands[0], copy)
    is_computed = source.is_dot or _is_computed_on_the_fly(source, by_dots=True)
    return is_computed and _is_large(source, copy)


def _has_a_vector(dot: Node) -> bool:
    """XLA may run such a dot as a product and a sum, in a loop fusion."""
    sizes = dot_nodes.sizes(dot)
    return min(sizes.m, sizes.n) == 1


def _quantizes(node: Node) -> bool:
    return _name(node) == "convert" and _itemsize(node) == 1 < _itemsize(node.operands[0])


def _is_shared(node: Node) -> bool:
    """Whether an earlier fusion reads it. The planner has made that fusion a call."""
    return any(user.op == "func.call" for user in node.users)


def _is_broadcast(node: Node) -> bool:
    origin = _viewed(node)
    return origin.size < node.size or origin.op in ("constant", "iota")


def _viewed(node: Node) -> Node:
    *_, origin = _behind(node, {*_VIEWS, "convert"})
    return origin


def _behind(node: Node, names: Collection[str]) -> Iterator[Node]:
    """`node`, and then each first operand for as long as the operation is among `names`."""
    yield node
    while _name(node) in names:
        node = node.operands[0]
        yield node


def _users(node: Node) -> list[Node]:
    """The nearest users of `node` and of its views. A constant has some in every layer."""
    reached = closure(
        [node], lambda x: x.users[:_MAX_NODES] if x is node or x.is_view else (), _MAX_NODES
    )
    return list(reached)[1:]


def _is_large(node: Node, beside: Node) -> bool:
    return node.size * _LARGE >= beside.size


def _is_opaque(node: Node) -> bool:
    return node.dtype.kind == "O" or node.dtype in dtypes.STORAGE_ONLY


def _itemsize(node: Node) -> int:
    """A type that no kernel handles is taken for one of eight bits."""
    return 1 if _is_opaque(node) else node.dtype.itemsize


def _name(node: Node) -> str:
    return _short_name(node.op)


@functools.cache
def _short_name(op: str) -> str:
    """An operation on a type that no kernel handles has its full name in the graph."""
    return "convert" if op in ("widen", "to_fp8") else op.removeprefix("stablehlo.")
