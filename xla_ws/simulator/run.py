"""Executes printed Gluon source, with each partition as a coroutine."""

import ast
import functools
from collections.abc import Sequence
from types import CodeType

import numpy as np

from xla_ws.emitters import kernel
from xla_ws.emitters.ir import terms
from xla_ws.simulator.faults import UnwrittenOutput
from xla_ws.simulator.global_memory import BoxDescriptor, Descriptor, Pointer, RaggedDescriptor
from xla_ws.simulator.language import namespace
from xla_ws.simulator.machine import Machine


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
    machine = Machine(seed, subject.partitions[0].warps, subject.program.grid)
    names = namespace(machine)
    exec(_compiled(source or subject.source), names)
    with np.errstate(all="ignore"):
        for cta in range(subject.program.grid):
            machine.run(cta, names[subject.program.name](*arguments))
    if subject.program.is_conditional:
        return
    for parameter, output in list(zip(subject.signature, arguments, strict=True))[len(inputs) :]:
        if not _may_have_gaps(parameter) and not output.written.all():
            first = np.argwhere(~output.written)[0].tolist()
            raise UnwrittenOutput(f"nothing writes {output.name} at {first}")


def _may_have_gaps(output: kernel.Descriptor | terms.Pointer) -> bool:
    return output.array.has_gaps if isinstance(output, kernel.Descriptor) else output.is_workspace


def _argument(
    parameter: kernel.Descriptor | terms.Pointer, array: np.ndarray
) -> Descriptor | Pointer:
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
            node.value = ast.Yield(node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        if isinstance(node.value, ast.Call) and ".allocate_" in ast.unparse(node.value.func):
            name = ast.Constant(ast.unparse(node.targets[0]))
            node.value.keywords.append(ast.keyword("name", name))
        return node
