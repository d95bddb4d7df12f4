"""What the families know of the portable lowering when they choose their tiles.

A kernel there has 255 registers a thread, so an SM holds eight warps. They are best in two CTAs,
since one multiplies while the other is at a barrier, a softmax or an epilogue.
"""

from collections.abc import Callable, Sequence

from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import WARPGROUP

CTAS_PER_SM = 2

ROWS_AND_WARPS = (128, 4), (256, 8), (128, 8), (64, 4)
"""With 32 rows, a warp uses each fragment of the right operand twice."""


def ctas(p: BlockLevelParameters, card: Card) -> int:
    """How many CTAs of a kernel with MMAs are meant to share an SM, on any card."""
    return _ctas(p.warps) if card.architecture.is_portable else 1


def shared_memory(warps: int, card: Card) -> int:
    """What a CTA may use, if eight warps are to fit on an SM."""
    return card.shared_memory_for(_ctas(warps))


def fitting[P: BlockLevelParameters](
    tiles: Sequence[P], size: Callable[[P], int], card: Card
) -> list[P]:
    """Those whose shared memory lets eight warps onto an SM, or else those that fit at all."""
    paired = [p for p in tiles if size(p) <= shared_memory(p.warps, card)]
    return paired or [p for p in tiles if size(p) <= card.shared_memory]


def _ctas(warps: int) -> int:
    return max(CTAS_PER_SM * WARPGROUP // warps, 1)
