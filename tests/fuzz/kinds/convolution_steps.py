"""Convolutions of any geometry, in blocks with norms, biases, activations and residuals."""

import math
from dataclasses import dataclass

from tests.fuzz import ranges
from tests.fuzz.kinds import image_norms
from tests.fuzz.kinds.images import CHANNELS, Image, as_image, some_order
from tests.fuzz.program import Normal
from tests.fuzz.steps import PRECISIONS, pointwise, project, unary

_LARGEST = 50_000
_MOST_PRODUCTS = 10_000_000
"""XLA's convolutions in float64 are slow."""
_LARGE_MEANS = {"bf16": (8, 40), "f16": (8, 100), "f32": (30, 1e3, 1e4)}


@dataclass(frozen=True)
class Window:
    """How a convolution moves along one spatial dimension."""

    taps: int
    stride: int = 1
    padding: tuple = (0, 0)
    input_dilation: int = 1
    kernel_dilation: int = 1

    def positions(self, side):
        padded = (side - 1) * self.input_dilation + 1 + sum(self.padding)
        return (padded - (self.taps - 1) * self.kernel_dilation - 1) // self.stride + 1


def block(w, x):
    """One or two convolutions. A norm may come before the first, and after each."""
    first = image = as_image(w, x)
    if w.chance(0.2):
        image = _activated(w, image_norms.norm(w, _shifted(w, image) if w.chance(0.3) else image))
    keeps_shape = w.chance(0.35)
    for remaining in reversed(range(w.pick(1, 1, 2))):
        if not keeps_shape and w.chance(0.15):
            image = _upsampled(w, image)
        features = first.channels if keeps_shape and not remaining else w.weighted(CHANNELS)
        image = _convolution(w, image, features, keeps_shape)
        w.share(image.value, 0.25)
        has_norm = w.chance(0.55)
        if w.chance(0.5):
            image = _shifted(w, image, may_be_large=has_norm)
        if w.chance(0.2):
            image = _with_time_embedding(w, image)
        if has_norm:
            image = image_norms.norm(w, image)
        image = _activated(w, image)
    if keeps_shape:
        residual = first.in_order(w, image.order)
        image = image.let(w, w.pick("{} + {}", "nn.relu({} + {})").format(image, residual))
    w.orders[image.value.shape] = image.order
    return image.value


def _activated(w, image):
    if w.chance(0.5):
        return image.let(w, f"nn.{w.pick('relu', 'silu')}({image})")
    step = w.pick(unary, pointwise, None)
    return Image(step(w, image.value), image.order) if step else image


def _shifted(w, image, may_be_large=True):
    """With a bias, whose mean may be far above the deviation that a norm must find."""
    dtype = w.pick(image.value.dtype, image.value.dtype, "f32")
    mean = w.pick(*_LARGE_MEANS[image.value.dtype]) if may_be_large and w.chance(0.4) else 0
    bias = w.input("b", (image.channels,), dtype, Normal(1, mean))
    return image.let(w, f"{image} + {bias}.reshape({image.shape_along('C')})")


def _with_time_embedding(w, image):
    shape = image.size("N"), image.channels
    if w.chance(0.4):
        time = project(w, w.input("time", (shape[0], 16)), image.channels)
    else:
        time = w.input("time", shape, image.value.dtype)
    time = time if image.order.index("N") < image.order.index("C") else f"{time}.T"
    spread = f"{time}.reshape({image.shape_along('NC')})"
    return image.let(w, w.pick(f"{image} + {spread}", f"{image} * (1 + {spread} / 4)"))


def _upsampled(w, image):
    """To the nearest neighbour."""
    factors = {name: w.pick(2, 2, 2, 2, 1, 3) for name in image.spatial}
    if image.value.size * math.prod(factors.values()) > _LARGEST:
        return image
    if w.chance(0.5):
        for name, factor in factors.items():
            image = image.let(w, f"jnp.repeat({image}, {factor}, {image.order.index(name)})")
        return image
    pairs = [(image.size(name), factors.get(name, 1)) for name in image.order]
    apart = tuple(n for size, _ in pairs for n in (size, 1))
    repeated = f"jnp.broadcast_to({image}.reshape({apart}), {sum(pairs, ())})"
    return image.let(w, f"{repeated}.reshape({tuple(map(math.prod, pairs))})")


