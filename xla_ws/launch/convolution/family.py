"""A convolution's kernels, which are a matmul's with an operand in patches."""

import dataclasses
from collections.abc import Iterator

from xla_ws.emitters.convolution.scheduler import scheduler_for
from xla_ws.emitters.ir.program import Program
from xla_ws.emitters.matmul import program
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, tiling_of
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.fusion import split
from xla_ws.fusion.convolution.spec import ConvolutionSpec
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import Fusion
from xla_ws.launch.convolution import cost
from xla_ws.launch.convolution.key_format import ConvolutionFormat
from xla_ws.launch.family import SHORTEST_PART, Estimate
from xla_ws.launch.matmul.family import MatmulFamily
from xla_ws.launch.xla_cost import XlaProfile
from xla_ws.targets.cards import Card

_CUDNN_TILE, _NARROW_TILES = 128, 1.12
"""cuDNN takes so much longer if the features do not fill tiles of this width."""
_CUDNN_HELPERS = 2
"""The small kernels that transpose its weights and clear its workspace."""


class ConvolutionFamily(MatmulFamily):
    spec_type = ConvolutionSpec
    key_format = ConvolutionFormat()

    def emit(self, spec: MatmulSpec, p: MatmulParameters, sms: int) -> tuple[Program, Arguments]:
        assert isinstance(spec, ConvolutionSpec)
        return program.emit(spec, p, sms, scheduler_for(spec, tiling_of(spec)))

    def splits(self, spec: MatmulSpec, fusion: Fusion, card: Card) -> Iterator[MatmulParameters]:
        """Each tile, with as many parts as fill one wave."""
        for p in self.candidates(spec, card):
            counts = Counts.of(tiling_of(spec), p)
            long_enough = counts.steps[0] * p.tile_k // SHORTEST_PART
            parts = min(card.sms // counts.tiles, long_enough)
            if parts > 1 and split.allows(fusion, parts):
                yield dataclasses.replace(p, split_k=parts, deferred=0)

    def splits_freely(self, spec: MatmulSpec) -> bool:
        """The gradient of a kernel has few tiles."""
        return True

    def xla_profile(self, fusion: Fusion) -> XlaProfile:
        """cuDNN has tiles of its own to fill."""
        features = fusion.dots[0].shape[fusion.dots[0].attributes["dot"].convolution.features[1]]
        return dataclasses.replace(
            super().xla_profile(fusion),
            slowdown=_NARROW_TILES if features % _CUDNN_TILE else 1,
            further_launches=_CUDNN_HELPERS,
        )

    def seconds(self, spec: MatmulSpec, p: MatmulParameters, card: Card) -> Estimate:
        assert isinstance(spec, ConvolutionSpec)
        return cost.seconds(spec, p, card)
