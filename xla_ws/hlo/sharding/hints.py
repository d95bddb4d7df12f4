"""The shardings of values while a module is rewritten, kept in attributes of its operations.

As attributes they survive cloning and moving. Each is an array with a `#sdy.sharding` or `unit` for
each value. A hint only guides: `local` reshards wherever two operations disagree, so one that is
missing or out of date can cost time, but changes no number.
"""

from collections.abc import Sequence

from jax.extend.mlir import ir

from xla_ws.hlo import walk

RESULTS = "xla_ws.results"
ARGUMENTS = "xla_ws.arguments"
"""Holds the hints for the arguments of the operation's regions."""

CONSTRAINTS = "sdy.sharding_constraint", "sdy.reshard"

type Hint = ir.Attribute | None


def of(value: ir.Value) -> Hint:
    if (op := walk.owner(value)) is None:
        return _at(value.owner.owner.operation, ARGUMENTS, value.arg_number)
    if op.name in CONSTRAINTS:
        return op.attributes["sharding"]
    return _at(op, RESULTS, value.result_number)


def assign(value: ir.Value, hint: Hint) -> None:
    """Gives an operation's result a hint. A block's argument keeps its own."""
    if op := walk.owner(value):
        write(op, RESULTS, [hint if result == value else of(result) for result in op.results])


def write(op: ir.Operation, name: str, hints: Sequence[Hint]) -> None:
    if any(hint is not None for hint in hints):
        entries = [ir.UnitAttr.get() if hint is None else hint for hint in hints]
        op.attributes[name] = ir.ArrayAttr.get(entries)


def erase(op: ir.Operation) -> None:
    for name in filter(op.attributes.__contains__, (RESULTS, ARGUMENTS)):
        del op.attributes[name]


def _at(op: ir.Operation, name: str, number: int) -> Hint:
    entries = op.attributes[name] if name in op.attributes else ()  # noqa: SIM401
    is_given = number < len(entries) and not isinstance(entries[number], ir.UnitAttr)
    return entries[number] if is_given else None
