"""What the backend would do with a program, without running it and without a GPU."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from xla_ws import compatibility, jax_internals
from xla_ws.backend import card_of, parse_options
from xla_ws.hlo import limits
from xla_ws.hlo.module import Module
from xla_ws.options import Options, active
from xla_ws.report.report import Report
from xla_ws.rewriter import ModuleRewriter
from xla_ws.targets import cards
from xla_ws.targets.cards import DEFAULT_CARD, Card


def inspect(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """Reports the fusions of `jax.jit(fn)(*args)`. It takes the options of `register`.

    An argument may be a `jax.ShapeDtypeStruct`. Leaves that are not arrays are taken as static.
    """
    checked = parse_options(options)
    compatibility.check()
    return preview_lowered(lowered(fn, args, {}), checked)[0]


def preview_lowered(call: jax.stages.Lowered, options: Options) -> tuple[Report, Module]:
    """Previews a call under its own compiler options, and for its own device."""
    options = options.under(jax_internals.flags_of(call))
    return preview(jax_internals.module_of(call), options, jax_internals.device_of(call))


def preview(module: Any, options: Options, device: Any = None) -> tuple[Report, Module]:
    """The report, and the copy of the module that its nodes belong to."""
    with limits.planning(module):
        rewriter = ModuleRewriter(module, options, card_for(options, device))
        return rewriter.preview(), rewriter.module


def card_for(options: Options, device: Any = None) -> Card:
    present = card_of(device or jax.local_devices()[0])
    return cards.targeted(options.target, present) or DEFAULT_CARD


def lower(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The StableHLO module of a call, as JAX lowers it for a GPU."""
    return jax_internals.module_of(lowered(fn, args, kwargs))


def lowered(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> jax.stages.Lowered:
    if not callable(fn):
        raise TypeError(f"inspect needs a function and its arguments, not {type(fn).__name__}")
    with active(None):
        if isinstance(fn, jax.stages.Wrapped):
            traced = fn.trace(*args, **kwargs)
        else:
            arrays, with_arrays = split_arrays((args, kwargs))

            def call(arrays: dict[int, Any]) -> list[Any]:
                args, kwargs = with_arrays(arrays)
                return [y for y in jax.tree.leaves(fn(*args, **kwargs)) if is_array(y)]

            call.__name__ = getattr(fn, "__name__", "call")  # JAX names the module after it.
            traced = jax.jit(call).trace(arrays)
        return traced.lower(lowering_platforms=("cuda",))


def split_arrays(tree: Any) -> tuple[dict[int, Any], Callable[[dict[int, Any]], Any]]:
    """The arrays among its leaves, by number, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    static = [None if is_array(x) else x for x in leaves]

    def with_arrays(arrays: dict[int, Any]) -> Any:
        return structure.unflatten(arrays.get(i, x) for i, x in enumerate(static))

    return {i: x for i, x in enumerate(leaves) if is_array(x)}, with_arrays


def is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")
