"""The gradient of a table in f32 that gives the tokens' rows, and in bf16 the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import xla_gpu
from tests.support.harness import BF16, F32, UNCAPPED, check, fused, normal, rewritten, spec
from xla_ws.hlo.routing import embeddings


def loss(table, tokens):
    hidden = jnp.tanh(jnp.take(table, tokens, 0, fill_value=0).astype(BF16))
    logits = (hidden @ table.astype(BF16).T).astype(F32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[::-1] % 7).mean()


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(embeddings, "_WORTH_FOUR_LAUNCHES", 0)


def test_repeated_and_absent_words(any_size):
    tokens = jnp.array([[0, 999, 5, 5, -1, 1000, -1001, 2**31 - 1] * 4] * 2)
    args = normal(0, 1000, 64, scale=0.3, dtype=F32), tokens
    assert "tensor<65x64xf32>" in rewritten(jax.grad(loss), *args, force=True)
    check(jax.grad(loss), *args, cap=UNCAPPED)


def test_a_nan_keeps_to_its_word_and_a_dropped_token_to_none(any_size):
    def gradient(x, w, tokens, updates):
        return jnp.tanh(x @ w).astype(F32) + jnp.zeros((64, 32)).at[tokens].add(updates)

    tokens, updates = jnp.array([3, 9, 64, 3]), jnp.array([1, jnp.nan, jnp.inf, 2])
    args = jnp.zeros((64, 16), BF16), normal(0, 16, 32), tokens, jnp.tile(updates[:, None], 32)
    assert "tensor<5x32xf32>" in rewritten(gradient, *args, force=True)
    np.testing.assert_array_equal(fused(gradient, *args)[0], gradient(*args))


@xla_gpu.needs_the_compiler
def test_a_step_stores_no_gradient_in_f32():
    step = lambda table, tokens: table - 0.1 * jax.grad(loss)(table, tokens)
    table, tokens = spec(2**16, 2048, dtype=F32), spec(2, 512, dtype=jnp.int32)
    program, _ = xla_gpu.compiled(step, table, tokens, donated=0)
    assert program.memory_analysis().temp_size_in_bytes < table.size * 4
