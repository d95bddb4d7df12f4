"""Reads one block into a Graph, merging equal operations and dropping identities on the way."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

from jax.extend.mlir import ir

from xla_ws.hlo import decode, walk
from xla_ws.hlo.graph import Graph, Node
from xla_ws.hlo.locations import user_source

_ON_ONE_DEVICE_IDENTITIES = {"sdy.sharding_constraint", "sdy.reshard"}


class BlockReader:
    def __init__(self, block: ir.Block, off_limits: str | None) -> None:
        self.graph = Graph([], off_limits)
        self.values: dict[Node, ir.Value] = {}
        self.pure: list[ir.Operation] = []
        """The operations that may be erased once nothing uses them."""
        self._nodes: dict[ir.Value, Node] = {}
        self._seen: dict[Hashable, Node] = {}
        for op in walk.operations(block):
            self._read(op)

    def _read(self, op: ir.Operation) -> None:
        operands = tuple(self._node(value) for value in walk.inputs(op))
        if len(op.results) != 1:
            whole = self._add(op.name, operands, None, op.location)
            whole.has_effect = walk.has_effect(op)
            for result in op.results:
                self._add("result", (whole,), result, op.location)
            return

        shape, dtype = decode.array_type(op.result)
        meaning = decode.meaning(op, [*(operand.dtype for operand in operands), dtype])
        if op.name in _ON_ONE_DEVICE_IDENTITIES and not self.graph.off_limits:
            self._merge(op, operands[0])
        elif meaning is None:
            node = self._add(op.name, operands, op.result, op.location, decode.elements(op, dtype))
            node.has_effect = walk.has_effect(op)
        else:
            name, attributes = meaning
            # `repr` tells 0.0 from -0.0, and makes NaN equal to itself.
            key = name, operands, repr(attributes), shape, dtype
            is_pinned = name == "dot" and (attributes["dot"].annotated or dtype == decode.UNHANDLED)
            if name in ("reshape", "convert") and op.result.type == op.operands[0].type:
                self._merge(op, operands[0])
            elif key in self._seen and not is_pinned:
                self._merge(op, self._seen[key])
            else:
                self._seen[key] = self._add(name, operands, op.result, op.location, attributes)
                self.pure.append(op)

    def _merge(self, op: ir.Operation, node: Node) -> None:
        op.result.replace_all_uses_with(self.values[node])
        op.erase()

    def _node(self, value: ir.Value) -> Node:
        return self._nodes.get(value) or self._add("input", (), value, value.location)

    def _add(
        self,
        op: str,
        operands: tuple[Node, ...],
        value: ir.Value | None,
        location: ir.Location,
        attributes: Mapping[str, Any] | None = None,
    ) -> Node:
        shape, dtype = ((), decode.UNHANDLED) if value is None else decode.array_type(value)
        locate = functools.partial(user_source, location)
        node = Node(op, operands, shape, dtype, attributes or {}, len(self.graph.nodes), locate)
        self.graph.nodes.append(node)
        for operand in dict.fromkeys(operands):
            operand.users.append(node)
        if value is not None:
            self._nodes[value] = node
            self.values[node] = value
        return node
