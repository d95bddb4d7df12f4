"""The operations whose forward and backward regions can be joined."""

from collections.abc import Callable
from dataclasses import dataclass

from jax.extend.mlir import ir

from xla_ws.hlo.regions import branches, scans, shard_maps
from xla_ws.hlo.regions.pairs import Pair, Prepare
from xla_ws.hlo.sharding import shardy


@dataclass(frozen=True)
class Pairing:
    inner_values: Callable[[ir.Operation], dict[ir.Value, ir.Value]]
    """Maps an operation's results to the values of its region that they hold."""
    join: Callable[[ir.Operation, ir.Operation, Prepare], Pair | None]
    """Joins a forward and a backward operation, unless they are no pair or `Prepare` declines."""


PAIRINGS = {
    "stablehlo.while": Pairing(scans.inner_values, scans.join),
    "stablehlo.case": Pairing(branches.inner_values, branches.join),
    shardy.MANUAL: Pairing(shard_maps.inner_values, shard_maps.join),
}
