"""Pairs the manual computations of `shard_map`, which see nothing but their operands.

    r = shard_map(x -> f(x))                shard_map(x -> g(f(x)))
    shard_map(r -> g(r))            ->

A value is handed over as an array with an entry for each device, which no collective touches. Masks
and constants are rematerialized inside the computation that uses them.
"""

import math
from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from xla_ws.hlo import build, walk
from xla_ws.hlo.regions import captures, edit, remat, reshapes
from xla_ws.hlo.regions.pairs import Links, Pair, Prepare, precedes
from xla_ws.hlo.sharding import hints, shardy

type _Sharded = tuple[ir.Value, ir.Attribute]
"""An operand or a result of a manual computation, with its sharding."""


def inner_values(op: ir.Operation) -> dict[ir.Value, ir.Value]:
    return dict(zip(op.results, edit.terminator(edit.body(op)).operands, strict=True))


def join(forward: ir.Operation, backward: ir.Operation, prepare: Prepare) -> Pair | None:
    links = prepare(_links(forward, backward))
    if links is None:
        return None
    if links.is_cut_short:
        forward = _with_operands_of(backward, forward, links)
        links = _links(forward, backward)
    return _Computations(links)


def _with_operands_of(backward: ir.Operation, forward: ir.Operation, links: Links) -> ir.Operation:
    """Has `forward` also take what only the dots of `backward` read. Returns the new `forward`."""
    added: dict[ir.Value, _Sharded] = {}
    for argument, (operand, sharding) in _inputs_by_argument(backward).items():
        is_wanted = argument not in links.values and captures.is_multiplied(argument)
        if is_wanted and precedes(operand, forward, links.backward):
            added[argument] = operand, sharding
    argument_hints = [*_argument_hints(forward), *map(hints.of, added)]
    forward, _ = _with_inputs(forward, list(added.values()), [x.type for x in added])
    hints.write(forward, hints.ARGUMENTS, argument_hints)
    return forward


def _links(forward: ir.Operation, backward: ir.Operation) -> Links:
    """Links the residuals, and the inputs that both take under the same sharding."""
    values = {argument: x for argument, source, x in _passed_on(backward) if source == forward}
    forward_arguments = {given: x for x, given in _inputs_by_argument(forward).items()}
    for argument, given in _inputs_by_argument(backward).items():
        if given in forward_arguments and edit.is_array(argument):
            values[argument] = forward_arguments[given]
    return Links(edit.body(forward), edit.body(backward), values)


class _Computations(Pair):
    def _is_free(self, value: ir.Value) -> bool:
        return isinstance(value, ir.BlockArgument)

    def _can_capture(self, value: ir.Value) -> bool:
        return False

    def _hand_over(self, values: Sequence[ir.Value], to: ir.Operation) -> list[ir.Value]:
        stacked = [x for x in values if not self._is_free(x)]
        outside = _inputs_by_argument(self._forward)
        outside |= zip(stacked, self._stack(stacked), strict=True)
        types = [x.type if self._is_free(x) else _entry_type(x) for x in values]
        _, arguments = _with_inputs(self._backward, [outside[x] for x in values], types)
        with ir.InsertionPoint(to):
            return [build.reshaped(y, x.type.shape) for x, y in zip(values, arguments, strict=True)]

    def _stack(self, values: Sequence[ir.Value]) -> list[_Sharded]:
        """Gives the forward computation a new result for each value."""
        op, terminator = self._forward, edit.terminator(self._forward_block)
        with ir.InsertionPoint(terminator):
            entries = [build.reshaped(x, [1, *x.type.shape]) for x in values]
        edit.returning(self._forward_block, [*terminator.operands, *entries])
        shardings, devices = _by_device(self._backward, [x.type.rank for x in values])
        _set_shardings(op, "out", [*_shardings(op, "out"), *shardings])
        kept, added = list(op.results), [_entry_type(x, devices) for x in values]
        results = list(edit.rebuilt(op, op.operands, kept, added, _argument_hints(op)).results)
        return list(zip(results[len(kept) :], shardings, strict=True))

    def _drop_unused(self) -> None:
        _drop_unused_inputs(self._backward)
        _drop_unused_results(self._forward)
        _drop_unused_inputs(self._forward)


def sink_constants(op: ir.Operation) -> None:
    """Copies into `op` the constants that each device gets whole, unless they are weights."""
    body = edit.body(op)
    for operand, argument in zip(op.operands, body.arguments, strict=True):
        source = walk.owner(reshapes.origin(operand))
        if not source or source.name != "stablehlo.constant":
            continue
        if operand.type == argument.type and not captures.is_multiplied(argument):
            copy = source.clone(edit.at_start(body))
            hints.erase(copy.operation)
            argument.replace_all_uses_with(copy.result)
    _drop_unused_inputs(op)


