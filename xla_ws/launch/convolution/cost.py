"""A convolution is priced as a matmul, with the steps that its tiles take on average."""

import dataclasses
import math

from xla_ws.emitters.convolution.scheduler import phases_in
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, tiling_of
from xla_ws.fusion.convolution.spec import ConvolutionSpec
from xla_ws.launch.family import Estimate
from xla_ws.launch.matmul import cost
from xla_ws.targets.cards import Card
from xla_ws.utils.integers import ceil_div


def seconds(spec: ConvolutionSpec, p: MatmulParameters, card: Card) -> Estimate:
    tiling = tiling_of(spec)
    counts, (loop,) = Counts.of(tiling, p), tiling.phases
    shares = spec.parts * math.prod(x.coordinate.dilation for x in phases_in(loop))
    counts = dataclasses.replace(counts, steps=(ceil_div(counts.steps[0], shares),))
    return cost.seconds(spec, p, card, amortizes_fetch=True, counts=counts)
