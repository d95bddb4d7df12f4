"""The nodes that may join a dot in one kernel, and which of their values to store."""

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence

from xla_ws.dtypes import F64, HALVES
from xla_ws.fusion.analysis import quantized, variances
from xla_ws.hlo.graph import JOINS, Node, is_along_short_rows
from xla_ws.pointwise import OPS
from xla_ws.utils.closure import closure

type Region = dict[Node, frozenset[Node]]
"""Each node, in program order, with the region's dots that it depends on."""

MAX_NODES = 1000
_NEARBY = 30
"""The nodes after a sum among which we look for its way back into a tile."""
_LOOK_AHEAD = 60
"""A value from which more nodes than this follow is taken to be used."""
_MAX_PARTS = 4
"""The most parts in a join that a region follows."""

_BLOCKS = 32, 64, 128
"""The lengths of the blocks whose scales an epilogue can find."""

_PASSING = {*OPS, "reshape", "transpose", "broadcast", "reduce"}
_FUSED_BY_XLA = {"reduce", *JOINS} | {
    f"stablehlo.{name}"
    for name in ("reduce", "concatenate", "pad", "reverse", "dynamic_slice", "dynamic_update_slice")
}


def grow(
    dots: Sequence[Node],
    views: Collection[str],
    available: Callable[[Node], bool],
    with_block_scales: bool = False,
) -> Region:
    """All that follows from `dots` by pointwise operations and the given views and joins.

    An operand from outside the region must be `available` before the kernel starts, so that no
    cycle can form. Every part of a concatenation must be in the region.

    `with_block_scales`, it also goes through the greatest magnitude of each short block, and back
    into the tile. It ends at values that a later dot multiplies in 8 bits.
    """
    region: Region = {}
    of_blocks: set[Node] = set()
    seen = set(dots)
    frontier = sorted((dot.position, dot) for dot in dots)
    while frontier and len(region) < MAX_NODES:
        _, node = heapq.heappop(frontier)
        outside = [operand for operand in node.operands if operand not in region]
        if outside and (node.op == "concatenate" or not all(map(available, outside))):
            continue
        upstream = (region[operand] for operand in node.operands if operand in region)
        region[node] = frozenset({node} if node in dots else ()).union(*upstream)
        if _is_of_blocks(node, of_blocks):
            of_blocks.add(node)
        for user in () if quantized.is_multiplied(node) else node.users:
            follows = user.is_pointwise or user.op in views
            growth = _MAX_PARTS if user.op in JOINS else 1
            if with_block_scales and _is_a_block_amax(user):
                follows = True
            elif node in of_blocks and user.op == "broadcast":
                follows, growth = True, _BLOCKS[-1]
            if follows and user not in seen and 0 < user.size <= growth * node.size:
                seen.add(user)
                heapq.heappush(frontier, (user.position, user))
    return region


def _is_a_block_amax(node: Node) -> bool:
    if not is_an_amax(node):
        return False
    shape = node.operands[0].shape
    return node.attributes["dimensions"] == (len(shape) - 1,) and shape[-1] in _BLOCKS


def block_values(region: Region) -> set[Node]:
    """Its values that there is one of for each block, such as a scale."""
    found: set[Node] = set()
    for node in region:
        if _is_of_blocks(node, found):
            found.add(node)
    return found


def _is_of_blocks(node: Node, earlier: set[Node]) -> bool:
    return node.op == "reduce" or (node.op != "broadcast" and not earlier.isdisjoint(node.operands))


def meeting(dot: Node, region: Region) -> list[Node]:
    """The dots that share an expression with `dot`, directly or through each other."""
    met = {dot}
    while True:
        reached = met.union(*(dots for dots in region.values() if dots & met))
        if reached == met:
            return sorted(met, key=lambda node: node.position)
        met = reached


def addends(dot: Node) -> list[Node]:
    """The dots whose results serve only to be added to this one's, itself among them."""

    def is_linear(node: Node) -> bool:
        return node.op in ("add", "convert", "reshape", "transpose")

    def private_terms(node: Node) -> list[Node]:
        return [x for x in node.operands if len(x.users) == 1] if is_linear(node) else []

    total = dot
    while len(total.users) == 1 and is_linear(total.users[0]):
        total = total.users[0]
    terms = closure([total], private_terms)
    return sorted((node for node in terms if node.is_dot), key=lambda node: node.position)


def sums(region: Region) -> list[Node]:
    """The sums of the region's values, if that spares XLA every reduction of them.

    It does not if one comes straight back into a short row, as LayerNorm's mean does, or is in f64:
    ours are in f32. The greatest magnitudes from which a program makes its scales are taken in any
    case.
    """

    users = dict.fromkeys(user for node in region for user in node.users if user.op == "reduce")
    totals = [
        x
        for x in users
        if x.operands[0] in region and x not in region and x.size < x.operands[0].size
    ]
    is_spared = all(
        is_an_amax(x)
        or (
            x.attributes["reducer"] == "add"
            and x.dtype != F64
            and (is_a_statistic(x) or not _comes_back(x))
        )
        for x in totals
    )
    return [*totals, *(y for x in totals for y in variances.beside(x))] if is_spared else []


