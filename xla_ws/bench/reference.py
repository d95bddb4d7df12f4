"""What a JAX program means without its rounding: same constants, same random bits, wider floats.

Wider arguments are not enough, since programs name their dtypes. So the program is traced as it is,
and its jaxpr is evaluated with every float widened. Differentiate inside the function.

A conversion to 8 bits is part of what a program means, and so stays.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from xla_ws.hlo.standalone import calling

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_AS_WRITTEN = ("bitcast_convert_type", "dot_product_attention", "ffi_call", "pallas_call")
"""Prefixes of the primitives that need their own widths. A bitcast makes floats of random bits."""


def widened(function: Callable[..., Any], dtype: Any = np.float32) -> Callable[..., Any]:
    """`function`, computing in `dtype` at the highest precision. Call it under `jax.jit`."""

    def call(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = Widening(dtype).evaluate(jaxpr, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


class Widening:
    def __init__(self, dtype: Any) -> None:
        self._wide = np.dtype(dtype)

    def evaluate(self, jaxpr: Any, *args: Any) -> list[Any]:
        values: dict[core.Var, Any] = {}

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, core.Literal)
            return self._value(atom.val, atom.aval.dtype) if is_literal else values[atom]

        def write(variables: Sequence[Any], results: Sequence[Any]) -> None:
            for variable, x in zip(variables, results, strict=True):
                values[variable] = self._value(x, variable.aval.dtype)

        write(jaxpr.constvars, jaxpr.consts)
        write(jaxpr.invars, args)
        for eqn in jaxpr.eqns:
            write(eqn.outvars, self._apply(eqn, [read(atom) for atom in eqn.invars]))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            if params.get("differentiated"):  # Or XLA would undo a checkpoint, and its saving.
                args = lax.optimization_barrier(args)
            return self.evaluate(params.get("jaxpr") or params["call_jaxpr"], *args)
        if name == "reduce_precision":
            return args
        if name == "scaled_dot":
            return [_scaled_dot(args[:2], args[2:], params["dimension_numbers"])]
        if name == "convert_element_type" and _is_fp8(params["new_dtype"]):
            return [lax.optimization_barrier(eqn.primitive.bind(*args, **params))]
        if name.startswith(_AS_WRITTEN):
            args = [x.astype(atom.aval.dtype) for x, atom in zip(args, eqn.invars, strict=True)]
        else:
            params = {key: self._parameter(key, value) for key, value in params.items()}
        result = eqn.primitive.bind(*args, **params)
        return result if eqn.primitive.multiple_results else [result]

    def _parameter(self, key: str, value: Any) -> Any:
        if key in ("dtype", "new_dtype", "preferred_element_type") and value is not None:
            return self._dtype(jnp.dtype(value))
        if key == "precision":
            return (lax.Precision.HIGHEST,) * 2
        if key == "branches":
            return tuple(self._parameter("jaxpr", branch) for branch in value)
        if isinstance(value, calling.Function):
            return value.widened
        if isinstance(value, core.Jaxpr):  # The body of a loop, a branch or a scatter.
            avals: list[Any] = [variable.aval for variable in value.invars]
            types = [jax.ShapeDtypeStruct(x.shape, self._dtype(x.dtype)) for x in avals]
            return jax.make_jaxpr(functools.partial(self.evaluate, value))(*types)
        return value

    def _dtype(self, dtype: Any) -> Any:
        is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < self._wide.itemsize
        return self._wide if is_narrow else dtype

    def _value(self, x: Any, declared: Any) -> Any:
        if not isinstance(x, jax.Array):  # A literal can hold more digits than its type.
            x = np.asarray(x).astype(declared)
        wide = self._dtype(declared)
        if _is_fp8(x.dtype):  # Or XLA would find it again, and multiply in fp8.
            return lax.optimization_barrier(x.astype(wide))
        return x if x.dtype == wide else x.astype(wide)


def _scaled_dot(operands: Sequence[Any], scales: Sequence[Any], dimensions: Any) -> Any:
    """JAX's own would round its operands to bf16."""

    def dequantized(x: Any, scale: Any) -> Any:
        for axis, (size, blocks) in enumerate(zip(x.shape, scale.shape, strict=True)):
            scale = jnp.repeat(scale, size // blocks, axis)
        return x * scale

    lhs, rhs = map(dequantized, operands, scales)
    return lax.dot_general(lhs, rhs, dimensions, lax.Precision.HIGHEST)


def _is_fp8(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1)
