"""The rewrites that put each softmax of a block in the form that tiles can follow, in order."""

from jax.extend.mlir import ir

from xla_ws.hlo import flow, walk
from xla_ws.hlo.canonicalize import (
    concatenations,
    one_hots,
    pads,
    picks,
    reductions,
    slices,
    tangents,
    tiles,
    updates,
)
from xla_ws.hlo.canonicalize.losses import factors, far_maxima, order, products, projections


def prepare(block: ir.Block) -> None:
    concatenations.split_softmaxes(block)
    if walk.named(block, "stablehlo.exponential"):
        if walk.named(block, "stablehlo.scatter"):
            updates.rewrite(block)
        losses = projections.find(block)
        for projection in losses:
            products.expand(projection)
        picks.expand_picks(block)
        one_hots.close_sums(block)
        if slices.widen_softmaxes(block):
            one_hots.close_sums(block)  # Widening builds sums of its own.
        _finish_attention(block)
        pads.concatenate_dots(block)
        if losses:
            _finish_losses(block)


def _finish_attention(block: ir.Block) -> None:
    softmaxes = tiles.softmaxes(block)
    for softmax in softmaxes:
        reductions.reduce_keys_first(softmax)
    if reductions.split_sums_of_layers(softmaxes):
        flow.erase_unused(block)
        softmaxes = tiles.softmaxes(block)
    for softmax in softmaxes:
        tangents.separate(softmax)


def _finish_losses(block: ir.Block) -> None:
    losses = projections.find(block)
    order.teachers_first(losses)
    for projection in losses:
        factors.move_past_dots(projection)
    localized = [projection for projection in losses if far_maxima.localize(projection)]
    if localized:
        flow.erase_unused(block)
        one_hots.close_sums(block)
