"""Builds gathers of rows, and the permutations that they take, at the current insertion point."""

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode


def taken(source: ir.Value, indices: ir.Value) -> ir.Value:
    """`source[indices]`, which clamps an index that is out of range."""
    row, rank = source.type.shape[1:], indices.type.rank
    numbers = stablehlo.GatherDimensionNumbers.get(
        offset_dims=list(range(rank, rank + len(row))),
        collapsed_slice_dims=[0],
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=[0],
        index_vector_dim=rank,
    )
    return stablehlo.gather(source, _as_vectors(indices), numbers, [1, *row])


def inverse(permutation: ir.Value) -> ir.Value:
    """Where each number is. One scatter finds that, in a tenth of a sort's time."""
    permutation = flat(permutation)
    positions = _positions(permutation)
    indices, is_unique = _as_vectors(permutation), ir.BoolAttr.get(True)
    return build.scatter(None, positions, indices, positions, _into_a_vector(), is_unique)


def first_positions(numbers: ir.Value, stop: int) -> ir.Value:
    """Where a vector first has each number below `stop`. Where it has none, that is its length."""
    absent = build.full(decode.size(numbers), numbers, [stop])
    indices, positions = _as_vectors(numbers), _positions(numbers)
    return build.scatter("minimum", absent, indices, positions, _into_a_vector())


def _into_a_vector() -> ir.Attribute:
    return stablehlo.ScatterDimensionNumbers.get(
        update_window_dims=[],
        inserted_window_dims=[0],
        input_batching_dims=[],
        scatter_indices_batching_dims=[],
        scattered_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )


def argsorted(keys: ir.Value) -> ir.Value:
    keys = flat(keys)
    positions = _positions(keys)
    op = stablehlo.SortOp(
        [keys.type, positions.type], [keys, positions], dimension=0, is_stable=True
    )
    scalars = (build.like(x, []) for x in (keys, keys, positions, positions))
    with ir.InsertionPoint(body := op.comparator.blocks.append(*scalars)):
        stablehlo.return_([build.compare(body.arguments[0], "LT", body.arguments[1])])
    return op.results[1]


def constant(numbers: np.ndarray) -> ir.Value:
    return stablehlo.constant(ir.DenseElementsAttr.get(numbers.astype(np.int32)))


def flat(value: ir.Value) -> ir.Value:
    return build.reshaped(value, [decode.size(value)])


def _as_vectors(indices: ir.Value) -> ir.Value:
    return build.reshaped(indices, [*indices.type.shape, 1])


def _positions(like: ir.Value) -> ir.Value:
    integer = ir.IntegerType.get_signless(32)
    return stablehlo.iota(ir.RankedTensorType.get(like.type.shape, integer), 0)
