"""Where each dot and convolution is written, what it multiplies, and how often it runs."""

import functools
import math
from dataclasses import dataclass, field

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from xla_ws import jax_internals
from xla_ws.hlo import decode, locations, walk
from xla_ws.hlo.regions.counters import Counter
from xla_ws.hlo.sharding import shardy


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


@dataclass(frozen=True)
class Convolution:
    """Its figures are for one device, on the assumption that all devices share the work."""

    occurrence: Occurrence
    operands: tuple[str, ...]
    multiplications: int
    bytes: int
    is_wide: bool
    """Whether its operands have more than 16 bits."""


class Census:
    """Counts the operations of a module in which nothing has been spliced yet."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._runs: dict[ir.Operation, tuple[int, bool]] = {}

    def occurrence(self, op: ir.Operation) -> Occurrence:
        return Occurrence(op.location, *self._runs_inside(op.parent))

    def convolutions(self) -> list[Convolution]:
        return list(map(self._convolution, walk.convolutions(self._module)))

    def _convolution(self, op: ir.Operation) -> Convolution:
        arrays, devices = (*op.operands[:2], op.result), self._devices_sharing(op)
        return Convolution(
            self.occurrence(op),
            tuple(map(spelled, arrays[:2])),
            _multiplications(op) // devices,
            sum(map(decode.nbytes, arrays)) // devices,
            is_wide=decode.array_type(arrays[0])[1].itemsize > 2,
        )

    def _devices_sharing(self, op: ir.Operation) -> int:
        while op is not None and op.name != shardy.MANUAL:
            op = op.parent
        return walk.partitions(self._module) if op is None else 1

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


def _multiplications(convolution: ir.Operation) -> int:
    """Those by the zeros between a dilated input's elements do not count, since XLA skips them."""
    _, (kernel, _) = map(decode.array_type, convolution.operands[:2])
    if not kernel or 0 in kernel or not decode.array_type(convolution.result)[0]:
        return 0
    attributes = convolution.attributes
    numbers = stablehlo.ConvDimensionNumbers(attributes["dimension_numbers"])
    terms = math.prod(kernel) // kernel[numbers.kernel_output_feature_dimension]
    dilation = math.prod(attributes["lhs_dilation"]) if "lhs_dilation" in attributes else 1
    return int(decode.size(convolution.result) * terms // dilation)
