"""Puts together the folds that a matmul's tiles each took of their own columns."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from xla_ws.emitters.arguments import Binding
from xla_ws.fusion.expression import Fold
from xla_ws.fusion.matmul import Matmul
from xla_ws.launch import packing


def merged(work: Matmul, raw: Mapping[int, tuple[Array, Binding]]) -> dict[int, Array]:
    """The folded outputs, from the kernel's own. Both are by number.

    A tile measures its elements against its own maximum, so its sums are moved to the row's.
    """
    expression, folds = work.expression, work.expression.of_type(Fold)
    parts = {y.step: packing.parts(*raw[y.output]) for y in work.folded}
    results = {}
    for y in work.folded:
        values, axes, partial = parts[y.step]
        running = expression.upstream([y.step]).intersection(folds).difference(parts)
        for fold in sorted((folds[i] for i in running), key=lambda fold: fold.op):
            tops = parts[fold.args[1]][0]
            top = tops.max(partial, keepdims=True)
            if fold.op == "distance":
                values += (_base(tops) - _base(top)) * parts[folds[y.step].args[1]][0]
            else:  # Beside an infinite score the sum is infinite too, not NaN.
                values = jnp.where(top == jnp.inf, 1, values * jnp.exp(tops - _base(top)))
        whole = values.max(partial) if folds[y.step].op == "maximum" else values.sum(partial)
        results[y.output] = packing.laid_out(whole, axes, y.index, work.outputs[y.output].shape)
    return results


def _base(top: Array) -> Array:
    return jnp.where(top == -jnp.inf, 0, top)
