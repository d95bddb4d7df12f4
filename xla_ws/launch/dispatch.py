"""A kernel as a JAX function: jax-triton's custom call, or a callback into the simulator."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from xla_ws import dtypes
from xla_ws.emitters.arguments import Binding
from xla_ws.emitters.kernel import BoundKernel, Descriptor, Kernel
from xla_ws.errors import BuildError
from xla_ws.fusion.attention import Attention
from xla_ws.launch import libraries, packing
from xla_ws.launch.block_map import block_map
from xla_ws.launch.compiler import CAPABILITY, Binary
from xla_ws.launch.config import WARP
from xla_ws.simulator.run import simulate

type Launcher = Callable[[Sequence[Array], Sequence[ShapeDtypeStruct]], Sequence[Array]]
"""Runs a kernel on one array for each input argument, and returns outputs of the given types."""


def as_function(bound: BoundKernel, launcher: Launcher) -> Callable[..., list[Array]]:
    """A function from the fusion's inputs to its outputs."""
    pairs = list(zip(bound.outputs, bound.work.outputs, strict=True))
    types = [
        ShapeDtypeStruct(b.packing.packed_shape if b.packing else array.shape, array.dtype)
        for b, array in pairs
    ]

    def argument(binding: Binding, inputs: Sequence[Array]) -> Array:
        if binding.array is not None:
            return packing.pack(inputs[binding.array], binding)
        assert isinstance(bound.work, Attention)
        return block_map(bound.work, bound.parameters, inputs)

    def fusion(*inputs: Array) -> list[Array]:
        results = launcher([argument(binding, inputs) for binding in bound.inputs], types)
        return [packing.unpack(y, b, a.shape) for y, (b, a) in zip(results, pairs, strict=True)]

    return fusion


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
    return lambda inputs, types: jax.ffi.ffi_call(target, types)(*inputs, opaque=opaque)


def on_simulator(kernel: Kernel) -> Launcher:
    """Arrays cross as bytes: a callback's thread would narrow 64-bit types."""

    def launch(inputs: Sequence[Array], types: Sequence[ShapeDtypeStruct]) -> list[Array]:
        raw = [ShapeDtypeStruct((t.size * t.dtype.itemsize,), dtypes.U8) for t in types]

        def run(*arrays: Array) -> list[np.ndarray]:
            outputs = [np.full(t.shape, 0xFF, t.dtype) for t in raw]
            simulate(kernel, [np.asarray(array) for array in arrays], outputs)
            return outputs

        results = jax.pure_callback(run, raw, *(x.reshape(-1).view(dtypes.U8) for x in inputs))
        return [y.view(t.dtype).reshape(t.shape) for y, t in zip(results, types, strict=True)]

    return launch
