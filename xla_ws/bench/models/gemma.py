"""A Gemma-style decoder in Flax NNX, with f32 parameters, bf16 compute and AdamW.

Scores and logits are capped, and every other layer has a sliding window. cuDNN has no cap.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from xla_ws.bench.models.common import Program, Tree, loss_and_gradient, random_text, rope

LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Config:
    batch: int = 2
    seq: int = 4096
    layers: int = 4
    width: int = 2048
    heads: int = 16
    kv_heads: int = 8
    hidden: int = 8192
    vocab: int = 32768
    window: int = 1024
    remat: bool = False


SIZES = {
    "full": Config(),
    "tiny": Config(
        seq=128, layers=2, width=64, heads=2, kv_heads=1, hidden=128, vocab=251, window=48
    ),
}

_Linear = functools.partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16)
_Norm = functools.partial(nnx.RMSNorm, dtype=jnp.bfloat16)


class Attention(nnx.Module):
    def __init__(self, config: Config, window: int | None, rngs: nnx.Rngs) -> None:
        self.window, self.head_dim = window, config.width // config.heads
        self.q = _Linear(config.width, config.width, rngs=rngs)
        self.k = _Linear(config.width, config.kv_heads * self.head_dim, rngs=rngs)
        self.v = _Linear(config.width, config.kv_heads * self.head_dim, rngs=rngs)
        self.out = _Linear(config.width, config.width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        batch, seq, _ = x.shape
        positions = jnp.arange(seq)
        projected: list[Array] = [self.q(x), self.k(x), self.v(x)]
        q, k, v = (t.reshape(batch, seq, -1, self.head_dim) for t in projected)
        q, k = rope(q, positions) * self.head_dim**-0.5, rope(k, positions)
        q = q.reshape(batch, seq, k.shape[2], -1, self.head_dim)
        scores = 50.0 * jnp.tanh(jnp.einsum("bqngd,bknd->bngqk", q, k) / 50.0)
        mask = positions[:, None] >= positions
        if self.window:
            mask &= positions[:, None] - positions < self.window
        weights = jax.nn.softmax(jnp.where(mask, scores, -2.38e38).astype(jnp.float32))
        out = jnp.einsum("bngqk,bknd->bqngd", weights.astype(v.dtype), v)
        return self.out(out.reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, config: Config, window: int | None, rngs: nnx.Rngs) -> None:
        self.pre_attention = _Norm(config.width, rngs=rngs)
        self.attention = Attention(config, window, rngs)
        self.post_attention = _Norm(config.width, rngs=rngs)
        self.pre_mlp = _Norm(config.width, rngs=rngs)
        self.gate = _Linear(config.width, config.hidden, rngs=rngs)
        self.up = _Linear(config.width, config.hidden, rngs=rngs)
        self.down = _Linear(config.hidden, config.width, rngs=rngs)
        self.post_mlp = _Norm(config.width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x += self.post_attention(self.attention(self.pre_attention(x)))
        h = self.pre_mlp(x)
        return x + self.post_mlp(self.down(nnx.gelu(self.gate(h)) * self.up(h)))


class Gemma(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocab, config.width, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.List(
            Block(config, None if i % 2 else config.window, rngs) for i in range(config.layers)
        )
        self.norm = _Norm(config.width, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.embed(tokens) * self.config.width**0.5
        for block in self.blocks:
            x = jax.checkpoint(Block.__call__)(block, x) if self.config.remat else block(x)
        return 30.0 * jnp.tanh(self.embed.attend(self.norm(x)) / 30.0)


def inference(config: Config) -> Program:
    graph, params = nnx.split(Gemma(config, nnx.Rngs(0)))
    tokens, _ = random_text(config.batch, config.seq, config.vocab)
    return lambda params, tokens: nnx.merge(graph, params)(tokens), (params, tokens)


def training(config: Config) -> Program:
    logits, (params, _) = inference(config)
    optimizer = optax.adamw(LEARNING_RATE)

    def losses(params: Tree, tokens: Array, targets: Array) -> Array:
        wide = logits(params, tokens).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(wide, targets)

    def step(params: Tree, state: Tree, tokens: Array, targets: Array) -> Tree:
        (loss, each), gradient = loss_and_gradient(losses, params, tokens, targets)
        updates, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        return {"loss": loss, "losses": each, "params": params, "optimizer": state}

    text = random_text(config.batch, config.seq, config.vocab)
    return step, (params, optimizer.init(params), *text)
