"""Compiles Gluon source for its kernel's architecture. It needs no GPU."""

import functools
import importlib.metadata
import inspect
import linecache
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from xla_ws.emitters.kernel import Argument, Descriptor, Kernel
from xla_ws.launch.config import LaunchConfig
from xla_ws.launch.cuda import cache, footprints, libraries, lowering, toolkit
from xla_ws.launch.cuda.assembler import Assembly, assemble
from xla_ws.targets.architectures import HOPPER, Architecture
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.targets.mma import WARP

OPTIONS = {
    "enable_fp_fusion": True,
    "enable_reflect_ftz": False,  # XLA keeps subnormal numbers.
    "ptx_version": 86,  # Triton would choose by its newest ptxas, which is not the one in use.
    "sanitize_overflow": False,  # Triton would write checks that only its debug mode keeps.
}


@dataclass(frozen=True)
class Ptx:
    name: str
    ptx: str
    threads: int
    shared_memory: int
    descriptors: list[dict[str, Any]]
    """For each TMA descriptor, the element type, the swizzle and the block that the PTX expects."""


@dataclass(frozen=True)
class Binary(Ptx, Assembly):
    """A compiled kernel: its PTX, and what ptxas made of that."""


def compile_kernel(kernel: Kernel) -> Binary:
    # Comments hold the user's paths, which must reach neither our cache's key nor JAX's.
    source = re.sub(r"(?m)^ *#.*$", "", kernel.source)
    arguments = [repr(argument) for argument in kernel.signature]
    warps, registers = kernel.partitions[0].warps, LaunchConfig.of(kernel).registers
    architecture = kernel.architecture
    settings = {**OPTIONS, "num_warps": warps, "maxnreg": registers}
    try:
        triton = _triton_state(settings, architecture)
        key = cache.digest([source, arguments, triton, _lowering_source()])
        with cache.lock(key):
            ptx = cache.read(key, Ptx)
            if ptx is None:
                ptx = _compile(kernel, source, settings, key)
                cache.write(key, ptx)
            return Binary(**vars(ptx), **vars(assemble(ptx.ptx, architecture)))
    finally:
        libraries.prevent_leak_report()


def toolchain() -> list[Any]:
    """What a binary depends on, beside its kernel and the source of xla_ws."""
    try:
        tools = toolkit.ptxas(), *toolkit.installed("nvdisasm")
        triton = _triton_state(OPTIONS, HOPPER)
        return [*triton, *(tool.version for tool in tools)]
    finally:
        libraries.prevent_leak_report()


def jit_function(source: str, name: str, key: str) -> Any:
    """The `gluon.jit` function `name` of `source`. Triton reads its text back through linecache."""
    file = f"xla_ws_{name}_{key[:16]}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module: dict[str, Any] = {"__name__": Path(file).stem}
    exec(compile(source, file, "exec", dont_inherit=True), module)
    return module[name]


def triton_argument(argument: Argument, array: Any) -> Any:
    """`array`, as jax-triton passes it for this argument."""
    if not isinstance(argument, Descriptor):
        return array
    jax_triton = libraries.jax_triton()
    from triton.experimental.gluon import language as gl

    tensor = argument.tensor
    layout = gl.NVMMASharedLayout(argument.swizzle, 8 * tensor.dtype.itemsize, len(tensor.shape))
    return jax_triton.TensorDescriptor(array, tensor.shape, tensor.strides, argument.block, layout)


def _backend(architecture: Architecture) -> Any:
    libraries.jax_triton()
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    return make_backend(GPUTarget("cuda", architecture.ptx, WARP))


def _options(settings: dict[str, Any], architecture: Architecture) -> Any:
    return _backend(architecture).parse_options({**settings, "arch": f"sm{architecture.ptx}"})


def _triton_state(settings: dict[str, Any], architecture: Architecture) -> list[Any]:
    """What Triton's output depends on, beside the source. The options' hash covers libdevice."""
    options = _options(settings, architecture)
    from triton._C.libtriton import get_cache_invalidating_env_vars

    return [importlib.metadata.version("triton"), options.hash(), get_cache_invalidating_env_vars()]


@functools.cache
def _lowering_source() -> list[str]:
    return [inspect.getsource(module) for module in (lowering, footprints)]


def _compile(kernel: Kernel, source: str, settings: dict[str, Any], key: str) -> Ptx:
    """Runs the stages of `triton.compile` up to PTX, less its cache and with our lowering."""
    type_name = libraries.jax_triton().triton_lib.get_type_id
    from triton._C.libtriton import ir
    from triton.experimental.gluon._runtime import GluonASTSource

    types = {
        x.name: type_name(triton_argument(argument, jax.core.ShapedArray((), x.dtype)))
        for x, argument in zip(kernel.program.arguments, kernel.signature, strict=True)
    }
    pointers = [i for i, x in enumerate(kernel.signature) if not isinstance(x, Descriptor)]
    aligned = {(i,): [["tt.divisibility", ALIGNMENT]] for i in pointers}
    ast = GluonASTSource(jit_function(source, kernel.program.name, key), types, {}, aligned)

    backend, options = _backend(kernel.architecture), _options(settings, kernel.architecture)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    module = ast.make_ir(backend.target, options, codegen, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    backend.add_stages(stages, options, ast.language)
    module = stages["ttgir"](module, metadata)
    llvm = lowering.to_llvm(module, options, kernel)
    code = stages["ptx"](llvm, metadata)

    # Triton's own helpers bring the path of its installation into the line table.
    ptx = re.sub(r'(?m)^(\s*\.file\s+\d+ ")[^"]*/', r"\1", code)
    return Ptx(
        name=metadata["name"],
        ptx=ptx,
        threads=module.get_int_attr("ttg.total-num-warps") * WARP,
        shared_memory=module.get_int_attr("ttg.shared"),
        descriptors=list(metadata["tensordesc_meta"]),
    )
