"""ViT-B/16 in Flax Linen, with f32 parameters and bf16 compute."""

import functools
from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench.models.common import Program, Tree, momentum_training


@dataclass(frozen=True)
class Config:
    batch: int = 128
    image: int = 224
    patch: int = 16
    layers: int = 12
    width: int = 768
    heads: int = 12
    classes: int = 1000
    cudnn: bool = False
    remat: bool = False
    is_training: bool = False

    @property
    def seq(self) -> int:
        """The patches and the class token."""
        return (self.image // self.patch) ** 2 + 1


SIZES = {
    "full": Config(),
    "tiny": Config(batch=4, image=44, patch=4, layers=1, width=64, heads=2, classes=37),
}

_Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
_Norm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16)


def _cudnn_attention(is_training: bool, query: Array, key: Array, value: Array) -> Array:
    attention = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    batch, seq, *_ = query.shape
    if not (is_training and seq % 2):
        return attention(query, key, value)
    # JAX refuses cuDNN's backward pass for an odd length.
    padded = (jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in (query, key, value))
    return attention(*padded, key_value_seq_lengths=jnp.full(batch, seq, jnp.int32))[:, :seq]


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        cudnn = functools.partial(_cudnn_attention, self.config.is_training)
        attention = nn.MultiHeadDotProductAttention(
            self.config.heads,
            dtype=jnp.bfloat16,
            attention_fn=cudnn if self.config.cudnn else nn.dot_product_attention,
        )
        x += attention(_Norm()(x))
        hidden = nn.gelu(_Dense(4 * self.config.width)(_Norm()(x)))
        return x + _Dense(self.config.width)(hidden)


class ViT(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, images: Array) -> Array:
        config, batch = self.config, len(images)
        side = config.image // config.patch
        patches = images.reshape(batch, side, config.patch, side, config.patch, 3).swapaxes(2, 3)
        x = _Dense(config.width)(patches.reshape(batch, side * side, -1))
        token = self.param("token", nn.initializers.normal(0.02), (1, 1, config.width))
        positions = self.param(
            "positions", nn.initializers.normal(0.02), (config.seq, config.width)
        )
        x = jnp.concatenate([jnp.tile(token, (batch, 1, 1)).astype(x.dtype), x], axis=1)
        x += positions.astype(x.dtype)
        for i in range(config.layers):
            x = (nn.remat(Block) if config.remat else Block)(config, name=f"block_{i}")(x)
        return _Dense(config.classes)(_Norm()(x[:, 0]))


def inference(config: Config) -> Program:
    shape = config.batch, config.image, config.image, 3
    images, model = jax.random.normal(jax.random.key(1), shape, jnp.bfloat16), ViT(config)
    return model.apply, (model.init(jax.random.key(0), images[:1]), images)


def training(config: Config) -> Program:
    logits, (params, images) = inference(replace(config, is_training=True))

    def losses(params: Tree, images: Array, labels: Array) -> Array:
        log_p = jax.nn.log_softmax(logits(params, images).astype(jnp.float32))
        return -(jax.nn.one_hot(labels, config.classes) * log_p).sum(-1)

    labels = jax.random.randint(jax.random.key(2), (config.batch,), 0, config.classes)
    return momentum_training(losses, params, images, labels)
