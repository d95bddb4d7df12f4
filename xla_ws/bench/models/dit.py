"""A diffusion transformer of DiT-B/2's size in plain jax.numpy, with QK norm and rotary embedding.

The timestep and the class modulate each norm and gate each residual (adaLN). The modulation's
weights are random, because at their usual zero no gradient would reach the blocks.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench.models.common import Program, Tree, momentum_training, rope

TIMESTEPS = 1000
FREQUENCIES = 128
"""A timestep is embedded as a cosine and a sine at each of this many frequencies."""


@dataclass(frozen=True)
class Config:
    batch: int = 16
    seq: int = 1024
    """The patches of a latent image."""
    patch: int = 16
    """The values in a patch."""
    layers: int = 12
    width: int = 768
    heads: int = 12
    classes: int = 1000
    cudnn: bool = False
    remat: bool = False


SIZES = {
    "full": Config(),
    "tiny": Config(batch=2, seq=128, layers=1, width=64, heads=2, classes=37),
}


def init(config: Config, key: Array) -> Tree:
    keys, width = iter(jax.random.split(key, 6 + 5 * config.layers)), config.width

    def normal(*shape: int) -> Array:
        return (0.02 * jax.random.normal(next(keys), shape)).astype(jnp.bfloat16)

    def layer() -> Tree:
        return {
            "modulation": normal(width, 6 * width),
            "qkv": normal(width, 3 * width),
            "qk_norm": jnp.ones((2, width // config.heads), jnp.bfloat16),
            "out": normal(width, width),
            "up": normal(width, 4 * width),
            "down": normal(4 * width, width),
        }

    return {
        "patches": normal(config.patch, width),
        "time_in": normal(2 * FREQUENCIES, width),
        "time_out": normal(width, width),
        "classes": normal(config.classes, width),
        "layers": [layer() for _ in range(config.layers)],
        "modulation": normal(width, 2 * width),
        "head": normal(width, config.patch),
    }


def rms_norm(x: Array, gain: Array) -> Array:
    h = x.astype(jnp.float32)
    return (h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def _modulated_norm(x: Array, shift: Array, scale: Array) -> Array:
    h = x.astype(jnp.float32)
    h -= h.mean(-1, keepdims=True)
    h *= jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-5)
    return (h * (1 + scale) + shift).astype(x.dtype)


def block(config: Config, p: Tree, x: Array, modulation: Array) -> Array:
    """For each image, `modulation` holds a shift, a scale and a gate for each of two branches."""
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(modulation[:, None], 6, -1)
    qkv = jnp.split(_modulated_norm(x, shift, scale) @ p["qkv"], 3, -1)
    q, k, v = (t.reshape(*x.shape[:2], config.heads, -1) for t in qkv)
    q = rope(rms_norm(q, p["qk_norm"][0]), jnp.arange(config.seq))
    k = rope(rms_norm(k, p["qk_norm"][1]), jnp.arange(config.seq))
    out = jax.nn.dot_product_attention(q, k, v, implementation="cudnn" if config.cudnn else None)
    x += gate * (out.reshape(x.shape) @ p["out"])
    hidden = jax.nn.gelu(_modulated_norm(x, mlp_shift, mlp_scale) @ p["up"])
    return x + mlp_gate * (hidden @ p["down"])


def _condition(params: Tree, timesteps: Array, labels: Array) -> Array:
    angle = timesteps[:, None] * 10_000.0 ** (-jnp.arange(FREQUENCIES) / FREQUENCIES)
    waves = jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], -1).astype(jnp.bfloat16)
    time = jax.nn.silu(waves @ params["time_in"]) @ params["time_out"]
    return jax.nn.silu(time + params["classes"][labels])


def predicted_noise(
    config: Config, params: Tree, patches: Array, timesteps: Array, labels: Array
) -> Array:
    layer = jax.checkpoint(block, static_argnums=0) if config.remat else block
    x, condition = patches @ params["patches"], _condition(params, timesteps, labels)
    for p in params["layers"]:
        x = layer(config, p, x, condition @ p["modulation"])
    shift, scale = jnp.split((condition @ params["modulation"])[:, None], 2, -1)
    return _modulated_norm(x, shift, scale) @ params["head"]


def losses(
    config: Config, params: Tree, patches: Array, timesteps: Array, labels: Array, noise: Array
) -> Array:
    """The mean squared error of each patch."""
    predicted = predicted_noise(config, params, patches, timesteps, labels)
    return jnp.square(predicted.astype(jnp.float32) - noise).mean(-1)


def _random_batch(config: Config) -> tuple[Array, Array, Array, Array]:
    """Noisy patches, their timesteps and classes, and the noise in them."""
    keys = jax.random.split(jax.random.key(1), 4)
    shape = config.batch, config.seq, config.patch
    clean, noise = (jax.random.normal(key, shape) for key in keys[:2])
    timesteps = jax.random.randint(keys[2], (config.batch,), 0, TIMESTEPS)
    labels = jax.random.randint(keys[3], (config.batch,), 0, config.classes)
    noisy = clean + (timesteps / TIMESTEPS)[:, None, None] * (noise - clean)
    return noisy.astype(jnp.bfloat16), timesteps, labels, noise.astype(jnp.bfloat16)


def inference(config: Config) -> Program:
    *inputs, _ = _random_batch(config)
    return functools.partial(predicted_noise, config), (init(config, jax.random.key(0)), *inputs)


def training(config: Config) -> Program:
    params = init(config, jax.random.key(0))
    return momentum_training(functools.partial(losses, config), params, *_random_batch(config))
