"""The check before a race raises the alarms that it should, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.harness import BF16, F32, normal
from tests.support.reference import exact
from xla_ws.bench.reference import widened
from xla_ws.judging import accuracy

X, NOISE = (np.asarray(normal(seed, 64, dtype=F32)) for seed in range(2))
ZERO, INDICES, KEYS = np.zeros_like(X), np.arange(64), jax.random.split(jax.random.key(0), 2)
MASKED = np.where(INDICES < 8, -np.inf, X)


def off(x, error):
    return x + error * NOISE


ARRAYS = {  # Ours, XLA's, the reference, and whether that meets the contract.
    "under twice XLA's error": (off(X, 0.019), off(X, 0.01), X, True),
    "over twice XLA's error": (off(X, 0.021), off(X, 0.01), X, False),
    "whose squares underflow": (1e-25 * off(X, 0.03), 1e-25 * off(X, 0.01), 1e-25 * X, False),
    "NaN": (X * np.nan, off(X, 0.01), X, False),
    "with infinities": (off(MASKED, 0.01), off(MASKED, 0.01), MASKED, True),
    "wrong beside infinities": (off(MASKED, 0.1), off(MASKED, 0.01), MASKED, False),
    "zero": (ZERO, ZERO, ZERO, True),
    "not zero": (off(ZERO, 1e-6), ZERO, ZERO, False),
    "zero but for rounding": (5e-4 * X, 1e-4 * NOISE, 1e-9 * X, True),
    "more than rounding": (X, 1e-4 * NOISE, 1e-9 * X, False),
    "a lucky scalar": (np.float32(1.001), np.float32(1), np.float32(1), True),
    "a wrong scalar": (np.float32(1.01), np.float32(1), np.float32(1), False),
    "a tipped argmax": (np.maximum(INDICES, 1), INDICES, INDICES, True),
    "wrong integers": (INDICES + 1, INDICES, INDICES, False),
    "keys": (KEYS, KEYS, KEYS, True),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_is_judged_beside_a_good_one(name):
    *results, true, holds = ARRAYS[name]
    ours, xla = (accuracy.distances({"a": X, "b": x}, {"a": X, "b": true}) for x in results)
    verdict = accuracy.contract(ours, xla)
    assert verdict.holds == holds
    assert holds or "result['b']" in str(verdict)


def test_a_peer_may_be_less_accurate_but_not_different():
    xla, rough, wrong = (accuracy.distances(off(X, error), X) for error in (0.004, 0.04, 0.4))
    assert accuracy.same_function(rough, xla).holds
    assert not accuracy.same_function(wrong, xla).holds


def test_the_reference_widens_what_the_program_narrows_and_keeps_checkpoints():
    def loss(w, x):
        layer = jax.checkpoint(lambda x, _: (jnp.tanh(x.astype(BF16) @ w.astype(BF16)), None))
        return jax.lax.scan(layer, x, length=2)[0].astype(F32).sum()

    args = normal(0, 16, 16, scale=0.25, dtype=F32), normal(1, 8, 16)
    lowered = jax.jit(widened(jax.grad(loss))).lower(*args)
    assert "optimization_barrier" in lowered.as_text()
    np.testing.assert_allclose(lowered.compile()(*args), exact(jax.grad(loss), *args), atol=1e-5)
