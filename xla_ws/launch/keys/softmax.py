"""What the keys of all kernels with a softmax have in common."""

from xla_ws.launch.keys import masks
from xla_ws.launch.keys.format import KeyFormat
from xla_ws.launch.keys.outline import Outline, is_tile, operands

_COSTLY = {
    *("exponential", "exponential_minus_one", "log", "log_plus_one", "logistic", "power"),
    *("tanh", "atan", "asinh", "erf", "erfc", "sine", "cosine", "sqrt", "rsqrt"),
}


class SoftmaxFormat(KeyFormat):
    """It leaves out statistics and scales, whose number depends on how the softmax is spelled."""

    has_masks = True

    def dtypes(self, outline: Outline) -> str:
        """The types of the first dot's operands, and then each type that another operand has."""
        first = outline.first_dot.args if outline.first_dot else ()
        later = {load.dtype for load in operands(outline.terms) if load not in first}
        return " ".join([*(load.dtype for load in first), *sorted(later)])

    def layout(self, outline: Outline) -> str:
        first, later = outline.operand_layouts[:2], sorted(set(outline.operand_layouts[2:]))
        tiles = sorted(filter(is_tile, outline.other_layouts))
        return " ".join([*first, *later, *tiles])

    def operations(self, outline: Outline) -> str:
        """The costly operations on the scores. With no softmax, a ReLU counts as one."""
        names = {term.op for term in outline.terms if term.is_tile}
        wanted = _COSTLY if masks.probabilities(outline.terms) else {*_COSTLY, "maximum"}
        return ", ".join(sorted(names & wanted))

    def mask_parts(self, outline: Outline) -> list[masks.Part]:
        return masks.parts(outline.terms)
