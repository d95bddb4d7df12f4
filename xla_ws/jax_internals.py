"""Every private import of JAX. `tests/test_jax_internals.py` holds the contract of each."""

import copy
import functools
import inspect
import pkgutil
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from xla_ws import xla_flags
from xla_ws.xla_flags import XlaFlags

_missing: list[str] = []


def _private(name: str) -> Any:
    """A name that is gone is reported by `incompatibilities`, and does not stop the import."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _missing.append(name.replace(":", "."))
        return None


_mlir = _private("jax._src.interpreters.mlir")
_pjit = _private("jax._src.pjit")
_pxla = _private("jax._src.interpreters.pxla")
_rewrite = _private("jaxlib.mlir._mlir_libs._mlir:rewrite")
_trace_context = _private("jax._src.core:trace_ctx")
_StagingTrace = _private("jax._src.interpreters.partial_eval:DynamicJaxprTrace")
_ragged_dot = _private("jax._src.lax.lax:ragged_dot_general_p")
_ragged_dot_as_one_operation = _private("jax._src.lax.lax:_ragged_dot_general_lower")
_get_cache = _private("jax._src.compilation_cache:_get_cache")
_parse_hlo = _private("jax._src.lib:xla_client.hlo.hlo_module_from_text")

cuda_path: str | None = getattr(_private("jax._src.lib"), "cuda_path", None)
make_ir_context = _private("jax._src.interpreters.mlir:make_ir_context")
merge_mlir_modules = _private("jax._src.interpreters.mlir:merge_mlir_modules")
module_to_bytecode = _private("jax._src.interpreters.mlir:module_to_bytecode")
inlined_func_call = _private("jax._src.lib:jax_mlir_ext.inlined_func_call")


@dataclass(frozen=True)
class Lowering:
    """A module on its way from JAX to XLA."""

    module: Any
    host_callbacks: list[Any]
    platforms: Sequence[str]
    device: Any
    """The first of the program's devices, which XLA compiles for. It may be another host's."""
    for_export: bool
    flags: XlaFlags = field(default_factory=xla_flags.read)


type Rewrite = Callable[[Lowering], Any]

_lock = threading.Lock()
_installed = False
_replacements: weakref.WeakKeyDictionary[Any, dict[object, Any]] = weakref.WeakKeyDictionary()
"""For each module in JAX's cache, what XLA is given in its place, by all that decides it."""
_constants: weakref.WeakKeyDictionary[Any, Sequence[Any]] = weakref.WeakKeyDictionary()
"""For each module, the values of its `jax.const` arguments. They are part of its jaxpr."""


def incompatibilities() -> Iterator[str]:
    """What this JAX lacks. It lowers nothing: that would start JAX's backends before the user."""
    if _missing:
        yield from (f"{name} is missing" for name in _missing)
        return
    for owner, name, needed in (
        (_pxla, "lower_sharding_computation", ("compiler_options_kvs", "lowering_parameters")),
        (
            _pxla,
            "MeshComputation",
            ("hlo", "const_args", "platforms", "device_assignment", "compile_args"),
        ),
        (_mlir, "LoweringParameters", ("for_export",)),
    ):
        if not hasattr(owner, name):
            yield f"{owner.__name__}.{name} is missing"
            continue
        present = inspect.signature(getattr(owner, name)).parameters
        yield from (f"{name} has no `{x}`" for x in needed if x not in present)
    if hasattr(_pjit, "lower_sharding_computation"):
        yield "jax.jit holds a lower_sharding_computation of its own"


def install_hook(current_rewrite: Callable[[], Rewrite | None]) -> None:
    """From now on, passes each lowering through `current_rewrite()`, which returns its module."""
    global _installed
    with _lock:
        if _installed:
            return
        lower, compile_ = _pxla.lower_sharding_computation, _pxla.MeshComputation.compile

        @functools.wraps(lower)
        def lower_and_rewrite(*args: Any, **kwargs: Any) -> Any:
            rewrite = current_rewrite()
            computation = lower(*args, **kwargs)
            if rewrite is None:
                return computation
            return _Source(computation, rewrite, kwargs["lowering_parameters"].for_export).rewrite()

        @functools.wraps(compile_)
        def rewrite_and_compile(self: Any, compiler_options: Any = None, **kwargs: Any) -> Any:
            source, devices = getattr(self, "_xla_ws_source", None), kwargs.get("device_assignment")
            if source and (compiler_options or devices):
                self = source.rewrite((compiler_options or {}).items(), devices)
            return compile_(self, compiler_options, **kwargs)

        _pxla.lower_sharding_computation = lower_and_rewrite
        _pxla.MeshComputation.compile = rewrite_and_compile
        _installed = True


