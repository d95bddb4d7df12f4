"""A convolution is priced as a matmul, with the steps that its tiles take on average."""

import dataclasses
import math

from xla_ws.emitters.convolution.scheduler import polyphases_in
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, tiling_of
from xla_ws.fusion.convolution.spec import ConvolutionSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.launch.family import Estimate
from xla_ws.launch.matmul import cost
from xla_ws.targets.cards import Card
from xla_ws.utils.integers import ceil_div

_SCALED_COPIES = 3
"""In scaled f16 the input is transposed once converted: for the kernel, and as two parts."""


def seconds(spec: ConvolutionSpec, p: MatmulParameters, card: Card) -> Estimate:
    tiling = tiling_of(spec)
    counts, (loop,) = Counts.of(tiling, p), tiling.phases
    shares = spec.parts * math.prod(x.coordinate.dilation for x in polyphases_in(loop))
    counts = dataclasses.replace(counts, steps=(ceil_div(counts.steps[0], shares),))
    estimate = cost.seconds(spec, p, card, amortizes_fetch=True, counts=counts)
    return dataclasses.replace(
        estimate, running=estimate.running + _transposing(spec) / card.bandwidth
    )


def _transposing(spec: ConvolutionSpec) -> int:
    """The further traffic if the channels are not last. cuDNN needs its input transposed too."""
    if spec.patches.channel_dimension == len(spec.patches.coordinates) - 1:
        return 0
    relaid = (y for y, placed in tiling_of(spec).outputs.items() if placed.packed)
    # The matmul's estimate has these once, and XLA's transposes run at half the rate of a copy.
    results = sum(extent(y.index.axes) * y.dtype.itemsize for y in relaid)
    return 2 * (results + (_SCALED_COPIES * spec.image.bytes if spec.is_scaled else 0))
