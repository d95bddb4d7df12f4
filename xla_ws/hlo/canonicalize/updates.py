"""Turns `.at[]` on a softmax's scores or on its mask into a small array and pointwise operations.

    s.at[..., i, j].set(-inf)     ->    where(falses.at[i, j].set(True), -inf, s)
    s.at[..., i, j].add(x)        ->    s + zeros.at[i, j].add(x)

A scatter that does the same for every example or head is done once, and broadcast. So is the gather
with which JAX's gradient finds out whose update has won.
"""

from collections.abc import Collection, Mapping

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.canonicalize import tiles
from xla_ws.pointwise import OPS

_DEPTH = 8
"""How many operations are searched for the broadcasts that make a value."""


def rewrite(block: ir.Block) -> None:
    changed = False
    for op in walk.named(block, *_REWRITES):
        if _is_plain(op):
            with ir.InsertionPoint(op), op.location:
                value = _REWRITES[op.name](op)
            if value is not None:
                frontend.replace(op, value)
                changed = True
    if changed:
        flow.erase_unused(block)


def _is_plain(op: ir.Operation) -> bool:
    is_handled = all(decode.array_type(x)[1] != decode.UNHANDLED for x in op.operands)
    return len(op.results) == 1 and is_handled and not frontend.pin(op)


def _scatter(op: ir.Operation) -> ir.Value | None:
    whole, indices, part = op.operands
    replaces = decode.replaces(op)
    is_known = replaces or decode.reducer_of(op) == "add"
    if not is_known or whole.type.element_type != part.type.element_type:
        return None
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    skipped = [*numbers.inserted_window_dims, *numbers.input_batching_dims]
    spanned = _spanned(whole, part, numbers.update_window_dims, skipped)
    indexed = numbers.scattered_dims_to_operand_dims
    same = {d: n for d, n in spanned.items() if d not in indexed and _repeats(part, n)}

    def scattered(into: ir.Value, updates: ir.Value, same: Mapping[int, int]) -> ir.Value:
        into, updates = _first(into, same), _first(updates, same.values())
        small = build.scatter(None if replaces else "add", into, indices, updates, numbers)
        return _broadcast(small, whole.type.shape)

    if in_both := {d: n for d, n in same.items() if _repeats(whole, d)}:
        return scattered(whole, part, in_both)
    if (
        not same
        or not tiles.has_floats(whole)
        or not any(map(tiles.is_scores, tiles.before(whole)))
    ):
        return None
    if not replaces:
        return stablehlo.add(whole, scattered(build.full(0, whole), part, same))
    falses, trues = (
        _broadcast(build.scalar(flag, ir.IntegerType.get_signless(1)), x.type.shape)
        for flag, x in enumerate((whole, part))
    )
    number = flow.number(part)
    fill = scattered(build.full(0, whole), part, same) if number is None else _filled(number, whole)
    return stablehlo.select(scattered(falses, trues, same), fill, whole)


def _gather(op: ir.Operation) -> ir.Value | None:
    whole, indices = op.operands
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    skipped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    spanned = _spanned(whole, op.result, numbers.offset_dims, skipped)
    same = [d for d in spanned if d not in numbers.start_index_map and _repeats(whole, d)]
    if not same:
        return None
    sizes = [1 if d in same else size for d, size in enumerate(op.attributes["slice_sizes"])]
    small = stablehlo.gather(_first(whole, same), indices, numbers, sizes)
    return _broadcast(small, op.result.type.shape)


_REWRITES = {"stablehlo.scatter": _scatter, "stablehlo.gather": _gather}


def _spanned(
    whole: ir.Value, part: ir.Value, window: list[int], skipped: list[int]
) -> dict[int, int]:
    """Maps the dimensions of the whole that the part has all of, if over one long, to its own."""
    pairs = zip((d for d in range(whole.type.rank) if d not in skipped), window, strict=True)
    return {d: n for d, n in pairs if whole.type.shape[d] == part.type.shape[n] > 1}


def _repeats(value: ir.Value, dimension: int, depth: int = _DEPTH) -> bool:
    """Whether broadcasts and constants make it the same all along a dimension."""
    if not value.type.rank or value.type.shape[dimension] == 1 or decode.splat(value) is not None:
        return True
    op = walk.owner(value)
    if op is None or depth == 0:
        return False
    if op.name == "stablehlo.broadcast_in_dim":
        own = list(op.attributes["broadcast_dimensions"])
        return dimension not in own or _repeats(op.operands[0], own.index(dimension), depth - 1)
    return decode.name_of(op) in OPS and all(_repeats(x, dimension, depth - 1) for x in op.operands)


def _first(value: ir.Value, dimensions: Collection[int]) -> ir.Value:
    """Builds its first entry along dimensions in which it `_repeats`."""
    shape = [1 if d in dimensions else size for d, size in enumerate(value.type.shape)]
    if shape == value.type.shape:
        return value
    if (number := decode.splat(value)) is not None:
        return build.full(number, value, shape)
    op = value.owner.operation
    if op.name != "stablehlo.broadcast_in_dim":
        return build.pointwise_like(op, shape, [_first(x, dimensions) for x in op.operands])
    own = list(op.attributes["broadcast_dimensions"])
    inner = _first(op.operands[0], [n for n, d in enumerate(own) if d in dimensions])
    return stablehlo.broadcast_in_dim(build.like(value, shape), inner, own)


def _filled(number: float, model: ir.Value) -> ir.Value:
    return _broadcast(build.scalar(number, model.type.element_type), model.type.shape)


def _broadcast(value: ir.Value, shape: list[int]) -> ir.Value:
    return stablehlo.broadcast_in_dim(build.like(value, shape), value, list(range(value.type.rank)))
