"""Executes printed Gluon source, with each partition as a coroutine."""

import ast
import functools
from collections.abc import Iterator, Sequence
from types import CodeType, GeneratorType

import numpy as np

from xla_ws.emitters import kernel
from xla_ws.emitters.ir import terms
from xla_ws.simulator.faults import UnwrittenOutput
from xla_ws.simulator.global_memory import BoxDescriptor, Descriptor, Pointer, RaggedDescriptor
from xla_ws.simulator.language import namespace
from xla_ws.simulator.machine import Machine
from xla_ws.simulator.portable import PortableMachine

_EFFECTS = "_effects"


def simulate(
    subject: kernel.Kernel,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    *,
    seed: int = 0,
    source: str | None = None,
) -> None:
    """Fills `outputs`. Arrays are contiguous, of any type. `source` replaces the kernel's own."""
    pairs = zip(subject.signature, (*inputs, *outputs), strict=True)
    arguments = [_argument(parameter, array) for parameter, array in pairs]
    machine_type = PortableMachine if subject.architecture.is_portable else Machine
    machine = machine_type(seed, subject.partitions[0].warps, subject.program.grid)
    names = {**namespace(machine), _EFFECTS: _effects}
    exec(_compiled(source or subject.source), names)
    with np.errstate(all="ignore"):
        for cta in range(subject.program.grid):
            machine.run(cta, names[subject.program.name](*arguments))
    if subject.program.is_conditional:
        return
    for parameter, output in list(zip(subject.signature, arguments, strict=True))[len(inputs) :]:
        written = output.written
        if isinstance(parameter, terms.Tensor):
            written = np.lib.stride_tricks.as_strided(written, parameter.shape, parameter.strides)
        if not _may_have_gaps(parameter) and not written.all():
            first = np.argwhere(~written)[0].tolist()
            raise UnwrittenOutput(f"nothing writes {output.name} at {first}")


def _may_have_gaps(output: kernel.Argument) -> bool:
    if isinstance(output, terms.Pointer):
        return output.is_workspace
    return output.array.has_gaps if isinstance(output, kernel.Descriptor) else output.has_gaps


def _argument(parameter: kernel.Argument, array: np.ndarray) -> Descriptor | Pointer:
    if isinstance(parameter, kernel.Descriptor):
        tensor = parameter.array
        memory = array.reshape(-1).view(tensor.dtype)
        if tensor.is_ragged:
            return RaggedDescriptor(tensor, parameter.tensor, memory)
        if tensor.box:
            return BoxDescriptor(tensor, memory)
        return Descriptor(tensor.name, memory, tensor.shape, tensor.strides)
    memory = array.reshape(-1).view(parameter.dtype)
    return Pointer(parameter.name, memory, written=np.zeros(memory.shape, bool))


def _effects(result: object) -> Iterator[object]:
    """What a call has given. A helper that has effects of its own is a coroutine too."""
    if isinstance(result, GeneratorType):
        yield from result
    else:
        yield result


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    tree = ast.fix_missing_locations(_AsCoroutines().visit(ast.parse(source)))
    return compile(tree, "<simulated kernel>", "exec")


class _AsCoroutines(ast.NodeTransformer):
    """Drops the imports, yields to the scheduler after each effect, and names each allocation."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        return None

    def visit_Expr(self, node: ast.Expr) -> ast.Expr:
        if isinstance(node.value, ast.Call):
            node.value = ast.YieldFrom(ast.Call(ast.Name(_EFFECTS, ast.Load()), [node.value], []))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        if isinstance(node.value, ast.Call) and ".allocate_" in ast.unparse(node.value.func):
            name = ast.Constant(ast.unparse(node.targets[0]))
            node.value.keywords.append(ast.keyword("name", name))
        return node
