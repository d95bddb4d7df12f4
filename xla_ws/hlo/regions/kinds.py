"""The operations whose regions pair up."""

from collections.abc import Callable
from dataclasses import dataclass

from jax.extend.mlir import ir

from xla_ws.hlo.regions import scans, shard_maps
from xla_ws.hlo.regions.pairs import Pair, Prepare
from xla_ws.hlo.sharding import shardy


@dataclass(frozen=True)
class Kind:
    held: Callable[[ir.Operation], dict[ir.Value, ir.Value]]
    """For an operation's results, the values of its region that they hold."""
    join: Callable[[ir.Operation, ir.Operation, Prepare], Pair | None]


KINDS = {
    "stablehlo.while": Kind(scans.held, scans.join),
    shardy.MANUAL: Kind(shard_maps.held, shard_maps.join),
}
