"""Puts together the reductions that tiles, or devices, each took of their own columns."""

import operator
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from xla_ws.fusion.ir.arithmetic import Arithmetic
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Id, Max, Reduction, ShiftedScore, Sum
from xla_ws.fusion.softmax import merge
from xla_ws.hlo.sharding.manual import ALL_REDUCE

_REDUCERS: dict[type[Reduction], str] = {Max: "maximum", Sum: "add"}
_OPS: dict[str, Callable[..., ArrayLike]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "exponential": jnp.exp,
    "select": jnp.where,
}


class _Arrays(Arithmetic[ArrayLike]):
    """Evaluates the formulas of the online softmax's merge on JAX arrays."""

    def apply(self, op: str, *args: ArrayLike) -> ArrayLike:
        return _OPS[op](*args)

    def constant(self, value: float) -> ArrayLike:
        return value

    def compare(self, a: ArrayLike, relation: str, b: ArrayLike) -> ArrayLike:
        assert relation == "=="
        return a == b

    def is_infinite(self, x: ArrayLike) -> ArrayLike:
        return jnp.isinf(x)


def moved_to_row_max(
    expression: Expression, i: Id, parts: Mapping[Id, Array], row_max_of: Callable[[Id], Array]
) -> Array:
    """The parts of reduction `i`, each moved from its own maximum to that of the whole row.

    `parts` has every reduction that was taken in parts. `row_max_of` merges a maximum among them.
    """
    reductions = expression.of_type(Reduction)
    online = (reductions[j] for j in expression.upstream([i]) if j in reductions and j not in parts)
    values: ArrayLike = parts[i]
    # A shift adds terms that are still measured against the part's maximum, so it comes first.
    for reduction in sorted(online, key=lambda x: not isinstance(x, ShiftedScore)):
        part_max, row_max = parts[reduction.args[1]], row_max_of(reduction.args[1])
        if isinstance(reduction, ShiftedScore):
            coefficients = parts[reductions[i].args[1]]
            values = merge.shifted(_Arrays(), values, coefficients, part_max, row_max)
        else:
            values = merge.rescaled_beside_infinity(_Arrays(), values, part_max, row_max)
    return jnp.asarray(values)


def across_devices(expression: Expression, parts: Mapping[Id, Array]) -> dict[Id, Array]:
    """Merges reductions of one shape, with one all-reduce for the maxima and one for the sums."""
    maxima = expression.of_type(Max)
    row_maxima = all_reduced(Max, {i: x for i, x in parts.items() if i in maxima})
    sums = {
        i: moved_to_row_max(expression, i, parts, row_maxima.__getitem__)
        for i in parts
        if i not in maxima
    }
    return row_maxima | all_reduced(Sum, sums)


def all_reduced(reduction: type[Reduction], parts: Mapping[Id, Array]) -> dict[Id, Array]:
    """The call is a placeholder, which becomes an all-reduce when it is spliced in."""
    if not parts:
        return {}
    stack = jnp.stack(list(parts.values()))
    result = jax.ShapeDtypeStruct(stack.shape, stack.dtype)
    totals = jax.ffi.ffi_call(ALL_REDUCE + _REDUCERS[reduction], result)(stack)
    return dict(zip(parts, totals, strict=True))
