"""All of a fusion that its key depends on."""

import functools
import itertools
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.configs.keys.constants import ConstantArray
from xla_ws.fusion.ir.indexing import Index
from xla_ws.fusion.ir.instructions import Dot, Id, Load
from xla_ws.fusion.spec import Computation, Fusion, KernelSpec
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.keys import terms
from xla_ws.launch.keys.format import KeyFormat
from xla_ws.launch.keys.outline import Outline
from xla_ws.launch.keys.terms import KeyTerm
from xla_ws.launch.kinds import family_of


@dataclass(frozen=True)
class Subject:
    """Unlike a fusion it holds no nodes, so the equal layers of a model are equal subjects."""

    spec: KernelSpec
    whole: Computation
    fuses_into_consumer: bool
    is_saved: tuple[bool, ...]
    """For each output, whether only another fusion reads it."""
    constants: tuple[tuple[int, ConstantArray], ...]
    """The inputs that a constant mask can be made of, by number."""

    @classmethod
    def of(cls, fusion: Fusion) -> "Subject":
        is_saved = tuple(not node.operands for node in fusion.outputs)
        constants = _constant_inputs(fusion) if family_of(fusion.spec).key_format.has_masks else ()
        return cls(
            fusion.spec, fusion.whole, fusion.baseline.fuses_into_consumer, is_saved, constants
        )

    @property
    def format(self) -> KeyFormat:
        return family_of(self.spec).key_format

    def layout(self, index: Index) -> str:
        """The letters for an array's order in memory, which `Outline` explains."""
        groups = {"b": self.spec.batch, "m": self.spec.rows, "n": self.spec.columns}
        groups["g"] = next((dot.groups.axes for dot in self.spec.dots if dot.groups), ())
        letters = {axis: letter for letter, axes in groups.items() for axis in axes}
        runs = itertools.groupby(letters.get(axis, "k") for axis in index.nesting)
        return "".join(letter for letter, _ in runs) or "1"

    @functools.cached_property
    def terms(self) -> dict[Id, KeyTerm]:
        """The term of each instruction in the expression of the `whole`."""
        return terms.of_instructions(self.whole.expression, self.layout)

    @functools.cached_property
    def outline(self) -> Outline:
        expression = self.whole.expression
        # The columns of a kernel in a loop are a chunk, and the whole has no such axis.
        kernel = self.spec if isinstance(self.whole, ChunkLoop) else self.whole
        operands = {(x.input, x.index): None for x in kernel.expression.operands}
        return Outline(
            tuple(self.terms[result] for result in expression.results),
            next((self.terms[i] for i in expression.of_type(Dot)), None),
            tuple(self.layout(index) for _, index in operands),
            tuple(self.layout(x.index) for x in kernel.expression.of_type(Load).values()),
            tuple(dtypes.short_name(y.dtype) for y in kernel.outputs),
            tuple(map(self.layout, kernel.output_indices)),
            self.format.context(self.spec, self.is_saved, self.fuses_into_consumer),
        )


def _constant_inputs(fusion: Fusion) -> tuple[tuple[int, ConstantArray], ...]:
    loaded = sorted({load.input for load in fusion.whole.expression.of_type(Load).values()})
    arrays = ((n, ConstantArray.of(fusion.inputs[n])) for n in loaded)
    return tuple((n, array) for n, array in arrays if array)
