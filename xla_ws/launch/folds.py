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

    A tile weighs its elements against its own maximum, so its sums shrink to match the row's.
    """
    expression, folds = work.expression, work.expression.of_type(Fold)
    parts = {y.step: packing.parts(*raw[y.output]) for y in work.folded}
    results = {}
    for y in work.folded:
        values, axes, partial = parts[y.step]
        for weight in (i for i in expression.upstream([y.step]) if i in folds.keys() - parts):
            tops = parts[folds[weight].args[1]][0]
            top = tops.max(partial, keepdims=True)
            values *= jnp.exp(tops - jnp.where(top == -jnp.inf, 0, top))
            values = jnp.where(top == jnp.inf, 1, values)  # The sum is then infinite, not NaN.
        whole = values.max(partial) if folds[y.step].op == "maximum" else values.sum(partial)
        results[y.output] = packing.laid_out(whole, axes, y.index, work.outputs[y.output].shape)
    return results
