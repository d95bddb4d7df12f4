"""The tiling of either pass, for the code that both share."""

from xla_ws.emitters.attention import backward, forward
from xla_ws.emitters.attention.tiling import AttentionTiling
from xla_ws.fusion.attention.spec import AttentionBackwardSpec, AttentionSpec
from xla_ws.fusion.spec import KernelSpec


def tiling_of(spec: KernelSpec) -> AttentionTiling:
    if isinstance(spec, AttentionSpec):
        return forward.tiling_of(spec)
    assert isinstance(spec, AttentionBackwardSpec)
    return backward.tiling_of(spec)
