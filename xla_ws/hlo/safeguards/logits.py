"""Has XLA round its logits as the program writes them, where a kernel may compute the same ones.

A kernel rounds logits after every operation. XLA may not: cuBLAS adds a bias and applies a scale
before it rounds, and a fusion can skip a rounding. A hand-written backward pass would then
subtract the logsumexp of one copy from the other.
"""

import functools
import math
import sys
from collections.abc import Iterable

from jax.extend.mlir import ir

from xla_ws import dtypes, jax_internals
from xla_ws.hlo import annotations, decode, flow, walk
from xla_ws.hlo.boundaries import Boundaries
from xla_ws.hlo.flow import NON_REPEATING_VIEWS
from xla_ws.hlo.regions import edit
from xla_ws.pointwise import EXPONENTIALS
from xla_ws.utils.closure import closure

_MARK = "xla_ws.keeps_rounding"
_EXPONENT_BITS = 8
"""These are f32's. With its own five, f16 would lose its subnormals."""
_IN_CUBLAS = "add", "subtract", "multiply", "divide"
_COPIES = {
    f"stablehlo.{name}"
    for name in (
        *NON_REPEATING_VIEWS,
        "broadcast_in_dim",
        "convert",
        "dynamic_slice",
        "dynamic_update_slice",
    )
}
_TO_A_LOGSUMEXP = {*_COPIES, *(f"stablehlo.{name}" for name in ("abs", "log", "add"))}


class LogitCopies:
    """Finds the copies of a kernel's logits that XLA computes.

    A copy is known by the length of its dot's sum, since chunks can differ in all other sizes.
    """

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._lengths: set[int] = set()
        # The searches from the dots of a residual stream overlap, and decoding is slow.
        self._name_of = functools.cache(decode.name_of)
        self._is_transparent = functools.cache(flow.is_transparent)

    def note_fused(self, dot: ir.Operation) -> None:
        """Marks the copies of a dot that a kernel takes. Call it before its uses are replaced."""
        if dot not in self._before_exponentials:
            return
        length = length_of_sum(dot)
        if length in self._lengths or not self._roundings_before_exp(dot):
            return
        self._lengths.add(length)
        for other in walk.dots(self._module):
            if other in self._before_exponentials and length_of_sum(other) == length:
                for op in self._roundings_before_exp(other):
                    annotations.write(op, _MARK, True)

    def keep_roundings(self) -> None:
        """Puts a `reduce_precision`, which no GEMM can absorb, after each marked operation."""
        for op in walk.collected(self._module.operation) if self._lengths else ():
            if _MARK in op.attributes:
                annotations.write(op, _MARK, None)
                edit.round_result(op, _EXPONENT_BITS)

    def may_differ_from_another_program(self, dot: ir.Operation) -> bool:
        """Whether XLA would give its logits other bits, and their logsumexp is passed in or out.

        The other program may have no fusion, and then nothing makes it agree with a kernel.
        """
        return self._shares_rounded_logits(dot) or self._shares_f32_scores(dot)

    def _shares_f32_scores(self, dot: ir.Operation) -> bool:
        """Kernels add f32 products in an order of their own, which shows in scores of 1e6."""
        if dot not in self._before_exponentials or not _is_wide(dot) or may_be_attention(dot):
            return False
        tile = set(flow.after(dot.result, self._is_transparent))
        powers = [x for x in tile if self._name_of(x.owner.operation) in EXPONENTIALS]
        if not powers:
            return False
        users = (op for x in powers for op in flow.users(x))
        sums = [op.result for op in users if self._name_of(op) == "reduce"]
        exponents = (x.owner.operands[0] for x in powers)
        owners = filter(None, map(walk.owner, exponents))
        shifts = [op.operands[1] for op in owners if self._name_of(op) == "subtract"]
        return self._is_passed_in(shifts) or self._is_returned(self._logarithms_of(sums))

    def _logarithms_of(self, sums: list[ir.Value]) -> list[ir.Value]:
        reached = towards_a_logsumexp(sums, self._boundaries)
        return [op.result for x in reached for op in flow.users(x) if self._name_of(op) == "log"]

    def _shares_rounded_logits(self, dot: ir.Operation) -> bool:
        """cuBLAS would apply their bias or scale before it rounds them to 16 bits."""
        if not (operations := self._roundings_before_exp(dot)):
            return False
        forms = flow.after(dot.result, lambda op: decode.name_of(op) in NON_REPEATING_VIEWS)
        uses = (op for x in forms for op in flow.users(x) if op in operations)
        if not any(decode.name_of(op) in _IN_CUBLAS for op in uses):
            return False
        tile = set(flow.after(dot.result, self._is_transparent))
        users = {op for x in tile for op in flow.users(x)}
        reductions = [op for op in users if decode.name_of(op) == "reduce"]
        maxima = [op.result for op in reductions if decode.reducer_of(op) == "maximum"]
        if rows := set(map(decode.size, maxima)):
            # A sum of another size is no part of the softmax. It may be the gradient of a bias.
            statistics = [op.result for op in reductions if decode.size(op.result) in rows]
            return self._is_returned(self._of_a_logsumexp(statistics, tile))
        shifts = (op.operands[1] for op in users if decode.name_of(op) == "subtract")
        return self._is_passed_in([x for x in shifts if decode.array_type(x)[1] == dtypes.F32])

    def _of_a_logsumexp(self, statistics: list[ir.Value], tile: set[ir.Value]) -> list[ir.Value]:
        """A statistic of normalized values, such as a divergence, counts only by its logarithm."""

        def passes(op: ir.Operation) -> bool:
            return self._is_transparent(op) or op.name == "stablehlo.broadcast_in_dim"

        powers = (x for x in tile if self._name_of(x.owner.operation) in EXPONENTIALS)
        terms = {y for x in powers for y in flow.after(x, self._is_transparent)}
        sums = (x for x in statistics if x.owner.operands[0] in terms)
        normalized = {y for x in sums for y in flow.after(x, passes)}
        late = [x for x in statistics if x.owner.operands[0] in normalized]
        return [*(x for x in statistics if x not in late), *self._logarithms_of(late)]

    def _roundings_before_exp(self, dot: ir.Operation) -> list[ir.Operation]:
        """The 16-bit operations from `dot` up to each exponent that follows from it."""
        if dot not in self._before_exponentials:
            return []
        reached = set(flow.after(dot.result, self._is_transparent))

        def sources(value: ir.Value) -> list[ir.Value]:
            return [x for x in value.owner.operands if x in reached]

        powers = (x for x in reached if self._name_of(x.owner.operation) in EXPONENTIALS)
        exponents = [x for power in powers for x in sources(power)]
        operations = (value.owner.operation for value in closure(exponents, sources))
        return [
            op
            for op in operations
            if decode.array_type(op.result)[1] in dtypes.HALVES
            and self._name_of(op) not in (*NON_REPEATING_VIEWS, "select")
        ]

    @functools.cached_property
    def _before_exponentials(self) -> set[ir.Operation]:
        """A splice can only cut such a path, so these stay a superset."""
        return dots_before_exponentials(self._module)

    @functools.cached_property
    def _boundaries(self) -> Boundaries:
        return Boundaries(self._module)

    def _is_returned(self, values: list[ir.Value]) -> bool:
        reached = towards_a_logsumexp(values, self._boundaries)
        return any(op.name == "func.return" for x in reached for op in flow.users(x))

    def _is_passed_in(self, values: list[ir.Value]) -> bool:
        def earlier(value: ir.Value) -> list[ir.Value]:
            if (op := walk.owner(value)) and op.name in _COPIES:
                return [op.operands[0]]
            return self._boundaries.sources(value)

        arguments = (x for x in closure(values, earlier) if not walk.owner(x))
        return any(x.owner.owner.operation.name == "func.func" for x in arguments)


