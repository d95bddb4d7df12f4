"""Every pointwise operation in an epilogue, against XLA, on ordinary and awkward values."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.support.harness import BF16, F16, F32, fused, normal
from xla_ws.fusion.ir.instructions import Pointwise
from xla_ws.pointwise import OPS

SHAPE = (24, 32)


def ops(names):
    return {name: getattr(lax, name) for name in names.split()}


def unary(names):
    return {name: lambda a, b, op=op: op(a) for name, op in ops(names).items()}


def converts(*dtypes):
    return {f"to {np.dtype(d)}": lambda a, b, d=d: lax.convert_element_type(a, d) for d in dtypes}


COMPARISONS = ops("eq ne lt le gt ge max min")
FLOAT_EXACT = {
    **COMPARISONS,
    **ops("nextafter"),
    **unary("neg abs sign floor ceil round is_finite"),
    **converts(bool, jnp.int8, jnp.uint8, jnp.int32, jnp.uint32, BF16, F16, F32),
    "round to even": lambda a, b: jnp.round(a),
    "clamp": lambda a, b: lax.clamp(-abs(b), a, abs(b)),
    "is inf": lambda a, b: jnp.isinf(a),
    "total order": lambda a, b: lax.lt_to_p.bind(a, b),
    "bitcast": lambda a, b: lax.bitcast_convert_type(a, f"int{8 * a.dtype.itemsize}"),
    "reduce to e4m3": lambda a, b: lax.reduce_precision(a, 4, 3),
    "reduce to e8m5": lambda a, b: lax.reduce_precision(a, 8, 5),
}
FLOAT_SMOOTH = {
    **ops("add sub mul div rem pow atan2"),
    **unary("square exp expm1 log log1p logistic tanh sqrt rsqrt cbrt sin cos tan asin acos atan"),
    **unary("sinh cosh asinh acosh atanh erf erfc erf_inv lgamma"),
}
if jax.__version_info__ >= (0, 12):
    FLOAT_SMOOTH |= unary("exp2 log2") | {"fma": lambda a, b: lax.fmuladd(a, b, a)}
    NEVER_LOWERED = {"lgamma"}  # It is a custom call on a GPU.
else:
    NEVER_LOWERED = {"exp2", "log2", "fma"}
FLOAT_EXPANDED = {
    **unary("digamma bessel_i1e"),
    "zeta": lambda a, b: lax.zeta(1.5 + abs(a), 0.5 + abs(b)),
    "polygamma": lambda a, b: lax.polygamma(jnp.ones_like(a), 0.5 + abs(a)),
}
BITS = {**COMPARISONS, **ops("bitwise_and bitwise_or bitwise_xor"), **unary("bitwise_not")}
INTEGER = {
    **BITS,
    **ops("add sub mul div rem shift_left shift_right_logical shift_right_arithmetic"),
    **unary("neg sign square population_count clz"),
    **converts(bool, jnp.int8, jnp.uint16, jnp.int32, F32, BF16),
    "abs": lambda a, b: jnp.abs(a),
    "clamp": lambda a, b: lax.clamp(b, a, jnp.full_like(a, 100)),
}
BOOLEAN = {**BITS, **converts(jnp.int32, BF16)}


def operands(dtype, awkward=True):
    """Two arrays. Between them they pair every awkward value with every other."""
    if dtype == "bool":
        special = [False, True]
    elif jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        special = [limits.min, limits.max, 0, 1, 2, 7, 8, 31, 32, 64, -1 if limits.min else 3]
    else:
        special = [np.nan, np.inf, -np.inf, 0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 3e4, -300.0]
    scale = 40 if np.dtype(dtype).kind in "iu" else 2
    arrays = np.random.default_rng(0).standard_normal((2, np.prod(SHAPE))) * scale
    arrays = (abs(arrays) if np.dtype(dtype).kind == "u" else arrays).astype(dtype)
    if dtype == "bool":
        arrays = np.random.default_rng(0).random(arrays.shape) < 0.5
    if awkward:
        pairs = np.array(list(itertools.product(special, special)), dtype).T
        arrays[:, : pairs.shape[1]] = pairs
    return [jnp.asarray(array.reshape(SHAPE)) for array in arrays]


def program(table, x, w, a, b):
    """Makes `a` depend on a dot, and applies every operation of `table`."""
    a = jnp.where(x @ w < 1e4, a, b)
    return {name: op(a, b) for name, op in table.items()}


def both_ways(table, dtype, awkward=True):
    fn = functools.partial(program, table)
    args = normal(0, SHAPE[0], 16), normal(1, 16, SHAPE[1]), *operands(dtype, awkward)
    ours, report = fused(fn, *args)
    (fusion,) = report["fusions"]
    assert len(fusion["outputs"]) >= len(table) - 2  # A conversion can be the identity.
    theirs = jax.jit(fn)(*args)
    return [(name, np.asarray(ours[name]), np.asarray(theirs[name])) for name in table]


def comparable(x):
    return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x


@pytest.mark.parametrize(
    "table, dtype",
    [
        *((FLOAT_EXACT, d) for d in ("float32", "bfloat16", "float16", "float64")),
        *((INTEGER, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)),
        (BOOLEAN, "bool"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_exact_operations_give_what_xla_gives(table, dtype):
    with jax.enable_x64("64" in dtype):
        for name, ours, theirs in both_ways(table, dtype):
            np.testing.assert_array_equal(comparable(ours), comparable(theirs), name, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_smooth_operations_are_as_close_to_float64_as_their_type_allows(dtype):
    with jax.enable_x64(True):
        results = both_ways(FLOAT_SMOOTH, dtype)
        wide = [jax.device_put(x.astype("float64"), jax.devices("cpu")[0]) for x in operands(dtype)]
        true = {name: np.asarray(op(*wide)) for name, op in FLOAT_SMOOTH.items()}
    limits = jnp.finfo(dtype)
    rtol = max(float(limits.eps), 1e-13 if dtype == "float64" else 2e-6)
    for name, ours, _ in results:
        with np.errstate(over="ignore"):
            want = comparable(true[name].astype(dtype))
        # Around the zeros of lgamma, the reference too is accurate only in absolute terms.
        atol = rtol if name == "lgamma" else float(limits.tiny)
        np.testing.assert_allclose(comparable(ours), want, rtol, atol, err_msg=name)


@pytest.mark.parametrize("name", FLOAT_EXPANDED)
def test_special_functions_follow_xlas_own_expansion(name):
    ((_, ours, theirs),) = both_ways({name: FLOAT_EXPANDED[name]}, "float32", awkward=False)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_these_tests_cover_the_whole_table():
    covered = {"to_fp8"}  # `tests/quantized` gives it every value of bf16.
    for table, dtype in [(FLOAT_EXACT | FLOAT_SMOOTH, "float32"), (INTEGER, "int32")]:
        args = normal(0, SHAPE[0], 16), normal(1, 16, SHAPE[1]), *operands(dtype)
        (fusion,) = xla_ws.inspect(functools.partial(program, table), *args, force=True).fusions
        covered |= {x.op for x in fusion.bound.spec.expression.of_type(Pointwise).values()}
    assert covered & set(OPS) == set(OPS) - NEVER_LOWERED


def test_a_jump_sees_the_rounded_value_that_the_program_wrote():
    """Sums of small integers are exact in f32 and not in bf16, so rounding decides the answer."""
    x, w = (jnp.round(normal(seed, 64, 64, scale=6)) for seed in range(2))
    fn = lambda x, w: ((y := x @ w) % 4, y.astype(jnp.int32), y == jnp.round(y / 2) * 2)
    y = (np.asarray(x, np.float32) @ np.asarray(w, np.float32)).astype(BF16).astype(np.float32)
    remainder, integer, even = fused(fn, x, w)[0]
    np.testing.assert_array_equal(np.asarray(remainder, np.float32), y % 4)
    np.testing.assert_array_equal(integer, y.astype(np.int32))
    np.testing.assert_array_equal(even, y % 2 == 0)


def test_sigmoid_keeps_its_relative_accuracy_far_below_zero():
    x, w = normal(0, 64, 64, scale=2), normal(1, 64, 64)
    results, _ = fused(lambda x, w: (y := x @ w, jax.nn.sigmoid(y)), x, w)
    y, ours = (np.asarray(result, np.float64) for result in results)
    assert y.min() < -40
    np.testing.assert_allclose(ours, 1 / (1 + np.exp(-y)), rtol=2**-7)
