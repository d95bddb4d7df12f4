"""Where each dot is written, what it multiplies, and how often it runs."""

import functools
from dataclasses import dataclass, field

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from xla_ws import jax_internals
from xla_ws.hlo import locations, walk
from xla_ws.hlo.regions.counters import Counter


@dataclass(frozen=True)
class Occurrence:
    """One operation in a program. It stays valid when the module is rewritten."""

    location: ir.Location = field(repr=False)
    runs: int
    """How often one call of the program runs it. A loop of unknown length counts once."""
    is_counted: bool
    """Whether the length of every loop around it is known."""

    @functools.cached_property
    def place(self) -> locations.Place:
        return locations.place(self.location)


class Census:
    """Counts the operations of a module in which nothing has been spliced yet."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._runs: dict[ir.Operation, tuple[int, bool]] = {}

    def occurrence(self, op: ir.Operation) -> Occurrence:
        return Occurrence(op.location, *self._runs_inside(op.parent))

    def _runs_inside(self, parent: ir.Operation) -> tuple[int, bool]:
        """How often its regions run, and whether that is known."""
        if parent not in self._runs:
            self._runs[parent] = 1, False  # That stands for a function which calls itself.
            self._runs[parent] = self._count(parent)
        return self._runs[parent]

    def _count(self, parent: ir.Operation) -> tuple[int, bool]:
        if parent.name == "func.func":
            calls = self._calls_of(parent) if walk.is_private(parent) else []
            counts = [self._runs_inside(call.parent) for call in calls]
            return sum(runs for runs, _ in counts) or 1, all(known for _, known in counts)
        runs, is_known = self._runs_inside(parent.parent)
        if parent.name != "stablehlo.while":
            return runs, is_known
        counter = Counter.of(parent)
        return (runs * counter.length, is_known) if counter else (runs, False)

    def _calls_of(self, function: ir.Operation) -> list[ir.Operation]:
        names = func.CallOp.OPERATION_NAME, stablehlo.CompositeOp.OPERATION_NAME
        calls = jax_internals.operations_named(self._module, *names)
        return [op for op in calls if walk.callee(op) == function.attributes["sym_name"].value]


def spelled(value: ir.Value) -> str:
    """The type of an array, even of one that no kernel handles, as in `complex<f32>[?,64]`."""
    tensor = value.type
    if not isinstance(tensor, ir.RankedTensorType):
        return str(tensor)
    sizes = ("?" if size < 0 else str(size) for size in tensor.shape)
    return f"{tensor.element_type}[{','.join(sizes)}]"