def _window(w, kind):
    if kind == "1x1":
        return Window(1, w.pick(1, 1, 1, 2))
    if kind == "patches":
        taps = w.pick(2, 2, 3, 4, 8)
        return Window(taps, taps + w.chance(0.15), _padding(w) if w.chance(0.2) else (0, 0))
    taps = w.pick(1, 2, 3, 3, 3, 3, 4, 5, 7)
    dilation = w.pick(2, 3) if w.chance(0.15) else 1
    reach = (taps - 1) * dilation
    same = reach // 2, reach - reach // 2
    if kind == "same":
        return Window(taps, 1, w.pick(same, same, same, (reach, 0)), 1, dilation)
    if kind == "transposed":
        factor = w.pick(2, 2, 2, 3)
        whole = (reach + factor - 1) // 2, (reach + factor) // 2
        padding = w.pick(whole, whole, (reach, reach), _padding(w))
        return Window(taps, w.pick(1, 1, 1, 1, 2, 3), padding, factor, dilation)
    return Window(taps, w.pick(1, 2, 2, 3), w.pick(same, (0, 0), _padding(w)), 1, dilation)


def _padding(w):
    return w.pick(-2, -1, 0, 1, 2, 4), w.pick(-3, -1, 0, 1, 2, 3)


def _windows(w, image, features, keeps_shape):
    """One for each spatial dimension, such that the result is neither empty nor too large."""
    kinds = {"same": 3, "any": 4, "transposed": 2, "1x1": 1.5, "patches": 1.5}
    for _ in range(20):
        kind = "same" if keeps_shape else w.weighted(kinds)
        windows = [_window(w, kind) for _ in image.spatial]
        windows = windows[:1] * len(windows) if w.chance(0.6) else windows
        sides = [x.positions(image.size(n)) for x, n in zip(windows, image.spatial, strict=True)]
        size = image.size("N") * math.prod(sides) * features
        terms = image.channels * math.prod(x.taps for x in windows)
        if min(sides) > 0 and size <= _LARGEST and size * terms <= _MOST_PRODUCTS:
            return windows
    return [Window(1)] * len(image.spatial)


def _convolution(w, image, features, keeps_shape):
    channels, groups = image.channels, 1
    if w.chance(0.1):
        groups = w.pick(channels, math.gcd(channels, features, 4))
        if keeps_shape:
            groups = math.gcd(groups, features)
        elif features % groups:
            features = channels
    windows = _windows(w, image, features, keeps_shape)
    image = Image(w.cast(image.value, w.dtype), image.order)
    image, padding = _padded(w, image, windows)

    is_usual = w.chance(0.8)
    result = image.order if is_usual else some_order(w, image.spatial)
    usual = f"{image.spatial}IO" if image.order.endswith("C") else f"OI{image.spatial}"
    order = usual if is_usual else "".join(w.shuffled(usual))
    sizes = {name: x.taps for name, x in zip(image.spatial, windows, strict=True)}
    terms = channels // groups * math.prod(sizes.values())
    sizes |= {"I": channels // groups, "O": features}
    stored = "f32" if w.style == "master weights" else w.pick(*[w.dtype] * 4, "f32")
    kernel = w.input("taps", [sizes[name] for name in order], stored, Normal(terms**-0.5))
    dtype = "bf16" if w.style == "mixed" and w.chance(0.4) else w.dtype
    x, kernel = w.cast(image.value, dtype), w.cast(kernel, dtype)

    inner, outer = ranges.factors(w, channels) if groups == 1 else None, ranges.factors(w, features)
    x = ranges.scaled(w, x, image.order.index("C"), "*", inner)
    kernel = ranges.scaled(w, kernel, order.index("I"), "/", inner)
    kernel = ranges.scaled(w, kernel, order.index("O"), "*", outer)

    # JAX takes the windows in the order that the kernel has its spatial dimensions.
    at = [image.spatial.index(name) for name in order if name in image.spatial]
    strides, *dilations = (
        tuple(getattr(windows[i], field) for i in at)
        for field in ("stride", "input_dilation", "kernel_dilation")
    )
    geometry = f"{strides}, {[padding[i] for i in at]}, {dilations[0]}, {dilations[1]}"
    extra = f", precision='{w.pick(*PRECISIONS)}'" if w.is_f32 and w.chance(0.05) else ""
    numbers = image.order, order, result
    call = f"lax.conv_general_dilated({x}, {kernel}, {geometry}, {numbers}, {groups}{extra})"
    return Image(ranges.scaled(w, w.let("y", call), result.index("C"), "/", outer), result)


def _padded(w, image, windows):
    """The image, which `jnp.pad` may have padded, and the padding left to the convolution."""
    padding = [x.padding for x in windows]
    if any(x.input_dilation > 1 for x in windows) or not w.chance(0.2):
        return image, padding
    most = w.pick(1, 99, 99)
    explicit = [tuple(min(max(n, 0), most) for n in pair) for pair in padding]
    by_name = dict(zip(image.spatial, explicit, strict=True))
    widths = [by_name.get(name, (0, 0)) for name in image.order]
    mode = w.weighted({"": 6, ", constant_values=0.5": 1, ", 'reflect'": 1, ", 'edge'": 1})
    left = [(a - c, b - d) for (a, b), (c, d) in zip(padding, explicit, strict=True)]
    return image.let(w, f"jnp.pad({image}, {widths}{mode})"), left
