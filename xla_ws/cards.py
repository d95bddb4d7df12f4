"""What planning needs to know of each supported GPU."""

from dataclasses import dataclass

ALIGNMENT = 16
"""Bytes that divide each of TMA's strides and starting addresses."""
CACHE_LINE = 128


@dataclass(frozen=True)
class Card:
    name: str
    bandwidth: float
    """Bytes a second that a large copy moves, reads and writes together."""
    multiprocessors: int = 132
    shared_memory: int = 227 * 1024
    """Bytes that one block may use."""
    clock: float = 1.35e9
    """Cycles a second under sustained matrix work, which the power limit holds below the boost."""


CARDS = {card.name: card for card in (Card("h100", 3.0e12), Card("h200", 4.3e12))}
DEFAULT_CARD = CARDS["h100"]
