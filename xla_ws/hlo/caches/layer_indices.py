"""What is known of the index by which a program picks a layer, and scatters into such a layer."""

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, walk
from xla_ws.hlo.regions import edit, reshapes
from xla_ws.hlo.regions.counters import Counter


def values_of(index: ir.Value | int) -> range | None:
    """Those that it takes in turn, if it is a constant or counts the steps of its own loop."""
    if isinstance(index, int):
        return range(index, index + 1)
    if decode.size(index) != 1:
        return None
    if (constant := decode.splat(index)) is not None:
        return values_of(constant)
    op = walk.owner(index)
    if op is None:
        return _counted(index)
    if not (name := decode.name_of(op)) or not op.operands:
        return None
    first = op.operands[0]
    if name in ("reshape", "broadcast") or (name == "convert" and first.type == index.type):
        return values_of(first)
    test = walk.owner(first) if name == "select" else None
    if not test or decode.meaning_of(test) != ("compare", {"relation": "<"}):
        return None
    # JAX writes `where(n < 0, n + size, n)`.
    values = values_of(op.operands[2])
    is_a_wrap = test.operands[0] == op.operands[2] and decode.splat(test.operands[1]) == 0
    return values if is_a_wrap and values and values.start >= 0 else None


def _counted(argument: ir.Value) -> range | None:
    loop = argument.owner.owner.operation
    if loop.name != "stablehlo.while" or argument.owner != edit.body(loop):
        return None
    number, counter = list(edit.body(loop).arguments).index(argument), Counter.of(loop)
    start = decode.splat(reshapes.origin(loop.operands[number]))
    following = edit.terminator(edit.body(loop)).operands[number]
    if counter is None or type(start) is not int or decode.made_by(following) != "add":
        return None
    counted, step = following.owner.operands
    goes_up = counted == argument and decode.splat(step) == 1
    return range(start, start + counter.length) if goes_up else None


def scattered_into(stack: ir.Value, layer: Sequence[ir.Value], scatter: ir.Operation) -> ir.Value:
    """Makes a scatter that replaces elements in `stack[*layer]`. Those indices must be in range."""
    old, indices, new = scatter.operands
    x = stablehlo.ScatterDimensionNumbers(scatter.attributes["scatter_dimension_numbers"])
    outer = list(range(len(layer)))

    def inner(dimensions: Sequence[int]) -> list[int]:
        return [d + len(layer) for d in dimensions]

    shape = [1 if d == x.index_vector_dim else size for d, size in enumerate(indices.type.shape)]
    added = [stablehlo.broadcast_in_dim(build.like(indices, shape), at, []) for at in layer]
    numbers = stablehlo.ScatterDimensionNumbers.get(
        update_window_dims=x.update_window_dims,
        inserted_window_dims=outer + inner(x.inserted_window_dims),
        input_batching_dims=inner(x.input_batching_dims),
        scatter_indices_batching_dims=x.scatter_indices_batching_dims,
        scattered_dims_to_operand_dims=outer + inner(x.scattered_dims_to_operand_dims),
        index_vector_dim=x.index_vector_dim,
    )
    whole = build.reshaped(stack, [*stack.type.shape[: len(layer)], *old.type.shape])
    joined = stablehlo.concatenate([*added, indices], x.index_vector_dim)
    is_unique = scatter.attributes.get("unique_indices")
    updated = build.scatter(None, whole, joined, new, numbers, is_unique)
    return build.reshaped(updated, stack.type.shape)
