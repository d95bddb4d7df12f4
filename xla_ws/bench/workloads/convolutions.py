"""Convolutions with the norms, activations and residuals around them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax

from xla_ws.bench.case import Case
from xla_ws.bench.workloads.norms import and_its_gradient
from xla_ws.bench.workloads.programs import BF16, F32, Program, normal

_CHANNELS_LAST = "NHWC", "HWIO", "NHWC"
_CHANNELS_FIRST = "NCHW", "OIHW", "NCHW"
_GROUPS = 32
_PATCH = 16


def _convolve(
    x: Array, w: Array, stride: int = 1, orders: tuple[str, str, str] = _CHANNELS_LAST
) -> Array:
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=orders)


def _kernel(taps: int, channels: int, features: int) -> tuple[tuple[int, ...], float]:
    """The shape of the weights, and the deviation at which they keep that of their input."""
    return (taps, taps, channels, features), (taps * taps * channels) ** -0.5


def _standardize(x: Array, axes: tuple[int, ...]) -> Array:
    y = x.astype(F32)
    centered = y - y.mean(axes, keepdims=True)
    return (centered * lax.rsqrt(y.var(axes, keepdims=True) + 1e-5)).astype(x.dtype)


def _batch_norm(x: Array, affine: Array) -> Array:
    gain, offset = affine
    return _standardize(x, (0, 1, 2)) * gain + offset


def _conv3x3(batch: int, side: int, channels: int) -> Program:
    return _convolve, normal(((batch, side, side, channels), 1), _kernel(3, channels, channels))


def _unet_arguments(batch: int, side: int, channels: int, dtype: Any) -> tuple[Array, ...]:
    image, time = ((batch, side, side, channels), 1), ((batch, channels), 1)
    kernel, affine = _kernel(3, channels, channels), ((2, channels), 1)
    return normal(image, time, kernel, kernel, affine, affine, dtype=dtype)


def _unet_block(batch: int, side: int, channels: int, dtype: Any = BF16) -> Program:
    """GroupNorm, SiLU and a 3x3 convolution, twice, with a time embedding and a residual."""

    def activate(x: Array, affine: Array) -> Array:
        groups = _standardize(x.reshape(batch, side, side, _GROUPS, -1), (1, 2, 4))
        return jax.nn.silu(groups.reshape(x.shape) * affine[0] + affine[1])

    def block(x: Array, time: Array, w: Array, v: Array, first: Array, second: Array) -> Array:
        hidden = _convolve(activate(x, first), w) + time[:, None, None]
        return x + _convolve(activate(hidden, second), v)

    return block, _unet_arguments(batch, side, channels, dtype)


def _unet_block_with_channels_first(batch: int, side: int, channels: int) -> Program:
    """The same block in PyTorch's order of dimensions."""
    convolve = functools.partial(_convolve, orders=_CHANNELS_FIRST)

    def activate(x: Array, affine: Array) -> Array:
        gain, offset = affine[..., None, None]
        groups = _standardize(x.reshape(batch, _GROUPS, -1), (2,))
        return jax.nn.silu(groups.reshape(x.shape) * gain + offset)

    def block(x: Array, time: Array, w: Array, v: Array, first: Array, second: Array) -> Array:
        hidden = convolve(activate(x, first), w) + time[..., None, None]
        return x + convolve(activate(hidden, second), v)

    x, time, w, v, *affines = _unet_arguments(batch, side, channels, BF16)
    kernels = (kernel.transpose(3, 2, 0, 1) for kernel in (w, v))
    return block, (x.transpose(0, 3, 1, 2), time, *kernels, *affines)


def _resnet_block(batch: int, side: int, channels: int) -> Program:
    """A bottleneck with BatchNorm in training mode. Its input has four times the `channels`."""

    def block(x: Array, kernels: list[Array], affines: list[Array]) -> Array:
        y = jax.nn.relu(_batch_norm(_convolve(x, kernels[0]), affines[0]))
        y = jax.nn.relu(_batch_norm(_convolve(y, kernels[1]), affines[1]))
        return jax.nn.relu(_batch_norm(_convolve(y, kernels[2]), affines[2]) + x)

    wide = 4 * channels
    x, *drawn = normal(
        ((batch, side, side, wide), 1),
        _kernel(1, wide, channels),
        _kernel(3, channels, channels),
        _kernel(1, channels, wide),
        *(((2, features), 1) for features in (channels, channels, wide)),
    )
    return block, (x, drawn[:3], drawn[3:])


def _patch_embedding(batch: int, side: int, features: int) -> Program:
    def embed(images: Array, w: Array, bias: Array) -> Array:
        return _convolve(images, w, stride=_PATCH) + bias

    images = (batch, side, side, 3), 1
    return embed, normal(images, _kernel(_PATCH, 3, features), ((features,), 1))


def _transposed_block(batch: int, side: int, channels: int) -> Program:
    """A layer of a GAN's generator, which doubles the side and halves the channels."""

    def block(x: Array, w: Array, affine: Array) -> Array:
        return jax.nn.relu(_batch_norm(lax.conv_transpose(x, w, (2, 2), "SAME"), affine))

    image, features = ((batch, side, side, channels), 1), channels // 2
    return block, normal(image, _kernel(4, channels, features), ((2, features), 1))


def cases(size: str = "full") -> tuple[Case, ...]:
    """At the size "tiny" they run on the simulator."""

    def case(
        name: str, program: Callable[..., Program], full: tuple[int, ...], tiny: tuple[int, ...]
    ) -> Case:
        sizes = full if size == "full" else tiny
        return Case(name, sizes, functools.partial(program, *sizes))

    plain = case("conv3x3", _conv3x3, (32, 64, 256), (2, 16, 64))
    batch, side, channels = plain.sizes
    flops = 2 * batch * side**2 * 9 * channels**2
    forward, backward = and_its_gradient(replace(plain, force=True, flops=flops))
    unet = (16, 64, 320), (2, 16, 64)
    return (
        forward,
        replace(backward, flops=3 * flops),
        *and_its_gradient(case("unet_block", _unet_block, *unet)),
        *and_its_gradient(case("unet_block_f32", functools.partial(_unet_block, dtype=F32), *unet)),
        case("unet_block_nchw", _unet_block_with_channels_first, *unet),
        *and_its_gradient(case("resnet_block", _resnet_block, (256, 28, 128), (2, 14, 64))),
        case("patch_embedding", _patch_embedding, (256, 224, 768), (4, 64, 64)),
        case("transposed_block", _transposed_block, (64, 32, 512), (2, 8, 64)),
    )
