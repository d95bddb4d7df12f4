"""Calls a function of local shapes from a block whose shapes are those of the whole arrays."""

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from xla_ws.hlo import build, decode, walk
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding import shardy
from xla_ws.hlo.sharding.mesh import Mesh, MeshAxes, Sharding, factors, without

ALL_REDUCE = "xla_ws.all_reduce."
"""With `add` or `maximum` appended, the custom call by which a replacement asks for one."""

_STARTS = {"add": 0.0, "maximum": float("-inf")}


def call(
    function: str,
    operands: Sequence[ir.Value],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    mesh: Mesh,
    across: MeshAxes,
) -> tuple[ir.Operation, list[ir.Value]]:
    """The manual computation, and the whole outputs. The function itself reduces `across`.

    The devices' parts of a sum leave it stacked, and XLA adds them up with the collective that it
    would have used for the dot. A value that only kernels read stays stacked.
    """
    everywhere = sum((factors(*axis) for axis in mesh.free.items()), ())

    def stacked(node: Node, axes: MeshAxes) -> Sharding:
        if node.sharding is None:
            return Sharding((everywhere, *Sharding.replicated(len(node.shape)).dimensions))
        return Sharding((axes,) * bool(axes) + node.sharding.dimensions)

    partials = [without(y.sharding.partial, across) if y.sharding else () for y in outputs]
    given, giving = [stacked(x, ()) for x in inputs], list(map(stacked, outputs, partials))
    local = list(map(_shard_type, outputs, giving))
    op = sdy.ManualComputationOp(
        [_resized(kind, s.whole(kind.shape)) for kind, s in zip(local, giving, strict=True)],
        operands,
        sdy.TensorShardingPerValueAttr.get([shardy.written(x, mesh) for x in given]),
        sdy.TensorShardingPerValueAttr.get([shardy.written(y, mesh) for y in giving]),
        sdy.ManualAxesAttr.get([ir.StringAttr.get(name) for name in mesh.free]),
    )
    body = op.body.blocks.append(*map(_shard_type, inputs, given))
    with ir.InsertionPoint(body):
        arguments = list(map(_as_type, body.arguments, map(decode.tensor_type, inputs)))
        results = func.CallOp(list(map(decode.tensor_type, outputs)), function, arguments).results
        sdy.ReturnOp(list(map(_as_type, results, local)))
    return op.operation, list(map(_total, op.results, outputs, partials))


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


def _all_reduce(fold: str, value: ir.Value, mesh: Mesh, across: MeshAxes) -> ir.Value:
    op = stablehlo.AllReduceOp(
        [value.type],
        [value],
        ir.DenseIntElementsAttr.get(mesh.groups(across).astype("int64", order="C")),
        channel_handle=stablehlo.ChannelHandle.get(1, 1),
        use_global_device_ids=True,
    )
    body = op.computation.blocks.append(*[build.like(value, ())] * 2)
    with ir.InsertionPoint(body):
        stablehlo.return_([getattr(stablehlo, fold)(*body.arguments)])
    return op.result


def _total(parts: ir.Value, node: Node, partial: MeshAxes) -> ir.Value:
    if not partial:
        return parts
    fold = node.attributes.get("reducer", "add")
    return build.reduce(fold, parts, build.full(_STARTS[fold], parts, ()), [0])


def _shard_type(node: Node, sharding: Sharding) -> ir.Type:
    stack = (1,) * (len(sharding.dimensions) - len(node.shape))
    return _resized(decode.tensor_type(node), stack + node.shape)


def _resized(kind: ir.Type, shape: Sequence[int]) -> ir.Type:
    return ir.RankedTensorType.get(shape, kind.element_type)


def _as_type(value: ir.Value, kind: ir.Type) -> ir.Value:
    return value if value.type == kind else stablehlo.reshape(kind, value)
