"""What XLA computes beside a backward kernel: all that has one value to a query."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xla_ws.emitters import backward
from xla_ws.fusion.backward import AttentionBackward
from xla_ws.fusion.expression import Expression
from xla_ws.fusion.indexing import Index, extent, in_order
from xla_ws.fusion.recompute import VECTOR_PITCH
from xla_ws.fusion.work import Work
from xla_ws.launch.evaluate import evaluate
from xla_ws.launch.packing import laid_out


def prepare(work: Work, inputs: Sequence[Array]) -> tuple[list[Array], dict[int, Array]]:
    """The kernel's further inputs, and the outputs that need no kernel, by number."""
    if not isinstance(work, AttentionBackward):
        return [], {}
    plan, queries = backward.arithmetic(work), backward.layout(work).queries
    vectors = []
    for x in _evaluated(plan.source, {i: load.index for load, i in plan.vectors.items()}, inputs):
        x = x.reshape(-1, extent(queries))
        vectors.append(jnp.pad(x, ((0, 0), (0, -x.shape[1] % VECTOR_PITCH))))
    results = {
        y.output: _evaluated(work.expression, {y.step: y.index}, inputs)[0].reshape(
            work.outputs[y.output].shape
        )
        for y in work.results[len(plan.exits) :]
    }
    return vectors, results


def _evaluated(
    expression: Expression, wanted: dict[int, Index], inputs: Sequence[Array]
) -> list[Array]:
    """Flat, with the axes in the order of each index's strides."""
    needed = expression.upstream(wanted)
    axes = in_order(
        {a for i in needed for a in expression.axes[i]}.union(*(x.axes for x in wanted.values()))
    )
    values = evaluate(expression, wanted, inputs, [(axis,) for axis in axes])
    results = []
    for step, index in wanted.items():
        shape = [axis.size if axis in index.axes else 1 for axis in axes]
        results.append(laid_out(jnp.broadcast_to(values[step], shape), axes, index, (-1,)))
    return results
