"""Shows which form of a kernel in scaled f16 did the work, on the simulator."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from xla_ws.emitters.ir.program import Mma, statements
from xla_ws.emitters.parts.arguments import CONDITION
from xla_ws.launch.host import dispatch


@dataclass
class Launches:
    fell_back: list[bool] = field(default_factory=list)
    """For each launch of a fallback, whether its flag was set."""
    flags: list = field(default_factory=list)
    """For each launch of a fallback, the flags of its heads or tiles."""
    conversions: list[tuple] = field(default_factory=list)
    """For each launch of a conversion, its arguments by name."""


@contextlib.contextmanager
def recorded_launches():
    launches, simulate = Launches(), dispatch.simulate

    def recording(kernel, given, outputs):
        names = (argument.name for argument in kernel.program.arguments)
        arguments = dict(zip(names, (*given, *outputs), strict=True))
        simulate(kernel, given, outputs)
        if kernel.program.name == "conversion":
            launches.conversions.append(arguments)
        elif CONDITION in arguments and _multiplies(kernel):
            launches.fell_back.append(bool(arguments[CONDITION].any()))
            launches.flags.append(arguments[CONDITION].view(np.int32)[1:].astype(bool))

    with mock.patch.object(dispatch, "simulate", recording):
        yield launches


def _multiplies(kernel):
    return any(isinstance(x, Mma) for x in statements(kernel.program.body))
