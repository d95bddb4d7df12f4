"""Arrays as batches of images, with one to three spatial dimensions in any order."""

import math
from dataclasses import dataclass

from tests.fuzz import softmaxes
from tests.fuzz.program import Value

CHANNELS = {1: 1, 3: 1.5, 6: 1.5, 8: 1, 16: 3, 24: 2, 32: 3, 64: 2, 72: 1, 136: 0.5}
"""Each count has its weight."""
_SIDES = {
    1: (1, 5, 16, 37, 64, 130, 300),
    2: (1, 2, 4, 7, 8, 8, 13, 16, 16, 32),
    3: (1, 2, 3, 4, 5, 8),
}
_MOST_PIXELS = 1100
_MOST_ELEMENTS = 50_000
_SPATIAL = "HWD"


@dataclass(frozen=True)
class Image:
    value: Value
    order: str
    """A letter for each dimension, as in "NHWC"."""

    def __str__(self):
        return self.value.name

    @property
    def spatial(self):
        return _SPATIAL[: len(self.order) - 2]

    @property
    def channels(self):
        return self.size("C")

    def size(self, name):
        return self.value.shape[self.order.index(name)]

    def shape_along(self, names):
        """Of an array that has only these dimensions, and broadcasts to the image."""
        return tuple(self.size(name) if name in names else 1 for name in self.order)

    def let(self, w, expression):
        """Another image in the same order."""
        return Image(w.let("x", expression), self.order)

    def in_order(self, w, order):
        if order == self.order:
            return self
        return Image(w.let("x", f"{self}.transpose({[self.order.index(x) for x in order]})"), order)


def some_order(w, spatial):
    last = f"N{spatial}C"
    return w.weighted({last: 6, f"NC{spatial}": 2.5, None: 1.5}) or "".join(w.shuffled(last))


def images(w):
    """A new argument."""
    spatial = _SPATIAL[: w.weighted({1: 2, 2: 6, 3: 2})]
    while True:
        sizes = {name: w.pick(*_SIDES[len(spatial)]) for name in spatial}
        sizes["N"] = w.pick(1, 2, 2, 3, 4, 8, 11)
        if math.prod(sizes.values()) <= _MOST_PIXELS:
            break
    pixels = math.prod(sizes.values())
    sizes["C"] = w.weighted({n: p for n, p in CHANNELS.items() if n * pixels <= _MOST_ELEMENTS})
    order = some_order(w, spatial)
    shape = tuple(sizes[name] for name in order)
    w.orders[shape] = order
    return w.input("x", shape, None, softmaxes.activations(w, w.pick(0, 0, 0.5)))


def as_image(w, x):
    """A new shape has its channels last. If `x` cannot be an image, it is left for others."""
    if len(x.shape) == 2:
        x = w.let("x", f"{x}[None]")
    if 3 <= len(x.shape) <= 5:
        image = Image(x, w.orders.get(x.shape, f"N{_SPATIAL[: len(x.shape) - 2]}C"))
        if image.channels <= 2 * max(CHANNELS) and x.size // image.channels <= 4 * _MOST_PIXELS:
            return image
    return as_image(w, images(w))
