"""XLA's frontend attributes, which `set_xla_metadata` and `compute_on` put on operations.

A few say where, when or with what an operation must run, and those pin it. Any other is a hint or
a label, often set around a whole step, and passes to whatever takes the operation's place.
"""

from collections.abc import Iterable

from jax.extend.mlir import ir

ATTRIBUTES = "mhlo.frontend_attributes"

_PINS = (
    "_xla_compute_type",
    "_xla_stream_annotation",
    "_scheduling_group_id",
    "scheduling_group",
    "_xla_collective_matmul",
    "_xla_multi_module_call",
    "MUST_FUSE",
    "MAXIMAL_FUSE",
)
_INLINEABLE = "inlineable"
"""It speaks of one call alone, so nothing inherits it."""

type Attributes = dict[str, ir.Attribute]


def pin(op: ir.Operation) -> str | None:
    """The name of an attribute of `op` that a rewrite would break, if it has one."""
    if "no_inline" in op.attributes:
        return "no_inline"
    if not (attributes := _all(op)):
        return None
    for name in _PINS:
        if name in attributes:
            return name
    if op.name == "func.call" and str(attributes.get(_INLINEABLE)) == '"false"':
        return _INLINEABLE
    return None


def inheritable(operations: Iterable[ir.Operation]) -> Attributes:
    """The attributes that a replacement of these operations gets. The first of a name wins."""
    found: Attributes = {}
    for op in operations:
        found = _all(op) | found
    return {name: x for name, x in found.items() if name != _INLINEABLE and name not in _PINS}


def add(op: ir.Operation, attributes: Attributes) -> None:
    """Adds attributes to `op`. Those that it has already keep their values."""
    if attributes:
        op.attributes[ATTRIBUTES] = ir.DictAttr.get(attributes | _all(op), op.context)


def replace(op: ir.Operation, value: ir.Value) -> None:
    """Has the users of the result of `op` read `value`, whose operation inherits from `op`."""
    if isinstance(value, ir.OpResult):
        add(value.owner.operation, inheritable([op]))
    op.result.replace_all_uses_with(value)


def _all(op: ir.Operation) -> Attributes:
    if ATTRIBUTES not in op.attributes:
        return {}
    attributes = op.attributes[ATTRIBUTES]
    return {x.name: x.attr for x in attributes} if isinstance(attributes, ir.DictAttr) else {}
