"""Operand prologues: a dot's operand as an expression of what is in memory.

They are copied from the program, as epilogues are. So nothing knows a format of weights by name:

    (q.astype(bf16) * scale).reshape(k, n)      multiply(bit_field(x0), x1)
    cache[table].astype(bf16)                   from_fp8(x0[x1])
    x * rsqrt(mean(x * x)) * gain               multiply(multiply(x0, rsqrt(...Sum...)), x1)

Elements that are narrower than what a kernel loads become bit fields of words.
"""

import dataclasses
import heapq
from collections.abc import Callable, Collection, Container, Sequence

from xla_ws import dtypes
from xla_ws.dtypes import BOOL, F32, I8, I32, U8, U16
from xla_ws.fusion.analysis import lookups, region
from xla_ws.fusion.analysis.extract import Element, Extractor
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axis, Index, Inexpressible, Space, extent
from xla_ws.fusion.ir.instructions import Constant, Id, Instruction, Iota, Load, Lookup, Pointwise
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.fusion.numerics.cancellation import EXACT
from xla_ws.hlo.graph import Node
from xla_ws.options import Options
from xla_ws.pointwise import is_rounding_sensitive
from xla_ws.utils.closure import closure

_MAX_NODES = 96
_SMALL = 16
"""An operand has at least this many elements for each of a scale's or a zero point's."""
_MOST_SLOTS = 24
"""The issue slots that decoding may take for an element."""
_CONTINUOUS = "sqrt", "rsqrt"
"""These are rounding-sensitive only at the edge of their domain."""


@dataclasses.dataclass(frozen=True)
class Operands:
    """Gives operands their prologues. Each is a `Load` of a `node`, over some axes of `space`."""

    space: Space
    options: Options
    inputs: dict[Node, int]
    """The fusion's inputs, to which it adds what the prologues load."""
    blockers: dict[Node, str] = dataclasses.field(default_factory=dict)
    """For an operand that has a prologue and is loaded plainly all the same, why that is."""

    def plain(self, load: Load, node: Node) -> Load:
        return dataclasses.replace(load, input=self.inputs.setdefault(node, len(self.inputs)))

    def decoded(
        self, load: Load, node: Node, may_vary: Callable[[Axis], bool], words: Container[str] = ()
    ) -> Load:
        """Reads weights or a cache as they are stored: one large array, and small ones beside it.

        The large array's lookups `may_vary` only along some axes. If it is contiguous along one of
        the ranges `words`, it is loaded 16 bits at a time, since only those can be transposed.
        """
        nodes = closure([node], lambda x: x.operands if _decodes(x) else (), _MAX_NODES)
        extractor = _Extractor(list(filter(_decodes, nodes)), self, load, may_vary, words)
        found = self._found(extractor, load, node)
        if found is None:
            return self.plain(load, node)
        source, size = found.source, extent(load.index.axes)
        is_small = (extent(x.axes) * _SMALL <= size for x in found.sources if x != source)
        is_stored = not list(extractor.inputs)[source.input].is_dot
        if not all(is_small):
            self.blockers[node] = f"a scale or a zero point serves under {_SMALL} weights"
        elif slots(found, source.axes) > _MOST_SLOTS:
            self.blockers[node] = f"decoding takes over {_MOST_SLOTS} instructions for each weight"
        elif is_stored:
            return self._adopted(found, extractor)
        return self.plain(load, node)

    def computed(
        self, load: Load, node: Node, dots: Collection[Node], pays: Callable[[Load], bool]
    ) -> Load:
        """Computes all that leads to an operand and serves only `dots`, such as a norm."""
        # A reduction runs along the dots' own axes, so they must reach every element once.
        reads_all = (
            load.index == indexing.row_major(load.index.nesting)
            and extent(load.index.axes) == node.size
        )
        extractor = _Extractor(_private(node, dots, reduces=reads_all), self, load, None, ())
        found = self._found(extractor, load, node)
        return self._adopted(found, extractor) if found and pays(found) else self.plain(load, node)

    def _found(self, extractor: "_Extractor", load: Load, node: Node) -> Load | None:
        """The operand with its prologue, whose inputs are numbered as the `extractor` has them."""
        try:
            result = extractor.evaluate(node, load.index)
        except Inexpressible:
            return None
        if not self.options.allows_excess_precision and node.dtype in dtypes.HALVES:
            result = extractor.builder.add(Pointwise("as_written", (result,), node.dtype))
        expression = extractor.builder.expression([result]).rewrite(_merge_conversions)
        expression = simplified(expression)
        loads = list(expression.of_type(Load).values())
        is_plain = len(expression.instructions) == 1 and not any(x.lookups for x in loads)
        if is_plain or not loads or _could_jump(expression):
            return None
        return dataclasses.replace(load, prologue=expression.instructions)

    def _adopted(self, operand: Load, extractor: "_Extractor") -> Load:
        nodes = list(extractor.inputs)

        def renumbered(load: Load) -> Load:
            load = self.plain(load, nodes[load.input])
            own = tuple(Lookup(x.axis, renumbered(x.at)) for x in load.lookups)
            return dataclasses.replace(load, lookups=own)

        prologue = Expression.of_prologue(operand).with_loads(renumbered).instructions
        operand = dataclasses.replace(operand, prologue=prologue)
        return dataclasses.replace(operand, input=operand.source.input)


