"""Writes the pick of one element from each row of a dot's result as arithmetic on the whole row.

gather(s, label)              ->  sum(where(iota == clamp(label), s, 0))
scatter_add(zeros, label, g)  ->  where(iota == label, g, 0)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk


def expand_picks(block: ir.Block) -> None:
    for op in walk.operations(block):
        if op.name in _EXPANSIONS and len(op.results) == 1 and not frontend.pin(op):
            with ir.InsertionPoint(op), op.location:
                value = _EXPANSIONS[op.name](op)
            if value is not None:
                frontend.replace(op, value)
                op.erase()


def _gather(op: ir.Operation) -> ir.Value | None:
    rows, indices = op.operands
    if set(op.attributes["slice_sizes"]) != {1} or not flow.dot_before(rows):
        return None
    n = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    batch = zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True)
    if not (pick := _Pick.of(rows, indices, n.index_vector_dim, n.start_index_map, dict(batch))):
        return None
    labels, last = pick.labels(), rows.type.shape[pick.dimension] - 1
    labels = stablehlo.clamp(build.full(0, labels, ()), labels, build.full(last, labels, ()))
    total = build.reduce("add", pick.where(labels, rows), build.full(0, rows, ()), [pick.dimension])
    return stablehlo.reshape(op.result.type, total)


def _scatter(op: ir.Operation) -> ir.Value | None:
    zeros, indices, updates = op.operands
    if decode.fold_of(op) != "add" or not _is_zero(zeros) or not flow.feeds_a_dot(op.result):
        return None
    n = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    batch = zip(n.input_batching_dims, n.scatter_indices_batching_dims, strict=True)
    indexed = n.scattered_dims_to_operand_dims
    pick = _Pick.of(zeros, indices, n.index_vector_dim, indexed, dict(batch))
    if not pick or decode.size(updates) != math.prod(pick.kept):
        return None
    if updates.type.element_type != zeros.type.element_type:
        return None
    return pick.where(pick.labels(), pick.spread(build.reshaped(updates, pick.kept)))


_EXPANSIONS = {"stablehlo.gather": _gather, "stablehlo.scatter": _scatter}


@dataclass(frozen=True)
class _Pick:
    """Indices that visit every row of an array in order, and choose along one `dimension`."""

    shape: tuple[int, ...]
    dimension: int
    indices: ir.Value
    vector: int
    component: int

    @classmethod
    def of(
        cls,
        rows: ir.Value,
        indices: ir.Value,
        vector: int,
        indexed: Sequence[int],
        batch: dict[int, int],
    ) -> "_Pick | None":
        (shape, dtype), (outer, index_type) = map(decode.array_type, (rows, indices))
        if not dtypes.is_float(dtype) or index_type.kind not in "iu" or index_type.itemsize < 4:
            return None
        grid = outer[:vector] + outer[vector + 1 :]
        sparse = np.indices(grid, sparse=True)
        at: dict[int, Any] = {d: sparse[b - (b > vector)] for d, b in batch.items()}
        for d, part in zip(indexed, _components(indices, vector, len(indexed)), strict=True):
            at[d] = None if part is None else part.reshape(grid)
        unknown = [d for d in indexed if at[d] is None] or list(indexed[-1:])
        if len(unknown) != 1 or shape[unknown[0]] < 2:
            return None
        pick = cls(shape, unknown[0], indices, vector, list(indexed).index(unknown[0]))
        if math.prod(grid) != math.prod(pick.kept) or not all(shape):
            return None
        others = (at.get(d, 0) for d in range(len(shape)) if d != pick.dimension)
        in_order = np.indices(pick.kept).reshape(len(pick.kept), *grid)
        return pick if all(np.all(x == y) for x, y in zip(others, in_order, strict=True)) else None

    @property
    def kept(self) -> tuple[int, ...]:
        return self.shape[: self.dimension] + self.shape[self.dimension + 1 :]

    def labels(self) -> ir.Value:
        labels = self.indices
        if math.prod(labels.type.shape) > math.prod(self.kept):
            labels = build.index(labels, self.vector, self.component)
        return build.reshaped(labels, self.kept)

    def spread(self, value: ir.Value) -> ir.Value:
        """Along the whole shape, from a scalar or from one value to a row."""
        kept = [d for d in range(len(self.shape)) if d != self.dimension and value.type.rank]
        return stablehlo.broadcast_in_dim(build.like(value, self.shape), value, kept)

    def where(self, labels: ir.Value, values: ir.Value) -> ir.Value:
        iota = stablehlo.iota(build.like(labels, self.shape), self.dimension)
        chosen = build.compare(iota, "EQ", self.spread(labels))
        return stablehlo.select(chosen, values, self.spread(build.full(0, values, ())))


def _components(indices: ir.Value, vector: int, count: int) -> list[np.ndarray | None]:
    """Those that are known without running the program, as in `s[jnp.arange(n), labels]`."""
    op = walk.owner(indices)
    if not op or op.name != "stablehlo.concatenate" or len(op.operands) != count:
        return [None] * count
    is_stack = op.attributes["dimension"].value == vector
    return [_constant(part) if is_stack else None for part in op.operands]


def _constant(value: ir.Value, depth: int = 8) -> np.ndarray | None:
    shape, dtype = decode.array_type(value)
    if not depth or dtype.kind not in "iub" or not (op := walk.owner(value)):
        return None
    if op.name == "stablehlo.constant" and isinstance(op.attributes["value"], ir.DenseElementsAttr):
        return np.broadcast_to(np.array(op.attributes["value"], dtype), shape)
    name, given = decode.meaning_of(op)
    args: list[Any] = [_constant(x, depth - 1) for x in op.operands]
    if any(x is None for x in args):
        return None
    match name:
        case "iota":
            return np.indices(shape, dtype)[given["dimension"]]
        case "reshape" | "convert":
            return args[0].reshape(shape).astype(dtype)
        case "broadcast" if list(given["dimensions"]) == sorted(given["dimensions"]):
            added = tuple(d for d in range(len(shape)) if d not in given["dimensions"])
            return np.broadcast_to(np.expand_dims(args[0], added), shape)
        case "compare" if given["relation"] == "<":
            return np.less(*args)
        case "add" | "select":
            return np.add(*args) if name == "add" else np.where(*args)
    return None


def _is_zero(value: ir.Value) -> bool:
    op = walk.owner(value)
    is_spread = op and op.name == "stablehlo.broadcast_in_dim"
    return _is_zero(op.operands[0]) if op and is_spread else decode.splat(value) == 0
