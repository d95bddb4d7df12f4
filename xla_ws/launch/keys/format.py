"""How each kind of fusion words the fields of its keys."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from xla_ws import dtypes
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.keys.masks import Part
from xla_ws.launch.keys.outline import Outline

SCALED = "scaled f16"
"""In a key's `variant`, this tells a kernel from the one that `narrow_float32` would give."""


def stored_as(name: str, operand: Load, spec: KernelSpec) -> str:
    """Words for an operand with a prologue, such as `rhs from i4 with 1 more`."""
    if not operand.prologue:
        return ""
    source, others = operand.source, len(operand.sources) - 1
    words = f"{name} from {dtypes.short_name(spec.inputs[source.input].dtype)}"
    words += " pages" if any(x.at.axes for x in source.lookups) else ""
    return words + (f" with {others} more" if others else "")


class KeyFormat(ABC):
    """The words are in users' files, so a change to any of them needs a new version."""

    has_masks = False
    """Whether constant inputs may be masks, whose values the key then depends on."""

    @abstractmethod
    def dtypes(self, outline: Outline) -> str: ...

    @abstractmethod
    def layout(self, outline: Outline) -> str: ...

    @abstractmethod
    def operations(self, outline: Outline) -> str: ...

    def variant(self, outline: Outline) -> str:
        return outline.context

    def context(self, spec: KernelSpec, is_saved: Sequence[bool], fuses_into_consumer: bool) -> str:
        """Words for what tells fusions apart although their expressions do not show it."""
        return ""

    def all_dtypes(self, outline: Outline, is_saved: Sequence[bool]) -> str:
        """The key's `dtypes`. It may add types that an entry of version 1 does not reveal."""
        return self.dtypes(outline)

    def mask_parts(self, outline: Outline) -> list[Part]:
        return []

    def mask_axes(self, spec: KernelSpec) -> tuple[Axes, Axes]:
        """The axes along which the queries of a mask lie, and then those of its keys."""
        return spec.rows, spec.columns

    def mask_suffix(self, spec: KernelSpec) -> str:
        """What follows the name of a constant mask."""
        return ""
