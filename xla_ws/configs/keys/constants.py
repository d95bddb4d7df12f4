"""The inputs of a fusion that a program makes of indices and constants alone, and their values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.hlo.graph import VIEWS, Node
from xla_ws.pointwise import RELATIONS
from xla_ws.utils.closure import closure

type Values = np.ndarray[Any, Any]

_MAX_INSTRUCTIONS = 200
_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "remainder": np.fmod,
    "negate": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "convert": np.asarray,
    "as_written": np.asarray,
}
POINTWISE = {*_OPS, "compare"}
"""The operations that `applied` knows."""


def applied(op: str, attributes: Mapping[str, Any], args: list[Values], dtype: DType) -> Values:
    function = RELATIONS[attributes["relation"]] if op == "compare" else _OPS[op]
    with np.errstate(all="ignore"):
        return typed(function(*args), dtype)


def typed(values: Any, dtype: DType) -> Values:
    return np.asarray(values).astype(dtypes.in_registers(dtype), copy=False)


@dataclass(frozen=True)
class _Instruction:
    op: str
    operands: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: DType
    attributes: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class ConstantArray:
    """A copy of the nodes that compute an array, last first. It is compared by structure."""

    instructions: tuple[_Instruction, ...]

    @classmethod
    def of(cls, root: Node) -> "ConstantArray | None":
        nodes = closure([root], lambda x: x.operands if _is_known(x) else (), _MAX_INSTRUCTIONS)
        if len(nodes) >= _MAX_INSTRUCTIONS or not all(map(_is_known, nodes)):
            return None
        numbers = {node: n for n, node in enumerate(nodes)}
        return cls(tuple(_instruction(node, numbers) for node in nodes))

    @property
    def stored_elements(self) -> int:
        """The size of the largest array that the program holds for it."""
        return max((math.prod(x.shape) for x in self.instructions if x.op == "array"), default=0)

    def at(self, positions: Values) -> Values:
        """Its elements at these positions in row-major order."""
        return self._evaluate(0, positions, {})

    def _evaluate(self, number: int, positions: Values, known: dict[int, Values]) -> Values:
        """`known` has the values of other instructions at the same positions."""
        if number in known:
            return known[number]
        x = self.instructions[number]
        attributes = dict(x.attributes)
        if not x.shape:
            positions = np.asarray(0)
        if x.op == "array":
            values = np.frombuffer(attributes["elements"], x.dtype)[positions]
        elif x.op == "constant":
            values = attributes["value"]
        elif x.op == "iota":
            values = _unravel(positions, x.shape)[attributes["dimension"]]
        elif x.op in VIEWS:
            shape = self.instructions[x.operands[0]].shape
            values = self._evaluate(x.operands[0], _positions_in_operand(x, shape, positions), {})
        else:
            args = [self._evaluate(operand, positions, known) for operand in x.operands]
            values = applied(x.op, attributes, args, x.dtype)
        known[number] = typed(values, x.dtype)
        return known[number]


def _is_known(node: Node) -> bool:
    is_leaf = node.op in ("constant", "iota") or "elements" in node.attributes
    return node.dtype.kind != "O" and (is_leaf or node.is_view or node.op in POINTWISE)


def _instruction(node: Node, numbers: Mapping[Node, int]) -> _Instruction:
    if read := node.attributes.get("elements"):
        return _Instruction("array", (), node.shape, node.dtype, (("elements", read()),))
    operands = tuple(numbers[operand] for operand in node.operands)
    return _Instruction(node.op, operands, node.shape, node.dtype, tuple(node.attributes.items()))


def _unravel(positions: Values, shape: tuple[int, ...]) -> list[Values]:
    return [positions // math.prod(shape[d + 1 :]) % size for d, size in enumerate(shape)]


def _positions_in_operand(view: _Instruction, shape: tuple[int, ...], positions: Values) -> Values:
    """Maps positions in a view to those in its operand, whose shape is `shape`."""
    if view.op == "reshape":
        return positions
    at, attributes = _unravel(positions, view.shape), dict(view.attributes)
    if view.op == "transpose":
        at = [at[attributes["permutation"].index(d)] for d in range(len(shape))]
    elif view.op == "slice":
        parts = zip(at, attributes["starts"], attributes["strides"], strict=True)
        at = [i * stride + start for i, start, stride in parts]
    else:
        at = [at[d] % size for d, size in zip(attributes["dimensions"], shape, strict=True)]
    return np.asarray(sum(i * math.prod(shape[d + 1 :]) for d, i in enumerate(at)))
