"""Our attributes on a user's dots, as plain Python values."""

from typing import Any

from jax.extend.mlir import ir

CONFIG = "xla_ws.config"
SITE = "xla_ws.site"
"""A dot's number in the original module, which its copies inherit."""


def read(op: ir.Operation, name: str) -> Any:
    return _value(op.attributes[name]) if name in op.attributes else None


def write(op: ir.Operation, name: str, value: Any) -> None:
    """Sets an attribute. A value of None removes it."""
    if value is not None:
        with op.context:
            op.attributes[name] = _attribute(value)
    elif name in op.attributes:
        del op.attributes[name]


def inherit(survivor: ir.Operation, twin: ir.Operation) -> None:
    """Keeps the config of `twin`, an equal dot that is about to be merged into `survivor`."""
    if CONFIG in twin.attributes and CONFIG not in survivor.attributes:
        survivor.attributes[CONFIG] = twin.attributes[CONFIG]


def move(old: ir.Operation, new: ir.Operation) -> None:
    """For a dot that takes the place of another."""
    for name in filter(old.attributes.__contains__, (CONFIG, SITE)):
        new.attributes[name] = old.attributes[name]


def _value(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {x.name: _value(x.attr) for x in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return list(map(_value, attribute))
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    is_plain = isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr)
    return attribute.value if is_plain else str(attribute)


def _attribute(value: Any) -> ir.Attribute:
    match value:
        case dict():
            return ir.DictAttr.get({name: _attribute(x) for name, x in value.items()})
        case list():
            return ir.ArrayAttr.get(list(map(_attribute, value)))
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return ir.StringAttr.get(value)
