"""Reads one block into a Graph, merging equal operations and dropping identities on the way."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

from jax.extend.mlir import ir

from xla_ws.dtypes import STORAGE_ONLY, DType
from xla_ws.errors import Reason
from xla_ws.hlo import annotations, decode, frontend, walk
from xla_ws.hlo.graph import Graph, Node
from xla_ws.hlo.idioms import argmax, indexed
from xla_ws.hlo.locations import UserSources
from xla_ws.hlo.sharding.mesh import Mesh, Sharding


class BlockReader:
    """Reading edits the block too: an operation that is merged into another is erased."""

    def __init__(
        self, block: ir.Block, off_limits: Reason | None, mesh: Mesh | None = None
    ) -> None:
        self.graph = Graph([], off_limits, mesh)
        self.values: dict[Node, ir.Value] = {}
        """The value in the module that each node stands for."""
        self.pure: list[ir.Operation] = []
        """The operations that may be erased once nothing uses them."""
        self.has_metadata = False
        """Whether any operation has frontend attributes."""
        self._nodes: dict[ir.Value, Node] = {}
        self._seen: dict[Hashable, Node] = {}
        self._decoded_type = functools.cache(decode.shape_and_dtype)
        self._sources = UserSources()
        for op in walk.operations(block):
            self._read(op)

    def _read(self, op: ir.Operation) -> None:
        operands = tuple(map(self._node, walk.inputs(op)))
        self.has_metadata |= frontend.ATTRIBUTES in op.attributes
        if len(op.results) != 1:
            self._read_several(op, operands)
        elif meaning := self._meaning(op, operands):
            self._known(op, *meaning, operands)
        else:
            node = self._opaque(op.name, operands, op.result)
            node.has_effect = walk.has_effect(op)
            if not node.sharding or not node.sharding.axes:
                node.attributes = decode.opaque_attributes(op, node.dtype)
            if _are_local(operands):
                node.attributes = {**node.attributes, **indexed.attributes(op)}

    def _read_several(self, op: ir.Operation, operands: tuple[Node, ...]) -> None:
        """Reads an operation with several results, or with none."""
        if _are_local(operands) and (dimension := argmax.dimension(op)) is not None:
            node = self._opaque("argmax", operands, op.results[1])
            node.attributes = {"dimensions": (dimension,)}
            return
        whole = self._append(op.name, operands, (), decode.UNHANDLED, {}, op.location)
        whole.has_effect = walk.has_effect(op)
        for result in op.results:
            self._opaque("result", (whole,), result)

    def _meaning(self, op: ir.Operation, operands: tuple[Node, ...]) -> decode.Meaning | None:
        return decode.meaning(op, [x.dtype for x in operands] + [self._array_type(op.result)[1]])

    def _array_type(self, value: ir.Value) -> tuple[tuple[int, ...], DType]:
        return self._decoded_type(value.type)

    def _opaque(self, op: str, operands: tuple[Node, ...], value: ir.Value) -> Node:
        node = self._nodes[value] = self._add(op, operands, value)
        return node

    def _known(
        self, op: ir.Operation, name: str, attributes: Mapping[str, Any], operands: tuple[Node, ...]
    ) -> None:
        if node := self._new(op, name, attributes, operands):
            self._nodes[op.result] = node

    def _new(
        self,
        op: ir.Operation,
        name: str,
        attributes: Mapping[str, Any],
        operands: tuple[Node, ...],
        sharding: Sharding | None = None,
    ) -> Node | None:
        """Adds a node for `op`, or gives None if an earlier node with its value replaces it."""
        # `repr` tells 0.0 from -0.0, and makes NaN equal to itself.
        key = name, operands, repr(attributes), op.result.type, sharding
        if name in ("reshape", "convert") and self._is_identity(op, operands[0]):
            self._merge(op, operands[0])
        elif (twin := self._seen.get(key)) and not _is_pinned(twin):
            if twin.is_dot:
                annotations.inherit(self.values[twin].owner.operation, op)
            if inherited := frontend.inheritable([op]):
                frontend.add(self.values[twin].owner.operation, inherited)
            self._merge(op, twin)
        else:
            node = self._seen[key] = self._add(name, operands, op.result, attributes, sharding)
            self.pure.append(op)
            return node
        return None

    def _is_identity(self, op: ir.Operation, operand: Node) -> bool:
        return op.result.type == op.operands[0].type

    def _merge(self, op: ir.Operation, node: Node) -> None:
        op.result.replace_all_uses_with(self.values[node])
        op.erase()

    def _node(self, value: ir.Value) -> Node:
        return self._nodes.get(value) or self._opaque("input", (), value)

    def _add(
        self,
        op: str,
        operands: tuple[Node, ...],
        value: ir.Value,
        attributes: Mapping[str, Any] | None = None,
        sharding: Sharding | None = None,
    ) -> Node:
        shape, dtype = self._array_type(value)
        shape = sharding.local(shape) if sharding else shape
        node = self._append(op, operands, shape, dtype, attributes or {}, value.location)
        node.sharding, self.values[node] = sharding, value
        return node

    def _append(
        self,
        op: str,
        operands: tuple[Node, ...],
        shape: tuple[int, ...],
        dtype: DType,
        attributes: Mapping[str, Any],
        location: ir.Location,
    ) -> Node:
        locate = functools.partial(self._sources.at, location)
        node = Node(op, operands, shape, dtype, attributes, len(self.graph.nodes), locate)
        self.graph.nodes.append(node)
        for operand in dict.fromkeys(operands):
            operand.users.append(node)
        return node


def _are_local(nodes: tuple[Node, ...]) -> bool:
    return not any(x.sharding for x in nodes)


def _is_pinned(node: Node) -> bool:
    """Whether it is a dot that must stay apart from its equals."""
    if not node.is_dot:
        return False
    is_handled = node.dtype not in (decode.UNHANDLED, *STORAGE_ONLY)
    return node.attributes["dot"].pinned_by is not None or not is_handled
