"""Shardy's attributes, read as meshes and shardings and written from them."""

import collections
import dataclasses
import functools

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from xla_ws.errors import Refusal
from xla_ws.hlo import decode, walk
from xla_ws.hlo.sharding import hints
from xla_ws.hlo.sharding.hints import Hint
from xla_ws.hlo.sharding.mesh import (
    Mesh,
    MeshAxes,
    MeshAxis,
    Sharding,
    count,
    factors,
    joined,
    spelled,
)
from xla_ws.pointwise import OPS

SHARDING = "sdy.sharding"
MANUAL = "sdy.manual_computation"
_SLICES = "stablehlo.slice", "stablehlo.dynamic_slice"


def results(op: ir.Operation) -> tuple[Hint, ...]:
    """The shardings that propagation has left on the results of `op`, if it has left any."""
    name = "out_shardings" if op.name == MANUAL else SHARDING
    return _each(op.attributes[name]) if name in op.attributes else ()


def arguments(op: ir.Operation) -> tuple[Hint, ...]:
    """The shardings that propagation has left on the arguments of its regions."""
    if op.name == "func.func" and "arg_attrs" in op.attributes:
        return tuple(x[SHARDING] if SHARDING in x else None for x in op.attributes["arg_attrs"])  # noqa: SIM401
    if op.name == MANUAL:
        manual = set(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
        return tuple(_without(manual, x) for x in _each(op.attributes["in_shardings"]))
    return results(op) if op.name == "stablehlo.while" else ()


def axis_sizes(op: ir.Operation, sharding: ir.Attribute) -> dict[str, int]:
    """The axes of the mesh that one of the operation's shardings names."""
    mesh = sdy.TensorShardingAttr(sharding).mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        while op.parent is not None:
            op = op.parent
        mesh = ir.SymbolTable(op)[mesh.value].attributes["mesh"]
    return dict(_mesh("", mesh).sizes)


def has_axes(attribute: ir.Attribute) -> bool:
    return any(d.axes for d in _dimensions(attribute))


def is_unreduced(hint: Hint) -> bool:
    return hint is not None and bool(sdy.TensorShardingAttr(hint).unreduced_axes)


def says_nothing(attribute: ir.Attribute) -> bool:
    is_open = not any(d.axes or d.is_closed for d in _dimensions(attribute))
    return is_open and not is_unreduced(attribute)


def suits(attribute: ir.Attribute, value: ir.Value) -> bool:
    """Whether it would make a constraint on `value` that is valid, and worth having."""
    rank = len(decode.array_type(value)[0])
    return rank == len(_dimensions(attribute)) > 0 and not is_unreduced(attribute)


def satisfies(given: ir.Attribute, wanted: ir.Attribute) -> bool:
    """Whether a value that is sharded as `given` meets the constraint `wanted`."""
    mine, theirs = (sdy.TensorShardingAttr(x).mesh_or_ref for x in (given, wanted))
    if mine != theirs and has_axes(given):
        return False
    for have, want in zip(_dimensions(given), _dimensions(wanted), strict=True):
        # An open dimension may have more axes than were asked for.
        axes = have.axes if want.is_closed else have.axes[: len(want.axes)]
        if axes != want.axes:
            return False
    return True


def may_communicate(op: ir.Operation) -> bool:
    """Whether it slices across shards, or an operand is sharded as its result is not."""
    if op.name in _SLICES and _slices_across_shards(op):
        return True
    if hints.of(op.result) is None:
        return False
    keeps_dimensions = op.name in hints.CONSTRAINTS or decode.name_of(op) in OPS

    def axes(value: ir.Value) -> list[tuple[int | None, ir.Attribute]]:
        """Each axis comes with its dimension, unless `op` may move that."""
        hint = hints.of(value)
        dimensions = enumerate([] if hint is None else _dimensions(hint))
        return [(d if keeps_dimensions else None, x) for d, y in dimensions for x in y.axes]

    return any(x not in axes(op.result) for operand in op.operands for x in axes(operand))


def _slices_across_shards(op: ir.Operation) -> bool:
    whole = op.operands[0]
    hint = hints.of(whole)
    if hint is None:
        return False
    sizes = zip(_dimensions(hint), whole.type.shape, op.result.type.shape, strict=False)
    return any(d.axes and before != after for d, before, after in sizes)


def written(sharding: Sharding, mesh: Mesh) -> ir.Attribute:
    """The attribute for a sharding, with every dimension closed."""

    def reference(axis: MeshAxis) -> ir.Attribute:
        part = None if axis.size == axis.whole else sdy.SubAxisInfoAttr.get(axis.outer, axis.size)
        return sdy.AxisRefAttr.get(axis.name, part)

    dimensions = [
        sdy.DimensionShardingAttr.get(list(map(reference, joined(axes))), is_closed=True)
        for axes in sharding.dimensions
    ]
    return sdy.TensorShardingAttr.get(mesh.symbol, dimensions)


class Meshes:
    """The meshes that a module declares."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._declared: dict[str, Mesh] = {}
        for op in walk.operations(module.body):
            if op.name == "sdy.mesh":
                symbol = op.attributes["sym_name"].value
                self._declared[symbol] = _mesh(symbol, op.attributes["mesh"])
        self._read: dict[tuple[ir.Attribute, Mesh], Sharding] = {}

    @functools.cached_property
    def main(self) -> Mesh | None:
        """The mesh that shards most of the arguments, or else the first with any axes."""
        given = (x for op in walk.operations(self._module.body) for x in arguments(op))
        used = collections.Counter(self._named(x) for x in given if x is not None and has_axes(x))
        declared = (mesh for mesh in self._declared.values() if mesh.sizes)
        return max(declared, key=used.__getitem__, default=None)

    def inside(self, op: ir.Operation, outside: Mesh) -> Mesh:
        """The mesh of the regions of `op`."""
        if op.name != MANUAL:
            return outside
        mesh = next(filter(None, map(self._named, (*arguments(op), *results(op)))), outside)
        manual = outside.manual.union(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
        return dataclasses.replace(mesh, manual=manual)

    def sharding(self, value: ir.Value, mesh: Mesh) -> Sharding | None:
        """None if the value has none. Raises `Refusal` if no kernel can work on such shards."""
        if (attribute := hints.of(value)) is None:
            return None
        if (attribute, mesh) not in self._read:
            self._read[attribute, mesh] = self._parsed(attribute, mesh)
        sharding, (shape, _) = self._read[attribute, mesh], decode.array_type(value)
        if len(shape) != len(sharding.dimensions):
            return None
        for size, axes in zip(shape, sharding.dimensions, strict=True):
            if size % count(axes):
                raise Refusal(
                    "uneven-shards",
                    f"its shards are uneven: {spelled(axes)} cuts a dimension of {size} in"
                    f" {count(axes)} (pad it to a multiple)",
                )
        return sharding

    def _parsed(self, attribute: ir.Attribute, mesh: Mesh) -> Sharding:
        if is_unreduced(attribute):
            raise Refusal(
                "unsupported-sharding", "the program keeps its result or an operand unreduced"
            )
        dimensions = [[sdy.AxisRefAttr(x) for x in d.axes] for d in _dimensions(attribute)]
        own = self._named(attribute)
        is_same = own and (own.sizes, own.device_ids) == (mesh.sizes, mesh.device_ids)
        if any(dimensions) and not is_same:
            raise Refusal(
                "unsupported-sharding",
                "it is sharded over another mesh than most of the program's arguments",
            )
        return Sharding(tuple(sum((_factors(x, mesh) for x in axes), ()) for axes in dimensions))

    def _named(self, attribute: ir.Attribute) -> Mesh | None:
        reference = sdy.TensorShardingAttr(attribute).mesh_or_ref
        is_symbol = isinstance(reference, ir.FlatSymbolRefAttr)
        return self._declared[reference.value] if is_symbol else None


def _mesh(symbol: str, attribute: ir.Attribute) -> Mesh:
    mesh = sdy.MeshAttr(attribute)
    sizes = tuple((axis.name, axis.size) for axis in map(sdy.MeshAxisAttr, mesh.axes))
    return Mesh(symbol, sizes, tuple(mesh.device_ids))


def _factors(reference: ir.Attribute, mesh: Mesh) -> MeshAxes:
    every = factors(reference.name, mesh.free.get(reference.name, 1))
    if reference.sub_axis_info is None:
        return every
    part = sdy.SubAxisInfoAttr(reference.sub_axis_info)
    found = tuple(x for x in every if part.pre_size <= x.outer < part.pre_size * part.size)
    if count(found) != part.size or found[0].outer != part.pre_size:
        raise Refusal(
            "unsupported-sharding",
            f"a reshape splits the mesh axis {reference.name} into unlike factors",
        )
    return found


def _without(manual: set[str], attribute: ir.Attribute) -> ir.Attribute:
    """Drops the `manual` axes, which no sharding inside a manual computation may name."""

    def free(axes: list[ir.Attribute]) -> list[ir.Attribute]:
        return [x for x in axes if sdy.AxisRefAttr(x).name not in manual]

    whole, cut = sdy.TensorShardingAttr(attribute), _dimensions(attribute)
    dimensions = [sdy.DimensionShardingAttr.get(free(d.axes), d.is_closed) for d in cut]
    replicated, unreduced = free(whole.replicated_axes), whole.unreduced_axes
    return sdy.TensorShardingAttr.get(whole.mesh_or_ref, dimensions, replicated, unreduced)


def _each(per_value: ir.Attribute) -> tuple[Hint, ...]:
    return tuple(sdy.TensorShardingPerValueAttr(per_value).shardings)


def _dimensions(attribute: ir.Attribute) -> list[ir.Attribute]:
    return list(
        map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(attribute).dimension_shardings)
    )
