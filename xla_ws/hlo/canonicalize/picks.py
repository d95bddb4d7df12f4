"""Writes the pick of one element from each row of a dot's result as arithmetic on the whole row.

A tile can then compute its own share of the pick, and of the pick's gradient.

    gather(s, label)                ->    sum(where(iota == clamp(label), s, 0))
    scatter_add(zeros, label, g)    ->    where(iota == label, g, 0)
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk


def expand_picks(block: ir.Block) -> None:
    for op in walk.named(block, *_EXPANSIONS):
        if len(op.results) == 1 and not frontend.pin(op):
            with ir.InsertionPoint(op), op.location:
                value = _EXPANSIONS[op.name](op)
            if value is not None:
                frontend.replace(op, value)
                op.erase()


def _gather(op: ir.Operation) -> ir.Value | None:
    rows, indices = op.operands
    if set(op.attributes["slice_sizes"]) != {1} or not flow.dot_before(rows):
        return None
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    batch = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    pick = _Pick.of(
        rows,
        _Indices(indices, numbers.index_vector_dim, list(numbers.start_index_map), dict(batch)),
    )
    if pick is None:
        return None
    labels, last = pick.labels(), rows.type.shape[pick.dimension] - 1
    labels = stablehlo.clamp(build.full(0, labels, ()), labels, build.full(last, labels, ()))
    total = build.reduce("add", pick.where(labels, rows), build.full(0, rows, ()), [pick.dimension])
    return stablehlo.reshape(op.result.type, total)


def _scatter(op: ir.Operation) -> ir.Value | None:
    zeros, indices, updates = op.operands
    if decode.reducer_of(op) != "add" or not flow.is_zero(zeros) or not flow.feeds_a_dot(op.result):
        return None
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    batch = zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    indexed = list(numbers.scattered_dims_to_operand_dims)
    pick = _Pick.of(zeros, _Indices(indices, numbers.index_vector_dim, indexed, dict(batch)))
    if pick is None or decode.size(updates) != math.prod(pick.rows):
        return None
    if updates.type.element_type != zeros.type.element_type:
        return None
    return pick.where(pick.labels(), pick.broadcast(build.reshaped(updates, pick.rows)))


_EXPANSIONS = {"stablehlo.gather": _gather, "stablehlo.scatter": _scatter}


@dataclass(frozen=True)
class _Indices:
    """The indices of a gather or a scatter: a grid of index vectors."""

    value: ir.Value
    vector_dimension: int
    indexed: list[int]
    """For each component of a vector, the dimension of the array that it indexes."""
    batch: dict[int, int]
    """Maps each batch dimension of the array to its dimension of the indices."""

    @property
    def grid(self) -> tuple[int, ...]:
        shape, _ = decode.array_type(self.value)
        return _without(shape, self.vector_dimension)

    def known_positions(self) -> dict[int, np.ndarray]:
        """The grid's positions along those dimensions of the array where they are constant.

        In `s[jnp.arange(n), labels]`, that is the first dimension.
        """
        counting = np.indices(self.grid, sparse=True)
        known = {
            d: counting[b - 1 if b > self.vector_dimension else b] for d, b in self.batch.items()
        }
        for d, component in zip(self.indexed, self._components(), strict=False):
            if (positions := _constant(component)) is not None:
                known[d] = positions.reshape(self.grid)
        return known

    def _components(self) -> list[ir.Value]:
        """An array for each component, if the vectors are stacked from such. Otherwise none."""
        op = walk.owner(self.value)
        if not op or op.name != "stablehlo.concatenate" or len(op.operands) != len(self.indexed):
            return []
        return (
            list(op.operands) if op.attributes["dimension"].value == self.vector_dimension else []
        )


@dataclass(frozen=True)
class _Pick:
    """Indices that visit every row of an array in order, and choose along one `dimension`."""

    shape: tuple[int, ...]
    dimension: int
    indices: _Indices

    @classmethod
    def of(cls, array: ir.Value, indices: _Indices) -> "_Pick | None":
        shape, dtype = decode.array_type(array)
        _, index_type = decode.array_type(indices.value)
        if not dtypes.is_float(dtype) or index_type.kind not in "iu" or index_type.itemsize < 4:
            return None
        known = indices.known_positions()
        # If the labels are constant too, they are taken to be the last component.
        unknown = [d for d in indices.indexed if d not in known] or indices.indexed[-1:]
        if len(unknown) != 1 or shape[unknown[0]] < 2 or 0 in shape:
            return None
        pick = cls(shape, unknown[0], indices)
        return pick if pick._visits_rows_in_order(known) else None

    @property
    def rows(self) -> tuple[int, ...]:
        """The shape that has one element for each row."""
        return _without(self.shape, self.dimension)

    def labels(self) -> ir.Value:
        labels = self.indices.value
        if math.prod(labels.type.shape) > math.prod(self.rows):
            component = self.indices.indexed.index(self.dimension)
            labels = build.index(labels, self.indices.vector_dimension, component)
        return build.reshaped(labels, self.rows)

    def broadcast(self, value: ir.Value) -> ir.Value:
        """Broadcasts a scalar, or one value for each row, to the whole shape."""
        others = [d for d in range(len(self.shape)) if d != self.dimension]
        dimensions = others if value.type.rank else []
        return stablehlo.broadcast_in_dim(build.like(value, self.shape), value, dimensions)

    def where(self, labels: ir.Value, values: ir.Value) -> ir.Value:
        """`values` at each row's label, and zero elsewhere."""
        iota = stablehlo.iota(build.like(labels, self.shape), self.dimension)
        chosen = build.compare(iota, "EQ", self.broadcast(labels))
        return stablehlo.select(chosen, values, self.broadcast(build.full(0, values, ())))

    def _visits_rows_in_order(self, known: dict[int, np.ndarray]) -> bool:
        grid = self.indices.grid
        if math.prod(grid) != math.prod(self.rows):
            return False
        visited = (known.get(d, 0) for d in range(len(self.shape)) if d != self.dimension)
        in_order = np.indices(self.rows).reshape(len(self.rows), *grid)
        return all(np.all(x == y) for x, y in zip(visited, in_order, strict=True))


def _without(shape: tuple[int, ...], dimension: int) -> tuple[int, ...]:
    return shape[:dimension] + shape[dimension + 1 :]


def _constant(value: ir.Value, depth: int = 8) -> np.ndarray | None:
    """Evaluates constant indices, through the operations with which JAX wraps negative ones."""
    shape, dtype = decode.array_type(value)
    op = walk.owner(value)
    if op is None or depth == 0 or dtype.kind not in "iub":
        return None
    if op.name == "stablehlo.constant" and isinstance(op.attributes["value"], ir.DenseElementsAttr):
        return np.broadcast_to(np.array(op.attributes["value"], dtype), shape)
    name, attributes = decode.meaning_of(op)
    args: list[Any] = [_constant(x, depth - 1) for x in op.operands]
    if any(x is None for x in args):
        return None
    match name:
        case "iota":
            return np.indices(shape, dtype)[attributes["dimension"]]
        case "reshape" | "convert":
            return args[0].reshape(shape).astype(dtype)
        case "broadcast" if list(attributes["dimensions"]) == sorted(attributes["dimensions"]):
            added = tuple(d for d in range(len(shape)) if d not in attributes["dimensions"])
            return np.broadcast_to(np.expand_dims(args[0], added), shape)
        case "compare" if attributes["relation"] == "<":
            return np.less(*args)
        case "add":
            return np.add(*args)
        case "select":
            return np.where(*args)
    return None
