"""A ragged dot's key is a matmul's, whose `variant` also says what is ragged and gathered."""

from collections.abc import Sequence

from xla_ws.fusion.ragged_dot.spec import RaggedDotSpec
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.matmul.key_format import MatmulFormat


class RaggedDotFormat(MatmulFormat):
    def context(self, spec: KernelSpec, is_saved: Sequence[bool], fuses_into_consumer: bool) -> str:
        assert isinstance(spec, RaggedDotSpec)
        words = [
            "ragged k" if spec.groups.are_contracted else "ragged m",
            "gathers lhs" if any(dot.lhs.gather for dot in spec.dots) else "",
            "gathers rhs" if any(dot.rhs.gather for dot in spec.dots) else "",
            super().context(spec, is_saved, fuses_into_consumer),
        ]
        return ", ".join(filter(None, words))
