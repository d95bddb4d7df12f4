"""A kernel as a JAX function: jax-triton's custom call, or a callback into the simulator."""

import base64
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from xla_ws import dtypes
from xla_ws.emitters.kernel import Descriptor, Kernel
from xla_ws.emitters.parts.arguments import SCALES, Binding
from xla_ws.errors import BuildError
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.cuda import libraries
from xla_ws.launch.cuda.compiler import Binary
from xla_ws.launch.host import packing
from xla_ws.launch.host.code import Build, HostCode, Launcher, Prepared, RawOutputs, Records
from xla_ws.simulator.run import simulate
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.targets.mma import WARP

_LENGTH_DELIMITED = 2
"""The wire type of a protocol buffer's nested message."""


@dataclass(frozen=True)
class Launched:
    """What one launch has given, before any of it is put together."""

    prepared: Prepared
    raw: RawOutputs
    records: Records
    inputs: Sequence[Array]
    """All that the kernel's loads may read, by number."""


@dataclass(frozen=True)
class Call:
    """A kernel with its host code: a function from the inputs of its spec to the outputs."""

    host: HostCode
    launcher: Launcher
    build: Build

    @classmethod
    def of(cls, host: HostCode, build: Build) -> "Call":
        return cls(host, build(host.bound.kernel), build)

    def __call__(self, *inputs: Array) -> list[Array]:
        return self.finish(self.launch(inputs))

    def launch(
        self,
        inputs: Sequence[Array],
        converted: Mapping[int, Sequence[Array]] = {},
        tables: Mapping[str, Array] = {},
        amending: RawOutputs | None = None,
    ) -> Launched:
        """`converted` has the parts of each converted input. It writes over `amending`."""
        bound = self.host.bound
        inputs = [*inputs, tables[SCALES]] if SCALES in tables else inputs
        prepared = self.host.prepare(inputs, self.build)
        arrays = *inputs, *prepared.inputs

        def argument(b: Binding) -> Array:
            if b.array is None:
                return tables[b.name] if b.name in tables else self.host.table(inputs)
            if b.is_converted:
                return packing.pack(converted[b.array][b.part or 0], replace(b, part=None))
            if b.part is not None:
                return packing.pack(self.host.before_splitting(b.array, arrays[b.array]), b)
            return packing.pack(self.host.as_loaded(arrays[b.array], b), b)

        arguments = list(map(argument, bound.inputs))
        types = [_raw_type(b, bound.spec) for b in bound.outputs]
        initial = []
        for binding, like in zip(bound.outputs, types, strict=True):
            if amending and binding.array is not None:
                initial.append(_taken_over(amending, binding, like))
            elif binding.overwrites is not None:
                initial.append(inputs[binding.overwrites])
            elif binding.array is not None and binding.array in prepared.zeros:
                initial.append(prepared.zeros[binding.array].reshape(like.shape))
            elif binding.zeroed:
                initial.append(_zeros_after(prepared.inputs or arguments, like))

        written = self.launcher(arguments, initial, types[len(initial) :])

        pairs = list(zip(written, bound.outputs, strict=True))
        raw = {b.array: (y, b) for y, b in pairs if b.array is not None}
        return Launched(prepared, raw, {b.name: y for y, b in pairs}, arrays)

    def finish(self, launched: Launched) -> list[Array]:
        spec, raw = self.host.bound.spec.delivered, launched.raw
        outputs = {**launched.prepared.outputs, **self.host.merge(raw)}
        outputs |= self.host.from_records(launched.records)
        for n in raw.keys() - outputs:
            outputs[n] = packing.unpack(*raw[n], spec.outputs[n].shape)
        return [outputs[n].astype(array.dtype) for n, array in enumerate(spec.outputs)]


def _taken_over(earlier: RawOutputs, binding: Binding, like: ShapeDtypeStruct) -> Array:
    assert binding.array is not None
    array, its_binding = earlier[binding.array]
    theirs, ours = (x.packing and x.packing.dimensions for x in (its_binding, binding))
    if (array.dtype, theirs) != (like.dtype, ours):
        raise BuildError("the fallback lays out its results otherwise than the kernel does")
    return array


def _zeros_after(arrays: Sequence[Array], like: ShapeDtypeStruct) -> Array:
    """Zeros that wait for `arrays`. XLA would clear those of all layers at once, and hold them."""
    # This count is small, so its top bit is zero, but XLA cannot tell.
    few = sum((x.reshape(-1)[0] != 0).astype(jnp.uint32) for x in arrays)
    return jnp.full(like.shape, few >> 31, like.dtype)


def _raw_type(binding: Binding, spec: KernelSpec) -> ShapeDtypeStruct:
    if binding.array is None:
        assert binding.packing
        return ShapeDtypeStruct(binding.packing.packed_shape, binding.argument.dtype)
    array = spec.delivered.outputs[binding.array]
    shape = binding.packing.packed_shape if binding.packing else binding.shared_shape or array.shape
    dtype = array.dtype if array.dtype == dtypes.BOOL else binding.argument.dtype
    return ShapeDtypeStruct(shape, dtype)


