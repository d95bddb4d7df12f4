"""A skinny matmul's key is a matmul's, whose `variant` also says what comes before and after."""

from collections.abc import Sequence

from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Reduction
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.keys.format import stored_as
from xla_ws.launch.keys.outline import Outline
from xla_ws.launch.matmul.key_format import MatmulFormat


class SkinnyFormat(MatmulFormat):
    def layout(self, outline: Outline) -> str:
        """The epilogue's threads load and store their own, so only the operands' layouts count."""
        return " ".join(outline.operand_layouts)

    def variant(self, outline: Outline) -> str:
        return outline.context

    def context(self, spec: KernelSpec, is_saved: Sequence[bool], fuses_into_consumer: bool) -> str:
        assert isinstance(spec, SkinnySpec)
        has_norm = Expression.of_prologue(spec.activations).of_type(Reduction)
        words = [
            "norm" if has_norm else "computed lhs" if spec.activations.is_computed else "",
            *dict.fromkeys(stored_as("rhs", dot.rhs, spec) for dot in spec.dots),
            "two parts" if any(x.parts > 1 for x in spec.expression.operands) else "",
            "in place" if spec.updates else "",
        ]
        return ", ".join(filter(None, words))
