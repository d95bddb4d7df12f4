"""Gives back to a module the constants whose values fusion reads.

Since 0.12, JAX passes a constant of over 1 KiB as an argument. That suits weights. But a known mask
has its blocks worked out at compile time, and known indices show that a gather picks a row's label.

    main(mask {jax.const}, s):            main(mask {jax.const}, s):
        softmax(where(mask, s, -inf))  ->     softmax(where(dense<...>, s, -inf))
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from xla_ws.hlo import decode, flow
from xla_ws.hlo.boundaries import Boundaries
from xla_ws.hlo.graph import JOINS, VIEWS
from xla_ws.hlo.sharding import hints
from xla_ws.pointwise import OPS
from xla_ws.utils.closure import closure

MAX_BYTES = 2**28
"""The limit for all constants together. XLA cannot take 2 GiB, and is slow well before that."""

_FOLLOWED = {*OPS, *VIEWS, *JOINS, "broadcast_in_dim"}


def embed(module: ir.Module, values: Sequence[Any]) -> None:
    """`values` are those of the arguments that JAX has made of constants. The signature stays."""
    if not values:
        return
    boundaries, room = Boundaries(module), MAX_BYTES
    for argument, value in zip(_arguments(module), values, strict=True):
        fits = decode.nbytes(argument) <= room
        if fits and _is_readable(value, argument) and _is_wanted(argument, boundaries):
            room -= decode.nbytes(argument)
            elements = np.asarray(value, decode.array_type(argument)[1])
            with ir.InsertionPoint.at_block_begin(argument.owner):
                argument.replace_all_uses_with(mlir.ir_constant(elements))


def _arguments(module: ir.Module) -> list[ir.Value]:
    main = ir.SymbolTable(module.operation)["main"]
    pairs = zip(main.arguments, main.arg_attrs, strict=True)
    return [argument for argument, attributes in pairs if "jax.const" in attributes]


def can_fetch(value: Any) -> bool:
    """An array of random keys has no elements to read, and another host's part is out of reach."""
    if not isinstance(value, jax.Array):
        return True
    is_of_keys = jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    return not is_of_keys and value.is_fully_addressable


def _is_readable(value: Any, argument: ir.Value) -> bool:
    shape, dtype = decode.array_type(argument)
    return can_fetch(value) and dtype != decode.UNHANDLED and np.shape(value) == shape


def _is_wanted(argument: ir.Value, boundaries: Boundaries) -> bool:
    """Whether it leads, element for element, to a softmax or to the indices of a gather."""

    def following(value: ir.Value) -> Iterator[ir.Value]:
        yield from boundaries.targets(value)
        for op in flow.users(value):
            if op.name in hints.CONSTRAINTS or op.name.partition(".")[2] in _FOLLOWED:
                yield op.result

    uses = (use for value in closure([argument], following, 10_000) for use in value.uses)
    return any(_reads_values(use.owner.operation, use.operand_number) for use in uses)


def _reads_values(op: ir.Operation, operand: int) -> bool:
    if op.name in ("stablehlo.gather", "stablehlo.scatter"):
        return operand == 1
    return op.name == "stablehlo.exponential"
