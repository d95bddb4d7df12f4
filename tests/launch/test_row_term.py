"""What passes from attention's forward kernel to its backward one, by way of the row term."""

import jax
import jax.numpy as jnp
import pytest
from jax.nn import softmax

import xla_ws
from tests.support.attentions import attention, causal, qkv, with_a_sink
from tests.support.harness import BF16, F16, F32, check_each, normal, spec, with_gradients
from xla_ws.launch.attention import row_term

X = spec(4, 1024, 8, 64)


def dropped(s):
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, s.shape)
    return jnp.where(kept, softmax(s) / 0.9, 0)


def step(weigh, layout="bsh"):
    return with_gradients(lambda *xs: attention(weigh, layout, *xs))


def passes(fn, *args):
    report = xla_ws.inspect(fn, *args, force=True, strict=True, kinds="attention")
    return [fusion.bound for fusion in report.fusions]


@pytest.mark.parametrize(
    "weigh, saved",
    [
        (softmax, BF16),
        (lambda s: softmax(s, where=causal(s)), BF16),
        (dropped, BF16),
        (lambda s: with_a_sink(s, jnp.ones((8, 1, 1))), F32),
    ],
    ids=["plain", "masked", "dropout", "a sink"],
)
def test_only_an_output_that_is_no_mean_is_saved_in_f32(weigh, saved):
    forward, _ = passes(step(weigh), X, X, X)
    assert [y.dtype for y in forward.spec.outputs if y.shape[-1] == 64] == [BF16, saved]


def test_an_output_that_is_only_used_in_slices_is_saved_in_f32():
    def joint(*qkv):
        output = attention(softmax, "bsh", *qkv)
        return output[:, :512] * output[:, 512:]

    forward, _ = passes(with_gradients(joint), X, X, X)
    assert [y.dtype for y in forward.spec.outputs if y.shape[-1] == 64] == [BF16, F32]


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(row_term, "WORTH_A_KERNEL", 0)
    row_term.kernel_for.cache_clear()
    yield
    row_term.kernel_for.cache_clear()


@pytest.mark.parametrize(
    "weigh, sizes, clears_dq",
    [
        (softmax, {"queries": 104, "keys": 264}, True),
        (dropped, {"queries": 72, "keys": 136, "layout": "bhs", "dtype": F16}, True),
        (softmax, {"queries": 88, "keys": 144, "depth": 40, "width": 40, "group": 2}, True),
        (softmax, {"queries": 56, "keys": 152, "width": 96}, False),
    ],
    ids=["plain", "dropout in f16", "groups of narrow heads", "wider values"],
)
def test_the_kernel_meets_the_contract_where_the_values_have_a_large_mean(
    at_any_size, weigh, sizes, clears_dq
):
    q, k, v = qkv(**sizes)
    fn = step(weigh, sizes.get("layout", "bsh"))
    _, backward = passes(fn, q, k, v)
    assert bool(row_term.kernel_for(backward).cleared) == clears_dq
    offset = normal(2, *v.shape, mean=20, dtype=v.dtype)
    check_each(fn, [(q, k, v), (q, k, offset)], [jnp.inf] * 2, kinds="attention")
