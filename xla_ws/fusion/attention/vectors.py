"""Leaves the row values of a backward kernel to XLA, which prepares them ahead of it as vectors.

A CTA whose keys are stationary would compute them again for each tile of keys. So in

    exp2(S * c + (-log2(l) - m * c))

all of `-log2(l) - m * c` becomes one load. FlashAttention's logsumexp and D are such vectors.
"""

from xla_ws import dtypes
from xla_ws.dtypes import F32
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent, in_order, row_major
from xla_ws.fusion.ir.instructions import Dot, Id, Load, Operation, Pointwise, is_evaluable
from xla_ws.fusion.numerics.cancellation import EXACT
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.utils.integers import round_up

VECTOR_PITCH = ALIGNMENT // F32.itemsize
"""The distance between two heads' vectors is a multiple of so many elements, as TMA needs."""


def prepared(
    expression: Expression, keys: Axes, queries: Axes, first_input: int
) -> tuple[Expression, dict[Load, Id]]:
    """The expression with loads in place of its row values, and the id that each load replaces.

    The loads read new inputs, numbered from `first_input`, in which `queries` are contiguous.
    """
    for_xla = _row_values_for_xla(expression, keys)
    read_by_kernel = expression.upstream(expression.results, stop=for_xla) & for_xla
    loads = {
        i: Load(number, _vector_index(expression.axes[i], queries), F32)
        for number, i in enumerate(sorted(read_by_kernel), first_input)
    }
    return expression.with_instructions(loads).pruned(), {load: i for i, load in loads.items()}


def _row_values_for_xla(expression: Expression, keys: Axes) -> set[Id]:
    """Those in f32 that are computed from loads, with no dot and nothing that XLA lacks."""
    from_loads = expression.downstream(expression.of_type(Load))
    needs_kernel = expression.downstream(
        i for i, x in expression.items() if isinstance(x, Dot) or not is_evaluable(x)
    )
    return {
        i
        for i in from_loads - needs_kernel - _inexact_parts_of_the_scores(expression)
        if isinstance(expression[i], Operation)
        and expression[i].dtype == F32
        and expression.axes[i].isdisjoint(keys)
    }


def _inexact_parts_of_the_scores(expression: Expression) -> set[Id]:
    """The row max is of the forward kernel's scores, and XLA's `exp` or quotient has other bits."""
    pointwise = expression.of_type(Pointwise)
    parts = expression.upstream(x.args[0] for x in pointwise.values() if x.op == "difference")
    inexact = (i for i, x in pointwise.items() if x.op not in EXACT and dtypes.is_float(x.dtype))
    return parts & expression.downstream(inexact)


def _vector_index(axes: frozenset[Axis], queries: Axes) -> Index:
    if axes.isdisjoint(queries):
        return row_major(in_order(axes))
    pitch = round_up(extent(queries), VECTOR_PITCH)
    return row_major(in_order(axes.difference(queries))) * pitch + row_major(queries)
