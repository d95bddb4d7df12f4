"""ResNet-50 in Flax Linen, with f32 parameters and bf16 compute.

BatchNorm uses running averages in inference, and the batch's statistics in training. The training
step leaves out the update of the averages, which are two vectors for each norm.
"""

import functools
from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench.models.common import Program, Tree, momentum_training

_BRANCH_GAIN = 0.2
"""Of a block's last norm. At the usual zero, no gradient would reach the block's convolutions."""


@dataclass(frozen=True)
class Config:
    batch: int = 128
    image: int = 224
    stages: tuple[int, ...] = (3, 4, 6, 3)
    """The blocks at each resolution."""
    width: int = 64
    classes: int = 1000
    remat: bool = False
    is_training: bool = False

    @property
    def seq(self) -> int:
        """The pixels of an image."""
        return self.image**2

    @property
    def layers(self) -> int:
        return 3 * sum(self.stages) + 2

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The inner width and the stride of each."""
        return [
            (self.width << stage, 2 if stage and not block else 1)
            for stage, count in enumerate(self.stages)
            for block in range(count)
        ]


SIZES = {"full": Config(), "tiny": Config(batch=4, image=32, stages=(2, 1), width=16, classes=37)}


class NormedConv(nn.Module):
    config: Config
    features: int
    taps: int
    stride: int = 1
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        window, padding = (self.taps, self.taps), self.taps // 2
        conv = nn.Conv(
            self.features, window, self.stride, padding, use_bias=False, dtype=jnp.bfloat16
        )
        norm = nn.BatchNorm(
            use_running_average=not self.config.is_training,
            scale_init=nn.initializers.constant(self.gain),
            dtype=jnp.bfloat16,
        )
        return norm(conv(x))


class Bottleneck(nn.Module):
    config: Config
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        layer, features = functools.partial(NormedConv, self.config), 4 * self.width
        y = nn.relu(layer(self.width, 1, name="narrow")(x))
        y = nn.relu(layer(self.width, 3, self.stride, name="spatial")(y))
        y = layer(features, 1, gain=_BRANCH_GAIN, name="widen")(y)
        if x.shape != y.shape:
            x = layer(features, 1, self.stride, name="shortcut")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, images: Array) -> Array:
        config = self.config
        x = nn.relu(NormedConv(config, config.width, 7, 2, name="stem")(images))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        block = nn.remat(Bottleneck) if config.remat else Bottleneck
        for i, (width, stride) in enumerate(config.blocks):
            x = block(config, width, stride, name=f"block_{i}")(x)
        return nn.Dense(config.classes, dtype=jnp.bfloat16, name="head")(x.mean((1, 2)))


def inference(config: Config) -> Program:
    shape = config.batch, config.image, config.image, 3
    images, model = jax.random.normal(jax.random.key(1), shape, jnp.bfloat16), ResNet(config)
    return model.apply, (jax.jit(model.init)(jax.random.key(0), images[:1]), images)


def training(config: Config) -> Program:
    apply, (variables, images) = inference(replace(config, is_training=True))

    def losses(params: Tree, images: Array, labels: Array) -> Array:
        logits, _ = apply(params, images, mutable="batch_stats")
        log_p = jax.nn.log_softmax(logits.astype(jnp.float32))
        return -(jax.nn.one_hot(labels, config.classes) * log_p).sum(-1)

    labels = jax.random.randint(jax.random.key(2), (config.batch,), 0, config.classes)
    return momentum_training(losses, {"params": variables["params"]}, images, labels)
