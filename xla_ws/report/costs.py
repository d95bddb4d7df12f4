"""What one run of a dot or a convolution costs one device. The report ranks by this."""

import math

from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.xla_baseline import Gemm
from xla_ws.fusion.plan import Skipped
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding.mesh import Mesh
from xla_ws.launch import xla_cost
from xla_ws.launch.roofline import LAUNCH
from xla_ws.targets.cards import Card

_SOFTMAX_PASSES = 1.5
"""For each dot around a softmax, how often XLA's other kernels read or write all of its scores."""


def flops(dot: Node, mesh: Mesh | None) -> int:
    return (
        2 * math.prod(dot_nodes.sizes(dot)) // _devices(dot, mesh)
        if dot_nodes.has_sizes(dot)
        else 0
    )


def seconds_of_dot(skipped: Skipped, mesh: Mesh | None, card: Card) -> float:
    """XLA's time, with the dot's share of a softmax that it is a part of."""
    dot = skipped.dot
    if not dot_nodes.has_sizes(dot):
        return 0
    gemm = Gemm.of(dot)
    if skipped.reason_name == "no-matrix":
        seconds = gemm.bytes / card.bandwidth
    else:
        has_bytes = all(x.dtype.itemsize == 1 for x in dot.factors)
        seconds = xla_cost.gemm_time(gemm, card, slowdown=0.5 if has_bytes else 1)
    if skipped.scores:
        seconds += _SOFTMAX_PASSES * skipped.scores.bytes / card.bandwidth
    return LAUNCH + seconds / _devices(dot, mesh)


def unstored_bytes(fusion: Fusion) -> int:
    """The size of a dot's result that is larger than all which the fusion reads and writes."""
    stored = max(x.size for x in (*fusion.inputs, *fusion.outputs))
    return max((dot.bytes for dot in fusion.dots if dot.size > stored), default=0)


def _devices(dot: Node, mesh: Mesh | None) -> int:
    """A dot that XLA partitions in its own way has the sizes of the whole, not those of a shard."""
    return math.prod(mesh.free.values()) if mesh and dot.sharding is None else 1
