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


def seconds(spec: ConvolutionSpec, p: MatmulParameters, card: Card) -> Estimate:
    tiling = tiling_of(spec)
    counts, (loop,) = Counts.of(tiling, p), tiling.phases
    shares = spec.parts * math.prod(x.coordinate.dilation for x in polyphases_in(loop))
    counts = dataclasses.replace(counts, steps=(ceil_div(counts.steps[0], shares),))
    estimate = cost.seconds(spec, p, card, amortizes_fetch=True, counts=counts)
    if not spec.is_scaled or _has_channels_last(spec):
        return estimate
    # The transposes then follow the conversions, for the kernel and for both parts of its fallback.
    transposing = _SCALED_COPIES * 2 * spec.image.bytes / card.bandwidth
    return dataclasses.replace(estimate, running=estimate.running + transposing)


def relaid_bytes(spec: ConvolutionSpec) -> int:
    """Those of the results that do not have their channels last, for which `seconds` has copies."""
    outputs = tiling_of(spec).outputs
    relaid = (y for y, placed in outputs.items() if placed.packed and not _has_channels_last(spec))
    return max((extent(y.index.axes) * y.dtype.itemsize for y in relaid), default=0)


def _has_channels_last(spec: ConvolutionSpec) -> bool:
    return spec.patches.channel_dimension == len(spec.patches.coordinates) - 1
