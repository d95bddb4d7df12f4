"""Pointwise arithmetic on one array as data, which can be looked for in a module or built there."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, flow, frontend, walk
from xla_ws.hlo.sharding import hints


@dataclass(frozen=True, eq=False)
class Pattern:
    """An operation on other patterns, a constant, or the `ARGUMENT`. It has no shape."""

    name: str
    element: str = ""
    """The result's element type, as MLIR prints it."""
    operands: tuple["Pattern", ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)
    value: float | None = None
    """The value of a constant."""


ARGUMENT = Pattern("argument")

type Match = dict[Pattern, ir.Value]


def constant(value: float, element: str) -> Pattern:
    rounded = np.asarray(value).astype(dtypes.FROM_MLIR[element]).item()
    return Pattern("stablehlo.constant", element, value=rounded)


def of(function: ir.Operation) -> Pattern:
    """The pattern of a function from one array to another."""
    (block,) = walk.blocks(function)
    known: dict[ir.Value, Pattern] = {block.arguments[0]: ARGUMENT}

    def pattern(value: ir.Value) -> Pattern:
        if value in known:
            return known[value]
        op, element = value.owner.operation, str(value.type.element_type)
        if (number := flow.number(value)) is not None:
            known[value] = constant(number, element)
        else:
            operands = tuple(map(pattern, op.operands))
            known[value] = Pattern(op.name, element, operands, _attributes(op))
        return known[value]

    return pattern(walk.operations(block)[-1].operands[0])


def match(pattern: Pattern, value: ir.Value) -> Match | None:
    """The value of each part of the pattern, if `value` is computed in exactly that way."""
    found: Match = {}

    def fits(part: Pattern, x: ir.Value) -> bool:
        if part.value is not None:
            return repr(flow.number(x)) == repr(part.value)
        if part in found:
            return found[part] == x
        found[part], op = x, walk.owner(x)
        if part is ARGUMENT:
            return x.type == value.type
        if op is None or op.name != part.name or len(op.operands) != len(part.operands):
            return False
        return (
            all(map(fits, part.operands, op.operands))
            and str(x.type.element_type) == part.element
            and _attributes(op) == part.attributes
            and not frontend.pin(op)
        )

    return found if fits(pattern, value) else None


def replace(found: Match, root: ir.Operation, pattern: Pattern) -> ir.Operation:
    """Puts `pattern` in the place of a match that ends in `root`. Returns its last operation."""
    made: Match = {ARGUMENT: found[ARGUMENT]}
    shape, hint = root.result.type.shape, hints.of(root.result)

    def value(part: Pattern) -> ir.Value:
        if part not in made:
            made[part] = _built(part, shape, [value(x) for x in part.operands])
            hints.assign(made[part], hint)
        return made[part]

    with ir.InsertionPoint(root), root.location:
        result = value(pattern)
    frontend.replace(root, result)
    _erase_unused([x for part, x in found.items() if part is not ARGUMENT])
    return result.owner.operation


def _built(part: Pattern, shape: list[int], operands: list[ir.Value]) -> ir.Value:
    tensor = ir.RankedTensorType.get(shape, ir.Type.parse(part.element))
    if part.value is not None:
        scalar = build.scalar(part.value, tensor.element_type)
        return stablehlo.broadcast_in_dim(tensor, scalar, [])
    attributes = {name: ir.Attribute.parse(text) for name, text in part.attributes.items()}
    return ir.Operation.create(part.name, [tensor], operands, attributes).result


def _erase_unused(values: list[ir.Value]) -> None:
    """Erases the values of a match that nothing uses, and the constants that only they read."""
    matched, pending = set(values), dict.fromkeys(values)
    while pending:
        value, _ = pending.popitem()
        if not walk.is_used(value):
            op = value.owner.operation
            pending |= {x: None for x in op.operands if x in matched or flow.number(x) is not None}
            op.erase()


def _attributes(op: ir.Operation) -> dict[str, str]:
    """The operation's own attributes. Those with a dialect's prefix do not change its result."""
    return {name: str(op.attributes[name]) for name in op.attributes if "." not in name}
