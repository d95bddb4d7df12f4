"""Finds a nearest-neighbour upsampling before a convolution, which then reads the small array."""

from typing import NamedTuple

from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.indexing import Inexpressible, Space, extent, row_major, unravel
from xla_ws.hlo.graph import Convolution, Node

_WHOLE_TILES = 128
"""A tile then lies within one row of the small array. Rows of a multiple of this fill it."""


class Upsampling(NamedTuple):
    source: Node
    factors: dict[int, int]
    """How often each element is repeated along each spatial dimension."""


def before(node: Node) -> Upsampling | None:
    """That of a convolution's input, as `jnp.repeat` or a broadcast and a reshape write it."""
    convolution: Convolution = node.attributes["dot"].convolution
    image, spatial = node.operands[0], convolution.spatial
    is_plain = all(x.stride == x.input_dilation == x.kernel_dilation == 1 for x in spatial)
    if not is_plain or convolution.channels[0] != len(image.shape) - 1:
        return None
    space = Space(image=image.shape)
    try:
        found = space.refined_for(lambda: _followed(image, space))
    except Inexpressible:
        return None
    repeated = {d: factor for d, factor in found.factors.items() if factor > 1}
    fits = (
        repeated.keys() <= {x.input for x in spatial}
        and all(node.shape[x.result] % found.factors[x.input] == 0 for x in spatial)
        and all(node.operands[1].shape[x.kernel] >= found.factors[x.input] for x in spatial)
        and node.shape[spatial[-1].result] % (found.factors[spatial[-1].input] * _WHOLE_TILES) == 0
    )
    return found if repeated and fits else None


def _followed(image: Node, space: Space) -> Upsampling:
    whole = space.index("image")
    source, index = image, whole
    while source.op in ("reshape", "broadcast"):
        source, index = source.operands[0], indexing.before(source, index)
    dimensions = [at.nesting for at in unravel(whole, image.shape)]
    kept = [tuple(axis for axis in axes if axis in index.axes) for axes in dimensions]
    are_outermost = all(x == axes[: len(x)] for x, axes in zip(kept, dimensions, strict=True))
    if not are_outermost or index != row_major(sum(kept, ())):
        raise Inexpressible
    return Upsampling(source, {d: image.shape[d] // extent(x) for d, x in enumerate(kept)})
