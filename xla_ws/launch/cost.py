"""The time and the traffic of a whole fusion, from its family's estimate for one kernel."""

import dataclasses
import math

from xla_ws.dtypes import F32
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import ChainedDot, Load
from xla_ws.fusion.spec import Fusion, Result
from xla_ws.fusion.split import split
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch import xla_cost
from xla_ws.launch.family import Family, estimate
from xla_ws.launch.roofline import LAUNCH, copy_time
from xla_ws.launch.scaled import cost as scaled_cost
from xla_ws.targets.cards import DEFAULT_CARD, Card


def fusion_time(family: Family, fusion: Fusion, p: BlockLevelParameters, card: Card) -> float:
    """Seconds for the kernel and its host wrapper. Host code, stalls and copies come on top."""
    kernel = estimate(family, fusion.spec, p, card)
    if p.split_k > 1:
        seconds = _split_time(family, fusion, p, card)
    elif isinstance(fusion.wrapper, ChunkLoop):
        seconds = fusion.wrapper.count * kernel.running + _chunk_gemms(fusion, fusion.wrapper, card)
    elif fusion.wrapper:
        seconds = kernel.running + LAUNCH
    else:
        seconds = kernel.running
    around = scaled_cost.seconds(fusion, card) if fusion.spec.is_scaled else 0
    return seconds * (1 - kernel.skipped_share) + around


def _split_time(family: Family, fusion: Fusion, p: BlockLevelParameters, card: Card) -> float:
    """The kernel writes its parts. One more launch reads them, and all the epilogue's arrays."""
    launched = split(fusion, p.split_k)
    spec = launched.spec
    if launched.wrapper is None:
        return estimate(family, spec, p, card).running
    parts = sum(math.prod(y.shape) * y.dtype.itemsize for y in spec.outputs)
    epilogue = fusion.spec.bytes - sum(x.bytes for x in fusion.spec.expression.operands)
    return estimate(family, spec, p, card).running + LAUNCH + (parts + epilogue) / card.bandwidth


def _chunk_gemms(fusion: Fusion, loop: ChunkLoop, card: Card) -> float:
    """XLA still runs the dots, on chunks that are padded to suit it."""
    is_wide = loop.operand_type == F32
    gemms = (
        dataclasses.replace(gemm, unaligned_bytes=0, straddles=False, is_wide=is_wide)
        for gemm in fusion.baseline.gemms
    )
    return sum(LAUNCH + xla_cost.gemm_time(gemm, card) for gemm in gemms) + _padding(loop, card)


def _padding(loop: ChunkLoop, card: Card) -> float:
    """Unless the chunks come out even, XLA pads the dots' values and cuts their results back."""
    if loop.count * loop.width == loop.cut.size:
        return 0
    values = [dot.values for dot in loop.expression.of_type(ChainedDot).values()]
    arrays: list[Load | Result] = [*values, *loop.results]
    sizes = (extent(x.index.axes) * x.dtype.itemsize for x in arrays if loop.cut in x.index.axes)
    return sum(LAUNCH + 2 * size / card.bandwidth for size in sizes)


def copying_time(fusion: Fusion, card: Card) -> float:
    return sum(copy_time(copy, card) for copy in fusion.copies if not copy.is_shared)


def traffic(family: Family, fusion: Fusion, card: Card = DEFAULT_CARD) -> int:
    """The bytes to hold against `fusion.baseline.bytes`, with all that copies add to that gap."""
    copying = sum(copy.traffic for copy in fusion.copies if not copy.is_shared)
    copying -= xla_cost.from_sources(fusion, family.xla_profile(fusion), card).bytes
    copying += scaled_cost.traffic(fusion)
    if isinstance(fusion.wrapper, ChunkLoop):
        gemms = sum(gemm.bytes for gemm in fusion.baseline.gemms)
        return fusion.wrapper.count * fusion.spec.bytes + gemms + copying
    return fusion.spec.bytes + copying
