"""What the simulator catches. On a GPU each of these is a hang or a wrong number."""

from xla_ws.errors import XlaWsError


class SimulationError(XlaWsError):
    """The kernel did something that the hardware does not allow."""


class Deadlock(SimulationError):
    """Every partition waits, and no copy is in flight."""


class EarlyRead(SimulationError):
    """Nothing makes a read wait for its data."""


class Overwrite(SimulationError):
    """Nothing makes a write wait for the data's last use."""


class UnwrittenOutput(SimulationError):
    """The kernel ended with part of an output never written."""
