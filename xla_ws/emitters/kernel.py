"""A fusion's kernel: its Gluon source, and all that a launch needs to know of it."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from xla_ws.emitters.hopper import driver as hopper
from xla_ws.emitters.hopper import ragged_tma
from xla_ws.emitters.ir.program import Block, If, Mma, Program, statements
from xla_ws.emitters.ir.synchronized import CopyIn, CopyOut, Partition
from xla_ws.emitters.ir.terms import Pointer, Tensor, Window
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.parts.arguments import Arguments, Binding
from xla_ws.emitters.passes import shared_memory
from xla_ws.emitters.passes.printer import print_gluon, swizzle
from xla_ws.emitters.portable import driver as portable
from xla_ws.emitters.scaled import flags
from xla_ws.errors import BuildError
from xla_ws.fusion.spec import KernelSpec
from xla_ws.targets.architectures import HOPPER, Architecture
from xla_ws.targets.cards import Card
from xla_ws.targets.mma import MMA_MAX_COLUMNS

type Emitter[Spec, Parameters] = Callable[[Spec, Parameters, int], tuple[Program, Arguments]]
"""Writes the tile program of a spec, for at most so many CTAs if it is persistent."""


class _Lowering(Protocol):
    """The driver of one generation's passes."""

    def lower(self, program: Program, p: BlockLevelParameters) -> tuple[Partition, ...]: ...

    def after_each_pass(self, program: Program, p: BlockLevelParameters) -> dict[str, Block]: ...

    def fit[P: BlockLevelParameters](
        self, parameters: P, limit: int, needed: Callable[[P], int]
    ) -> P: ...


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor, made on the host."""

    tensor: Tensor
    block: tuple[int, ...]
    swizzle: int
    array: Tensor
    """What is in memory. It differs from `tensor` if it is ragged."""

    @classmethod
    def of(cls, array: Tensor, window: Window) -> "Descriptor":
        """It moves one tile of the last two dimensions at a time."""
        tensor = ragged_tma.described(array)
        outer = (1,) * (len(tensor.shape) - 2)
        swizzled = swizzle(window.shape, tensor.dtype, window.buffer.has_whole_rows)
        return cls(tensor, outer + window.shape, swizzled, array)


type Argument = Descriptor | Tensor | Pointer
"""All but a descriptor are passed as an address."""


@dataclass(frozen=True, eq=False)
class Kernel:
    program: Program
    partitions: tuple[Partition, ...]
    architecture: Architecture = HOPPER

    @classmethod
    def of(cls, program: Program, p: BlockLevelParameters, architecture: Architecture) -> "Kernel":
        """Runs the passes of the architecture's lowering."""
        return cls(program, _lowering(architecture).lower(program, p), architecture)

    def after_each_pass(self, p: BlockLevelParameters) -> dict[str, Block]:
        return _lowering(self.architecture).after_each_pass(self.program, p)

    @functools.cached_property
    def source(self) -> str:
        return print_gluon(self.program, self.partitions)

    @functools.cached_property
    def signature(self) -> tuple[Argument, ...]:
        """Its arguments as the launcher passes them. For TMA a tensor becomes a descriptor."""
        if self.architecture.is_portable:
            return self.program.arguments
        every = (s for partition in self.partitions for s in statements(partition.body))
        windows = {s.tensor: s.window for s in every if isinstance(s, CopyIn | CopyOut)}
        return tuple(
            Descriptor.of(x, windows[x]) if isinstance(x, Tensor) else x
            for x in self.program.arguments
        )

    @property
    def shared_memory(self) -> int:
        return shared_memory.bytes_needed(self.partitions)


@dataclass(frozen=True, eq=False)
class BoundKernel:
    """A kernel, with the arrays of a fusion that its arguments stand for."""

    spec: KernelSpec
    parameters: BlockLevelParameters
    kernel: Kernel
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    card: Card


@functools.lru_cache(maxsize=256)
def bind[Spec: KernelSpec, Parameters: BlockLevelParameters](
    emit: Emitter[Spec, Parameters],
    spec: Spec,
    parameters: Parameters,
    card: Card,
    most_ctas: int | None = None,
) -> BoundKernel:
    """Emits a kernel and runs the passes, with the parameters cut down to fit in shared memory.

    A persistent kernel has one CTA for each SM, unless it may have `most_ctas`. Equal fusions get
    the same object.
    """

    @functools.cache
    def attempt(p: Parameters) -> BoundKernel:
        program, arguments = emit(spec, p, most_ctas or card.sms)
        if spec.is_conditional:
            program = _conditional(program, arguments)
        kernel = Kernel.of(program, p, card.architecture)
        return BoundKernel(spec, p, kernel, tuple(arguments.inputs), tuple(arguments.outputs), card)

    def needed(p: Parameters) -> int:
        return attempt(p).kernel.shared_memory

    bound = attempt(_lowering(card.architecture).fit(parameters, card.shared_memory, needed))
    check_mmas(bound.kernel.program, card.architecture)
    return bound


def _lowering(architecture: Architecture) -> _Lowering:
    return portable if architecture.is_portable else hopper


def _conditional(program: Program, arguments: Arguments) -> Program:
    body = (If(flags.any_is_set(arguments), program.body),)
    return dataclasses.replace(
        program, arguments=arguments.in_order, body=body, is_conditional=True
    )


def check_mmas(program: Program, architecture: Architecture) -> None:
    """Raises `BuildError` if the architecture has no instruction for one of the program's MMAs."""
    for mma in (s for s in statements(program.body) if isinstance(s, Mma)):
        lhs_type = mma.lhs.dtype if isinstance(mma.lhs, Window) else mma.rhs.dtype
        atom = architecture.mma(lhs_type, mma.rhs.dtype)
        if atom is None:
            raise BuildError(f"sm_{architecture.capability} has no MMA for {mma.rhs.dtype}")
        columns = mma.rhs.T.rows
        most = MMA_MAX_COLUMNS if architecture.is_portable else atom.max_columns
        if columns > most:
            raise BuildError(f"an MMA has at most {most} columns, not {columns}")
        # A window is contiguous along its rows, unless it is transposed.
        lhs_is_k_major = not (isinstance(mma.lhs, Window) and mma.lhs.transposed)
        if atom.needs_k_major and not (lhs_is_k_major and mma.rhs.transposed):
            raise BuildError(f"an MMA in {atom.operand_type} needs K-major operands")