def is_a_statistic(total: Node) -> bool:
    """Whether it is a sum like those of BatchNorm and GroupNorm, or of their gradients."""
    if total.op != "reduce" or total.attributes["reducer"] != "add":
        return False
    shape, dimensions = total.operands[0].shape, total.attributes["dimensions"]
    return not is_along_short_rows(shape, dimensions) and _comes_back(total)


def has_statistics(node: Node) -> bool:
    """Whether it is in 16 bits, and a norm or its gradient sums its very elements."""

    def forms(x: Node) -> list[Node]:
        return [user for user in x.users if user.op in ("convert", "reshape")]

    sums = (user for x in closure([node], forms, _NEARBY) for user in x.users)
    return node.dtype in HALVES and any(map(is_a_statistic, sums))


def _comes_back(total: Node) -> bool:
    """Whether it is soon applied to an array as large as its own."""
    later = closure([total], lambda n: filter(passes, n.users), _NEARBY)
    return any(node.size >= total.operands[0].size for node in later)


def is_an_amax(node: Node) -> bool:
    """Whether it is `abs(x).max()`, with no gradient that would look for that very element."""
    if node.op != "reduce" or node.attributes["reducer"] != "maximum" or node.dtype == F64:
        return False
    magnitudes = node.operands[0]
    return magnitudes.op == "abs" and all(user.op == "reduce" for user in magnitudes.users)


def must_be_stored(
    node: Node, region: Collection[Node], but_for: Callable[[Node], bool] = lambda _: False
) -> bool:
    """Whether XLA too would write `node` to memory: some user cannot compute it on the fly."""

    def reads_memory(user: Node) -> bool:
        if user.is_view:
            return any(map(reads_memory, user.users))
        return not (user.is_pointwise or user.op in _FUSED_BY_XLA or but_for(user))

    readers = (user for user in node.users if user not in region)
    return any(map(reads_memory, readers)) or quantized.is_multiplied(node)


def outputs(
    region: Region, summed: Collection[Node], converts: Callable[[Node], bool]
) -> list[Node]:
    """The values to store, if the kernel also computes the sums `summed`.

    A value that only feeds XLA's own fusions need not be stored: they can recompute it from an
    earlier one. Under `grad` that leaves the pre-activations in place of every derivative factor.
    A dot that `converts` its operands counts as such a fusion, since XLA computes those copies.
    Of the cuts at equal depth from the dots, this takes the narrowest, and the deepest on a tie.
    """
    stored = {node for node in region if must_be_stored(node, region, but_for=converts)}
    wanted = {node for node in region if set(node.users).difference(region, summed)}
    if of_blocks := block_values(region):
        repeated = {node for node in wanted if node.op == "broadcast"}
        wanted = wanted - repeated | {node.operands[0] for node in repeated}
        # A scale that XLA computed again could differ from the one that the kernel has used.
        later = closure(of_blocks, lambda x: region.keys() & x.users, MAX_NODES)
        stored = stored - repeated | wanted.intersection(later)
    depth: dict[Node, int] = {}
    for node in region:
        depth[node] = 1 + max((depth[o] for o in node.operands if o in region), default=-1)

    def cut(level: int) -> list[Node]:
        """What is stored if XLA recomputes all that it can beyond this depth."""
        needed = set(wanted)
        for node in reversed(region):
            if node in needed and node not in stored and depth[node] > level:
                needed.remove(node)
                needed.update(operand for operand in node.operands if operand in region)
        return [node for node in region if node in needed]

    levels = range(max((depth[node] for node in wanted - stored), default=0), -1, -1)
    narrowest = min(map(cut, levels), key=lambda nodes: sum(node.bytes for node in nodes))
    if any(map(is_a_statistic, summed)):  # GroupNorm reads a reshape of what a residual reads.
        return list(dict.fromkeys(map(_before_reshapes, narrowest)))
    return narrowest


def _before_reshapes(node: Node) -> Node:
    while node.op == "reshape":
        node = node.operands[0]
    return node


def is_used(node: Node, users: Callable[[Node], Iterable[Node]] = lambda n: n.users) -> bool:
    """Whether anything needs it. Inlining a call leaves the unused results in the graph."""
    reached = closure([node], users, _LOOK_AHEAD)
    return len(reached) > _LOOK_AHEAD or not all(n.is_known for n in reached)


def passes(node: Node) -> bool:
    """Whether a value passes through it whole: element for element, repeated or reduced."""
    return node.op in _PASSING


def following(value: Node, limit: int) -> list[Node]:
    """The nodes that read `value`, or what pointwise operations and views make of it."""

    def users(node: Node) -> list[Node]:
        return node.users if node is value or node.is_pointwise or node.is_view else []

    return [node for node in closure([value], users, limit) if node is not value]
