"""Portable kernels meet the contract. `XLA_WS_TEST_TARGET` puts the other tests through them."""

import jax
import jax.numpy as jnp
import pytest

from tests.fuzz.brief import check_seeds
from tests.support.harness import F32, check, check_lines, normal, with_gradients


@pytest.mark.parametrize(
    "style, seeds, kinds",
    [
        ({}, [0, 1, 3, 5], {"matmul", "attention", "attention_backward", "cross_entropy"}),
        ({"experts": True}, range(2), {"ragged_dot"}),
        ({"generation": True}, range(2), {"skinny_matmul"}),
        ({"convolutions": True}, [38], {"convolution"}),
    ],
    ids=["dense", "experts", "generation", "convolutions"],
)
def test_random_programs_meet_the_contract(style, seeds, kinds):
    assert check_seeds(seeds, target="a10", **style) >= kinds


def test_rows_that_end_within_a_vector():
    args = normal(0, 133, 203), normal(1, 203, 1001, scale=0.07), normal(2, 133, 1001)
    report = check(lambda x, w, r: jnp.tanh(x @ w) + r, *args, target="a100")
    assert len(report["fusions"]) == 1


def test_a_fallback_that_fits_in_99_kib_only_with_one_stage():
    q, k, v = (normal(seed, 1, 72, 128, dtype=F32) for seed in range(3))
    sizes = jnp.logspace(-12, 12, 72)[:, None]
    attend = with_gradients(lambda q, k, v: jax.nn.softmax(q @ k.mT / 11) @ v, cotangent=jnp.sign)
    report = check_lines(attend, q, k, v * sizes, target="l4")
    assert [x["kind"] for x in report["fusions"]] == ["attention", "attention_backward"]