def slots(operand: Load, axes: Collection[Axis]) -> int:
    """The issue slots of what an operand's prologue computes at each point of some axes."""
    expression = Expression.of_prologue(operand)
    each = (i for i in expression.of_type(Pointwise) if expression.axes[i].issuperset(axes))
    return sum(expression.template_and_cost(i)[1] for i in each)


def _decodes(node: Node) -> bool:
    """Whether it is on the way from an array in memory, and is not in memory itself."""
    if node.is_view:
        return True
    is_elementwise = node.is_pointwise or node.op in ("widen", "concatenate")
    return is_elementwise and not region.must_be_stored(node, (), but_for=lambda x: x.is_dot)


def _private(operand: Node, dots: Collection[Node], reduces: bool) -> list[Node]:
    """The nodes before `operand` that XLA need not compute if it does not compute `dots`."""
    found: dict[Node, None] = {}

    def is_ours(user: Node) -> bool:
        only_passes_on = user.is_view or (user.op == "convert" and user.position > operand.position)
        return user in found or user in dots or (only_passes_on and all(map(is_ours, user.users)))

    pending = [(-operand.position, operand)]
    seen = {operand}
    while pending and len(found) < _MAX_NODES:
        _, node = heapq.heappop(pending)
        is_reduction = reduces and node.op == "reduce" and node.operands[0].size == operand.size
        if (node.is_pointwise or node.is_view or is_reduction) and all(map(is_ours, node.users)):
            found[node] = None
            for x in set(node.operands) - seen:
                seen.add(x)
                heapq.heappush(pending, (-x.position, x))
    return list(found)


