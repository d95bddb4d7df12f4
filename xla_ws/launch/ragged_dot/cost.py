"""A ragged dot is priced as a matmul, with the tiles and the steps that even groups would give."""

import dataclasses

from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, tiling_of
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ragged_dot.spec import RaggedDotSpec
from xla_ws.launch.family import Estimate
from xla_ws.launch.matmul import cost
from xla_ws.launch.roofline import SMALL_KERNEL
from xla_ws.targets.cards import Card

_TABLE_KERNELS = 2
"""A kernel's share of those that make the tables of a layer."""


def seconds(spec: RaggedDotSpec, p: MatmulParameters, card: Card) -> Estimate:
    estimate = cost.seconds(spec, p, card, amortizes_fetch=True, counts=_expected(spec, p))
    return dataclasses.replace(estimate, running=estimate.running + _TABLE_KERNELS * SMALL_KERNEL)


def _expected(spec: RaggedDotSpec, p: MatmulParameters) -> Counts:
    tiling = tiling_of(spec)
    counts, length, groups = Counts.of(tiling, p), extent(spec.groups.ragged), spec.sizes["groups"]
    if spec.groups.are_contracted:
        steps = max(round(_pieces(length, groups, p.tile_k) / groups), 1)
        return dataclasses.replace(
            counts, steps=tuple(steps * extent(x.outer_k) for x in tiling.phases)
        )
    m = _pieces(length, groups, p.tile_m)
    return dataclasses.replace(counts, m=m, tiles=counts.tiles // counts.m * m)


def _pieces(length: int, groups: int, size: int) -> int:
    """A group's last piece is half empty on average, and a short group has one all the same."""
    return min(max((length + groups * size // 2) // size, groups), length)
