"""The manual computations of `shard_map`, which see nothing but their operands."""

import math
from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from xla_ws.hlo import build, walk
from xla_ws.hlo.regions import captures, edit, remat, reshapes
from xla_ws.hlo.regions.pairs import Links, Pair, Prepare, precedes
from xla_ws.hlo.sharding import hints, shardy

type _Sharded = tuple[ir.Value, ir.Attribute]


def held(op: ir.Operation) -> dict[ir.Value, ir.Value]:
    return dict(zip(op.results, edit.terminator(edit.body(op)).operands, strict=True))


def join(forward: ir.Operation, backward: ir.Operation, prepare: Prepare) -> Pair | None:
    if (links := prepare(_links(forward, backward))) and links.is_cut_short:
        links = _links(_with_operands_of(backward, forward, links), backward)
    return _Computations(links) if links else None


def _with_operands_of(backward: ir.Operation, forward: ir.Operation, links: Links) -> ir.Operation:
    """`forward`, which now also takes what only the dots of `backward` read."""
    added = {
        x: (operand, sharding)
        for x, (operand, sharding) in zip(links.backward.arguments, _inputs(backward), strict=True)
        if x not in links.values and captures.is_multiplied(x)
        if precedes(operand, forward, links.backward)
    }
    known = [*_hints(forward), *map(hints.of, added)]
    forward, _ = _with_inputs(forward, list(added.values()), [x.type for x in added])
    hints.write(forward, hints.ARGUMENTS, known)
    return forward


def _links(forward: ir.Operation, backward: ir.Operation) -> Links:
    ours, theirs = edit.body(forward), edit.body(backward)
    residuals = {x: y for x, source, y in _passed_on(backward) if source == forward}
    inputs = dict(zip(_inputs(forward), ours.arguments, strict=True))
    both = zip(_inputs(backward), theirs.arguments, strict=True)
    shared = {x: inputs[key] for key, x in both if key in inputs and edit.is_array(x)}
    return Links(ours, theirs, residuals | shared)


class _Computations(Pair):
    def _is_free(self, value: ir.Value) -> bool:
        return isinstance(value, ir.BlockArgument)

    def _precedes(self, value: ir.Value) -> bool:
        return False

    def _hand_over(self, values: Sequence[ir.Value], to: ir.Operation) -> list[ir.Value]:
        """Each device's own value is an entry in an array, which no collective touches."""
        stacked = [x for x in values if not self._is_free(x)]
        there = dict(zip(self._ours.arguments, _inputs(self._forward), strict=True))
        there |= zip(stacked, self._stack(stacked), strict=True)
        types = [x.type if self._is_free(x) else _entry_type(x) for x in values]
        _, arguments = _with_inputs(self._backward, [there[x] for x in values], types)
        with ir.InsertionPoint(to):
            return [build.reshaped(y, x.type.shape) for x, y in zip(values, arguments, strict=True)]

    def _stack(self, values: Sequence[ir.Value]) -> list[_Sharded]:
        op, exit = self._forward, edit.terminator(self._ours)
        with ir.InsertionPoint(exit):
            entries = [build.reshaped(x, [1, *x.type.shape]) for x in values]
        edit.returning(self._ours, [*exit.operands, *entries])
        shardings, devices = _by_device(self._backward, [x.type.rank for x in values])
        _set_shardings(op, "out", [*_shardings(op, "out"), *shardings])
        kept, added = list(op.results), [_entry_type(x, devices) for x in values]
        results = list(edit.rebuilt(op, op.operands, kept, added, _hints(op)).results)
        return list(zip(results[len(kept) :], shardings, strict=True))

    def _drop_unused(self) -> None:
        _drop_unused_inputs(self._backward)
        _drop_unused_results(self._forward)
        _drop_unused_inputs(self._forward)


def sink_constants(op: ir.Operation) -> None:
    """Makes inside `op` the constants that each device gets whole, unless they are weights."""
    body = edit.body(op)
    for operand, argument in zip(op.operands, body.arguments, strict=True):
        source = walk.owner(reshapes.origin(operand))
        is_whole = source and source.name == "stablehlo.constant" and operand.type == argument.type
        if source and is_whole and not captures.is_multiplied(argument):
            copy = source.clone(edit.at_start(body))
            hints.erase(copy.operation)
            argument.replace_all_uses_with(copy.result)
    _drop_unused_inputs(op)


