"""Part of a graph as a module of its own, at the shapes that one device sees."""

from collections.abc import Collection, Mapping, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from xla_ws.hlo import build, decode, walk
from xla_ws.hlo.graph import Node
from xla_ws.utils.closure import closure


def excerpt(
    values: Mapping[Node, ir.Value], arguments: Sequence[Node], results: Sequence[Node]
) -> ir.Module:
    """All between the `arguments` and the `results` must be known, or an `all_reduce`."""
    module = ir.Module.create()
    types = [list(map(decode.tensor_type, nodes)) for nodes in (arguments, results)]
    function = func.FuncOp("main", tuple(types), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(block := function.add_entry_block()):
        made = dict(zip(arguments, block.arguments, strict=True))
        for node in sorted(between(arguments, results), key=lambda node: node.position):
            made[node] = _made(node, [made[x] for x in node.operands], values)
        func.ReturnOp([made[y] for y in results])
    module.operation.verify()
    return module


def between(arguments: Sequence[Node], results: Sequence[Node]) -> list[Node]:
    """The results and all that they come from, as far as the `arguments` or an opaque node."""
    given = set(arguments)

    def operands(node: Node) -> Sequence[Node]:
        return node.operands if node not in given and is_computed(node, given) else ()

    return [node for node in closure(results, operands, limit=2**62) if node not in given]


def is_computed(node: Node, arguments: Collection[Node]) -> bool:
    """A gather or an update is, if a kernel reaches into its first operand in its place."""
    if node.attributes.keys() & {"takes_rows", "reads", "writes"}:
        whole = node.operands[0]
        while whole not in arguments and (whole.is_view or "reads" in whole.attributes):
            whole = whole.operands[0]
        return whole in arguments
    return is_plain(node) or node.op == "argmax"


def is_plain(node: Node) -> bool:
    return node.is_known or node.op == "all_reduce"


def _made(node: Node, operands: list[ir.Value], values: Mapping[Node, ir.Value]) -> ir.Value:
    """Builds one node. Sizes come from the node, since the operation's are the whole array's."""
    kind, given = decode.tensor_type(node), node.attributes
    match node.op:
        case "all_reduce":
            return operands[0]
        case "reshape":
            return stablehlo.reshape(kind, operands[0])
        case "broadcast":
            return stablehlo.broadcast_in_dim(kind, operands[0], given["dimensions"])
        case "slice":
            spans = zip(given["starts"], given["strides"], node.shape, strict=True)
            limits = [start + stride * (size - 1) + 1 for start, stride, size in spans]
            return stablehlo.slice(operands[0], given["starts"], limits, given["strides"])
        case "reduce":
            return build.reduce(given["reducer"], operands[0], operands[1], given["dimensions"])
    op = walk.owner(values[node])
    assert op
    if node.op == "constant":
        element = op.attributes["value"].get_splat_value()
        return stablehlo.constant(ir.DenseElementsAttr.get_splat(kind, element))
    if len(op.regions):  # It is in no partitioned module, so its types are right.
        clone = op.clone(ir.InsertionPoint.current)
        for n, operand in enumerate(operands):
            clone.operands[n] = operand
        return clone.results[len(clone.results) - 1]
    own = {name: op.attributes[name] for name in op.attributes if "." not in name}
    return ir.Operation.create(op.name, [kind], operands, own).result
