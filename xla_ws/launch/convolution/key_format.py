"""A convolution's key is a matmul's, whose `variant` also has the window."""

from collections.abc import Sequence

from xla_ws.fusion.convolution.spec import ConvolutionSpec
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.matmul.key_format import MatmulFormat


class ConvolutionFormat(MatmulFormat):
    def context(self, spec: KernelSpec, is_saved: Sequence[bool], fuses_into_consumer: bool) -> str:
        assert isinstance(spec, ConvolutionSpec)
        words = spec.window, super().context(spec, is_saved, fuses_into_consumer)
        return ", ".join(filter(None, words))
