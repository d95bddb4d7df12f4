"""What keeps a kernel from reading quantized weights as they are stored."""

from collections.abc import Sequence

from xla_ws import dtypes
from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import dot_nodes, region
from xla_ws.fusion.ir.indexing import Inexpressible
from xla_ws.fusion.skinny_matmul import dots
from xla_ws.hlo.graph import Node
from xla_ws.options import Options
from xla_ws.utils.closure import closure

_GATHER = "stablehlo.gather"
_MAX_NODES = 256
_MOST_IN_A_WORD = 16
"""How many weights one stored element may hold."""


def why_dequantized(dot: Node, options: Options) -> Reason | None:
    """None if the dot's weights are not quantized, or if a kernel can read them in place."""
    weights = dot.operands[dots.weight_side(dot)]

    def is_large(node: Node) -> bool:
        return node.size * _MOST_IN_A_WORD >= weights.size

    def operands(node: Node) -> Sequence[Node]:
        return [x for x in node.operands if is_large(x)] if _only_decodes(node) else ()

    steps = list(closure([weights], operands, _MAX_NODES))
    stored = max(filter(_is_stored_levels, steps), key=lambda x: x.bytes, default=None)
    # Integers that save no memory are no levels. They may be random bits from a loop.
    if stored is None or stored.bytes >= weights.bytes:
        return None
    try:
        products = dots.extract([dot], options)
    except (Inexpressible, Refusal):
        return None
    read = products.inputs[products.dots[dot].rhs.source.input]
    if read is stored:
        return None
    cause = _blocker(steps) or products.blockers.get(read, "no kernel can follow their unpacking")
    return Reason(
        "quantized-weights",
        f"its weights {dot_nodes.spelled(stored)} cannot be read as they are stored: {cause}",
    )


def _only_decodes(node: Node) -> bool:
    if node.op in ("reduce", "input", "result") or node.is_dot:
        return False
    unpacks = "gather", "concatenate", "bitcast_convert", "convert"
    return node.is_known or node.op.removeprefix("stablehlo.") in unpacks


def _is_stored_levels(node: Node) -> bool:
    is_narrow = node.dtype.kind in "iu" or node.dtype in dtypes.STORAGE_ONLY
    is_drawn = any(x.op == "stablehlo.rng_bit_generator" for x in node.operands)
    return is_narrow and not is_drawn and node.op in ("input", "result", "stablehlo.constant")


def _blocker(steps: Sequence[Node]) -> str | None:
    """The step nearest to the dot that XLA has to write to memory."""
    for node in steps:
        if node.op == _GATHER:
            table = dot_nodes.spelled(node.operands[0])
            return f"decoding them takes the gather{_at(node)} from {table}"
        if _only_decodes(node) and not node.is_known:
            return f"no kernel computes the {node.op.removeprefix('stablehlo.')}{_at(node)}"
        is_float = dtypes.is_float(node.dtype) and node.is_pointwise
        if is_float and region.must_be_stored(node, (), but_for=lambda x: x.is_dot):
            return f"something else reads the dequantized array{_at(node)} too"
    return None


def _at(node: Node) -> str:
    source = node.locate()
    return f" at {source}" if source.line else ""
