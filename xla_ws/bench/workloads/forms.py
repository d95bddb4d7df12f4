"""The rarer forms of attention and of losses, as the models that have them write them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_softmax, softmax

from xla_ws.bench.case import Case
from xla_ws.bench.workloads.programs import BF16, F32, Program, normal, with_backward

_BUCKETS, _RANK = 32, 16


def _scores(q: Array, k: Array) -> Array:
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5


def _causal(scores: Array, fill: float = -jnp.inf) -> Array:
    return jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, fill)


def _mix(scores: Array, v: Array) -> Array:
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(scores.astype(F32)).astype(BF16), v)


def _attend(q: Array, k: Array, v: Array) -> Array:
    return _mix(_scores(q, k), v)


def _shared_bias(*shape: int) -> Program:
    """Two layers share a bias from a table, plus the padding's penalty, as in T5."""
    batch, length, heads, _ = shape

    def layers(table: Array, x: Array) -> Array:
        positions = jnp.arange(length)
        distance = jnp.clip(positions[:, None] - positions, -_BUCKETS // 2, _BUCKETS // 2 - 1)
        is_token = positions < jnp.linspace(length / 2, length, batch)[:, None, None, None]
        bias = table[distance].transpose(2, 0, 1) + jnp.where(is_token, 0, -1e9).astype(BF16)
        for _ in range(2):
            x += _mix(_scores(x, x) + bias, x)
        return x

    return with_backward(layers), normal(((_BUCKETS, heads), 1), (shape, 0.5), (shape, 1))


def _greatest_score(*shape: int) -> Program:
    def logged(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        scores = _causal(_scores(q, k))
        return _mix(scores, v), scores.max((0, 2, 3))

    def both(q: Array, k: Array, v: Array, cotangent: Array) -> tuple[Array, ...]:
        out, pullback, greatest = jax.vjp(logged, q, k, v, has_aux=True)
        return out, greatest, *pullback(cotangent)

    return both, normal(*[(shape, 1)] * 4)


def _mild_penalty(*shape: int) -> Program:
    def attend(q: Array, k: Array, v: Array) -> Array:
        return _mix(_causal(_scores(q, k), -1e4), v)

    return with_backward(attend), normal(*[(shape, 1)] * 4)


def _latent(*shape: int) -> Program:
    """A rotary part, of half the width, has one key for all heads."""
    batch, length, heads, width = shape

    def attend(q: Array, k: Array, v: Array, q_turned: Array, k_turned: Array) -> Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        scores += jnp.einsum("bqhd,bkd->bhqk", q_turned, k_turned)
        return _mix(_causal(scores * (1.5 * width) ** -0.5), v)

    turned = ((batch, length, heads, width // 2), 1), ((batch, length, width // 2), 1)
    return with_backward(attend), normal(*[(shape, 1)] * 3, *turned, (shape, 1))


def _tangent(*shape: int) -> Program:
    return lambda *xs: jax.jvp(_attend, xs[:3], xs[3:]), normal(*[(shape, 1)] * 6)


def _wide_head(*shape: int) -> Program:
    return jax.nn.dot_product_attention, normal(*[(shape, 1)] * 3)


def _head(tokens: int, width: int, vocab: int) -> list[tuple[tuple[int, int], float]]:
    return [((tokens, width), 1), ((width, vocab), 2 * width**-0.5)]


def _labelled(logits: Array) -> Array:
    labels = jax.nn.one_hot(jnp.arange(len(logits)) * 7 % logits.shape[1], logits.shape[1])
    return -jnp.einsum("tv,tv->t", labels, log_softmax(logits.astype(F32))).mean()


def _labels_by_einsum(*sizes: int) -> Program:
    return jax.value_and_grad(lambda x, w: _labelled(x @ w), (0, 1)), normal(*_head(*sizes))


def _distillation(*sizes: int) -> Program:
    def loss(x: Array, w: Array, x_teacher: Array, w_teacher: Array) -> Array:
        student, teacher = ((a @ b).astype(F32) / 2 for a, b in ((x, w), (x_teacher, w_teacher)))
        return -(softmax(teacher) * log_softmax(student)).sum(-1).mean()

    return jax.value_and_grad(loss, (0, 1)), normal(*_head(*sizes) * 2)


def _low_rank(tokens: int, width: int, vocab: int) -> Program:
    def loss(x: Array, a: Array, b: Array, w: Array) -> Array:
        return _labelled(x @ w + x @ a @ b * 2)

    x, w = _head(tokens, width, vocab)
    adapter = ((width, _RANK), width**-0.5), ((_RANK, vocab), 0.1)
    return jax.value_and_grad(loss, (0, 1, 2)), normal(x, *adapter, w)


def _case(name: str, program: Callable[..., Program], *sizes: int) -> Case:
    return Case(name, sizes, functools.partial(program, *sizes), is_brief=True)


CASES = (
    _case("shared bias, with backward", _shared_bias, 16, 512, 16, 64),
    _case("greatest score, with backward", _greatest_score, 4, 2048, 16, 64),
    _case("penalty of -1e4, with backward", _mild_penalty, 4, 2048, 16, 64),
    _case("two dots, with backward", _latent, 2, 4096, 16, 128),
    _case("tangent", _tangent, 4, 2048, 16, 64),
    _case("wide head, forward", _wide_head, 2, 16384, 1, 512),
    _case("labels by einsum, with backward", _labels_by_einsum, 4096, 2048, 64000),
    _case("distillation, with backward", _distillation, 4096, 2048, 64000),
    _case("LoRA head, with backward", _low_rank, 4096, 2048, 64000),
)