def dots_before_exponentials(module: ir.Module) -> set[ir.Operation]:
    """The dots from which an exponential follows element for element.

    One search back from the exponentials spares most dots a search of their own.
    """

    def earlier(op: ir.Operation) -> Iterable[ir.Operation]:
        return filter(None, map(walk.owner, op.operands)) if flow.is_transparent(op) else ()

    names = (f"{dialect}.{name}" for dialect in ("stablehlo", "chlo") for name in EXPONENTIALS)
    reached = closure(jax_internals.operations_named(module, *names), earlier, sys.maxsize)
    return {op for op in reached if op.name in walk.ALL_DOTS}


def towards_a_logsumexp(statistics: list[ir.Value], boundaries: Boundaries) -> list[ir.Value]:
    """A softmax's row statistics, with their copies and the logsumexps made of them."""

    def later(value: ir.Value) -> list[ir.Value]:
        results = (op.result for op in flow.users(value) if op.name in _TO_A_LOGSUMEXP)
        return [*results, *boundaries.targets(value)]

    return list(closure(statistics, later))


def may_be_attention(dot: ir.Operation) -> bool:
    """Whether it has heads, and its result meets values in another dot.

    The logits of a loss meet only the operands that they came from.
    """
    if not has_heads(dot):
        return False
    tile = flow.after(dot.result, lambda op: flow.is_transparent(op) or op.name == "stablehlo.pad")
    later = (op for x in tile for op in flow.users(x) if op.name in walk.DOTS)
    known = {*tile, *(x for operand in dot.operands for x in _lineage(operand))}
    return any(known.isdisjoint(_lineage(x)) for op in later for x in op.operands)


def has_heads(dot: ir.Operation) -> bool:
    return bool(decode.meaning_of(dot)[1]["dot"].batch[0])


def _is_wide(dot: ir.Operation) -> bool:
    """Whether it multiplies an operand in f32 that is more than a widened copy."""
    name, attributes = decode.meaning_of(dot)
    if name != "dot" or attributes["dot"].rounds_to is not None:
        return False
    types = ({decode.array_type(x)[1] for x in _lineage(operand)} for operand in dot.operands)
    return {dtypes.F32} in types


def _lineage(value: ir.Value) -> list[ir.Value]:
    """`value`, and each value that it is a copy of."""

    def earlier(x: ir.Value) -> list[ir.Value]:
        op = walk.owner(x)
        return [op.operands[0]] if op and op.name in _COPIES else []

    return list(closure([value], earlier))


def length_of_sum(dot: ir.Operation) -> int:
    name, attributes = decode.meaning_of(dot)
    contracted = attributes["dot"].contracted[0] if name == "dot" else ()
    return math.prod(dot.operands[0].type.shape[d] for d in contracted)
