"""Which parameters of version 1 may have stopped fitting."""

from collections.abc import Sized

_ALL_PARAMETERS = 16
"""How many there were. A tool wrote them all, and a person only some."""


def may_not_fit(kind: str, parameters: Sized) -> bool:
    """A softmax's kernel can need more room than when a tool wrote all its parameters."""
    return len(parameters) == _ALL_PARAMETERS and kind != "matmul"
