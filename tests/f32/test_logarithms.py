"""By default, no result whose logarithm the program takes is computed in scaled f16."""

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import F32, spec

MATRIX, HEADS = spec(8192, 8192, dtype=F32), spec(64, 4096, 64, dtype=F32)


def report_of(fn, *args):
    return xla_ws.inspect(fn, *args, target="h100").to_dict()


@pytest.mark.parametrize(
    "after", [jnp.log, jnp.log2, lambda y: jnp.log(abs(y)), lambda y: jnp.log(y.T[:16] + 1e-30)]
)
def test_a_matmul_stays_with_xla(after):
    report = report_of(lambda x, w: after(x @ w), MATRIX, MATRIX)
    assert not report["fusions"]
    assert "logarithm" in report["skipped"][0]["reason"]


@pytest.mark.parametrize("after", [jax.nn.softplus, lambda y: jnp.log(1 + jnp.exp(y))])
def test_a_softplus_hides_small_elements(after):
    report = report_of(lambda x, w: after(x @ w), MATRIX, MATRIX)
    assert [x["scaled_f16"] for x in report["fusions"]] == [True]


@pytest.mark.parametrize("after, is_scaled", [(jnp.log, False), (jnp.negative, True)])
def test_attention_takes_two_parts(after, is_scaled):
    def attend(q, k, v):
        return after((jax.nn.softmax(q @ k.mT) @ v)[..., :16])

    (fusion,) = report_of(attend, HEADS, HEADS, HEADS)["fusions"]
    assert (fusion["kind"], fusion["scaled_f16"]) == ("attention", is_scaled)
