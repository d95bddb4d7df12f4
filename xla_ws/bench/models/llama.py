"""A Llama-style decoder in plain jax.numpy: grouped KV heads, rotary embedding and SwiGLU."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array

from xla_ws.bench.models.common import (
    Attend,
    Program,
    Tree,
    generation_steps,
    momentum_training,
    random_text,
    rope,
)


@dataclass(frozen=True)
class Config:
    batch: int = 2
    seq: int = 4096
    layers: int = 8
    width: int = 2048
    heads: int = 16
    kv_heads: int = 4
    hidden: int = 5632
    vocab: int = 32000
    cudnn: bool = False
    remat: bool = False

    def mlp_shapes(self) -> dict[str, tuple[int, ...]]:
        up = self.width, self.hidden
        return {"gate": up, "up": up, "down": (self.hidden, self.width)}

    def mlp(self, p: Tree, h: Array) -> Array:
        return (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]


SIZES = {
    "full": Config(),
    "tiny": Config(seq=128, layers=1, width=128, heads=4, kv_heads=2, hidden=192, vocab=251),
}


def init(config: Config, key: Array) -> Tree:
    shapes, width = config.mlp_shapes(), config.width
    keys = iter(jax.random.split(key, 2 + (4 + len(shapes)) * config.layers))
    kv_width = width // config.heads * config.kv_heads

    def normal(*shape: int) -> Array:
        return (0.02 * jax.random.normal(next(keys), shape)).astype(jnp.bfloat16)

    def layer() -> Tree:
        return {
            "attention_norm": jnp.ones(width, jnp.bfloat16),
            "q": normal(width, width),
            "k": normal(width, kv_width),
            "v": normal(width, kv_width),
            "out": normal(width, width),
            "mlp_norm": jnp.ones(width, jnp.bfloat16),
            **{name: normal(*shape) for name, shape in shapes.items()},
        }

    return {
        "embedding": normal(config.vocab, width),
        "layers": [layer() for _ in range(config.layers)],
        "norm": jnp.ones(width, jnp.bfloat16),
        "head": normal(width, config.vocab),
    }


def _rms_norm(scale: Array, x: Array) -> Array:
    h = x.astype(jnp.float32)
    return (h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def _decoder(
    config: Config, params: Tree, tokens: Array, positions: Array, attend: Attend
) -> Array:
    head_dim = config.width // config.heads

    def block(n: int, p: Tree, x: Array) -> Array:
        h = _rms_norm(p["attention_norm"], x)
        q, k, v = ((h @ p[name]).reshape(*tokens.shape, -1, head_dim) for name in "qkv")
        x += attend(n, rope(q, positions), rope(k, positions), v).reshape(x.shape) @ p["out"]
        return x + config.mlp(p, _rms_norm(p["mlp_norm"], x))

    x = params["embedding"][tokens]
    for n, p in enumerate(params["layers"]):
        x = (jax.checkpoint(block, static_argnums=0) if config.remat else block)(n, p, x)
    return _rms_norm(params["norm"], x) @ params["head"]


def logits(config: Config, params: Tree, tokens: Array) -> Array:
    def attend(_: int, q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation="cudnn" if config.cudnn else None
        )

    return _decoder(config, params, tokens, jnp.arange(tokens.shape[1]), attend)


def losses(config: Config, params: Tree, tokens: Array, targets: Array) -> Array:
    wide = logits(config, params, tokens).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(wide, targets)


def inference(config: Config) -> Program:
    tokens, _ = random_text(config.batch, config.seq, config.vocab)
    return functools.partial(logits, config), (init(config, jax.random.key(0)), tokens)


def training(config: Config) -> Program:
    params = init(config, jax.random.key(0))
    text = random_text(config.batch, config.seq, config.vocab)
    return momentum_training(functools.partial(losses, config), params, *text)


def generation(config: Config) -> Program:
    params = init(config, jax.random.key(0))
    return generation_steps(functools.partial(_decoder, config), params, config, config.kv_heads)
