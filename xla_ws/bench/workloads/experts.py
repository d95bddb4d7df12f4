"""Layers of experts with their routing, and ragged dots by themselves."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ws.bench import pytorch
from xla_ws.bench.case import Case
from xla_ws.bench.workloads.programs import BF16, F32, Program, normal, with_backward

_CAPACITY = 1.5
"""How many times its even share of the rows an expert has room for, when they are padded."""
_SUMS_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def layer(
    x: Array,
    router: Array,
    gate: Array,
    up: Array,
    down: Array,
    *,
    top: int,
    dot: Callable[..., Array] = lax.ragged_dot,
) -> Array:
    """Each token goes to its `top` experts, and none is dropped."""
    scores, chosen = lax.top_k(jnp.dot(x, router, preferred_element_type=F32), top)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(gate))
    rows = x[order // top]
    hidden = jax.nn.silu(dot(rows, gate, sizes)) * dot(rows, up, sizes)
    y = dot(hidden, down, sizes)[jnp.argsort(order)].reshape(len(x), top, -1)
    return (y * jax.nn.softmax(scores)[..., None]).sum(1).astype(x.dtype)


def padded_dot(rows: Array, weights: Array, sizes: Array) -> Array:
    """`ragged_dot` as a batch of dense dots, which is right while no group outgrows its room."""
    capacity, ends = int(_CAPACITY * len(rows) / len(sizes)), jnp.cumsum(sizes)
    starts, positions = ends - sizes, jnp.arange(len(rows))
    padded = rows.at[starts[:, None] + jnp.arange(capacity)].get(mode="clip") @ weights
    group = jnp.searchsorted(ends, positions, "right")
    return padded[group, positions - starts[group]]


def _layer_case(
    name: str, sizes: tuple[int, ...], dtype: type = BF16, backward: bool = True
) -> Case:
    tokens, width, hidden, experts, top = sizes

    def program(dot: Callable[..., Array] = lax.ragged_dot) -> Program:
        function = functools.partial(layer, top=top, dot=dot)
        x, up = ((tokens, width), 1), ((experts, width, hidden), width**-0.5)
        router, down = ((width, experts), width**-0.5), ((experts, hidden, width), hidden**-0.5)
        if not backward:
            return function, normal(x, router, up, up, down, dtype=dtype)
        return with_backward(function), normal(x, router, up, up, down, x, dtype=dtype)

    races_torch = dtype == BF16 and tokens >= experts  # With few, its host sets the pace.
    is_large = experts * tokens * top * width > 2**31
    return Case(
        name,
        sizes,
        program,
        flops=(18 if backward else 6) * tokens * top * width * hidden,
        foreign={"torch": functools.partial(pytorch.experts, top=top)} if races_torch else {},
        reference=functools.partial(program, padded_dot) if is_large else None,
        is_too_large_for_xla=is_large,
        is_brief=True,
    )


def _product(rows: int, columns: int, depth: int, groups: int, sums_rows: bool) -> Case:
    """The group sizes are off their mean by about 30%."""

    def program() -> Program:
        random = np.random.default_rng(0)
        sizes = jnp.asarray(random.multinomial(rows, random.dirichlet([12] * groups)), jnp.int32)
        other = (rows, columns) if sums_rows else (groups, depth, columns)
        arrays = normal(((rows, depth), 1), (other, depth**-0.5))
        if sums_rows:
            return lambda x, y, sizes: lax.ragged_dot_general(x, y, sizes, _SUMS_ROWS), (
                *arrays,
                sizes,
            )
        return lax.ragged_dot, (*arrays, sizes)

    def dense() -> Program:
        """It does as many multiplications, and reads and writes as many bytes."""

        def even(x: Array, y: Array, _: Array) -> Array:
            x = x.reshape(groups, -1, depth)
            return x.mT @ y.reshape(groups, -1, columns) if sums_rows else x @ y

        return even, program()[1]

    def one_matrix() -> Program:
        return lambda x, y, _: x.T @ y if sums_rows else x @ y[0], program()[1]

    return Case(
        "weight gradient" if sums_rows else "ragged_dot",
        (rows, depth, columns, groups),
        program,
        flops=2 * rows * columns * depth,
        yardsticks={"even batch": dense, "dense": one_matrix},
        is_brief=True,
    )


def cases(size: str = "full") -> tuple[Case, ...]:
    """At the size "tiny" they run on the simulator."""
    is_full, tiny = size == "full", (64, 128, 64, 4, 2)
    coarse = (8192, 2048, 5632, 8, 2) if is_full else tiny
    fine = (8192, 2048, 768, 64, 8) if is_full else tiny
    product = (16384, 4096, 4096, 16) if is_full else (256, 64, 64, 4)
    return (
        _layer_case("coarse layer, with backward", coarse),
        _layer_case("fine layer, with backward", fine),
        _layer_case("fine layer, forward", fine, backward=False),
        _layer_case("coarse layer in f32, with backward", coarse, F32),
        _layer_case("decoding layer", (4, *fine[1:]), backward=False).repeated(8 if is_full else 1),
        *(_product(*product, sums_rows) for sums_rows in (False, True)),
    )