def keep_ragged_dots(is_wanted: Callable[[], bool]) -> None:
    """From now on, while `is_wanted()`, a ragged dot is lowered for the CPU as it is for CUDA."""
    expand = _mlir._lowerings[_ragged_dot].rule

    def lower(context: Any, *args: Any, **params: Any) -> Any:
        module = context.module_context
        is_compiled_here = len(module.platforms) == 1 and not module.lowering_parameters.for_export
        if is_compiled_here and is_wanted():
            return _ragged_dot_as_one_operation(context, *args, **params, platform="gpu")
        return expand(context, *args, **params)

    _mlir.register_lowering(_ragged_dot, lower, platform="cpu")


@dataclass(frozen=True)
class _Source:
    """A computation as JAX lowered it. `compile` can still bring flags and devices to it."""

    computation: Any
    rewriter: Rewrite
    for_export: bool

    def rewrite(self, later_options: xla_flags.CompilerOptions = (), devices: Any = None) -> Any:
        """A copy of the computation, with the module that XLA is to compile."""
        original = self.computation
        _constants[original._hlo] = original.const_args
        lowering = Lowering(
            module=original._hlo,
            host_callbacks=list(original.compile_args["host_callbacks"]),
            platforms=original._platforms,
            device=devices[0] if devices else _first_device(original),
            for_export=self.for_export,
            flags=xla_flags.read((*original._compiler_options_kvs, *later_options)),
        )
        result = copy.copy(original)
        if replacement := self._replacement(lowering):
            result._hlo, callbacks = replacement
            result.compile_args = {**original.compile_args, "host_callbacks": callbacks}
        result._xla_ws_source = self
        return result

    def _replacement(self, lowering: Lowering) -> tuple[Any, list[Any]] | None:
        """The new module and its callbacks, or None if the module stays.

        JAX shares a module between calls that differ only in their devices or compiler options,
        and finds an executable by its module's identity. So equal calls must get the same one.
        """
        known = _replacements.setdefault(lowering.module, {})
        key = self.rewriter, lowering.device.device_kind, lowering.flags
        if key not in known:
            module = self.rewriter(lowering)
            known[key] = None if module is lowering.module else (module, lowering.host_callbacks)
        return known[key]


def module_of(lowered: Any) -> Any:
    """The module of a `jax.stages.Lowered`, for which `constant_arguments` are then known."""
    module = lowered.compiler_ir()
    _constants[module] = lowered._lowering.const_args
    return module


def constant_arguments(module: Any) -> Sequence[Any]:
    """The arrays that JAX passes to a module's `jax.const` arguments, if it was lowered here."""
    return _constants.get(module, ())


def flags_of(lowered: Any) -> XlaFlags:
    """The flags under which XLA would compile a `jax.stages.Lowered`."""
    return xla_flags.read(lowered._lowering._compiler_options_kvs)


def device_of(lowered: Any) -> Any:
    """The device that XLA would compile a `jax.stages.Lowered` for."""
    return _first_device(lowered._lowering)


def _first_device(computation: Any) -> Any:
    """A program on an abstract mesh has no devices yet, and is taken to run on the default ones."""
    return (computation._device_list or computation.compile_args["backend"].devices())[0]


def host_callbacks(lowered: Any) -> list[Any]:
    """The Python callbacks of a `jax.stages.Lowered`, in the order of their `index` attributes."""
    return list(lowered._lowering.compile_args["host_callbacks"])


def persistent_cache(device: Any) -> Any:
    """JAX's store of bytes by key, or None. While JAX checks its contents, it is for JAX alone."""
    values = jax.config.values
    is_on = values["jax_enable_compilation_cache"] and values["jax_compilation_cache_dir"]
    checks_contents = values["jax_compilation_cache_check_contents"]
    return _get_cache(device.client) if is_on and not checks_contents else None


def is_staging() -> bool:
    """Whether the caller runs inside a function that `jax.jit` is tracing."""
    trace = _trace_context.trace
    while trace is not None and not isinstance(trace, _StagingTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_any_call_under_way() -> bool:
    """Whether any thread may be between a jitted function's cache lookup and its executable.

    Such a thread is in JAX's code, or is hashing or comparing a static argument for it.
    """
    return any(
        frame.f_globals.get("__name__", "").startswith("jax.")
        or frame.f_code.co_name in ("__hash__", "__eq__")
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )


def operations_named(root: Any, *names: str) -> list[Any]:
    """The operations inside a module or an operation that have one of these names, inner first.

    It finds them with rewrite patterns that never apply, since `Operation.walk` takes 40 times as
    long to pass over an operation.
    """
    found = []

    def decline(op: Any, _: Any) -> bool:
        found.append(op.operation)
        return True

    with root.context:
        patterns = _rewrite.RewritePatternSet()
        for name in names:
            patterns.add(name, decline)
        _rewrite.walk_and_apply_patterns(root.operation, patterns.freeze())
    return found


def dtype_of(element: Any) -> Any:
    """The dtype of an MLIR type, even of one that no kernel handles."""
    return next(
        x for x in _mlir._dtype_to_ir_type if x.itemsize and _mlir.dtype_to_ir_type(x) == element
    )


def hlo_text_to_proto(text: str) -> bytes:
    return _parse_hlo(text).as_serialized_hlo_module_proto()
