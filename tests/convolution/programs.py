"""Convolutions of many geometries, with arguments."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from tests.support.harness import BF16, F32, normal


@dataclass(frozen=True)
class Geometry:
    image: tuple = (8, 16)
    taps: tuple = (3, 3)
    batch: int = 2
    channels: int = 16
    features: int = 24
    stride: tuple | None = None
    padding: object = "SAME"
    input_dilation: tuple | None = None
    kernel_dilation: tuple | None = None
    orders: tuple = ("N*C", "*IO", "N*C")
    """As JAX names the dimensions, with a star for the spatial ones."""

    def __call__(self, x, w):
        stride = self.stride or (1,) * len(self.image)
        dilations = self.input_dilation, self.kernel_dilation
        return lax.conv_general_dilated(x, w, stride, self.padding, *dilations, self._numbers())

    def arguments(self, dtype=BF16):
        sizes = {"N": self.batch, "C": self.channels, "I": self.channels, "O": self.features}
        image, kernel = (
            [(sizes | dict(zip("HWD", spatial, strict=False)))[name] for name in order]
            for order, spatial in zip(self._numbers(), (self.image, self.taps), strict=False)
        )
        scale = (self.channels * math.prod(self.taps)) ** -0.5
        return normal(0, *image, dtype=dtype), normal(1, *kernel, scale=scale, dtype=dtype)

    def _numbers(self):
        return tuple(order.replace("*", "HWD"[: len(self.image)]) for order in self.orders)


CHANNELS_FIRST = "NC*", "OI*", "NC*"
GEOMETRIES = {
    "a map of whole boxes": Geometry(image=(16, 16), channels=64, features=64),
    "odd sizes": Geometry(image=(13, 7), batch=3, channels=72, features=40),
    "a map smaller than a tile": Geometry(image=(2, 2), batch=5),
    "a lone image": Geometry(image=(5, 8), batch=1),
    "three channels": Geometry(channels=3, taps=(7, 7), stride=(2, 2)),
    "six channels": Geometry(channels=6, features=10),
    "strides": Geometry(stride=(2, 2)),
    "strides on odd sizes": Geometry(image=(9, 11), stride=(2, 3)),
    "no padding": Geometry(image=(10, 18), padding="VALID"),
    "uneven padding": Geometry(padding=((0, 3), (2, 0))),
    "negative padding": Geometry(padding=((-1, 2), (-2, -3))),
    "dilated": Geometry(kernel_dilation=(2, 3)),
    "transposed": Geometry(taps=(4, 4), padding=((2, 2), (2, 2)), input_dilation=(2, 2)),
    "transposed by three": Geometry(image=(20,), taps=(7,), padding=((4, 4),), input_dilation=(3,)),
    "transposed to odd sizes": Geometry(padding=((2, 2), (2, 2)), input_dilation=(2, 2)),
    "causal in one dimension": Geometry(image=(300,), taps=(4,), padding=((3, 0),)),
    "three dimensions": Geometry(image=(4, 4, 8), taps=(3, 3, 3)),
    "three odd dimensions": Geometry(image=(3, 5, 6), taps=(2, 3, 1), stride=(1, 2, 1)),
    "channels first": Geometry(orders=CHANNELS_FIRST),
    "batch last": Geometry(batch=8, orders=("C*N", "I*O", "*CN")),
}
MATMULS = {
    "1x1": Geometry(taps=(1, 1)),
    "1x1 with strides": Geometry(image=(9, 16), taps=(1, 1), stride=(2, 2)),
    "patches of RGB": Geometry(image=(32, 32), taps=(8, 8), stride=(8, 8), channels=3, features=40),
    "patches of RGB, channels first": Geometry(
        image=(32, 32), taps=(8, 8), stride=(8, 8), channels=3, features=40, orders=CHANNELS_FIRST
    ),
    "padded patches with gaps": Geometry(
        taps=(2, 3), stride=(3, 4), padding=((1, 0), (-1, 2)), channels=5, features=40
    ),
    "patches in one dimension": Geometry(image=(256,), taps=(4,), stride=(4,)),
}
"""No element meets two taps in these."""


def standardize(x, axes):
    y = x.astype(F32)
    scale = lax.rsqrt(y.var(axes, keepdims=True) + 1e-5)
    return ((y - y.mean(axes, keepdims=True)) * scale).astype(x.dtype)


def batch_norm(x):
    return standardize(x, (0, 1, 2))


def group_norm(x, groups=4):
    return standardize(x.reshape(*x.shape[:-1], groups, -1), (1, 2, 4)).reshape(x.shape)


def group_norm_with_channels_first(x, groups=4):
    return standardize(x.reshape(len(x), groups, -1), 2).reshape(x.shape)


def flax_batch_norm(x):
    y = x.astype(F32)
    mean = y.mean((0, 1, 2))
    variance = jnp.maximum((y * y).mean((0, 1, 2)) - mean * mean, 0)
    return ((y - mean) * lax.rsqrt(variance + 1e-5)).astype(x.dtype)


def block(convolve, norm, activation):
    """The first convolution has the norm's sums, and the second's gradient its gradient's."""

    def function(x, w, v, bias, gain):
        y = (convolve(x, w).astype(F32) + bias).astype(x.dtype)  # A CPU would sum in bf16.
        return x + convolve(activation(norm(y) * gain), v)

    return function
