"""Lowers TritonGPU IR to LLVM IR, as `make_llir` of Triton 3.9 does but in less time.

It leaves out the passes for tensor memory, clusters and sanitizers. They have nothing to do in
these kernels, but the whole module is verified after each. For Hopper the PTX is the same as
Triton's. A portable kernel keeps its own barriers in place of those that Triton would add.
"""

from collections.abc import Callable
from typing import Any

from xla_ws.emitters.kernel import Kernel
from xla_ws.launch.cuda import footprints

_TRIPLE = "nvptx64-nvidia-cuda"


def to_llvm(module: Any, options: Any, kernel: Kernel) -> str:
    """It changes `module`, which then has the kernel's shared memory and warps as attributes."""
    _allocate(module, options)
    is_portable = kernel.architecture.is_portable
    if len(kernel.partitions) == 1 and not is_portable:
        _insert_fences(module, options)
    # A portable kernel has its own barriers, but for any scratch memory that Triton has added.
    if not is_portable or footprints.uses_scratch(module):
        _insert_barriers(module, options)
    _to_llvm_dialect(module, options)
    return _optimized(module, options)


def _allocate(module: Any, options: Any) -> None:
    from triton._C.libtriton import nvidia, passes

    _run(
        module,
        passes.ttgpuir.add_combine_tensor_select_and_if,
        lambda pm: passes.ttgpuir.add_allocate_warp_groups(pm, False),
        passes.convert.add_scf_to_cf,
        passes.gluon.add_inliner,
        _for_target(nvidia.passes.ttgpuir.add_allocate_shared_memory_nv, options),
        nvidia.passes.ttnvgpuir.add_allocate_tensor_memory,
    )


def _insert_fences(module: Any, options: Any) -> None:
    """Triton fences a gather from an MMA of the same partition. The emitters write all others."""
    from triton._C.libtriton import nvidia

    add_pass = nvidia.passes.ttnvgpuir.add_proxy_fence_insertion
    _run(module, lambda pm: add_pass(pm, _capability(options)))


def _insert_barriers(module: Any, options: Any) -> None:
    from triton._C.libtriton import nvidia

    with footprints.hidden(module):
        _run(module, _for_target(nvidia.passes.ttgpuir.add_membar, options))


def _to_llvm_dialect(module: Any, options: Any) -> None:
    from triton import knobs
    from triton._C.libtriton import nvidia, passes

    _run(
        module,
        passes.ttgpuir.add_allocate_global_scratch_memory,
        _for_target(nvidia.passes.ttgpuir.add_to_llvmir, options),
        passes.ttgpuir.add_canonicalize_llvm_ir,
        passes.common.add_cse,
        nvidia.passes.ttnvgpuir.add_warp_specialize_to_llvm,
        nvidia.passes.ttnvgpuir.add_nvgpu_to_llvm,
        passes.common.add_canonicalizer,
        passes.common.add_cse,
        passes.common.add_symbol_dce,
        passes.convert.add_nvvm_to_llvm,
    )
    if not knobs.compilation.disable_line_info:
        _run(module, passes.llvmir.add_di_scope)


def _optimized(module: Any, options: Any) -> str:
    from triton._C.libtriton import llvm, nvidia
    from triton.backends.nvidia import compiler

    llvm.init_targets()
    context = llvm.context()
    translated = llvm.to_module(module, context)
    capability = _capability(options)
    processor = compiler.sm_arch_from_capability(capability)
    features, flags = compiler.get_features(options, capability), compiler.get_llvm_flags()
    llvm.attach_datalayout(translated, _TRIPLE, processor, features, flags)
    if nvidia.has_extern_deps(translated):
        llvm.link_extern_libs(translated, [path for _, path in options.extern_libs])
    llvm.optimize_module(translated, llvm.OPTIMIZE_O3, flags=flags, expand_masked_div_rem=True)
    text = str(translated)
    del translated  # It must not outlive its context.
    return text


def _for_target(add_pass: Callable[..., None], options: Any) -> Callable[[Any], None]:
    return lambda manager: add_pass(manager, _capability(options), options.ptx_version)


def _capability(options: Any) -> int:
    return int(options.arch.removeprefix("sm"))


def _run(module: Any, *add_passes: Callable[[Any], None]) -> None:
    from triton._C.libtriton import ir

    manager = ir.pass_manager(module.context)
    manager.enable_debug()
    for add_pass in add_passes:
        add_pass(manager)
    manager.run(module, "make_llir")
