"""Reads a block of a partitioned module as the program that each device runs.

Shapes are local. All communication is in opaque nodes: a `reshard`, an `all_reduce`, or an
operation that is left whole. So whatever is true of a graph on one device is true of this one.
Several nodes can stand for one value of the module, each under its own sharding.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.errors import Refusal
from xla_ws.hlo import build, decode
from xla_ws.hlo.graph import TRANSFERS, Node
from xla_ws.hlo.reader import BlockReader
from xla_ws.hlo.sharding import hints, shardy
from xla_ws.hlo.sharding.mesh import Mesh, MeshAxes, Sharding
from xla_ws.hlo.sharding.spmd import Operation

_DEPTH = 32
"""How far back a value is computed again on a smaller shard."""
_SPARE_AXIS = "an axis of the mesh is spare, so XLA splits its sum and gathers nothing"
_SHARED_ROUTE = "it reshards an operand that XLA also moves for another dot"


class LocalReader(BlockReader):
    def __init__(self, block: ir.Block, mesh: Mesh, meshes: shardy.Meshes) -> None:
        self._block, self._mesh, self._meshes = block, mesh, meshes
        self._obstacles: dict[Node, str] = {}
        self._copies: dict[tuple[Node, Sharding], Node] = {}
        self._positions: dict[tuple[ir.Type, MeshAxes], Node] = {}
        self._recipes: dict[Node, tuple[Operation, Sequence[Node]]] = {}
        """Of the nodes that no kernel could give, and that may therefore be there twice."""
        self._fusable: set[Node] = set()
        self._routed: set[Node] = set()
        """The operands of the dots for which XLA chooses what to move."""
        self._needless: dict[tuple[Node, int], Sequence[Node]] = {}
        """By a dot and a side that XLA would not gather for it: its operands as they come."""
        super().__init__(block, None, mesh)
        self._add_no_gather()
        self._leave_routes_alone()
        self._prune()

    def _meaning(self, op: ir.Operation, operands: tuple[Node, ...]) -> decode.Meaning | None:
        is_constraint = op.name in hints.CONSTRAINTS and operands[0].dtype != decode.UNHANDLED
        return ("reshape", {}) if is_constraint else super()._meaning(op, operands)

    def _opaque(self, op: str, operands: tuple[Node, ...], value: ir.Value) -> Node:
        sharding, obstacle = Sharding.replicated(len(decode.array_type(value)[0])), None
        try:
            sharding = self._meshes.sharding(value, self._mesh) or sharding
        except Refusal as refusal:
            obstacle = str(refusal)
        node = self._nodes[value] = self._add(op, operands, value, sharding=sharding)
        if obstacle:
            self._obstacles[node] = obstacle
        return node

    def _known(
        self, op: ir.Operation, name: str, given: Mapping[str, Any], operands: tuple[Node, ...]
    ) -> None:
        shapes = [_sharding(x).whole(x.shape) for x in operands]
        devices = math.prod(self._mesh.free.values())
        operation = Operation(name, given, shapes, decode.array_type(op.result)[0], devices)
        shardings = list(map(_sharding, operands))
        try:
            if obstacle := next(filter(None, map(self._obstacles.get, operands)), None):
                raise Refusal(obstacle)
            wanted = self._meshes.sharding(op.result, self._mesh) or operation.natural(shardings)
            needed, sharding = operation.placed(shardings, wanted)
        except Refusal as refusal:
            self._refuse(op, operation, operands, str(refusal))
            return
        meaning = self._local(operation, operands, needed, sharding, op.result)
        if node := self._new(op, *meaning, sharding):
            self._note(node, operation, operands)
            if name == "dot":
                self._needless |= {
                    (node, n): operands for n in operation.needless_gathers(shardings, sharding)
                }
            self._nodes[op.result] = self._under(node, wanted)

    def _refuse(
        self, op: ir.Operation, operation: Operation, operands: tuple[Node, ...], reason: str
    ) -> None:
        """A dot stays in the graph, whole, so that the report can give the reason."""
        if operation.op == "dot":
            self._routed.update(operands)
            operands = tuple(self._under(x, Sharding.replicated(len(x.shape))) for x in operands)
            given = {**operation.attributes, "obstacle": reason}
            operands = (self._add("dot", operands, op.result, given),)
        self._opaque(op.name, operands, op.result)

    def _local(
        self,
        operation: Operation,
        operands: Sequence[Node],
        needed: Sequence[Sharding],
        sharding: Sharding,
        value: ir.Value,
        depth: int = _DEPTH,
    ) -> tuple[str, Mapping[str, Any], tuple[Node, ...]]:
        """The `op`, the `attributes` and the operands of the node that gives one shard."""
        name, given = operation.op, operation.attributes
        nodes = tuple(self._under(x, s, depth) for x, s in zip(operands, needed, strict=True))
        if name == "iota" and (axes := sharding.dimensions[d := given["dimension"]]):
            nodes = (self._counted(value, d, axes),)
            name, given = "broadcast", {"dimensions": (d,)}
        if name == "broadcast" and nodes[0].size == math.prod(sharding.local(operation.shape)):
            is_sorted = list(given["dimensions"]) == sorted(given["dimensions"])
            return ("reshape", {}, nodes) if is_sorted else (name, given, nodes)
        return name, given, nodes

    def _counted(self, iota: ir.Value, dimension: int, axes: MeshAxes) -> Node:
        """Along a sharded dimension a device's positions do not start at zero. XLA gives them."""
        kind = build.like(iota, [iota.type.shape[dimension]])
        if (kind, axes) not in self._positions:
            with ir.InsertionPoint.at_block_begin(self._block), iota.location:
                value = stablehlo.iota(kind, 0)
            self.pure.insert(0, value.owner.operation)
            node = self._add("stablehlo.iota", (), value, sharding=Sharding((axes,)))
            self._positions[kind, axes] = node
        return self._positions[kind, axes]

    def _under(self, node: Node, wanted: Sharding, depth: int = _DEPTH) -> Node:
        """The same value under another sharding."""
        if (given := _sharding(node)) == wanted:
            return node
        if (node, wanted) not in self._copies:
            value, copy = self.values[node], None
            if given.partial:
                total = self._add("all_reduce", (node,), value, sharding=Sharding(given.dimensions))
                copy = self._under(total, wanted)
            elif depth and node in self._recipes and given.holds(wanted):
                copy = self._recomputed(node, wanted, depth - 1)
            self._copies[node, wanted] = copy or self._add(
                "reshard", (node,), value, sharding=wanted
            )
        return self._copies[node, wanted]

    def _recomputed(self, node: Node, wanted: Sharding, depth: int) -> Node | None:
        """So that a kernel sees a mask or a broadcast, and not a slice of the finished array."""
        (operation, operands), value = self._recipes[node], self.values[node]
        try:
            placed = operation.placed(list(map(_sharding, operands)), wanted)
        except Refusal:
            return None
        name, given, nodes = self._local(operation, operands, *placed, value, depth)
        copy = self._add(name, nodes, value, given, wanted)
        self._recipes[copy] = self._recipes[node]
        return copy

    def _note(self, node: Node, operation: Operation, operands: Sequence[Node]) -> None:
        spreads = node.op == "broadcast" and node.size > node.operands[0].size
        follows = not spreads and not self._fusable.isdisjoint(operands)
        if follows or node.op in ("dot", "reduce"):
            self._fusable.add(node)
        else:
            self._recipes[node] = operation, operands

    def _is_identity(self, op: ir.Operation, operand: Node) -> bool:
        stays = op.name not in hints.CONSTRAINTS and len(op.operands) == 1
        return (
            stays and operand is self._nodes[op.operands[0]] and super()._is_identity(op, operand)
        )

    def _add_no_gather(self) -> None:
        """A kernel may read one that another dot needs anyway, as FSDP's backward pass does."""
        needless = {dot for dot, _ in self._needless}
        for (dot, side), operands in self._needless.items():
            if needless.issuperset(dot.operands[side].users):
                dot.attributes = {"obstacle": _SPARE_AXIS, **dot.attributes}
                self._routed.update(operands)

    def _leave_routes_alone(self) -> None:
        """XLA's dots share what they move. A kernel's copy would be a second, or abort XLA."""
        copies = (copy for (node, _), copy in self._copies.items() if node in self._routed)
        for dot in (user for copy in copies for user in copy.users if user.op == "dot"):
            dot.attributes = {"obstacle": _SHARED_ROUTE, **dot.attributes}

    def _prune(self) -> None:
        """Drops what nothing reads, since a transfer would pass for a use."""
        dead = set()
        for node in reversed(self.graph.nodes):
            if not node.users and node.op != "dot" and (node.is_known or node.op in TRANSFERS):
                dead.add(node)
                for operand in dict.fromkeys(node.operands):
                    operand.users.remove(node)
        self.graph.nodes[:] = [node for node in self.graph.nodes if node not in dead]


def _sharding(node: Node) -> Sharding:
    assert node.sharding
    return node.sharding
