"""Register budgets: how an SM's registers are shared out, and how many of them a tile takes.

Every count is for one thread. With two consumers, a CTA has three warpgroups and starts with 168
registers. The producer then keeps 24, and each consumer grows to 240. A consumer's half of a
128 x 256 accumulator takes 128 of those.
"""

from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.targets.architectures import MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM
from xla_ws.targets.mma import WARPGROUP_THREADS

PRODUCER_REGISTERS = 24
"""The fewest that `setmaxnreg` allows. The producer computes only scalars."""
GATHERING_REGISTERS = 40
"""A producer that gathers also holds the offsets of its rows."""

# What a consumer can spend on tiles without spilling, by the arithmetic that needs the rest.
TILES_BESIDE_LIGHT_ARITHMETIC = 224
TILES_BESIDE_MODERATE_ARITHMETIC = 192
TILES_BESIDE_ANY_ARITHMETIC = 128

_REGISTER_FILE = REGISTERS_PER_SM // WARPGROUP_THREADS
"""What a thread would have if its warpgroup had the SM to itself."""
_GRANULE = 8
"""Registers are handed out in multiples of this."""
_MAX_AFTER_SETMAXNREG = 256
_FOR_SCALARS = 24
"""A consumer's addresses and counters."""


def at_launch(warpgroups: int) -> int:
    """What every thread of a CTA starts with, before the partitions trade."""
    return _whole_granules(min(_REGISTER_FILE // warpgroups, MAX_REGISTERS_PER_THREAD))


def without_trading(warpgroups: int) -> int:
    """The same where nothing is traded, so that a thread can use the last granule too."""
    return min(_whole_granules(_REGISTER_FILE // warpgroups), MAX_REGISTERS_PER_THREAD)


def consumer_registers(p: BlockLevelParameters, producer: int = PRODUCER_REGISTERS) -> int:
    """A consumer's even share of what the producer leaves."""
    share = (_REGISTER_FILE - producer) // p.warpgroups
    return _whole_granules(min(share, _MAX_AFTER_SETMAXNREG))


def accumulator_limit(p: BlockLevelParameters) -> int:
    """The most that a consumer's accumulators may take. Unlike other values, they cannot spill."""
    return consumer_registers(p) - _FOR_SCALARS


def for_tile(rows: int, columns: int, warpgroups: int) -> int:
    """What an f32 tile takes when `warpgroups` share its rows."""
    return rows * columns // (warpgroups * WARPGROUP_THREADS)


def columns_within(budget: int, rows: int, warpgroups: int) -> int:
    """The width of the widest f32 tile that fits a budget. It is the inverse of `for_tile`."""
    return budget * warpgroups * WARPGROUP_THREADS // rows


def _whole_granules(count: int) -> int:
    return count // _GRANULE * _GRANULE
