"""Every private import of JAX. `tests/test_jax_internals.py` holds the contract of each."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax._src import core
from jax._src.interpreters import mlir, partial_eval
from jax._src.lib import jax_mlir_ext, xla_client

make_ir_context = mlir.make_ir_context
merge_mlir_modules = mlir.merge_mlir_modules
module_to_bytecode = mlir.module_to_bytecode
inlined_func_call = jax_mlir_ext.inlined_func_call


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


def install_hook(current_rewrite: Callable[[], Rewrite | None]) -> None:
    """From now on, passes each lowering through `current_rewrite()`, which returns its module."""
    global _installed
    with _lock:
        if _installed:
            return
        lower = mlir.lower_jaxpr_to_module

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
                device=backend.local_devices()[0] if backend is not None else None,
                for_export=kwargs["lowering_parameters"].for_export,
            )
            return result._replace(module=rewrite(lowering))

        mlir.lower_jaxpr_to_module = lower_and_rewrite
        _installed = True


def host_callbacks(lowered: Any) -> list[Any]:
    """The Python callbacks of a `jax.stages.Lowered`, in the order of their `index` attributes."""
    return list(lowered._lowering.compile_args["host_callbacks"])


def is_staging() -> bool:
    """Whether the caller runs inside a function that `jax.jit` is tracing."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def hlo_text_to_proto(text: str) -> bytes:
    return xla_client.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
