"""Puts together the folds that tiles, or devices, each took of their own columns."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.emitters.parts.arguments import Binding
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    Max,
    Reduction,
)
from xla_ws.fusion.matmul.matcher import MatmulSpec
from xla_ws.hlo.sharding.manual import ALL_REDUCE
from xla_ws.launch.host import packing


def merged(spec: MatmulSpec, raw: Mapping[int, tuple[Array, Binding]]) -> dict[int, Array]:
    """The folded outputs, from the kernel's own. Both are by number."""
    folds = spec.expression.of_type(Reduction)
    unpacked = {y.id: packing.parts(*raw[y.output]) for y in spec.reduced}
    parts = {step: values for step, (values, _, _) in unpacked.items()}

    def greatest(step: int) -> Array:
        return parts[step].max(unpacked[step][2], keepdims=True)

    results = {}
    for y in spec.reduced:
        _, axes, partial = unpacked[y.id]
        values = _moved(spec.expression, y.id, parts, greatest)
        whole = values.max(partial) if folds[y.id].op == "maximum" else values.sum(partial)
        results[y.output] = packing.laid_out(whole, axes, y.index, spec.outputs[y.output].shape)
    return results


def across_devices(expression: Expression, parts: Mapping[int, Array]) -> dict[int, Array]:
    """Folds of one shape, by step. It takes one all-reduce for the maxima and one for the sums."""
    maxima = expression.of_type(Max)
    tops = all_reduced("maximum", {i: x for i, x in parts.items() if i in maxima})
    sums = {i: _moved(expression, i, parts, tops.__getitem__) for i in parts if i not in maxima}
    return tops | all_reduced("add", sums)


def all_reduced(fold: str, parts: Mapping[int, Array]) -> dict[int, Array]:
    if not parts:
        return {}
    stack = jnp.stack(list(parts.values()))
    totals = jax.ffi.ffi_call(ALL_REDUCE + fold, jax.ShapeDtypeStruct(stack.shape, stack.dtype))
    return dict(zip(parts, totals(stack), strict=True))


def _moved(
    expression: Expression, step: int, parts: Mapping[int, Array], greatest: Callable[[int], Array]
) -> Array:
    """A part measures its elements against its own maximum, so its sums are moved to the row's."""
    folds, values = expression.of_type(Reduction), parts[step]
    running = expression.upstream([step]).intersection(folds).difference(parts)
    for fold in sorted((folds[i] for i in running), key=lambda fold: fold.op):
        tops, top = parts[fold.args[1]], greatest(fold.args[1])
        if fold.op == "distance":
            factors = parts[folds[step].args[1]]
            values += jnp.where(factors == 0, 0, (_base(tops) - _base(top)) * factors)
            # No distance is positive, but one of zero would give NaN.
            values = jnp.where(jnp.isinf(factors), -factors, values)
        else:  # Beside an infinite score the sum is infinite too, not NaN.
            values = jnp.where(top == jnp.inf, 1, values * jnp.exp(tops - _base(top)))
    return values


def _base(top: Array) -> Array:
    return jnp.where(top == -jnp.inf, 0, top)
