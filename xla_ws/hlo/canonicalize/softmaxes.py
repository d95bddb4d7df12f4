"""The rewrites that put each softmax of a block in the form that tiles can follow, in order."""

from jax.extend.mlir import ir

from xla_ws.hlo.canonicalize import concatenations, one_hots, picks, reductions, slices, updates


def prepare(block: ir.Block, names: set[str]) -> None:
    """`names` are those of the block's operations, which tell when a rewrite cannot apply."""
    if "stablehlo.concatenate" in names:
        concatenations.split_softmaxes(block)
    if "stablehlo.exponential" in names:
        if "stablehlo.scatter" in names:
            updates.rewrite(block)
        picks.expand_picks(block)
        one_hots.close_sums(block)
        slices.widen_softmaxes(block)
        one_hots.close_sums(block)  # Widening builds sums of its own.
        reductions.split_sums_of_layers(block)
        reductions.reduce_keys_first(block)
