"""Functions that JAX writes out at length are fused as one operation, and reach XLA as written."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import xla_ws
from tests.support import meshes
from tests.support.harness import (
    BF16,
    F16,
    F32,
    check,
    fused,
    lowered_for_h100,
    normal,
    spec,
    with_gradients,
)

ACTIVATIONS = {
    "exact gelu": (lambda x: jax.nn.gelu(x, approximate=False), "erfc("),
    "gelu by ndtr": (lambda x: x * jax.scipy.special.ndtr(x.astype(F32)).astype(x.dtype), "erfc("),
    "erf": (lax.erf, "erf("),
    "silu": (jax.nn.silu, "sigmoid("),
}
TYPES = [(BF16, BF16), (F16, F16), (BF16, F32)]


def with_slope(activation, inner):
    """The derivative is in the epilogue too."""

    def fn(x, w):
        y = (x @ w).astype(inner)
        value, pullback = jax.vjp(activation, y)
        return value, *pullback(jnp.ones_like(y))

    return fn


def arguments(dtype):
    return normal(0, 64, 64, dtype=dtype), normal(1, 64, 128, scale=0.2, dtype=dtype)


def arithmetic(text):
    """How often each operation is there, short of those that only make a constant."""
    names = re.findall(r"= \"?(?:stablehlo|chlo)\.(\w+)", text)
    return collections.Counter(
        x for x in names if x not in ("constant", "broadcast_in_dim", "convert")
    )


@pytest.mark.parametrize(("outer", "inner"), TYPES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_derivative_are_fused_whole(name, outer, inner):
    activation, call = ACTIVATIONS[name]
    fn = with_slope(activation, inner)
    (fusion,) = xla_ws.inspect(fn, *arguments(outer), force=True, strict=True).to_dict()["fusions"]
    assert call in fusion["expression"] and len(fusion["outputs"]) == 2
    with xla_ws.enabled(simulate=True, force=True, strict=True):
        lowered = jax.jit(fn).trace(*arguments(outer)).lower(lowering_platforms=("cpu",))
    assert not arithmetic(lowered.as_text().partition("func.func private")[0])
    check(fn, *arguments(outer))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_what_no_kernel_takes_reaches_xla_as_jax_wrote_it(name):
    activation, _ = ACTIVATIONS[name]

    def fn(x, w, z):
        return jnp.tanh(x @ w), with_gradients(activation, 1, lambda y: y)(z)

    args = *arguments(BF16), 4 * normal(2, 1000, dtype=F32)
    with xla_ws.enabled(simulate=True, force=True, strict=True):
        program = jax.jit(fn).lower(*args)
    assert "call @xla_ws_" in program.as_text() and "xla_ws.expansion" not in program.as_text()
    ours, theirs = program.compile()(*args)[1], jax.jit(fn)(*args)[1]
    assert jax.tree.all(jax.tree.map(jnp.array_equal, ours, theirs))


def test_a_sigmoid_that_is_left_on_a_gpu_keeps_jaxs_form():
    fn = lambda x, w, z: (jnp.tanh(x @ w), lax.logistic(z))
    ours = lowered_for_h100(fn, *arguments(BF16), spec(100), force=True).as_text()
    theirs = jax.jit(lax.logistic).trace(spec(100)).lower(lowering_platforms=("cuda",)).as_text()
    assert arithmetic(ours.partition("func.func private")[0]) == arithmetic(theirs)


def test_a_near_miss_of_an_expansion_keeps_its_own_meaning():
    def fn(x, w):
        y = (x @ w).astype(F16)
        small = jnp.exp(-abs(y))
        return lax.select(y >= 0.5, jnp.ones_like(y), small) / (1 + small)

    (fusion,) = check(fn, *arguments(F16))["fusions"]
    assert "sigmoid" not in fusion["expression"]


def test_a_pinned_function_is_not_contracted():
    def fn(x, w):
        y = x @ w
        with set_xla_metadata(_scheduling_group_id=1):
            return lax.logistic(y)

    (fusion,) = xla_ws.inspect(fn, *arguments(BF16), force=True).to_dict()["fusions"]
    assert "sigmoid" not in fusion["expression"]


@pytest.mark.parametrize("explicit", [False, True])
def test_under_a_mesh(explicit):
    fn = with_slope(ACTIVATIONS["exact gelu"][0], BF16)
    report = meshes.check(meshes.mesh(explicit, d=2, m=2), "d -.m", fn, *arguments(BF16))
    assert "erfc(" in report["fusions"][0]["expression"]


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has no fma")
def test_a_kernel_keeps_an_fma_and_powers_of_two_exact():
    def fn(x, w):
        y = jnp.dot(x, w, preferred_element_type=F32)
        return y, lax.fma(y, y, -(y * y)), jnp.exp2(jnp.floor(jnp.log2(abs(y))))

    (y, error, power), report = fused(fn, *arguments(BF16))
    assert len(report["fusions"][0]["outputs"]) == 3
    y = np.asarray(y)
    np.testing.assert_array_equal(error, y.astype(np.float64) ** 2 - y * y)
    np.testing.assert_array_equal(power, 2.0 ** np.floor(np.log2(abs(y))))
    assert "triton_kernel_call" in lowered_for_h100(fn, *arguments(BF16), force=True).as_text()


def test_attentions_backward_kernel_multiplies_by_the_probabilities_once():
    """JAX 0.12 writes `P * dP - P * delta`, which takes an instruction more for each score."""
    q = spec(2, 1024, 4, 128)
    _, backward = xla_ws.inspect(with_gradients(jax.nn.dot_product_attention), q, q, q).fusions
    source = backward.bound.kernel.source
    for probabilities in re.findall(r"(\w+) = fast_exp2", source):
        products = re.findall(
            rf"(\w+) = (?:\w+ \* {probabilities}|{probabilities} \* \w+)\n", source
        )
        assert len(set(products)) == 1
    assert "fast_exp2" in source
