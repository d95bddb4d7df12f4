"""What the families of the forward and the backward pass have in common."""

from collections.abc import Iterator

from xla_ws.emitters.attention.parameters import AttentionParameters
from xla_ws.emitters.attention.tiling import padded
from xla_ws.emitters.parameters import MAX_BAND, StoredParameters
from xla_ws.errors import ParameterError
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import ChainedDot
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.attention.tiling import tiling_of
from xla_ws.targets.cards import Card
from xla_ws.utils.integers import ceil_div

MOST_DECODED = 8192
"""The elements of a cache that a warpgroup has the registers to decode at once."""
_BAND_WAVES = 1.5
"""The waves of tiles in a swizzle group. Its short tiles can then fill in behind its long ones."""


def band_of_heads(spec: KernelSpec, tile_m: int, card: Card) -> int:
    tiling = tiling_of(spec)
    bands = max(int(tiling.tiles(tile_m) / (_BAND_WAVES * card.sms)), 1)
    return min(ceil_div(extent(tiling.outer), bands), MAX_BAND)


def other_depth(p: AttentionParameters) -> StoredParameters:
    return {"stages": 2 if p.stages > 2 else 3}


def other_schedules(p: AttentionParameters) -> Iterator[StoredParameters]:
    yield {"band": 1}
    yield {"persistent": not p.persistent}
    yield {"alternate": not p.alternate}


def check_depth(spec: KernelSpec, p: AttentionParameters) -> None:
    depth = padded(spec.contracted)
    if p.tile_k != depth:
        message = f"attention takes a whole head in one step, so tile_k is {depth}, not {p.tile_k}"
        raise ParameterError("tile_k", message)


def accumulator_columns(spec: KernelSpec, p: AttentionParameters) -> int:
    """The least that a consumer holds: a tile of each dot, and the widest chained dot."""
    widths = (padded(dot.along) for dot in spec.expression.of_type(ChainedDot).values())
    return max(widths, default=0) + len(spec.dots) * p.tile_n
