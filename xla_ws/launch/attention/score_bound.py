"""Checks at run time that no score can outweigh a finite mask, from the largest query and key."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xla_ws.emitters.attention.kv_loop import AttentionTiling
from xla_ws.fusion.attention import reach
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import (
    Load,
)
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.host.evaluate import evaluate
from xla_ws.launch.host.packing import strided

_QUERIES_TO_A_KEY = 256
"""With fewer, a pass over the keys costs more than skipping blocks could save."""
_KEYS_TO_A_SAMPLE = 8


def operands_read(spec: KernelSpec, plan: AttentionTiling) -> list[Load]:
    """Those that the check makes a whole pass over. With none, there is no check."""
    if plan.mask is None or plan.mask.margin == plan.mask.safe_margin:
        return []
    queries, keys = _operands(spec, plan)
    if _can_sample(plan):
        return [queries]
    key_rows = extent(keys.index.axes) // extent(spec.contracted)
    return [queries, keys] if spec.size >= _QUERIES_TO_A_KEY * key_rows else []


def holds(spec: KernelSpec, plan: AttentionTiling, inputs: Sequence[Array]) -> Array:
    """Whether an element that is the mask's `margin` below another has no weight beside it."""
    expression, mask = spec.expression, plan.mask
    assert mask and mask.score is not None
    groups = (*((axis,) for axis in plan.map_axes), plan.queries, plan.keys)

    def without_dot(step: int) -> Array:
        return evaluate(expression, [step], inputs, groups)[step]

    loads = _operands(spec, plan)
    queries, keys = (strided(inputs[x.input], x.index, x.index.nesting) for x in loads)
    if _can_sample(plan):
        visible = without_dot(mask.score).argmax(-1).ravel()
        keys = keys.take(visible, loads[1].index.nesting.index(plan.keys[0]), mode="clip")
    product = extent(spec.contracted) * _largest(queries) * _largest(keys)
    bound = reach.reach(expression, mask.score, product, lambda i: _largest(without_dot(i)))
    return 4 * bound < mask.margin


def _operands(spec: KernelSpec, plan: AttentionTiling) -> tuple[Load, Load]:
    """The queries and the keys."""
    scores = spec.dots[0]
    return (scores.rhs, scores.lhs) if plan.keys_are_stationary else (scores.lhs, scores.rhs)


def _can_sample(plan: AttentionTiling) -> bool:
    """Where hidden scores are replaced, one visible key in each row is enough to outweigh them."""
    assert plan.mask
    rows = extent(plan.mask.axes.difference(plan.keys))
    has_few_rows = rows * _KEYS_TO_A_SAMPLE <= extent(plan.keys)
    return plan.mask.only_replaces and len(plan.keys) == 1 and has_few_rows


def _largest(x: Array) -> Array:
    return abs(x).max().astype(jnp.float32)
