"""A fusion's frame as a JAX function, given that of its kernel."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import F32, DType
from xla_ws.fusion.ir.indexing import Axes, in_order, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Load,
    Reduction,
)
from xla_ws.fusion.spec import Computation, Result
from xla_ws.fusion.wrappers import ChunkLoop, HostEpilogue
from xla_ws.launch.host import merging
from xla_ws.launch.host.evaluate import evaluated
from xla_ws.launch.host.packing import resized, strided

type Function = Callable[..., list[Array]]


def around(wrapper: Computation, kernel: Function) -> Function:
    def fusion(*inputs: Array) -> list[Array]:
        if isinstance(wrapper, HostEpilogue):
            outputs = _finished(wrapper, inputs, kernel(*inputs))
        else:
            assert isinstance(wrapper, ChunkLoop)
            outputs = _in_chunks(wrapper, inputs, kernel)
        pairs = zip(outputs, wrapper.outputs, strict=True)
        return [y.reshape(array.shape).astype(array.dtype) for y, array in pairs]

    return fusion


def _finished(
    wrapper: HostEpilogue, inputs: Sequence[Array], given: Sequence[Array]
) -> list[Array]:
    loads = {y.id: Load(len(inputs) + y.output, y.index, y.dtype) for y in wrapper.given}
    arrays = [*inputs, *given]
    if wrapper.across:
        _merge_devices(wrapper, loads, arrays)
    expression = wrapper.expression.with_instructions(loads)

    def output(y: Result) -> Array:
        if not (load := loads.get(y.id)):
            return evaluated(expression, {y.id: y.index}, arrays)[0]
        x = arrays[load.input]
        return x if load.index == y.index else strided(x, load.index, y.index.nesting)

    return list(map(output, wrapper.results))


def _merge_devices(wrapper: HostEpilogue, loads: dict[int, Load], arrays: list[Array]) -> None:
    """Has `loads` and `arrays` give each fold along the columns for the whole row."""
    expression = wrapper.expression
    needed = expression.upstream(expression.results, stop=loads)
    along = {
        i: fold
        for i, fold in expression.of_type(Reduction).items()
        if fold.over == wrapper.columns and fold.op in ("add", "maximum")
    }
    parts = {i: arrays[loads[i].input] for i in along if i in loads}
    for i, total in merging.across_devices(expression, parts).items():
        arrays[loads[i].input] = total
    for i in sorted(needed.intersection(along).difference(loads)):
        index = row_major(in_order(expression.axes[i]))
        (part,) = evaluated(expression.with_instructions(loads), {i: index}, arrays)
        loads[i] = Load(len(arrays), index, F32)
        arrays += merging.all_reduced(along[i].op, {i: part.astype(F32)}).values()


def _in_chunks(wrapper: ChunkLoop, inputs: Sequence[Array], kernel: Function) -> list[Array]:
    cut, width, steps = wrapper.cut, wrapper.width, wrapper.expression.instructions

    def nested(load: Load) -> Array:
        """With a dimension for each axis, padded to whole chunks."""
        x = strided(inputs[load.input], load.index, axes := load.index.nesting)
        return resized(x, wrapper.count * width, axes.index(cut)) if cut in axes else x

    values = (step.values for step in wrapper.expression.of_type(ChainedDot).values())
    whole = {load: nested(load) for load in (*wrapper.sliced, *values)}
    along = [y.index.nesting.index(cut) if cut in y.index.axes else None for y in wrapper.results]

    def chunk(load: Load, start: Array) -> Array:
        if cut not in (axes := load.index.nesting) or wrapper.count == 1:
            return whole[load]
        return lax.dynamic_slice_in_dim(whole[load], start, width, axes.index(cut))

    def part(y: Result, given: dict[int, Array], start: Array) -> Array:
        if not isinstance(step := steps[y.id], ChainedDot):
            return given[y.id]
        values = chunk(step.values, start).astype(wrapper.operand_type)
        is_whole = wrapper.count == 1 or cut in y.index.axes
        return _contracted(
            (given[step.args[0]], wrapper.axes),
            (values, step.values.index.nesting),
            y.index.nesting,
            y.dtype if is_whole else F32,
        )

    def parts(start: Array) -> list[Array]:
        outputs = kernel(*inputs, start, *(chunk(load, start) for load in wrapper.sliced))
        given = dict(zip(wrapper.kernel_results, outputs, strict=True))
        return [part(y, given, start) for y in wrapper.results]

    def add(n: Array, totals: list[Array]) -> list[Array]:
        start = (n * width).astype(jnp.int32)
        return [
            total + x if d is None else lax.dynamic_update_slice_in_dim(total, x, start, d)
            for total, x, d in zip(totals, parts(start), along, strict=True)
        ]

    if wrapper.count == 1:
        totals = parts(jnp.int32(0))
    else:
        first = zip(jax.eval_shape(parts, jnp.int32(0)), along, strict=True)
        zeros = [(jnp.zeros_like(x), d) for x, d in first]
        totals = [x if d is None else resized(x, wrapper.count * width, d) for x, d in zeros]
        totals = lax.fori_loop(0, wrapper.count, add, totals)
    return [x if d is None else resized(x, cut.size, d) for x, d in zip(totals, along, strict=True)]


def _contracted(a: tuple[Array, Axes], b: tuple[Array, Axes], result: Axes, dtype: DType) -> Array:
    """The result is the same along an axis that neither operand has."""
    names = sorted({*a[1], *b[1]})
    subscripts = [[names.index(x) for x in axes if x in names] for axes in (a[1], b[1], result)]
    wide = dtype if dtype == a[0].dtype else F32  # cuBLAS has no other kind of result.
    y = jnp.einsum(
        a[0], subscripts[0], b[0], *subscripts[1:], precision="default", preferred_element_type=wide
    ).astype(dtype)
    sizes = iter(y.shape)
    shape = [next(sizes) if axis in names else axis.size for axis in result]
    return lax.broadcast_in_dim(y, shape, [d for d, axis in enumerate(result) if axis in names])
