"""All of a fusion that its key depends on."""

import functools
import itertools
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.configs.keys import outline, terms
from xla_ws.configs.keys.constants import ConstantArray
from xla_ws.configs.keys.outline import Outline
from xla_ws.configs.keys.terms import Term
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.ir.indexing import Index
from xla_ws.fusion.ir.instructions import (
    Dot,
    Load,
)
from xla_ws.fusion.spec import Computation, Fusion, KernelSpec
from xla_ws.fusion.wrappers import ChunkLoop


@dataclass(frozen=True)
class Subject:
    """Unlike fusions, it holds no nodes, so the layers of a model are equal subjects."""

    spec: KernelSpec
    whole: Computation
    rides: bool
    saved: tuple[bool, ...]
    """For each output, whether only another fusion reads it."""
    constants: tuple[tuple[int, ConstantArray], ...]
    """The inputs that a constant mask can be made of, by number."""

    @classmethod
    def of(cls, fusion: Fusion) -> "Subject":
        saved = tuple(not node.operands for node in fusion.outputs)
        rides = fusion.baseline.fuses_into_consumer
        return cls(fusion.spec, fusion.whole, rides, saved, _constants(fusion))

    def layout(self, index: Index) -> str:
        groups = {"b": self.spec.batch, "m": self.spec.rows, "n": self.spec.columns}
        letters = {axis: letter for letter, axes in groups.items() for axis in axes}
        runs = itertools.groupby(letters.get(axis, "k") for axis in index.nesting)
        return "".join(letter for letter, _ in runs) or "1"

    @functools.cached_property
    def terms(self) -> list[Term]:
        """The term of each step of the whole."""
        return terms.of_steps(self.whole.expression, self.layout)

    @functools.cached_property
    def outline(self) -> Outline:
        expression = self.whole.expression
        # A loss in chunks has the axis of its kernel's columns only in that kernel.
        kernel = self.spec if isinstance(self.whole, ChunkLoop) else self.whole
        operands = {(x.input, x.index): None for x in kernel.expression.operands}
        return Outline(
            self.spec.kind,
            tuple(self.terms[result] for result in expression.results),
            next((self.terms[i] for i in expression.of_type(Dot)), None),
            tuple(self.layout(index) for _, index in operands),
            tuple(self.layout(x.index) for x in kernel.expression.of_type(Load).values()),
            tuple(dtypes.short_name(y.dtype) for y in kernel.outputs),
            tuple(map(self.layout, kernel.output_indices)),
            self._context(),
        )

    def _context(self) -> str:
        if isinstance(self.spec, AttentionBackwardSpec):
            return outline.KEEPS_KEYS if self.spec.keys_are_stationary else outline.KEEPS_QUERIES
        if isinstance(self.spec, AttentionSpec):
            return outline.TRAINING if any(self.saved) else ""
        return outline.RIDES if self.rides else ""


def _constants(fusion: Fusion) -> tuple[tuple[int, ConstantArray], ...]:
    if fusion.spec.kind == "matmul":
        return ()
    loaded = sorted({load.input for load in fusion.whole.expression.of_type(Load).values()})
    arrays = ((n, ConstantArray.of(fusion.inputs[n])) for n in loaded)
    return tuple((n, array) for n, array in arrays if array)
