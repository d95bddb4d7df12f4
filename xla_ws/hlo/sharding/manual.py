"""Calls a function of local shapes from a block whose shapes are those of the whole arrays."""

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from xla_ws.hlo import build, decode, walk
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding import shardy
from xla_ws.hlo.sharding.mesh import Mesh, MeshAxes, Sharding, factors, without

ALL_REDUCE = "xla_ws.all_reduce."
"""A replacement asks for an all-reduce by this custom call, with `add` or `maximum` appended."""

_IDENTITIES = {"add": 0, "maximum": float("-inf")}


def call(
    function: str,
    operands: Sequence[ir.Value],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    mesh: Mesh,
    across: MeshAxes,
) -> tuple[ir.Operation, list[ir.Value]]:
    """Returns the manual computation, and the whole outputs. The function reduces `across` itself.

    The devices' parts of any other sum leave the computation stacked along a new first dimension.
    XLA then adds them up with the collective that it would have used for the dot. A value that only
    kernels read stays stacked.
    """
    partials = [without(y.sharding.partial, across) if y.sharding else () for y in outputs]
    in_shardings = [_stacked(x, (), mesh) for x in inputs]
    out_shardings = [_stacked(y, axes, mesh) for y, axes in zip(outputs, partials, strict=True)]
    shard_types = list(map(_shard_type, outputs, out_shardings))
    op = sdy.ManualComputationOp(
        [_resized(x, s.whole(x.shape)) for x, s in zip(shard_types, out_shardings, strict=True)],
        operands,
        sdy.TensorShardingPerValueAttr.get([shardy.written(x, mesh) for x in in_shardings]),
        sdy.TensorShardingPerValueAttr.get([shardy.written(y, mesh) for y in out_shardings]),
        sdy.ManualAxesAttr.get([ir.StringAttr.get(name) for name in mesh.free]),
    )
    body = op.body.blocks.append(*map(_shard_type, inputs, in_shardings))
    with ir.InsertionPoint(body):
        arguments = list(map(_as_type, body.arguments, map(decode.tensor_type, inputs)))
        results = func.CallOp(list(map(decode.tensor_type, outputs)), function, arguments).results
        sdy.ReturnOp(list(map(_as_type, results, shard_types)))
    return op.operation, list(map(_total, op.results, outputs, partials))


def _stacked(node: Node, partial: MeshAxes, mesh: Mesh) -> Sharding:
    """The sharding outside the computation. What differs by device has a new first dimension."""
    if node.sharding is None:
        everywhere = tuple(x for name, size in mesh.free.items() for x in factors(name, size))
        return Sharding((everywhere, *Sharding.replicated(len(node.shape)).dimensions))
    if partial:
        return Sharding((partial, *node.sharding.dimensions))
    return Sharding(node.sharding.dimensions)


def adapt(replacement: ir.Module, mesh: Mesh | None, across: MeshAxes) -> None:
    """Makes a function that was lowered for one device run on each."""
    for op in walk.collected(replacement.operation, stablehlo.CustomCallOp):
        if shardy.SHARDING in op.attributes:  # A callback's, which names the first device.
            del op.attributes[shardy.SHARDING]
        if (target := op.attributes["call_target_name"].value).startswith(ALL_REDUCE):
            assert mesh
            with ir.InsertionPoint(op), op.location:
                total = _all_reduce(target.removeprefix(ALL_REDUCE), op.operands[0], mesh, across)
            op.result.replace_all_uses_with(total)
            op.erase()
    for op in walk.operations(replacement.body):
        if op.name == "sdy.mesh":
            op.erase()


def _all_reduce(reducer: str, value: ir.Value, mesh: Mesh, across: MeshAxes) -> ir.Value:
    op = stablehlo.AllReduceOp(
        [value.type],
        [value],
        ir.DenseIntElementsAttr.get(mesh.groups(across).astype("int64", order="C")),
        channel_handle=stablehlo.ChannelHandle.get(1, 1),
        use_global_device_ids=True,
    )
    body = op.computation.blocks.append(*[build.like(value, ())] * 2)
    with ir.InsertionPoint(body):
        stablehlo.return_([getattr(stablehlo, reducer)(*body.arguments)])
    return op.result


def _total(parts: ir.Value, node: Node, partial: MeshAxes) -> ir.Value:
    if not partial:
        return parts
    reducer = node.attributes.get("reducer", "add")
    return build.reduce(reducer, parts, build.full(_IDENTITIES[reducer], parts, ()), [0])


def _shard_type(node: Node, sharding: Sharding) -> ir.Type:
    stack = (1,) * (len(sharding.dimensions) - len(node.shape))
    return _resized(decode.tensor_type(node), stack + node.shape)


def _resized(tensor: ir.Type, shape: Sequence[int]) -> ir.Type:
    return ir.RankedTensorType.get(shape, tensor.element_type)


def _as_type(value: ir.Value, tensor: ir.Type) -> ir.Value:
    return value if value.type == tensor else stablehlo.reshape(tensor, value)
