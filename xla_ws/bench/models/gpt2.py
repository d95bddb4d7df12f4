"""GPT-2 in plain jax.numpy. Parameters have the names and layouts of Hugging Face's."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench.models.common import (
    Attend,
    Program,
    Tree,
    generation_steps,
    momentum_training,
    random_text,
)


@dataclass(frozen=True)
class Config:
    batch: int = 16
    seq: int = 1024
    layers: int = 12
    width: int = 768
    heads: int = 12
    vocab: int = 50257
    rms_norm: bool = False
    biases: bool = True
    cudnn: bool = False
    remat: bool = False


SIZES = {"full": Config(), "tiny": Config(batch=2, seq=128, layers=1, width=64, heads=2, vocab=251)}


def init(config: Config, key: Array, dtype: Any = jnp.bfloat16) -> Tree:
    keys, width = iter(jax.random.split(key, 2 + 4 * config.layers)), config.width

    def normal(*shape: int) -> Array:
        return (0.02 * jax.random.normal(next(keys), shape)).astype(dtype)

    def bias(size: int) -> Tree:
        return {"bias": jnp.zeros(size, dtype)} if config.biases else {}

    def linear(inputs: int, outputs: int) -> Tree:
        return {"weight": normal(inputs, outputs), **bias(outputs)}

    def norm() -> Tree:
        return {"weight": jnp.ones(width, dtype), **({} if config.rms_norm else bias(width))}

    def layer() -> Tree:
        return {
            "ln_1": norm(),
            "attn": {"c_attn": linear(width, 3 * width), "c_proj": linear(width, width)},
            "ln_2": norm(),
            "mlp": {"c_fc": linear(width, 4 * width), "c_proj": linear(4 * width, width)},
        }

    return {
        "wte": {"weight": normal(config.vocab, width)},
        "wpe": {"weight": normal(config.seq, width)},
        "h": [layer() for _ in range(config.layers)],
        "ln_f": norm(),
    }


def _biased(p: Tree, x: Array) -> Array:
    return x + p["bias"] if "bias" in p else x


def _linear(p: Tree, x: Array) -> Array:
    return _biased(p, x @ p["weight"])


def _layer_norm(p: Tree, x: Array) -> Array:
    h = x.astype(jnp.float32)
    h = (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)
    return _biased(p, h * p["weight"]).astype(x.dtype)


def _rms_norm(p: Tree, x: Array) -> Array:
    h = x.astype(jnp.float32)
    h *= jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-5)
    return (h * p["weight"]).astype(x.dtype)


def _decoder(
    config: Config, params: Tree, tokens: Array, positions: Array | slice, attend: Attend
) -> Array:
    norm = _rms_norm if config.rms_norm else _layer_norm

    def block(n: int, p: Tree, x: Array) -> Array:
        qkv = jnp.split(_linear(p["attn"]["c_attn"], norm(p["ln_1"], x)), 3, axis=-1)
        out = attend(n, *(t.reshape(*tokens.shape, config.heads, -1) for t in qkv))
        x += _linear(p["attn"]["c_proj"], out.reshape(x.shape))
        hidden = jax.nn.gelu(_linear(p["mlp"]["c_fc"], norm(p["ln_2"], x)))
        return x + _linear(p["mlp"]["c_proj"], hidden)

    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][positions]
    for n, p in enumerate(params["h"]):
        x = (jax.checkpoint(block, static_argnums=0) if config.remat else block)(n, p, x)
    return norm(params["ln_f"], x) @ params["wte"]["weight"].T


def logits(config: Config, params: Tree, tokens: Array) -> Array:
    seq = tokens.shape[1]

    def attend(_: int, q: Array, k: Array, v: Array) -> Array:
        if config.cudnn:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        scores = jnp.where(jnp.tril(jnp.ones((seq, seq), bool)), scores, -jnp.inf)
        weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    return _decoder(config, params, tokens, slice(seq), attend)


def losses(config: Config, params: Tree, tokens: Array, targets: Array) -> Array:
    log_p = jax.nn.log_softmax(logits(config, params, tokens).astype(jnp.float32))
    return -jnp.take_along_axis(log_p, targets[..., None], axis=-1)[..., 0]


def inference(config: Config) -> Program:
    tokens, _ = random_text(config.batch, config.seq, config.vocab)
    return functools.partial(logits, config), (init(config, jax.random.key(0)), tokens)


def training(config: Config, dtype: Any = jnp.bfloat16) -> Program:
    params = init(config, jax.random.key(0), dtype)
    text = random_text(config.batch, config.seq, config.vocab)
    return momentum_training(functools.partial(losses, config), params, *text)


def generation(config: Config) -> Program:
    params = init(config, jax.random.key(0))
    return generation_steps(functools.partial(_decoder, config), params, config, config.heads)
