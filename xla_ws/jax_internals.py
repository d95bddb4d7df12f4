"""Every private import of JAX. `tests/test_jax_internals.py` holds the contract of each."""

import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_missing: list[str] = []


def _private(name: str) -> Any:
    """A name that is gone is reported by `breaches`, and does not stop the import."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _missing.append(name.replace(":", "."))
        return None


_mlir = _private("jax._src.interpreters.mlir")
_pxla = _private("jax._src.interpreters.pxla")
_rewrite = _private("jaxlib.mlir._mlir_libs._mlir:rewrite")
_trace_context = _private("jax._src.core:trace_ctx")
_StagingTrace = _private("jax._src.interpreters.partial_eval:DynamicJaxprTrace")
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
    """A device of the backend that will compile it, if that backend is present."""
    for_export: bool


type Rewrite = Callable[[Lowering], Any]

_lock = threading.Lock()
_installed = False


def breaches() -> Iterator[str]:
    """What this JAX lacks. It lowers nothing: that would start JAX's backends before the user."""
    if _missing:
        yield from (f"{name} is missing" for name in _missing)
        return
    for name, needed in (
        ("lower_jaxpr_to_module", ("backend", "platforms", "lowering_parameters")),
        ("LoweringParameters", ("for_export",)),
        ("LoweringResult", ("module", "host_callbacks")),
    ):
        if not hasattr(_mlir, name):
            yield f"{_mlir.__name__}.{name} is missing"
            continue
        present = inspect.signature(getattr(_mlir, name)).parameters
        yield from (f"{name} has no `{x}`" for x in needed if x not in present)
    if hasattr(_pxla, "lower_jaxpr_to_module"):
        yield "jax.jit holds a lower_jaxpr_to_module of its own"


def install_hook(current_rewrite: Callable[[], Rewrite | None]) -> None:
    """From now on, passes each lowering through `current_rewrite()`, which returns its module."""
    global _installed
    with _lock:
        if _installed:
            return
        lower = _mlir.lower_jaxpr_to_module

        @functools.wraps(lower)
        def lower_and_rewrite(*args: Any, **kwargs: Any) -> Any:
            result = lower(*args, **kwargs)
            rewrite = current_rewrite()
            if rewrite is None:
                return result
            backend = kwargs["backend"]
            lowering = Lowering(
                module=result.module,
                host_callbacks=result.host_callbacks,
                platforms=kwargs["platforms"],
                device=next(iter(backend.local_devices()), None) if backend is not None else None,
                for_export=kwargs["lowering_parameters"].for_export,
            )
            return result._replace(module=rewrite(lowering))

        _mlir.lower_jaxpr_to_module = lower_and_rewrite
        _installed = True


def host_callbacks(lowered: Any) -> list[Any]:
    """The Python callbacks of a `jax.stages.Lowered`, in the order of their `index` attributes."""
    return list(lowered._lowering.compile_args["host_callbacks"])


def is_staging() -> bool:
    """Whether the caller runs inside a function that `jax.jit` is tracing."""
    trace = _trace_context.trace
    while trace is not None and not isinstance(trace, _StagingTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def operations_named(module: Any, *names: str) -> list[Any]:
    """Found by patterns that never apply. `Operation.walk` takes 40 times as long to pass an op."""
    found = []

    def decline(op: Any, _: Any) -> bool:
        found.append(op.operation)
        return True

    with module.context:
        patterns = _rewrite.RewritePatternSet()
        for name in names:
            patterns.add(name, decline)
        _rewrite.walk_and_apply_patterns(module.operation, patterns.freeze())
    return found


def hlo_text_to_proto(text: str) -> bytes:
    return _parse_hlo(text).as_serialized_hlo_module_proto()