def sink_expansions(op: ir.Operation) -> None:
    """Makes inside `op` the masks that another manual computation makes for it."""
    passed = {x: (source, y) for x, source, y in _passed_on(op)}
    found = remat.expansions(y for _, y in passed.values())
    for argument, (source, value) in passed.items():
        if value in found and not any(map(walk.owner, parts := list(found[value]))):
            inputs = dict(zip(edit.body(source).arguments, _inputs(source), strict=True))
            op, copies = _with_inputs(op, [inputs[x] for x in parts], [x.type for x in parts])
            with edit.at_start(edit.body(op)):
                made = remat.copy(value, dict(zip(parts, copies, strict=True)))
            argument.replace_all_uses_with(made)
    _drop_unused_inputs(op)
    for source in dict.fromkeys(source for source, _ in passed.values()):
        _drop_unused_results(source)


def _passed_on(op: ir.Operation) -> Iterator[tuple[ir.Value, ir.Operation, ir.Value]]:
    """Each argument that another manual computation left on this device, and its value there."""
    for argument, (operand, sharding) in zip(edit.body(op).arguments, _inputs(op), strict=True):
        source = walk.owner(result := reshapes.origin(operand))
        if not source or source.name != shardy.MANUAL or not edit.is_array(argument):
            continue
        i = list(source.results).index(result)
        same_axes = source.attributes["manual_axes"] == op.attributes["manual_axes"]
        if same_axes and _shardings(source, "out")[i] == sharding:
            yield argument, source, edit.terminator(edit.body(source)).operands[i]


def _inputs(op: ir.Operation) -> list[_Sharded]:
    return list(zip(op.operands, _shardings(op, "in"), strict=True))


def _with_inputs(
    op: ir.Operation, added: Sequence[_Sharded], types: Sequence[ir.Type]
) -> tuple[ir.Operation, list[ir.Value]]:
    op = _taking(op, [*_inputs(op), *added], _hints(op))
    return op, [edit.body(op).add_argument(local, op.location) for local in types]


def _drop_unused_inputs(op: ir.Operation) -> None:
    body, inputs = edit.body(op), _inputs(op)
    unused = [i for i, x in enumerate(body.arguments) if not walk.is_used(x)]
    arguments = [hint for i, hint in enumerate(_hints(op)) if i not in unused]
    for i in reversed(unused):
        body.erase_argument(i)
    _taking(op, [x for i, x in enumerate(inputs) if i not in unused], arguments)
    edit.prune(inputs[i][0] for i in unused)


def _drop_unused_results(op: ir.Operation) -> None:
    body, shardings = edit.body(op), _shardings(op, "out")
    returned = list(edit.terminator(body).operands)
    kept = [i for i, x in enumerate(op.results) if walk.is_used(x)]
    edit.returning(body, [returned[i] for i in kept])
    edit.prune(returned)
    _set_shardings(op, "out", [shardings[i] for i in kept])
    edit.rebuilt(op, op.operands, [op.results[i] for i in kept], arguments=_hints(op))


def _taking(
    op: ir.Operation, inputs: Sequence[_Sharded], arguments: Sequence[hints.Hint]
) -> ir.Operation:
    _set_shardings(op, "in", [sharding for _, sharding in inputs])
    return edit.rebuilt(
        op, [operand for operand, _ in inputs], list(op.results), arguments=arguments
    )


def _hints(op: ir.Operation) -> list[hints.Hint]:
    return [hints.of(x) for x in edit.body(op).arguments]


def _shardings(op: ir.Operation, side: str) -> list[ir.Attribute]:
    return list(sdy.TensorShardingPerValueAttr(op.attributes[f"{side}_shardings"]).shardings)


def _set_shardings(op: ir.Operation, side: str, shardings: Sequence[ir.Attribute]) -> None:
    op.attributes[f"{side}_shardings"] = sdy.TensorShardingPerValueAttr.get(shardings)


def _entry_type(value: ir.Value, entries: int = 1) -> ir.Type:
    return build.like(value, [entries, *value.type.shape])


def _by_device(op: ir.Operation, ranks: Sequence[int]) -> tuple[list[ir.Attribute], int]:
    """Shardings with one more dimension, over all manual axes; and the size of that dimension."""
    model, *_ = *_shardings(op, "in"), *_shardings(op, "out")
    name, sizes = sdy.TensorShardingAttr(model).mesh_or_ref, shardy.axis_sizes(op, model)
    manual = list(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
    first = sdy.DimensionShardingAttr.get([sdy.AxisRefAttr.get(x) for x in manual], True)
    other = sdy.DimensionShardingAttr.get([], is_closed=len(manual) == len(sizes))
    shardings = [sdy.TensorShardingAttr.get(name, [first, *[other] * rank]) for rank in ranks]
    return shardings, math.prod(sizes[x] for x in manual)
