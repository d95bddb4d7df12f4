"""Ragged dots by themselves: every mode and type, under any routing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.support.harness import BF16, F16, F32, check, check_each, compiled, fused, normal, spec

ROWS, DEPTH, COLUMNS = 400, 136, 200
ROUTINGS = {
    "uneven": [130, 1, 64, 205],
    "even": [100, 100, 100, 100],
    "empty groups": [0, 256, 0, 144],
    "one has everything": [0, 0, ROWS, 0],
    "short of the rows": [70, 0, 3, 60],
    "no rows at all": [0, 0, 0, 0],
    "past the rows": [300, 90, 50, 7],
}


def numbers(contracted, ragged, groups=(), batch=((), ())):
    return lax.RaggedDotDimensionNumbers((contracted, batch), [ragged], list(groups))


def weight_gradient(x, y, sizes):
    return lax.ragged_dot_general(x, y, sizes, numbers(([0], [0]), 0))


def operands(fn, dtype=BF16, groups=4):
    shape = (ROWS, COLUMNS) if fn is weight_gradient else (groups, DEPTH, COLUMNS)
    return normal(0, ROWS, DEPTH, dtype=dtype), normal(1, *shape, dtype=dtype)


def by_groups(fn, x, y, sizes):
    """In float64, one group at a time."""
    x, y = (np.asarray(z).astype(np.float64) for z in (x, y))
    ends = np.cumsum(np.maximum(np.asarray(sizes, np.int64), 0)).clip(max=len(x))
    spans = list(map(slice, [0, *ends], ends))
    if fn is weight_gradient:
        return np.stack([x[span].T @ y[span] for span in spans])
    result = np.zeros((len(x), y.shape[-1]))
    for span, matrix in zip(spans, y, strict=True):
        result[span] = x[span] @ matrix
    return result


def assert_by_groups(result, fn, *args):
    """To a rounding of bf16, with NaNs in the same places."""
    np.testing.assert_allclose(np.asarray(result, np.float64), by_groups(fn, *args), 2**-8, 1e-4)


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


both_modes = pytest.mark.parametrize("fn", [lax.ragged_dot, weight_gradient], ids=["m", "k"])


@both_modes
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_any_routing(fn, dtype):
    inputs = [(*operands(fn, dtype), jnp.array(sizes)) for sizes in ROUTINGS.values()]
    report = check_each(fn, inputs)
    assert kinds(report) == ["ragged_dot"]
    assert report["fusions"][0]["scaled_f16"] == (dtype == F32)


@both_modes
def test_without_warp_specialization(fn):
    check(fn, *operands(fn), jnp.array(ROUTINGS["uneven"]), warp_specialize=False)


@both_modes
def test_sizes_that_make_no_sense_stay_in_bounds(fn):
    x, y = operands(fn)
    run, _ = compiled(fn, x, y, spec(4, dtype=jnp.int32))
    most = np.iinfo(np.int32).max
    for sizes in ([-5, 200, -most, 100], [most] * 4, [3, most, -most, most], [-1] * 4):
        assert_by_groups(run(x, y, jnp.array(sizes)), fn, x, y, sizes)


@both_modes
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.uint32])
def test_sizes_of_other_types(fn, dtype):
    args = *operands(fn), jnp.array([127, 0, 120, 100], dtype)
    assert_by_groups(fused(fn, *args)[0], fn, *args)


@both_modes
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_nan_stays_in_its_own_group(fn, dtype):
    x, y = (z.astype(dtype) for z in operands(fn))
    sizes = jnp.array([130, 1, 0, 205])
    x = x.at[130].set(jnp.nan).at[336:].set(jnp.inf)
    y = y.at[336:].set(jnp.nan) if fn is weight_gradient else y.at[2].set(jnp.nan)
    assert_by_groups(fused(fn, x, y, sizes)[0], fn, x, y, sizes)


@both_modes
@pytest.mark.parametrize("rows", [1, 8, 700])
def test_256_experts(fn, rows):
    sizes = np.bincount(np.random.default_rng(0).integers(0, 256, rows), minlength=256)
    y = normal(1, rows, 32) if fn is weight_gradient else normal(1, 256, 16, 32)
    args = normal(0, rows, 16), y, jnp.array(sizes)
    assert_by_groups(fused(fn, *args)[0], fn, *args)


@both_modes
@pytest.mark.parametrize(("depth", "columns"), [(1, 40), (33, 1), (75, 101), (74, 100)])
def test_rows_that_tma_cannot_address(fn, depth, columns):
    y = normal(1, 150, columns) if fn is weight_gradient else normal(1, 3, depth, columns)
    check(fn, normal(0, 150, depth), y, jnp.array([70, 3, 60]))


ONE, EACH = [70, 3, 60], [[70, 3, 60], [0, 149, 1]]
FORMS = {
    "one group": ((150, 64), (1, 64, 48), [140], numbers(([1], [1]), 0, [0])),
    "weights by rows": ((150, 64), (3, 48, 64), ONE, numbers(([1], [2]), 0, [0])),
    "groups last": ((150, 64), (64, 48, 3), ONE, numbers(([1], [0]), 0, [2])),
    "tokens last": ((64, 150), (3, 64, 48), ONE, numbers(([0], [1]), 1, [0])),
    "two sums": ((150, 2, 64), (3, 64, 2, 48), ONE, numbers(([1, 2], [2, 1]), 0, [0])),
    "heads after tokens": ((150, 2, 64), (3, 64, 48), ONE, numbers(([2], [1]), 0, [0])),
    "shared sizes": ((2, 150, 64), (3, 64, 48), ONE, numbers(([2], [1]), 1, [0])),
    "sizes by example": ((2, 150, 64), (3, 64, 48), EACH, numbers(([2], [1]), 1, [0])),
    "batch": ((2, 150, 64), (3, 2, 64, 48), EACH, numbers(([2], [2]), 1, [0], ([0], [1]))),
    "sum, tokens last": ((64, 150), (48, 150), ONE, numbers(([1], [1]), 1)),
    "sum, batch": ((2, 150, 64), (2, 150, 48), EACH, numbers(([1], [1]), 1, (), ([0], [0]))),
    "sum, two sums": ((2, 150, 64), (2, 150, 48), ONE, numbers(([0, 1], [0, 1]), 1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_general_form(form):
    """XLA's GPU compiler lacks some of these, so JAX's own dense form on the CPU is the judge."""
    lhs, rhs, sizes, dimensions = FORMS[form]
    args = normal(0, *lhs), normal(1, *rhs), jnp.array(sizes)

    def fn(x, y, sizes):
        return lax.ragged_dot_general(x, y, sizes, dimensions, preferred_element_type=F32)

    result, report = fused(fn, *args)
    on_cpu = jax.device_put(args, jax.devices("cpu")[0])
    np.testing.assert_allclose(result, fn(*on_cpu), rtol=0, atol=1e-4)
    assert kinds(report) == ["ragged_dot"]


def test_a_ragged_batch_is_a_dense_dot():
    def fn(x, y, sizes):
        return jnp.tanh(lax.ragged_dot_general(x, y, sizes, numbers(([2], [1]), 0, (), ([0], [0]))))

    report = check(fn, normal(0, 5, 64, 32), normal(1, 5, 32, 48, scale=0.2), jnp.array([2, 3]))
    assert kinds(report) == ["matmul"]


@both_modes
def test_the_simulator_still_runs_what_is_left_to_xla(fn):
    args = *operands(fn), jnp.array(ROUTINGS["uneven"])
    result, report = fused(fn, *args, kinds="matmul")
    assert [x["reason"] for x in report["skipped"]] == [
        '"ragged_dot" is not among the kinds asked for'
    ]
    assert_by_groups(result, fn, *args)


def test_refusals_name_their_cause():
    def reason(fn, *args):
        (skipped,) = xla_ws.inspect(fn, *args, strict=True).to_dict()["skipped"]
        return skipped["reason"]

    def two_sums(x, y, sizes):
        return lax.ragged_dot_general(x, y, sizes, numbers(([0, 1], [0, 1]), 1))

    sizes = spec(2, 3, dtype=jnp.int32)
    assert "vary along a contracted" in reason(two_sums, spec(2, 64, 64), spec(2, 64, 64), sizes)
    integers = spec(64, 64, dtype=jnp.int8), spec(3, 64, 64, dtype=jnp.int8)
    assert "in i8" in reason(lax.ragged_dot, *integers, spec(3, dtype=jnp.int32))
