"""Extracts a dot of dequantized operands as a dot in 8 bits, and the scales that go with it."""

import dataclasses

from xla_ws import dtypes
from xla_ws.fusion.analysis import dot_nodes, quantized
from xla_ws.fusion.analysis.extract import Element, Extractor
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Axes, Index, Inexpressible, extent
from xla_ws.fusion.ir.instructions import Dot, Id, Load, Pointwise
from xla_ws.hlo.graph import Node


class QuantizedExtractor(Extractor):
    """Every dot of its region must have `quantized.operands`."""

    def _add(self, node: Node, index: Index, args: tuple[Id, ...]) -> Id:
        if not node.is_dot or node not in self._region:
            return super()._add(node, index, args)
        dot, scales = self._in_8_bits(node, index)
        self.elements[dot] = node, index
        value = self.builder.add(dot)
        if scales and dot.dtype != dtypes.F32:
            value = self.builder.add(Pointwise("convert", (value,), dtypes.F32))
        for op, factor in self._in_safe_order(scales):
            value = self.builder.apply(op, value, factor)
        if scales and dot.groups:  # The scales of a row that is only padding may be NaN.
            value = self.builder.apply("in_group", value)
        if self.builder[value].dtype != node.dtype:
            converted = Pointwise("convert", (value,), node.dtype, source=node.locate())
            value = self.builder.add(converted)
        return self._annotated(node, value)

    def _in_safe_order(self, scales: list[tuple[str, Element]]) -> list[tuple[str, Id]]:
        """Of two factors the lesser goes first, or a huge one beside a tiny one could overflow."""
        match [(op, self.evaluate(*scale)) for op, scale in scales]:
            case [("multiply", a), ("multiply", b)]:
                return [("multiply", self.builder.apply(op, a, b)) for op in ("minimum", "maximum")]
            case steps:
                return steps

    def _in_8_bits(self, node: Node, index: Index) -> tuple[Dot, list[tuple[str, Element]]]:
        """The dot with the scales of its blocks, and the scales that apply to its whole sum."""
        terms = self._dot_terms(node, index)
        over, groups = terms.over, self._groups(node, terms)
        pair = quantized.operands(node)
        assert pair
        loads, of_blocks, of_sums = [], [], []
        for operand, position in zip(pair, terms.in_factors, strict=True):
            for step in operand.steps:
                if step.node.is_view:
                    position = indexing.before(step.node, position)
                elif step.scale:
                    scale = _behind_views(step.scale, position)
                    if set(scale[1].axes).isdisjoint(over):
                        of_sums.append((step.node.op, scale))
                    elif step.node.op == "multiply":
                        of_blocks.append(self._load(*scale))
                    else:
                        raise Inexpressible
            loads.append(self.dot_operand(operand.elements, position))
        if of_blocks:  # A sum under only some of its scales could overflow, so the steps take all.
            divides = any(op != "multiply" for op, _ in of_sums)
            if divides or _block_length(over, of_blocks) % quantized.SHORTEST_BLOCK:
                raise Inexpressible
            of_blocks += (self._load(*scale) for _, scale in of_sums)
            of_sums = []
        lhs, rhs = loads
        dot = Dot(lhs, rhs, node.dtype, over, node.locate(), groups, tuple(of_blocks))
        is_scaled = any(operand.scales for operand in pair)
        return dataclasses.replace(dot, dtype=_sum_type(dot, is_scaled)), of_sums


def _sum_type(dot: Dot, is_scaled: bool) -> dtypes.DType:
    if dot.lhs.dtype == dtypes.I8 and not dot.scales:
        return dtypes.I32
    return dtypes.F32 if is_scaled else dot.dtype


def _behind_views(scale: Node, index: Index) -> Element:
    for node in dot_nodes.lineage(scale):
        if node.is_view:
            index = indexing.before(node, index)
    return node, index


def _block_length(over: Axes, scales: list[Load]) -> int:
    return extent(axis for axis in over if not any(axis in x.index.axes for x in scales))
