"""Attention of a few queries to a long cache, which the kernel reads where and as it is stored."""

import dataclasses

from xla_ws.errors import Refusal
from xla_ws.fusion.analysis.operands import Operands
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Axes, Axis, Space, extent
from xla_ws.fusion.ir.instructions import Dot, Load
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.options import Options
from xla_ws.targets.limits import MAX_HEAD_DIMENSION, SHORTEST_PAGE

_MOST_QUERIES = 256
_KEYS_TO_A_QUERY = 4
"""With fewer, the cache's bytes do not decide the time."""


def marked(fusion: Fusion) -> Fusion:
    """A forward pass with no backward one. Raises `Refusal` if its heads are too wide for it."""
    spec = fusion.spec
    assert isinstance(spec, AttentionSpec)
    queries = extent(spec.rows)
    is_decoding = (
        queries <= _MOST_QUERIES
        and queries * _KEYS_TO_A_QUERY <= extent(spec.columns)
        and spec.chained_dot is not None
        and all(x.dtype == spec.operand_type and x.parts == 1 for x in spec.cache)
    )
    if not is_decoding and any(x.parts > 1 for x in spec.cache):
        return checked(fusion)
    spec = _with_narrow_features(dataclasses.replace(spec, is_decoding=is_decoding))
    return dataclasses.replace(fusion, spec=spec)


def checked(fusion: Fusion) -> Fusion:
    """A forward pass that cannot have wide heads: it has a backward pass, or f32 operands."""
    if (head := max(fusion.spec.sizes["k"], fusion.spec.sizes["v"])) > MAX_HEAD_DIMENSION:
        raise Refusal("wide-head", f"its head dimension of {head} is over {MAX_HEAD_DIMENSION}")
    return fusion


def _with_narrow_features(spec: AttentionSpec) -> AttentionSpec:
    """A wide head has more features than one accumulator. Each half becomes a head."""
    if extent(spec.features) <= MAX_HEAD_DIMENSION:
        return spec
    (features, *others), dot = spec.features, spec.chained_dot
    if others or features.size % 2 or features.size > 2 * MAX_HEAD_DIMENSION:
        raise Refusal(
            "wide-head",
            f"the {extent(spec.features)} features of its values are over {MAX_HEAD_DIMENSION},"
            " and cannot be read as two halves that fit",
        )
    half, within = Axis("feature", features.size // 2, 2), Axis("feature", 1, features.size // 2)
    cut = indexing.with_axes(spec, lambda axis: (half, within) if axis == features else (axis,))
    assert dot and cut.chained_dot
    chained = {
        i: dataclasses.replace(cut.chained_dot, along=(within,))
        for i, x in spec.expression.items()
        if x == dot
    }
    # The scores' sum may have run over the same axis.
    expression = cut.expression.with_instructions({**spec.expression.of_type(Dot), **chained})
    return dataclasses.replace(
        cut, expression=expression, contracted=spec.contracted, batch=(*spec.batch, half)
    )


def in_place(fusion: Fusion, options: Options) -> Fusion | None:
    """The fusion with prologues for its keys and its values, if either can have one."""
    spec = fusion.spec
    assert isinstance(spec, AttentionSpec)
    if not spec.is_decoding:
        return None
    space = Space.of(axis for load in spec.cache for axis in load.index.axes)
    found = space.refined_for(lambda: _with_prologues(fusion, space, options))
    return found if any(x.prologue for x in found.spec.expression.operands) else None


def _with_prologues(fusion: Fusion, space: Space, options: Options) -> Fusion:
    assert isinstance(fusion.spec, AttentionSpec)
    spec = indexing.with_axes(fusion.spec, space.pieces)
    cache = spec.cache
    operands = Operands(space, options, {})

    def may_vary(axis: Axis) -> bool:
        return axis in spec.batch or _keys_within(axis, spec.columns) % SHORTEST_PAGE == 0

    def changed(load: Load) -> Load:
        node = fusion.inputs[load.input]
        if load in cache:
            return operands.decoded(load, node, may_vary)
        return operands.plain(load, node)

    expression = spec.expression.with_loads(changed)
    known = dict(zip(fusion.inputs, spec.inputs, strict=True))
    types = tuple(known.get(x) or ArrayType(x.shape, x.dtype) for x in operands.inputs)
    spec = dataclasses.replace(spec, expression=expression, inputs=types)
    return dataclasses.replace(fusion, spec=spec, inputs=tuple(operands.inputs), defers=True)


def _keys_within(axis: Axis, keys: Axes) -> int:
    """How many adjacent keys share a position along an axis."""
    return extent(keys[keys.index(axis) + 1 :]) if axis in keys else 1
