"""The keys of attention's forward and backward kernels."""

from collections.abc import Sequence

from xla_ws.fusion.attention import masks
from xla_ws.fusion.attention.numerics.arithmetic import Arithmetic
from xla_ws.fusion.attention.spec import AttentionBackwardSpec, AttentionSpec
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.keys.format import SCALED, stored_as
from xla_ws.launch.keys.outline import Outline, arrow, is_large, is_tile
from xla_ws.launch.keys.softmax import SoftmaxFormat

TRAINING = "saves for backward"
KEYS_STATIONARY = "keeps keys"
QUERIES_STATIONARY = "keeps queries"
NARROWED = "narrowed"
IN_TWO_PARTS = "in two parts"
IN_THREE_PARTS = "in three parts"
_ARITHMETICS = {
    Arithmetic.NARROWED: NARROWED,
    Arithmetic.SCALED: SCALED,
    Arithmetic.TWO_PARTS: IN_TWO_PARTS,
    Arithmetic.THREE_PARTS: IN_THREE_PARTS,
}
"""Attention in the program's own 16-bit type has no word."""


class _AttentionFormat(SoftmaxFormat):
    def all_dtypes(self, outline: Outline, is_saved: Sequence[bool]) -> str:
        """The types of the operands, of the masks and biases, and of the program's own outputs."""
        tiles = sorted(load.dtype for load in outline.other_loads if is_tile(load.layout))
        outputs = zip(outline.output_types, outline.output_layouts, is_saved, strict=True)
        own = (dtype for dtype, layout, saved in outputs if is_large(layout) and not saved)
        return arrow([self.dtypes(outline), *tiles], sorted(own))

    def mask_suffix(self, spec: KernelSpec) -> str:
        return ", skips no blocks" if masks.find(spec.expression) is None else ""


class ForwardFormat(_AttentionFormat):
    def context(self, spec: KernelSpec, is_saved: Sequence[bool], fuses_into_consumer: bool) -> str:
        assert isinstance(spec, AttentionSpec)
        names = zip(("keys", "values"), spec.cache, strict=False)
        words = TRAINING if any(is_saved) else "", *(stored_as(*x, spec) for x in names)
        return _with_arithmetic(", ".join(filter(None, words)), spec.arithmetic)


class BackwardFormat(_AttentionFormat):
    def layout(self, outline: Outline) -> str:
        return arrow([super().layout(outline)], sorted(filter(is_large, outline.output_layouts)))

    def variant(self, outline: Outline) -> str:
        return f"{outline.context}, without dP" if len(outline.dots) == 1 else outline.context

    def context(self, spec: KernelSpec, is_saved: Sequence[bool], fuses_into_consumer: bool) -> str:
        assert isinstance(spec, AttentionBackwardSpec)
        stationary = KEYS_STATIONARY if spec.keys_are_stationary else QUERIES_STATIONARY
        return _with_arithmetic(stationary, spec.arithmetic)

    def mask_axes(self, spec: KernelSpec) -> tuple[Axes, Axes]:
        assert isinstance(spec, AttentionBackwardSpec)
        return (spec.columns, spec.rows) if spec.keys_are_stationary else (spec.rows, spec.columns)


def _with_arithmetic(words: str, arithmetic: Arithmetic) -> str:
    return ", ".join(filter(None, [words, _ARITHMETICS.get(arithmetic)]))
