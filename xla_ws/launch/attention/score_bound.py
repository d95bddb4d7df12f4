"""Checks at run time that no score can outweigh a finite mask, from the largest query and key."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xla_ws.emitters.attention.tiling import AttentionTiling
from xla_ws.fusion.attention import reach
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import Id, Load
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.host.evaluate import evaluate
from xla_ws.launch.host.packing import strided

_QUERIES_TO_A_KEY = 256
"""With fewer, a pass over the keys costs more than skipping blocks could save."""
_KEYS_TO_A_SAMPLE = 8


def mask_dimensions(tiling: AttentionTiling) -> tuple[Axes, ...]:
    """The axes of each dimension that a mask is evaluated with: maps, then queries and keys."""
    return *((axis,) for axis in tiling.map_axes), tiling.queries, tiling.keys


def operands_read(spec: KernelSpec, tiling: AttentionTiling) -> list[Load]:
    """Those that the check makes a whole pass over. With none, there is no check."""
    if tiling.mask is None or tiling.mask.margin == tiling.mask.safe_margin:
        return []
    queries, keys = _operands(spec, tiling)
    if keys.prologue:
        return []
    if _can_sample(tiling):
        return [queries]
    key_rows = extent(keys.index.axes) // extent(spec.contracted)
    return [queries, keys] if spec.size >= _QUERIES_TO_A_KEY * key_rows else []


def holds(spec: KernelSpec, tiling: AttentionTiling, inputs: Sequence[Array]) -> Array:
    """Whether a score that the mask puts its `margin` below another is sure not to count."""
    expression, mask = spec.expression, tiling.mask
    assert mask and mask.score is not None

    def without_dot(i: Id) -> Array:
        return evaluate(expression, [i], inputs, mask_dimensions(tiling))[i]

    loads = _operands(spec, tiling)
    queries, keys = (strided(inputs[x.input], x.index, x.index.nesting) for x in loads)
    if _can_sample(tiling):
        visible = without_dot(mask.score).argmax(-1).ravel()
        keys = keys.take(visible, loads[1].index.nesting.index(tiling.keys[0]), mode="clip")
    dot_bound = extent(spec.contracted) * _largest(queries) * _largest(keys)
    bound = reach.reach(expression, mask.score, dot_bound, lambda i: _largest(without_dot(i)))
    return 4 * bound < mask.margin


def _operands(spec: KernelSpec, tiling: AttentionTiling) -> tuple[Load, Load]:
    """The queries and the keys."""
    dot = spec.dots[0]
    return (dot.rhs, dot.lhs) if tiling.keys_are_stationary else (dot.lhs, dot.rhs)


def _can_sample(tiling: AttentionTiling) -> bool:
    """Where hidden scores are replaced, one visible key in each row is enough to outweigh them."""
    assert tiling.mask
    rows = extent(tiling.mask.axes.difference(tiling.keys))
    has_few_rows = rows * _KEYS_TO_A_SAMPLE <= extent(tiling.keys)
    return tiling.mask.only_replaces and len(tiling.keys) == 1 and has_few_rows


def _largest(x: Array) -> Array:
    return abs(x).max().astype(jnp.float32)
