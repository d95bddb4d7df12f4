"""A kernel as a JAX function: jax-triton's custom call, or a callback into the simulator."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from xla_ws import dtypes
from xla_ws.emitters.arguments import Binding
from xla_ws.emitters.kernel import BoundKernel, Descriptor, Kernel
from xla_ws.errors import BuildError
from xla_ws.fusion.work import Array as ArrayType
from xla_ws.launch import libraries, packing
from xla_ws.launch.block_map import block_map
from xla_ws.launch.compiler import CAPABILITY, Binary
from xla_ws.launch.config import WARP
from xla_ws.launch.vectors import prepare
from xla_ws.simulator.run import simulate

type Launcher = Callable[[Sequence[Array], Sequence[ShapeDtypeStruct], int], Sequence[Array]]
"""Runs a kernel on one array for each input argument, and returns outputs of the given types.

So many of the first outputs start as zeros.
"""


def as_function(bound: BoundKernel, launcher: Launcher) -> Callable[..., list[Array]]:
    """A function from the fusion's inputs to its outputs."""
    work = bound.work
    pairs = [(b, work.outputs[b.array or 0]) for b in bound.outputs]
    types = [_raw_type(b, array) for b, array in pairs]

    def fusion(*inputs: Array) -> list[Array]:
        vectors, results = prepare(work, inputs)
        arguments = [
            block_map(work, bound.parameters, inputs)
            if b.array is None
            else packing.pack((*inputs, *vectors)[b.array], b)
            for b in bound.inputs
        ]
        raw = launcher(arguments, types, sum(b.zeroed for b in bound.outputs))
        for y, (b, array) in zip(raw, pairs, strict=True):
            results[b.array or 0] = packing.unpack(y, b, array.shape)
        return [results[n].astype(array.dtype) for n, array in enumerate(work.outputs)]

    return fusion


def _raw_type(binding: Binding, array: ArrayType) -> ShapeDtypeStruct:
    shape = binding.packing.packed_shape if binding.packing else array.shape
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
            parameters.append(gpu_triton.create_array_parameter(0, 16))
            continue
        tensor, expected = argument.tensor, next(descriptors)
        element = TMA_DTYPE_DEVICE_TO_HOST[expected["elem_type"]]
        parameters += [
            gpu_triton.create_tma_descriptor_parameter(
                element,
                expected["swizzle"],
                tensor.shape,
                tensor.strides,
                expected["block_size"],
                0,
            ),
            *(gpu_triton.create_scalar_parameter(size, "i32") for size in tensor.shape),
            *(gpu_triton.create_scalar_parameter(stride, "i64") for stride in tensor.strides),
        ]
    code = gpu_triton.TritonKernel(
        binary.name, binary.threads // WARP, 1, binary.shared_memory, binary.ptx, "", CAPABILITY
    )
    call = gpu_triton.TritonKernelCall(code, kernel.program.grid, 1, 1, parameters)
    opaque = zlib.compress(call.to_proto(binary.name, b""))

    def launch(
        inputs: Sequence[Array], types: Sequence[ShapeDtypeStruct], zeroed: int
    ) -> list[Array]:
        """The kernel's arguments are the operands and then the results, short of the aliased."""
        fresh = len(types) - zeroed
        aliases = {len(inputs) + n: fresh + n for n in range(zeroed)}
        zeros = [jnp.zeros(t.shape, t.dtype) for t in types[:zeroed]]
        function = jax.ffi.ffi_call(
            target, [*types[zeroed:], *types[:zeroed]], input_output_aliases=aliases
        )
        results = function(*inputs, *zeros, opaque=opaque)
        return [*results[fresh:], *results[:fresh]]

    return launch


def on_simulator(kernel: Kernel) -> Launcher:
    """Arrays cross as bytes: a callback's thread would narrow 64-bit types."""

    def launch(
        inputs: Sequence[Array], types: Sequence[ShapeDtypeStruct], zeroed: int
    ) -> list[Array]:
        raw = [ShapeDtypeStruct((t.size * t.dtype.itemsize,), dtypes.U8) for t in types]

        def run(*arrays: Array) -> list[np.ndarray]:
            outputs = [np.full(t.shape, 0xFF * (n >= zeroed), t.dtype) for n, t in enumerate(raw)]
            simulate(kernel, [*map(np.asarray, arrays), *outputs[:zeroed]], outputs[zeroed:])
            return outputs

        results = jax.pure_callback(run, raw, *(x.reshape(-1).view(dtypes.U8) for x in inputs))
        return [y.view(t.dtype).reshape(t.shape) for y, t in zip(results, types, strict=True)]

    return launch