class _Extractor(Extractor):
    def __init__(
        self,
        nodes: Sequence[Node],
        operands: Operands,
        operand: Load,
        may_vary: Callable[[Axis], bool] | None,
        words: Container[str],
    ) -> None:
        """With no `may_vary` it follows no lookups."""
        positions = {x.operands[0]: operand.index for x in nodes if x.op == "reduce"}
        size = extent(operand.index.axes)
        computed = {x for x in nodes if not x.is_view}
        super().__init__(computed, operands.space, size, positions, recomputes=False)
        self._may_vary, self._words = may_vary, words

    def _operands(self, node: Node, index: Index) -> list[Element]:
        if node in self._region and node.op == "widen":
            return [(node.operands[0], index)]
        if node in self._region and node.op == "concatenate":
            part, within = indexing.in_parts(node, index)
            if part.terms:
                return [(x, within) for x in node.operands]
        return super()._operands(node, index)

    def _add(self, node: Node, index: Index, args: tuple[Id, ...]) -> Id:
        if args and node.op == "widen":
            return self._widened(node, args[0])
        if len(args) > 1 and node.op == "concatenate":
            return self._chosen(node, indexing.in_parts(node, index)[0], args)
        return super()._add(node, index, args)

    def _widened(self, node: Node, narrow: Id) -> Id:
        """An fp8 is loaded as a byte, and any wider float holds it exactly."""
        stored, source = node.operands[0].dtype, node.locate()
        if stored in dtypes.NIBBLES:
            return self.builder.add(Pointwise("convert", (narrow,), node.dtype, source=source))
        attributes = (("format", dtypes.gluon_name(stored)),)
        wide = self.builder.add(Pointwise("from_fp8", (narrow,), F32, attributes, source))
        if dtypes.in_registers(node.dtype) == F32:
            return wide
        return self.builder.add(Pointwise("convert", (wide,), node.dtype, source=source))

    def _chosen(self, join: Node, part: Index, parts: Sequence[Id]) -> Id:
        """The part of a concatenation that each point lies in, as two halves of a byte are."""
        add = self.builder.add
        chosen, number = parts[0], add(Iota(part, I32))
        for n, other in enumerate(parts[1:], 1):
            is_other = self.builder.compare(number, "==", add(Constant(repr(n), I32)))
            chosen = add(Pointwise("select", (is_other, other, chosen), join.dtype))
        return chosen

    def _leaf(self, node: Node, index: Index) -> Instruction:
        if node.op in ("constant", "iota"):
            return super()._leaf(node, index)
        node, (index, found) = self._behind_lookups(node, index)
        load = dataclasses.replace(self._load(node, index), lookups=found)
        bits = dtypes.bits(node.dtype)
        is_transposed = any(s == 1 and axis.range in self._words for axis, s in index.terms)
        word = U16 if is_transposed and self._is_large(node) and node.dtype != BOOL else U8
        if bits >= dtypes.bits(word):
            return dataclasses.replace(load, dtype=U8) if node.dtype in dtypes.FP8 else load

        count = dtypes.bits(word) // bits
        if node.size % count:
            raise Inexpressible
        position, place = indexing.unravel(index, (node.size // count, count))
        loaded = self.builder.add(dataclasses.replace(load, index=position, dtype=word))
        is_signed = node.dtype in (I8, dtypes.I4)
        args = loaded, self.builder.add(Iota(place * bits, I32))
        attributes = ("width", bits), ("is_signed", is_signed)
        return Pointwise("bit_field", args, I8 if is_signed else U8, attributes)

    def _is_large(self, node: Node) -> bool:
        return node.size * _SMALL > self._size

    def _behind_lookups(self, node: Node, index: Index) -> tuple[Node, lookups.Located]:
        found: tuple[Lookup, ...] = ()
        while self._may_vary and "reads" in node.attributes:
            try:
                whole, new = lookups.in_whole(node, index, self._load, len(found))
            except Inexpressible:
                break
            along = {axis for x in new for axis in x.at.axes}
            is_nested = any(x.axis in along for x in found)
            if is_nested or not all(map(self._may_vary, along)):
                break
            (node, index), found = lookups.behind_views(node.operands[0], whole), found + new
        return node, lookups.Located(index, found)


def _merge_conversions(new: Rewriter, _: Id, instruction: Instruction) -> Id | None:
    """A bit field becomes a float with no shift, and is exact in any type."""
    if not isinstance(instruction, Pointwise) or instruction.op != "convert":
        return None
    field = new[instruction.args[0]]
    if not isinstance(field, Pointwise) or field.op != "bit_field":
        return None
    if dtypes.in_registers(instruction.dtype) != F32:
        return None
    return new.add(dataclasses.replace(field, op="bit_field_as_float", dtype=instruction.dtype))


def _could_jump(expression: Expression) -> bool:
    """Whether a rounding decides a result, so that ours could fall on the other side from XLA's."""
    pointwise = expression.of_type(Pointwise)
    jumps = (
        x
        for x in pointwise.values()
        if is_rounding_sensitive(x.op, x.dtype)
        if x.op not in (*_CONTINUOUS, "as_written")
    )
    before = expression.upstream(arg for x in jumps for arg in x.args)
    before &= expression.downstream(expression.of_type(Load))
    return any(
        dtypes.is_float(x.dtype) and x.op not in (*EXACT, "bit_field_as_float", "from_fp8")
        for i, x in pointwise.items()
        if i in before
    )
