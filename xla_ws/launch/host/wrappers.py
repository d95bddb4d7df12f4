"""A fusion's frame as a JAX function, given that of its kernel."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import F32, DType
from xla_ws.fusion.ir.expression import Contraction, Fold, Load
from xla_ws.fusion.ir.indexing import Axes, in_order, row_major
from xla_ws.fusion.spec import Computation, Result
from xla_ws.fusion.wrappers import Chunks, Finish
from xla_ws.launch.host import merging
from xla_ws.launch.host.evaluate import evaluated
from xla_ws.launch.host.packing import resized, strided

type Function = Callable[..., list[Array]]


def around(frame: Computation, kernel: Function) -> Function:
    def fusion(*inputs: Array) -> list[Array]:
        if isinstance(frame, Finish):
            outputs = _finished(frame, inputs, kernel(*inputs))
        else:
            assert isinstance(frame, Chunks)
            outputs = _in_chunks(frame, inputs, kernel)
        pairs = zip(outputs, frame.outputs, strict=True)
        return [y.reshape(array.shape).astype(array.dtype) for y, array in pairs]

    return fusion


def _finished(frame: Finish, inputs: Sequence[Array], given: Sequence[Array]) -> list[Array]:
    loads = {y.step: Load(len(inputs) + y.output, y.index, y.dtype) for y in frame.given}
    arrays = [*inputs, *given]
    if frame.across:
        _merge_devices(frame, loads, arrays)
    expression = frame.expression.with_steps(loads)

    def output(y: Result) -> Array:
        if not (load := loads.get(y.step)):
            return evaluated(expression, {y.step: y.index}, arrays)[0]
        x = arrays[load.input]
        return x if load.index == y.index else strided(x, load.index, y.index.nesting)

    return list(map(output, frame.results))


def _merge_devices(frame: Finish, loads: dict[int, Load], arrays: list[Array]) -> None:
    """Has `loads` and `arrays` give each fold along the columns for the whole row."""
    expression = frame.expression
    needed = expression.upstream(expression.results, stop=loads)
    along = {
        i: fold
        for i, fold in expression.of_type(Fold).items()
        if fold.over == frame.columns and fold.op in ("add", "maximum")
    }
    parts = {i: arrays[loads[i].input] for i in along if i in loads}
    for i, total in merging.across_devices(expression, parts).items():
        arrays[loads[i].input] = total
    for i in sorted(needed.intersection(along).difference(loads)):
        index = row_major(in_order(expression.axes[i]))
        (part,) = evaluated(expression.with_steps(loads), {i: index}, arrays)
        loads[i] = Load(len(arrays), index, F32)
        arrays += merging.all_reduced(along[i].op, {i: part.astype(F32)}).values()


def _in_chunks(frame: Chunks, inputs: Sequence[Array], kernel: Function) -> list[Array]:
    cut, width, steps = frame.cut, frame.width, frame.expression.steps

    def nested(load: Load) -> Array:
        """With a dimension for each axis, padded to whole chunks."""
        x = strided(inputs[load.input], load.index, axes := load.index.nesting)
        return resized(x, frame.count * width, axes.index(cut)) if cut in axes else x

    values = (step.values for step in frame.expression.of_type(Contraction).values())
    whole = {load: nested(load) for load in (*frame.sliced, *values)}
    along = [y.index.nesting.index(cut) if cut in y.index.axes else None for y in frame.results]

    def chunk(load: Load, start: Array) -> Array:
        if cut not in (axes := load.index.nesting) or frame.count == 1:
            return whole[load]
        return lax.dynamic_slice_in_dim(whole[load], start, width, axes.index(cut))

    def part(y: Result, given: dict[int, Array], start: Array) -> Array:
        if not isinstance(step := steps[y.step], Contraction):
            return given[y.step]
        values = chunk(step.values, start).astype(frame.operand_type)
        is_whole = frame.count == 1 or cut in y.index.axes
        return _contracted(
            (given[step.args[0]], frame.axes),
            (values, step.values.index.nesting),
            y.index.nesting,
            y.dtype if is_whole else F32,
        )

    def parts(start: Array) -> list[Array]:
        outputs = kernel(*inputs, start, *(chunk(load, start) for load in frame.sliced))
        given = dict(zip(frame.kernel_steps, outputs, strict=True))
        return [part(y, given, start) for y in frame.results]

    def add(n: Array, totals: list[Array]) -> list[Array]:
        start = (n * width).astype(jnp.int32)
        return [
            total + x if d is None else lax.dynamic_update_slice_in_dim(total, x, start, d)
            for total, x, d in zip(totals, parts(start), along, strict=True)
        ]

    if frame.count == 1:
        totals = parts(jnp.int32(0))
    else:
        first = zip(jax.eval_shape(parts, jnp.int32(0)), along, strict=True)
        zeros = [(jnp.zeros_like(x), d) for x, d in first]
        totals = [x if d is None else resized(x, frame.count * width, d) for x, d in zeros]
        totals = lax.fori_loop(0, frame.count, add, totals)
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
