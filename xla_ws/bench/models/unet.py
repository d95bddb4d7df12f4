"""A UNet for latent diffusion in Flax Linen, with f32 parameters and bf16 compute.

Each resolution has one residual block on the way down and one on the way up, so that XLA has few
shapes to tune. The lowest has attention between its two.
"""

import functools
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench.models.common import Program, Tree, momentum_training

TIMESTEPS = 1000


@dataclass(frozen=True)
class Config:
    batch: int = 32
    image: int = 64
    channels: int = 4
    """Of a latent image."""
    widths: tuple[int, ...] = (320, 640, 1280)
    """The channels at each resolution."""
    groups: int = 32
    head_dim: int = 64
    cudnn: bool = False
    remat: bool = False

    @property
    def seq(self) -> int:
        """The pixels of an image."""
        return self.image**2

    @property
    def layers(self) -> int:
        """The residual blocks."""
        return 2 * len(self.widths)

    @property
    def width(self) -> int:
        return self.widths[0]


SIZES = {
    "full": Config(),
    "tiny": Config(batch=2, image=8, widths=(32, 64), groups=4, head_dim=32),
}

_Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
_Conv = functools.partial(nn.Conv, kernel_size=(3, 3), padding=1, dtype=jnp.bfloat16)
_Norm = functools.partial(nn.GroupNorm, epsilon=1e-5, dtype=jnp.bfloat16)


class Block(nn.Module):
    config: Config
    width: int

    @nn.compact
    def __call__(self, x: Array, time: Array) -> Array:
        y = _Conv(self.width)(nn.silu(_Norm(self.config.groups)(x)))
        y += _Dense(self.width, name="time")(time)[:, None, None]
        y = _Conv(self.width)(nn.silu(_Norm(self.config.groups)(y)))
        if x.shape != y.shape:
            x = _Conv(self.width, kernel_size=(1, 1), padding=0, name="shortcut")(x)
        return x + y


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config, (batch, height, width, channels) = self.config, x.shape
        qkv = _Dense(3 * channels, use_bias=False, name="qkv")(_Norm(config.groups)(x))
        q, k, v = jnp.split(qkv.reshape(batch, height * width, -1, config.head_dim), 3, 2)
        y = jax.nn.dot_product_attention(q, k, v, implementation="cudnn" if config.cudnn else None)
        return x + _Dense(channels, name="out")(y.reshape(x.shape))


class UNet(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, images: Array, timesteps: Array) -> Array:
        config = self.config
        block = functools.partial(nn.remat(Block) if config.remat else Block, config)
        time = nn.silu(_Dense(4 * config.width, name="time_in")(_waves(timesteps, config.width)))
        time = nn.silu(_Dense(4 * config.width, name="time_out")(time))
        x, skips = _Conv(config.width, name="stem")(images), []
        for level, width in enumerate(config.widths):
            if level:
                x = _Conv(x.shape[-1], strides=2, name=f"downsample_{level}")(x)
            x = block(width, name=f"down_{level}")(x, time)
            skips.append(x)
        x = Attention(config, name="attention")(x)
        for level, width in reversed(list(enumerate(config.widths))):
            x = block(width, name=f"up_{level}")(jnp.concatenate([x, skips[level]], -1), time)
            if level:
                upsample = _Conv(config.widths[level - 1], name=f"upsample_{level}")
                x = upsample(x.repeat(2, 1).repeat(2, 2))
        return _Conv(config.channels, name="head")(nn.silu(_Norm(config.groups)(x)))


def _waves(timesteps: Array, width: int) -> Array:
    half = width // 2
    angle = timesteps[:, None] * 10_000.0 ** (-jnp.arange(half) / half)
    return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], -1)


def _random_batch(config: Config) -> tuple[Array, Array, Array]:
    """Noisy images, their timesteps, and the noise in them."""
    keys = jax.random.split(jax.random.key(1), 3)
    shape = config.batch, config.image, config.image, config.channels
    clean, noise = (jax.random.normal(key, shape) for key in keys[:2])
    timesteps = jax.random.randint(keys[2], (config.batch,), 0, TIMESTEPS)
    noisy = clean + (timesteps / TIMESTEPS)[:, None, None, None] * (noise - clean)
    return noisy.astype(jnp.bfloat16), timesteps, noise.astype(jnp.bfloat16)


def inference(config: Config) -> Program:
    model, (images, timesteps, _) = UNet(config), _random_batch(config)
    params = jax.jit(model.init)(jax.random.key(0), images[:1], timesteps[:1])
    return model.apply, (params, images, timesteps)


def training(config: Config) -> Program:
    predicted_noise, (params, *_) = inference(config)

    def losses(params: Tree, images: Array, timesteps: Array, noise: Array) -> Array:
        """The mean squared error of each pixel."""
        predicted = predicted_noise(params, images, timesteps)
        return jnp.square(predicted.astype(jnp.float32) - noise).mean(-1)

    return momentum_training(losses, params, *_random_batch(config))