def on_gpu(kernel: Kernel, binary: Binary) -> Launcher:
    """Unlike `jax_triton.triton_call`, this launches the warps of every partition."""
    target = libraries.jax_triton().CUSTOM_CALL_TARGET_NAME
    from jaxlib import gpu_triton
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    if not hasattr(gpu_triton, "TritonKernel"):
        raise BuildError("JAX's CUDA plugin is not installed: pip install 'jax[cuda13]'")
    parameters: list[Any] = []
    descriptors = iter(binary.descriptors)
    for argument in kernel.signature:
        if not isinstance(argument, Descriptor):
            parameters.append(gpu_triton.create_array_parameter(0, ALIGNMENT))
            continue
        tensor, expected = argument.tensor, next(descriptors)
        # The PTX does not depend on how a tile's rows lie in a box, so Triton is not told of that.
        element = TMA_DTYPE_DEVICE_TO_HOST[expected["elem_type"]]
        parameters += [
            gpu_triton.create_tma_descriptor_parameter(
                element,
                expected["swizzle"],
                tensor.shape,
                tensor.strides,
                [*tensor.box, expected["block_size"][-1]] if tensor.box else expected["block_size"],
                0,
            ),
            *(gpu_triton.create_scalar_parameter(size, "i32") for size in tensor.shape),
            *(gpu_triton.create_scalar_parameter(stride, "i64") for stride in tensor.strides),
        ]
    # JAX hashes a call's bytes each time that it runs, and needs the PTX only as a cache key.
    digest = hashlib.sha256(binary.cubin.encode()).hexdigest()
    code = gpu_triton.TritonKernel(
        binary.name,
        binary.threads // WARP,
        1,
        binary.shared_memory,
        digest,
        "",
        kernel.architecture.capability,
    )
    call = gpu_triton.TritonKernelCall(code, kernel.program.grid, 1, 1, parameters)
    opaque = zlib.compress(call.to_proto(binary.name, b"") + _module_image(binary.cubin))

    def launch(
        inputs: Sequence[Array], initial: Sequence[Array], fresh: Sequence[ShapeDtypeStruct]
    ) -> list[Array]:
        """The kernel's arguments are the operands and then the results, short of the aliased."""
        aliases = {len(inputs) + n: len(fresh) + n for n in range(len(initial))}
        types = [*fresh, *(ShapeDtypeStruct(y.shape, y.dtype) for y in initial)]
        function = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)
        results = function(*map(_if_an_index, inputs), *map(_in_a_buffer, initial), opaque=opaque)
        return [*map(_in_a_buffer, results[len(fresh) :]), *results[: len(fresh)]]

    return launch


def _module_image(cubin: str) -> bytes:
    """`kernel_call.kernel.module_image.object_file`, which jaxlib's Python cannot set.

    Protocol buffers merge by concatenation.
    """
    message = base64.b64decode(cubin)
    for field in (1, 11, 1, 1):  # The fields' numbers, from the innermost.
        message = bytes([field << 3 | _LENGTH_DELIMITED]) + _varint(len(message)) + message
    return message


def _varint(number: int) -> bytes:
    """Seven bits to a byte, lowest first. The top bit says that more follow."""
    *low, high = (number >> shift & 0x7F for shift in range(0, number.bit_length(), 7))
    return bytes([*(x | 0x80 for x in low), high])


def _in_a_buffer(x: Array) -> Array:
    """XLA would hand the call a slice of a loop's stack in place, and forget the aliasing."""
    return jax.lax.optimization_barrier(x)


def _if_an_index(x: Array) -> Array:
    """XLA fails to compile a call if one operand is the start of the slice that another is."""
    return _in_a_buffer(x) if x.size == 1 and jnp.issubdtype(x.dtype, jnp.integer) else x


def on_simulator(kernel: Kernel) -> Launcher:
    """Arrays cross as bytes: a callback's thread would narrow 64-bit types."""

    def launch(
        inputs: Sequence[Array], initial: Sequence[Array], fresh: Sequence[ShapeDtypeStruct]
    ) -> list[Array]:
        types: list[Array | ShapeDtypeStruct] = [*initial, *fresh]
        raw = [ShapeDtypeStruct((t.size * t.dtype.itemsize,), dtypes.U8) for t in types]

        def run(*arrays: Array) -> list[np.ndarray]:
            given = [np.array(x) for x in arrays]
            outputs = [np.full(t.shape, 0xFF, t.dtype) for t in raw[len(initial) :]]
            simulate(kernel, given, outputs)
            return given[len(inputs) :] + outputs

        flat = (x.reshape(-1).view(dtypes.U8) for x in (*inputs, *initial))
        results = jax.pure_callback(run, raw, *flat)
        return [y.view(t.dtype).reshape(t.shape) for y, t in zip(results, types, strict=True)]

    return launch
