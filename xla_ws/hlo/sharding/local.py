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

from xla_ws.errors import Reason, Refusal
from xla_ws.hlo import build, decode
from xla_ws.hlo.graph import CONVOLUTION, DOTS, TRANSFERS, Node
from xla_ws.hlo.reader import BlockReader
from xla_ws.hlo.sharding import hints, shardy
from xla_ws.hlo.sharding.mesh import Mesh, MeshAxes, Sharding
from xla_ws.hlo.sharding.spmd import Operation

_REMAT_DEPTH = 32
"""How far back a value is rematerialized on a smaller shard."""
_SPARE_AXIS = Reason(
    "xla-moves-shards", "an axis of the mesh is spare, so XLA splits its sum and gathers nothing"
)
_SHARED_MOVE = Reason(
    "xla-moves-shards", "it reshards an operand that XLA also moves for another dot"
)


class LocalReader(BlockReader):
    def __init__(self, block: ir.Block, mesh: Mesh, meshes: shardy.Meshes) -> None:
        self._block, self._mesh, self._meshes = block, mesh, meshes
        self._obstacles: dict[Node, Reason] = {}
        """Why no kernel can work on the shards of a node."""
        self._copies: dict[tuple[Node, Sharding], Node] = {}
        """The node for the same value under another sharding."""
        self._positions: dict[tuple[ir.Type, MeshAxes], Node] = {}
        self._rematerializable: dict[Node, tuple[Operation, Sequence[Node]]] = {}
        """How each node is computed that no kernel could give, and that may so be there twice."""
        self._fusable: set[Node] = set()
        """The dots and reductions, and the nodes that follow from them element for element."""
        self._moved_by_xla: set[Node] = set()
        """The operands of the dots for which XLA chooses what to move."""
        self._needless_gathers: dict[tuple[Node, int], Sequence[Node]] = {}
        """For a dot and a side that XLA would not gather, the operands before any reshard."""
        super().__init__(block, None, mesh)
        self._refuse_needless_gathers()
        self._refuse_shared_moves()
        self._prune()

    def _meaning(self, op: ir.Operation, operands: tuple[Node, ...]) -> decode.Meaning | None:
        is_constraint = op.name in hints.CONSTRAINTS and operands[0].dtype != decode.UNHANDLED
        return ("reshape", {}) if is_constraint else super()._meaning(op, operands)

    def _opaque(self, op: str, operands: tuple[Node, ...], value: ir.Value) -> Node:
        sharding, obstacle = Sharding.replicated(len(decode.array_type(value)[0])), None
        try:
            sharding = self._meshes.sharding(value, self._mesh) or sharding
        except Refusal as refusal:
            obstacle = refusal.reason
        node = self._nodes[value] = self._add(op, operands, value, sharding=sharding)
        if obstacle:
            self._obstacles[node] = obstacle
        return node

    def _known(
        self, op: ir.Operation, name: str, attributes: Mapping[str, Any], operands: tuple[Node, ...]
    ) -> None:
        shapes = [_sharding(x).whole(x.shape) for x in operands]
        devices = math.prod(self._mesh.free.values())
        operation = Operation(name, attributes, shapes, decode.array_type(op.result)[0], devices)
        given = list(map(_sharding, operands))
        try:
            self._check_obstacles(operands)
            wanted = self._meshes.sharding(op.result, self._mesh) or operation.natural(given)
            needed, sharding = operation.placed(given, wanted)
        except Refusal as refusal:
            self._refuse(op, operation, operands, refusal.reason)
            return
        local = self._local(operation, operands, needed, sharding, op.result)
        node = self._new(op, *local, sharding)
        if node is None:
            return
        self._classify(node, operation, operands)
        if name in ("dot", CONVOLUTION):
            for side in operation.needless_gathers(given, sharding):
                self._needless_gathers[node, side] = operands
        self._nodes[op.result] = self._resharded(node, wanted)

    def _check_obstacles(self, operands: Sequence[Node]) -> None:
        for operand in operands:
            if operand in self._obstacles:
                raise Refusal(*self._obstacles[operand])

    def _refuse(
        self, op: ir.Operation, operation: Operation, operands: tuple[Node, ...], reason: Reason
    ) -> None:
        """Leaves `op` opaque. A dot stays in the graph, whole, so that the report can say why."""
        if operation.op in DOTS:
            self._moved_by_xla.update(operands)
            whole = tuple(self._resharded(x, Sharding.replicated(len(x.shape))) for x in operands)
            attributes = {**operation.attributes, "obstacle": reason}
            operands = (self._add(operation.op, whole, op.result, attributes),)
        self._opaque(op.name, operands, op.result)

    def _local(
        self,
        operation: Operation,
        operands: Sequence[Node],
        needed: Sequence[Sharding],
        sharding: Sharding,
        value: ir.Value,
        depth: int = _REMAT_DEPTH,
    ) -> tuple[str, Mapping[str, Any], tuple[Node, ...]]:
        """The `op`, the `attributes` and the operands of the node that gives one shard."""
        name, attributes = operation.op, operation.attributes
        nodes = tuple(self._resharded(x, s, depth) for x, s in zip(operands, needed, strict=True))
        if name == "iota":
            d = attributes["dimension"]
            if axes := sharding.dimensions[d]:
                nodes = (self._positions_along(value, d, axes),)
                name, attributes = "broadcast", {"dimensions": (d,)}
        if name == "broadcast":
            repeats_nothing = nodes[0].size == math.prod(sharding.local(operation.shape))
            dimensions = list(attributes["dimensions"])
            if repeats_nothing and dimensions == sorted(dimensions):
                return "reshape", {}, nodes
        return name, attributes, nodes

    def _positions_along(self, iota: ir.Value, dimension: int, axes: MeshAxes) -> Node:
        """An iota along a sharded dimension does not start at zero, so XLA has to supply it."""
        vector = build.like(iota, [iota.type.shape[dimension]])
        if (vector, axes) not in self._positions:
            with ir.InsertionPoint.at_block_begin(self._block), iota.location:
                value = stablehlo.iota(vector, 0)
            self.pure.insert(0, value.owner.operation)
            node = self._add("stablehlo.iota", (), value, sharding=Sharding((axes,)))
            self._positions[vector, axes] = node
        return self._positions[vector, axes]

    def _resharded(self, node: Node, wanted: Sharding, depth: int = _REMAT_DEPTH) -> Node:
        """The same value under another sharding."""
        if _sharding(node) == wanted:
            return node
        if (node, wanted) not in self._copies:
            self._copies[node, wanted] = self._new_copy(node, wanted, depth)
        return self._copies[node, wanted]

    def _new_copy(self, node: Node, wanted: Sharding, depth: int) -> Node:
        given, value = _sharding(node), self.values[node]
        if given.partial:
            total = self._add("all_reduce", (node,), value, sharding=Sharding(given.dimensions))
            return self._resharded(total, wanted)
        may_rematerialize = depth > 0 and node in self._rematerializable and given.holds(wanted)
        if may_rematerialize and (copy := self._rematerialized(node, wanted, depth - 1)):
            return copy
        return self._add("reshard", (node,), value, sharding=wanted)

    def _rematerialized(self, node: Node, wanted: Sharding, depth: int) -> Node | None:
        """Computes a smaller shard from smaller shards of the operands.

        A kernel then sees a mask or a broadcast, and not a slice of the finished array.
        """
        (operation, operands), value = self._rematerializable[node], self.values[node]
        try:
            placed = operation.placed(list(map(_sharding, operands)), wanted)
        except Refusal:
            return None
        name, attributes, nodes = self._local(operation, operands, *placed, value, depth)
        copy = self._add(name, nodes, value, attributes, wanted)
        self._rematerializable[copy] = self._rematerializable[node]
        return copy

    def _classify(self, node: Node, operation: Operation, operands: Sequence[Node]) -> None:
        repeats = node.op == "broadcast" and node.size > node.operands[0].size
        follows_a_fusable = not repeats and not self._fusable.isdisjoint(operands)
        if follows_a_fusable or node.op in (*DOTS, "reduce"):
            self._fusable.add(node)
        else:
            self._rematerializable[node] = operation, operands

    def _is_identity(self, op: ir.Operation, operand: Node) -> bool:
        """A constraint has to stay, and so does an operation whose operand was resharded."""
        if op.name in hints.CONSTRAINTS or len(op.operands) != 1:
            return False
        return operand is self._nodes[op.operands[0]] and super()._is_identity(op, operand)

    def _refuse_needless_gathers(self) -> None:
        """Leaves a dot to XLA if a kernel would need a gather that XLA does without.

        A kernel may still read a gather that another dot needs anyway, as in FSDP's backward pass.
        """
        needless = {dot for dot, _ in self._needless_gathers}
        for (dot, side), operands in self._needless_gathers.items():
            if needless.issuperset(dot.operands[side].users):
                dot.attributes = {"obstacle": _SPARE_AXIS, **dot.attributes}
                self._moved_by_xla.update(operands)

    def _refuse_shared_moves(self) -> None:
        """Leaves a dot to XLA if it reshards a value that XLA moves for a dot of its own.

        XLA's dots share what they move. A kernel's copy would be a second one, or would abort XLA.
        """
        copies = (copy for (node, _), copy in self._copies.items() if node in self._moved_by_xla)
        for dot in (user for copy in copies for user in copy.users if user.is_dot):
            dot.attributes = {"obstacle": _SHARED_MOVE, **dot.attributes}

    def _prune(self) -> None:
        """Drops what nothing reads, since a transfer would pass for a use."""
        dead = set()
        for node in reversed(self.graph.nodes):
            if not node.users and not node.is_dot and (node.is_known or node.op in TRANSFERS):
                dead.add(node)
                for operand in dict.fromkeys(node.operands):
                    operand.users.remove(node)
        self.graph.nodes[:] = [node for node in self.graph.nodes if node not in dead]


def _sharding(node: Node) -> Sharding:
    assert node.sharding
    return node.sharding
