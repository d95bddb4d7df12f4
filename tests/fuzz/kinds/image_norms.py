"""BatchNorm and GroupNorm, in the spellings of several libraries."""

from tests.fuzz.program import Normal


def norm(w, image):
    x = image.value
    y = w.cast(x, "f32") if w.chance(0.9) or x.dtype == "f16" else x
    if w.chance(0.5):
        y = _standardized(w, y, tuple(i for i, name in enumerate(image.order) if name != "C"))
    else:
        shape, axes = _groups(w, image)
        y = _standardized(w, w.let("x", f"{y}.reshape({shape})"), axes)
        y = w.let("x", f"{y}.reshape({x.shape})")
    y = w.cast(y, x.dtype) if w.chance(0.5) else y
    for operator, mean in ("*", 1), ("+", 0):
        if w.chance(0.75):
            vector = w.input("g", (image.channels,), y.dtype, Normal(0.3, mean))
            y = w.let("x", f"{y} {operator} {vector}.reshape({image.shape_along('C')})")
    return image.let(w, f"{y}.astype({x.dtype})")


def _groups(w, image):
    """A shape that splits the channels into groups, and the axes of one group of one image."""
    channels, batch = image.channels, image.size("N")
    groups = w.pick(*(n for n in (1, 2, 3, 4, 4, 8, 32, channels) if channels % n == 0))
    if image.order.startswith("NC") and w.chance(0.6):
        return (batch, groups, -1), (2,)
    if image.order[0] + image.order[-1] == "NC" and w.chance(0.3):
        return (batch, -1, groups, channels // groups), (1, 3)
    names = image.order.replace("C", "GC")
    sizes = {"G": groups, "C": channels // groups}
    shape = tuple(sizes.get(name) or image.size(name) for name in names)
    return shape, tuple(i for i, name in enumerate(names) if name not in "NG")


def _standardized(w, x, axes):
    """The statistics may be results too, as they are for running averages."""
    keeps = w.chance(0.6)
    over = f"{axes}, keepdims=True" if keeps else f"{axes}"
    spread = lambda r: f"{r}" if keeps else f"jnp.expand_dims({r}, {axes})"
    square = w.pick("{0} * {0}", "{0} ** 2", "jnp.square({0})").format
    mean = w.share(w.let("r", f"{x}.mean({over})"), 0.2)
    centered = w.let("x", f"{x} - {spread(mean)}")
    count = x.size // mean.size
    spellings = [
        f"jnp.var({x}, {over})",
        f"({square(centered)}).mean({over})",
        f"({square(centered)}).sum({over}) / {max(count - w.pick(0, 1), 1)}",
    ]
    if x.dtype == "f32":
        spellings.append(f"jnp.maximum(0, ({square(x)}).mean({over}) - {square(mean)})")
    variance = w.share(w.let("r", w.pick(*spellings)), 0.2)
    padded = f"{spread(variance)} + 0.01"
    return w.let(
        "x",
        w.pick(
            f"{centered} * lax.rsqrt({padded})",
            f"{centered} * lax.rsqrt({padded})",
            f"{centered} / jnp.sqrt({padded})",
            f"{x} * lax.rsqrt({padded}) - {spread(mean)} * lax.rsqrt({padded})",
        ),
    )
