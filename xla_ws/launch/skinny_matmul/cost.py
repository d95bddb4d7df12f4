"""A roofline for a skinny matmul: the bytes of its weights, and the work to decode them."""

import functools
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.emitters.ir.terms import Var
from xla_ws.emitters.parts import pairs, prologue, split_operands
from xla_ws.emitters.parts.tile import Side
from xla_ws.emitters.skinny_matmul import activations, main_loop
from xla_ws.emitters.skinny_matmul.operands import is_decoded
from xla_ws.emitters.skinny_matmul.parameters import SkinnyParameters
from xla_ws.emitters.skinny_matmul.tiling import tiling_of
from xla_ws.fusion.analysis import operands
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec
from xla_ws.launch.roofline import (
    FIXUP,
    ISSUE_SLOTS,
    L2_BYTES_WITH_ALL,
    LAUNCH,
    OPERAND_BYTES,
    overlapped,
)
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import WARPGROUP_THREADS
from xla_ws.utils.integers import ceil_div

XLA_RAMP = 1.3e-6
_RAMP = 1e-6
"""From the launch to the first weights, and from the last to the end of the epilogue."""
_PROLOGUE = 0.5e-6
"""The part of the activations' prologue that the ring of weights does not hide."""
_STEP_CYCLES = 150
_ITEM_CYCLES = 800
_SLOTS_TO_NARROW = 1
_STALLS = 2.2
"""The time that decoding takes, over that of its issue slots. The MMAs hide none of it."""
_IN_STEP = 1.25
"""Two warpgroups of one consumer wait for each other at barriers."""
_LOAD_CYCLES = 900
"""What a step waits for activations that the threads load in it."""
_BOOST = 1.25
"""The clock of a kernel that waits for memory, over that under sustained matrix work."""


@dataclass(frozen=True)
class Counts:
    """What the largest item has. Its `steps` are those of the whole sum."""

    items: int
    steps: int
    run: int
    rows: int
    panels: int
    lanes: int
    panel_bytes: int
    step_bytes: int
    accumulator_columns: int
    registers: int
    """What a thread holds at once, of accumulators, of operands and of what it has prefetched."""
    computes_activations: bool
    """Whether each step does, for want of room to keep them."""

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(spec: SkinnySpec, p: SkinnyParameters) -> "Counts":
        tiling, weights = tiling_of(spec, p.tile_m), spec.dots[0].rhs
        rows, panels = p.rows_for(extent(spec.rows)), tiling.most_panels
        terms = Side(tiling.depth.run, 0, p.tile_k, Var("terms"))

        def columns(load: Load) -> int:
            is_vector = set(terms.axes).isdisjoint(load.axes)
            return 1 if is_vector else p.tile_k // prologue.repeats(load, terms)

        panel_bytes = p.tile_m * columns(weights.source) * weights.source.dtype.itemsize
        accumulators = panels * tiling.lanes * rows * (2 if main_loop.adds_by_threads(spec) else 1)
        registers, step_bytes = accumulators // 2, panels * panel_bytes
        if is_decoded(weights, spec):
            in_flight = min(panels * tiling.lanes, 2) * weights.parts * p.tile_k // 4
            beside = (x for x in weights.sources if x != weights.source)
            small = sum(4 * min(columns(x), p.tile_k // 4) for x in beside)
            words = min(columns(weights.source), p.tile_k // 2) // (2 if tiling.lanes > 1 else 1)
            registers += in_flight + words + panels * tiling.lanes * small
        are_copied = activations.are_copied(spec, tiling.depth)
        computes = not are_copied and not activations.resident_steps(spec, tiling.depth, p)
        if are_copied:
            step_bytes += rows * p.tile_k * OPERAND_BYTES
        if computes:
            words = sum(x.dtype.itemsize for x in spec.activations.sources) // 2
            registers += words * rows * p.tile_k // (p.warpgroups * WARPGROUP_THREADS)
        items = ceil_div(extent(spec.rows), rows) * sum(x.count for x in tiling.blocks)
        return Counts(
            items=items,
            steps=tiling.depth.steps(p.tile_k),
            run=extent(tiling.depth.run),
            rows=rows,
            panels=panels,
            lanes=tiling.lanes,
            panel_bytes=panel_bytes,
            step_bytes=step_bytes,
            accumulator_columns=accumulators,
            registers=registers,
            computes_activations=computes,
        )

    def waves(self, card: Card, parts: int = 1) -> int:
        return ceil_div(self.items * parts, card.sms)


def seconds(spec: SkinnySpec, p: SkinnyParameters, card: Card) -> float:
    counts = Counts.of(spec, p)
    sums = counts.panels * counts.lanes * p.tile_m * min(counts.rows, extent(spec.rows))
    passing = sums * dtypes.F32.itemsize / L2_BYTES_WITH_ALL
    step = max(_computing(spec, p, counts, card), counts.step_bytes / L2_BYTES_WITH_ALL)
    item = ceil_div(counts.steps, spec.parts) * step + _ITEM_CYCLES + passing
    clock = card.clock * _BOOST
    busy = overlapped(counts.waves(card, spec.parts) * item / clock, spec.bytes / card.bandwidth)
    starting = _PROLOGUE if spec.activations.is_computed else 0
    finishing = spec.parts * passing / clock + (FIXUP if spec.parts > 1 else 0)
    return LAUNCH + _RAMP + starting + busy + finishing


def _computing(spec: SkinnySpec, p: SkinnyParameters, counts: Counts, card: Card) -> float:
    """The cycles of a step, but for its copies."""
    weights, x = spec.dots[0].rhs, spec.activations
    elements = counts.panels * counts.lanes * p.tile_m * p.tile_k
    mmas = len(split_operands.products(weights.parts, x.parts))
    cycles = _STEP_CYCLES + mmas * elements * counts.rows * _BOOST / card.own_fmas
    slots = 0.0
    if is_decoded(weights, spec):
        own = operands.slots(weights, weights.source.axes)
        slots += elements * (own + _SLOTS_TO_NARROW * weights.parts)
        slots /= 2 if pairs.applies(weights, spec.operand_type) else 1
    if counts.computes_activations:
        slots += counts.rows * p.tile_k * (operands.slots(x, spec.contracted) + 2 * x.parts)
        cycles += _LOAD_CYCLES
    return cycles + _STALLS * slots / ISSUE_SLOTS * (_IN_STEP if p.warpgroups > 1 else 1)
