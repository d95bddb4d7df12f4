"""The parameters of attention's kernels. In both passes `tile_k` is the padded head dimension."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from xla_ws.emitters.parameters import BlockLevelParameters


@dataclass(frozen=True)
class AttentionParameters(BlockLevelParameters):
    """Those that both passes have. The backward pass has no others."""

    persistent: bool = True
    """There is at most one CTA to an SM, and it loops over tiles."""

    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "resident": "only attention's forward pass has resident queries",
        "deferred": "only a matmul defers its epilogue",
    }


@dataclass(frozen=True)
class ForwardParameters(AttentionParameters):
    resident: bool = False
    """The queries stay in registers, so that each step reads less shared memory."""

    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "deferred": AttentionParameters.UNSUPPORTED["deferred"]
    }
