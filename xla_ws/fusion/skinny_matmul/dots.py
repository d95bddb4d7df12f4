"""Which dots are skinny, and each of them over axes of its own, with its operands' prologues."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xla_ws import dtypes
from xla_ws.dtypes import BF16, DType
from xla_ws.fusion.analysis import dot_nodes, operands, quantized, scaled
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.analysis.operands import Operands
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Index, Inexpressible, Space, extent, ravel, unravel
from xla_ws.fusion.ir.instructions import Dot, Load, Reduction
from xla_ws.hlo.graph import Node
from xla_ws.options import Options
from xla_ws.targets.limits import RESIDENT_ACTIVATIONS
from xla_ws.utils.closure import closure

_MOST_ROWS = 128
_MOST_ROWS_OF_QUANTIZED = 512
"""Up to here, reading narrow weights in place can save more than the wider tiles of cuBLAS do."""
_FEWEST_WEIGHTS = 2**16
_SHORTEST_SIDE = 128
MOST_COMPUTED_ROWS = 64
"""Every CTA computes the left operand's prologue for itself, so that must be small."""
_MOST_SLOTS = 512
"""For one column of the left operand, the issue slots that its prologue may take."""


def weight_side(dot: Node) -> int:
    """The number of the operand that is larger."""
    sizes = dot_nodes.sizes(dot)
    return int(sizes.n >= sizes.m)


def activations_of(dot: Node) -> Node:
    return dot.operands[1 - weight_side(dot)]


def is_skinny(dot: Node) -> bool:
    """Whether it multiplies a few rows, each of them contiguous, by a large matrix."""
    if dot.op != "dot" or not dot_nodes.has_sizes(dot):
        return False
    if quantized.is_direct(dot) or not dtypes.is_float(dot.dtype):
        return False
    batch, m, n, k = dot_nodes.sizes(dot)
    rows, columns, side = min(m, n), max(m, n), weight_side(dot)
    if rows > _MOST_ROWS_OF_QUANTIZED:
        return False
    most = _MOST_ROWS_OF_QUANTIZED if _is_quantized(dot.operands[side]) else _MOST_ROWS
    shape, contracted = activations_of(dot).shape, dot.attributes["dot"].contracted[1 - side]
    innermost = max((d for d, size in enumerate(shape) if size > 1), default=None)
    is_large = columns * k >= _FEWEST_WEIGHTS and min(columns, k) >= max(_SHORTEST_SIDE, 4 * rows)
    return batch == 1 and rows <= most and is_large and innermost in contracted


def _is_quantized(weights: Node) -> bool:
    def operands_of(x: Node) -> Sequence[Node]:
        return x.operands if x.is_known and not x.is_dot else ()

    before = (x for x in closure([weights], operands_of) if x.size * 8 >= weights.size)
    return any(x.dtype.kind in "iu" or x.dtype in dtypes.STORAGE_ONLY for x in before)


def arithmetic(dot: Node, options: Options) -> tuple[DType, bool]:
    """The type of its MMAs, and whether each operand of another type is split in two parts.

    The tensor cores have time to spare, so f32 needs no scales and no fallback here.
    """
    dtype = scaled.operand_type(dot, options)
    return (BF16, True) if scaled.applies(dot, options) else (dtype, False)


def row_and_column(dot: Node, index: Index) -> tuple[Index, Index]:
    """For an element of the result, its position among the rows and among the columns."""
    split = _free_rank(dot)
    at = unravel(index, dot.shape)
    first, second = ravel(at[:split], dot.shape[:split]), ravel(at[split:], dot.shape[split:])
    return (first, second) if weight_side(dot) else (second, first)


def _free_rank(dot: Node) -> int:
    """How many of the result's dimensions are the left operand's."""
    return len(dot.operands[0].shape) - len(dot.attributes["dot"].contracted[0])


@dataclass(frozen=True)
class Products:
    """Each dot has the activations on its left."""

    dots: dict[Node, Dot]
    inputs: tuple[Node, ...]
    rows: Axes
    columns: Axes
    blockers: Mapping[Node, str]
    """Why some weights are not decoded in the kernel."""


def extract(dots: Sequence[Node], options: Options) -> Products:
    """Raises `Inexpressible` unless they read their activations alike."""
    sizes = [sorted(dot_nodes.sizes(dot)[1:3]) for dot in dots]
    columns = {f"columns{n}": [count] for n, (_, count) in enumerate(sizes)}
    space = Space(rows=sizes[0][:1], **columns)
    return space.refined_for(lambda: _extract(dots, list(columns), space, options))


def _extract(dots: Sequence[Node], ranges: list[str], space: Space, options: Options) -> Products:
    extractor = Extractor(dots, space, 1)
    plain = {}
    for node, name in zip(dots, ranges, strict=True):
        sides = [space.index("rows"), space.index(name)]
        first, second = sides if weight_side(node) else reversed(sides)
        index = first * math.prod(node.shape[_free_rank(node) :]) + second
        dot = extractor.builder[extractor.evaluate(node, index)]
        assert isinstance(dot, Dot)
        plain[node] = dot if weight_side(node) else dot.swapped
    (shared, *others), nodes = {dot.lhs for dot in plain.values()}, list(extractor.inputs)
    if others:
        raise Inexpressible

    rows, over = space.axes("rows"), plain[dots[0]].over
    maker = Operands(space, options, {})
    dtype, splits = arithmetic(dots[0], options)

    def in_parts(operand: Load) -> Load:
        return replace(operand, parts=2) if splits and operand.dtype != dtype else operand

    lhs = in_parts(
        maker.computed(shared, nodes[shared.input], dots, lambda x: _pays(x, rows, over))
    )
    found = {}
    for node, dot in plain.items():
        rhs = maker.decoded(dot.rhs, nodes[dot.rhs.input], lambda _: False, words=ranges)
        found[node] = replace(dot, lhs=lhs, rhs=in_parts(rhs))
    columns = tuple(axis for name in ranges for axis in space.axes(name))
    return Products(found, tuple(maker.inputs), rows, columns, maker.blockers)


def _pays(activations: Load, rows: Axes, over: Axes) -> bool:
    """Whether every CTA can compute them in the time that it waits for its weights."""
    expression, count = Expression.of_prologue(activations), extent(rows)
    reductions = expression.of_type(Reduction).values()
    if any(set(x.over) != set(over) for x in reductions):
        return False
    matrices = sum(set(x.axes).issuperset(rows + over) for x in activations.sources)
    work = operands.slots(activations, rows + over) + 4 * matrices
    is_quick = count * extent(over) * max(matrices, 1) <= RESIDENT_ACTIVATIONS
    return count <= MOST_COMPUTED_ROWS and count * work <= _MOST_SLOTS and is_quick
