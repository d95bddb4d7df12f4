"""The dots that multiply no matrices, of which a reason about GEMMs would be untrue."""

from xla_ws.errors import Reason
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.hlo.graph import Node

_ABOUT_GEMMS = (
    "nothing-to-fuse",
    "no-gain",
    "input-copies",
    "launch-time",
    "highest-precision",
    "full-f32",
)


def sharpened(reason: Reason, dot: Node) -> Reason:
    if dot.op != "dot" or reason.name not in _ABOUT_GEMMS:
        return reason
    _, m, n, k = dot_nodes.sizes(dot)
    if k == 1:
        return Reason("no-matrix", "it sums over nothing, so XLA runs it as a pointwise product")
    if m == n == 1:
        return Reason("no-matrix", "it multiplies two vectors, so XLA runs it as a reduction")
    return reason
