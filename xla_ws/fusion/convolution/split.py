"""Splits a convolution's sum, as the gradient of its kernel needs to fill the card.

Each part takes an even share of the main loop's steps, so any number of parts will do.
"""

import dataclasses
from dataclasses import dataclass

from xla_ws.dtypes import F32
from xla_ws.fusion.convolution.spec import PARTS, ConvolutionSpec
from xla_ws.fusion.ir.indexing import Axis
from xla_ws.fusion.ir.instructions import Dot, Operation
from xla_ws.fusion.matmul.split import added_up
from xla_ws.fusion.spec import Split, Splitter
from xla_ws.fusion.split import obstacle_on_the_host


@dataclass(frozen=True)
class StepSplitter(Splitter):
    spec: ConvolutionSpec

    def obstacle(self, parts: int) -> str | None:
        if any(x.dilation > 1 for x in self.spec.patches.coordinates):
            return "its input is dilated"
        return obstacle_on_the_host(self.spec.expression.of_type(Operation).values())

    def split(self, parts: int) -> Split:
        def part_of(dot: Dot) -> Dot:
            return dataclasses.replace(dot, dtype=F32)

        return added_up(self.spec, (Axis(PARTS, 1, parts),), part_of)