def sink_expansions(op: ir.Operation) -> None:
    """Rematerializes inside `op` the masks that another manual computation makes for it."""
    passed = list(_passed_on(op))
    expansions = remat.expansions(value for _, _, value in passed)
    for argument, source, value in passed:
        if value not in expansions:
            continue
        needed = list(expansions[value])
        if any(map(walk.owner, needed)):
            continue  # Only the arguments of `source` can be had outside it.
        outside = _inputs_by_argument(source)
        op, copies = _with_inputs(op, [outside[x] for x in needed], [x.type for x in needed])
        with edit.at_start(edit.body(op)):
            mask = remat.copy(value, dict(zip(needed, copies, strict=True)))
        argument.replace_all_uses_with(mask)
    _drop_unused_inputs(op)
    for source in dict.fromkeys(source for _, source, _ in passed):
        _drop_unused_results(source)


def _passed_on(op: ir.Operation) -> Iterator[tuple[ir.Value, ir.Operation, ir.Value]]:
    """Each argument that another manual computation left on this device.

    It comes with that computation, and with its value there.
    """
    for argument, (operand, sharding) in _inputs_by_argument(op).items():
        result = reshapes.origin(operand)
        source = walk.owner(result)
        if not source or source.name != shardy.MANUAL or not edit.is_array(argument):
            continue
        i = list(source.results).index(result)
        same_axes = source.attributes["manual_axes"] == op.attributes["manual_axes"]
        if same_axes and _shardings(source, "out")[i] == sharding:
            yield argument, source, edit.terminator(edit.body(source)).operands[i]


def _inputs(op: ir.Operation) -> list[_Sharded]:
    return list(zip(op.operands, _shardings(op, "in"), strict=True))


def _inputs_by_argument(op: ir.Operation) -> dict[ir.Value, _Sharded]:
    return dict(zip(edit.body(op).arguments, _inputs(op), strict=True))


def _with_inputs(
    op: ir.Operation, added: Sequence[_Sharded], types: Sequence[ir.Type]
) -> tuple[ir.Operation, list[ir.Value]]:
    """Adds inputs whose shards have these `types`. Returns the new `op` and their arguments."""
    op = _taking(op, [*_inputs(op), *added], _argument_hints(op))
    return op, [edit.body(op).add_argument(local, op.location) for local in types]


def _drop_unused_inputs(op: ir.Operation) -> None:
    body, inputs = edit.body(op), _inputs(op)
    unused = [i for i, x in enumerate(body.arguments) if not walk.is_used(x)]
    arguments = [hint for i, hint in enumerate(_argument_hints(op)) if i not in unused]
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
    edit.rebuilt(op, op.operands, [op.results[i] for i in kept], arguments=_argument_hints(op))


def _taking(
    op: ir.Operation, inputs: Sequence[_Sharded], arguments: Sequence[hints.Hint]
) -> ir.Operation:
    """Rebuilds `op` with other inputs. The caller changes its block's arguments to suit."""
    _set_shardings(op, "in", [sharding for _, sharding in inputs])
    return edit.rebuilt(
        op, [operand for operand, _ in inputs], list(op.results), arguments=arguments
    )


def _argument_hints(op: ir.Operation) -> list[hints.Hint]:
    return [hints.of(x) for x in edit.body(op).arguments]


def _shardings(op: ir.Operation, side: str) -> list[ir.Attribute]:
    return list(sdy.TensorShardingPerValueAttr(op.attributes[f"{side}_shardings"]).shardings)


def _set_shardings(op: ir.Operation, side: str, shardings: Sequence[ir.Attribute]) -> None:
    op.attributes[f"{side}_shardings"] = sdy.TensorShardingPerValueAttr.get(shardings)


def _entry_type(value: ir.Value, entries: int = 1) -> ir.Type:
    return build.like(value, [entries, *value.type.shape])


def _by_device(op: ir.Operation, ranks: Sequence[int]) -> tuple[list[ir.Attribute], int]:
    """Shardings with a new first dimension over all manual axes, and that dimension's size."""
    model = [*_shardings(op, "in"), *_shardings(op, "out")][0]
    name, sizes = sdy.TensorShardingAttr(model).mesh_or_ref, shardy.axis_sizes(op, model)
    manual = list(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
    first = sdy.DimensionShardingAttr.get([sdy.AxisRefAttr.get(x) for x in manual], True)
    other = sdy.DimensionShardingAttr.get([], is_closed=len(manual) == len(sizes))
    shardings = [sdy.TensorShardingAttr.get(name, [first, *[other] * rank]) for rank in ranks]
    return shardings, math.prod(sizes[x] for x in manual)
