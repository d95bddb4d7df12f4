"""A fusion's kernel: its Gluon source, and all that a launch needs to know of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from xla_ws.emitters.attention import backward
from xla_ws.emitters.attention import forward as attention
from xla_ws.emitters.attention.kv_loop import AttentionTiling
from xla_ws.emitters.cross_entropy import program as cross_entropy
from xla_ws.emitters.ir.program import Program, statements
from xla_ws.emitters.ir.synchronized import CopyIn, CopyOut, Partition
from xla_ws.emitters.ir.terms import Pointer, Tensor
from xla_ws.emitters.matmul import program as matmul
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.parts.arguments import Arguments, Binding
from xla_ws.emitters.passes import shared_memory
from xla_ws.emitters.passes.driver import specialize
from xla_ws.emitters.passes.printer import print_gluon, swizzle
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.spec import KernelSpec
from xla_ws.targets.cards import Card

_EMITTERS: dict[str, Callable[..., tuple[Program, Arguments]]] = {
    "matmul": matmul.emit,
    "cross_entropy": cross_entropy.emit,
    "attention": attention.emit,
    "attention_backward": backward.emit,
}


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor, made on the host."""

    tensor: Tensor
    block: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True, eq=False)
class Kernel:
    program: Program
    partitions: tuple[Partition, ...]

    @functools.cached_property
    def source(self) -> str:
        return print_gluon(self.program, self.partitions)

    @functools.cached_property
    def signature(self) -> tuple[Descriptor | Pointer, ...]:
        moves = (s for partition in self.partitions for s in statements(partition.body))
        blocks = {s.tensor: s.window.shape for s in moves if isinstance(s, CopyIn | CopyOut)}
        return tuple(
            Descriptor(x, (1,) * (len(x.shape) - 2) + blocks[x], swizzle(blocks[x], x.dtype))
            if isinstance(x, Tensor)
            else x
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


def layout(spec: AttentionSpec | AttentionBackwardSpec) -> AttentionTiling:
    return attention.layout(spec) if isinstance(spec, AttentionSpec) else backward.layout(spec)


@functools.lru_cache(maxsize=256)
def emit(spec: KernelSpec, parameters: BlockLevelParameters, card: Card) -> BoundKernel:
    """Equal fusions get the same object. Its parameters are those given, cut down to fit."""

    @functools.cache
    def attempt(p: BlockLevelParameters) -> BoundKernel:
        program, arguments = _EMITTERS[spec.kind](spec, p, card.sms)
        kernel = Kernel(program, specialize(program, p))
        return BoundKernel(spec, p, kernel, tuple(arguments.inputs), tuple(arguments.outputs))

    def needed(p: BlockLevelParameters) -> int:
        return attempt(p).kernel.shared_memory

    return attempt(shared_memory.fit(parameters, card.shared_memory, needed))
