"""Makes a case of a user's function and example arguments, or of a StableHLO module."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xla_ws.bench.case import Case
from xla_ws.bench.workloads.programs import Program
from xla_ws.errors import InputError
from xla_ws.hlo.standalone.calling import Function
from xla_ws.inspection import is_array, split_arrays


def case_of(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Case:
    """As in `inspect`, leaves that are not arrays are static."""
    examples, with_arrays = split_arrays((args, dict(kwargs)))
    types = {i: x for i, x in examples.items() if isinstance(x, jax.ShapeDtypeStruct)}
    given = {i: _on_host(x) for i, x in examples.items() if i not in types}
    for x in types.values():
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise InputError(
                f"{name}: give a real array for the argument {x.dtype}{list(x.shape)}: "
                "only floats are drawn at random"
            )

    def call(arrays: dict[int, Any]) -> Any:
        args, kwargs = with_arrays(arrays)
        return jax.tree.map(lambda y: y if is_array(y) else None, function(*args, **kwargs))

    def program(given: dict[int, Any]) -> Program:
        return call, (given | {i: _drawn(i, x) for i, x in types.items()},)

    if not jax.tree.leaves(jax.eval_shape(call, given | types)):
        raise InputError(f"{name}: the function returns no arrays")
    return Case(name, (), program, given=(given,))


def case_of_module(name: str, module: Any) -> Case:
    """Nothing says what its integers mean. Zeros and ones will do for tokens, labels and masks."""
    try:
        function = Function.of(module)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not jax.config.read("jax_enable_x64") and any(
        x.dtype.itemsize > 4 for x in (*function.arguments, *function.results)
    ):
        raise InputError(f"{name}: it has 64-bit arguments or results: set JAX_ENABLE_X64=1")
    random = np.random.default_rng(0)
    args = (
        x
        if jnp.issubdtype(x.dtype, jnp.floating)
        else random.integers(0, 2, x.shape).astype(x.dtype)
        for x in function.arguments
    )
    return case_of(name, function, tuple(args), {})


def _on_host(x: Any) -> Any:
    """Frees the device for earlier cases. A scalar stays, since it would lose its weak type."""
    return jax.device_get(x) if x.ndim else x


def _drawn(seed: int, x: jax.ShapeDtypeStruct) -> jax.Array:
    """A matrix is scaled as a weight is, or a deep model would overflow."""
    scale = max(x.shape[0], 1) ** -0.5 if x.ndim == 2 else 1
    return (scale * jax.random.normal(jax.random.key(seed), x.shape)).astype(x.dtype)
