"""Makes a case of a user's function and example arguments."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from xla_ws.bench.case import Case
from xla_ws.bench.programs import Program
from xla_ws.errors import InputError
from xla_ws.inspection import is_array


def case_of(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Case:
    """As in `inspect`, leaves that are not arrays are static."""
    leaves, tree = jax.tree.flatten((args, dict(kwargs)))
    types = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    given = {i: _on_host(x) for i, x in enumerate(leaves) if is_array(x) and i not in types}
    static = [None if is_array(x) else x for x in leaves]
    for x in types.values():
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise InputError(
                f"{name}: give a real array for the argument {x.dtype}{list(x.shape)}: "
                "only floats are drawn at random"
            )

    def call(arrays: dict[int, Any]) -> Any:
        args, kwargs = tree.unflatten(arrays.get(i, x) for i, x in enumerate(static))
        return jax.tree.map(lambda y: y if is_array(y) else None, function(*args, **kwargs))

    def program(given: dict[int, Any]) -> Program:
        return call, (given | {i: _drawn(i, x) for i, x in types.items()},)

    if not jax.tree.leaves(jax.eval_shape(call, given | types)):
        raise InputError(f"{name}: the function returns no arrays")
    return Case(name, (), program, given=(given,))


def _on_host(x: Any) -> Any:
    """Other cases need the device first. A scalar would lose its weak type."""
    return jax.device_get(x) if x.ndim else x


def _drawn(seed: int, x: jax.ShapeDtypeStruct) -> jax.Array:
    """A matrix is scaled as a weight is, or a deep model would overflow."""
    scale = max(x.shape[0], 1) ** -0.5 if x.ndim == 2 else 1
    return (scale * jax.random.normal(jax.random.key(seed), x.shape)).astype(x.dtype)
