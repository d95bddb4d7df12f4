"""A fusion's host wrapper as a JAX function, given that of its kernel."""

from collections.abc import Sequence

from jax import Array

from xla_ws.dtypes import F32
from xla_ws.fusion.ir.indexing import in_order, row_major
from xla_ws.fusion.ir.instructions import Id, Load, Max, Reduction, Sum
from xla_ws.fusion.spec import Computation, Result
from xla_ws.fusion.wrappers import ChunkLoop, HostEpilogue
from xla_ws.launch.host import merging
from xla_ws.launch.host.chunks import Chunks
from xla_ws.launch.host.code import Function
from xla_ws.launch.host.evaluate import evaluated
from xla_ws.launch.host.packing import strided


def around(wrapper: Computation, kernel: Function, chunks: type[Chunks] = Chunks) -> Function:
    def fusion(*inputs: Array) -> list[Array]:
        if isinstance(wrapper, HostEpilogue):
            outputs = _epilogue(wrapper, inputs, kernel(*inputs))
        else:
            assert isinstance(wrapper, ChunkLoop)
            outputs = chunks(wrapper, inputs, kernel).run()
        pairs = zip(outputs, wrapper.outputs, strict=True)
        return [y.reshape(array.shape).astype(array.dtype) for y, array in pairs]

    return fusion


def _epilogue(
    wrapper: HostEpilogue, inputs: Sequence[Array], given: Sequence[Array]
) -> list[Array]:
    """Evaluates the expression, with loads in place of the instructions that the kernel gave."""
    loads = {y.id: Load(len(inputs) + y.output, y.index, y.dtype) for y in wrapper.given}
    arrays = [*inputs, *given]
    if wrapper.across:
        _merge_devices(wrapper, loads, arrays)
    expression = wrapper.expression.with_instructions(loads)

    def output(y: Result) -> Array:
        if y.id not in loads:
            return evaluated(expression, {y.id: y.index}, arrays)[0]
        load = loads[y.id]
        x = arrays[load.input]
        return x if load.index == y.index else strided(x, load.index, y.index.nesting)

    return [output(y) for y in wrapper.results]


def _merge_devices(wrapper: HostEpilogue, loads: dict[Id, Load], arrays: list[Array]) -> None:
    """Changes `loads` and `arrays` to give each reduction along the columns for the whole row."""
    expression = wrapper.expression
    needed = expression.upstream(expression.results, stop=loads)
    along_columns = {
        i: reduction
        for i, reduction in expression.of_type(Reduction).items()
        if reduction.over == wrapper.columns and isinstance(reduction, Sum | Max)
    }
    from_kernel = {i: arrays[loads[i].input] for i in along_columns if i in loads}
    for i, total in merging.across_devices(expression, from_kernel).items():
        arrays[loads[i].input] = total
    # XLA takes the others itself. They can depend on each other, so each is merged in turn.
    for i in sorted(needed.intersection(along_columns).difference(loads)):
        index = row_major(in_order(expression.axes[i]))
        (part,) = evaluated(expression.with_instructions(loads), {i: index}, arrays)
        loads[i] = Load(len(arrays), index, F32)
        arrays += merging.all_reduced(type(along_columns[i]), {i: part.astype(F32)}).values()
