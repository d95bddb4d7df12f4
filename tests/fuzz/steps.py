"""Small steps. Each writes a few lines that follow from a value, and returns their result.

They keep values near one, so that an overflow seldom hides the rest of a program.
"""

from . import ranges
from .program import Normal

LARGEST = 150_000
WIDTHS = (1, 7, 8, 16, 24, 32, 64, 64, 72, 128, 136)
PRECISIONS = "default", "high", "highest"

SMOOTH = (
    *("nn.gelu({0})", "nn.gelu({0}, approximate=False)", "nn.silu({0})", "nn.sigmoid({0})"),
    *("nn.softplus({0})", "nn.elu({0})", "jnp.tanh({0})", "jnp.sin({0})", "jnp.exp(-{0} * {0})"),
    *("{0} * {0} / 2", "{0} / (2 + abs({0}))", "jnp.log1p({0} * {0})", "lax.rsqrt(1 + {0} * {0})"),
    *("-{0}", "{0} * 0.3", "{0} + 1", "{0}.astype(f32)", "{0}.astype(f32) * 1.7"),
)
KINKED = (
    *("nn.relu({0})", "nn.relu({0}) ** 2", "nn.leaky_relu({0})", "jnp.clip({0}, -1, 0.5)"),
    *("abs({0})", "jnp.where({0} > 0.5, {0}, 0)", "jnp.floor(4 * {0}) / 4", "jnp.nan_to_num({0})"),
    *("{0} * 0", "{0} - lax.stop_gradient({0}) / 2", "lax.optimization_barrier({0})"),
)
BINARY = (
    *("{0} + {1}", "{0} + {1}", "{0} - {1}", "{1} - {0}", "{0} * {1}", "{0} * nn.silu({1})"),
    *("jnp.maximum({0}, {1})", "jnp.minimum({1}, {0})", "{0} / (1 + {1} * {1})"),
)


def unary(w, x):
    return w.let("x", w.pick(*(SMOOTH if w.chance(0.65) else KINKED)).format(x))


def binary(w, x):
    other = w.chance(0.7) and w.earlier(lambda y: y != x and y.shape == x.shape)
    other = other or w.input("b", w.some_axes(x.shape), w.pick(x.dtype, x.dtype, "f32"))
    return w.let("x", w.pick(*BINARY).format(x, other))


def select(w, x):
    if x.shape and w.chance(0.5):
        axes = (w.random.randrange(len(x.shape)) for _ in range(2))
        i, j = (w.let("at", f"lax.broadcasted_iota(i32, {x.shape}, {axis})") for axis in axes)
        condition = w.pick(f"{i} >= {j}", f"({i} + 1) % 3 < {j} % 4")
    else:
        condition = w.input("keep", w.some_axes(x.shape), "bool", Normal(mean=0.5))
    if w.chance(0.2):
        return w.let("x", f"{x} * ({condition})")
    return w.let("x", f"jnp.where({condition}, {x}, {w.pick(0, 0.25, f'-{x}')})")


def pointwise(w, x):
    return w.pick(unary, unary, binary, binary, select)(w, x)


def project(w, x, width, axis=-1):
    """A dot with new weights. Its columns come last."""
    x = w.cast(x, w.dtype) if w.chance(0.95) else x
    x = x if x.shape else w.let("x", f"{x}[None]")
    letters = "abcdefgh"[: len(x.shape)]
    summed, depth = letters[axis], x.shape[axis]
    order = w.pick(f"{summed}n", f"{summed}n", f"n{summed}")
    shape = [width if letter == "n" else depth for letter in order]
    stored = "f32" if w.style == "master weights" else w.pick(*[w.dtype] * 5, "f32")
    weights = w.input("w", shape, stored, Normal(depth**-0.5))
    weights, result = w.cast(weights, w.dtype), f"{letters.replace(summed, '')}n"
    x, weights = w.narrowed(x, weights)
    channels, columns = ranges.factors(w, depth), ranges.factors(w, width)
    rows = ranges.factors(w, x.shape[-2]) if axis == -1 and len(x.shape) > 1 else None
    x = ranges.scaled(w, ranges.scaled(w, x, axis, "*", channels), -2, "*", rows)
    weights = ranges.scaled(w, weights, order.index(summed), "/", channels)
    weights = ranges.scaled(w, weights, order.index("n"), "*", columns)
    y = einsum(w, "y", (letters, x), (order, weights), result)
    return ranges.scaled(w, ranges.scaled(w, y, -1, "/", columns), -2, "/", rows)


def einsum(w, stem, left, right, result, widened=0.15):
    (a, x), (b, y) = (left, right) if w.chance(0.8) else (right, left)
    extra = ", preferred_element_type=f32" if w.chance(widened) else ""
    if w.is_f32 and w.chance(0.05):
        extra += f", precision='{w.pick(*PRECISIONS)}'"
    return w.let(stem, f"jnp.einsum('{a},{b}->{result}', {x}, {y}{extra})")


def dense(w, x):
    axis = w.random.randrange(len(x.shape)) if x.shape and w.chance(0.15) else -1
    rows = x.size // (x.shape or (1,))[axis]
    width = w.pick(*(n for n in WIDTHS if n == 1 or n * rows <= LARGEST))
    y = w.share(project(w, x, width, axis), 0.5)
    if w.chance(0.2):
        y = w.let("x", w.pick(*BINARY).format(y, project(w, x, width, axis)))
    elif width % 2 == 0 and w.chance(0.2):
        cuts = w.pick((f":{width // 2}", f"{width // 2}:"), ("::2", "1::2"))
        a, b = (w.let("x", f"{y}[..., {cut}]") for cut in cuts)
        rotated = f"jnp.concatenate([{a} * 0.6 - {b} * 0.8, {a} * 0.8 + {b} * 0.6], -1)"
        y = w.let("x", w.pick(rotated, f"nn.silu({a}) * {b}"))
    for _ in range(w.pick(0, 1, 1, 2, 3)):
        y = w.share(pointwise(w, y), 0.3)
    return y


def product(w, x):
    """A dot of two values that the program computes, which may be one and the same."""
    if len(x.shape) < 2:
        return dense(w, x)
    other = w.earlier(lambda y: y.shape[:-1] == x.shape[:-1]) or x
    if x.size // x.shape[-2] * other.shape[-1] > LARGEST:
        return dense(w, x)
    y = einsum(w, "y", ("...km", w.cast(x, w.dtype)), ("...kn", w.cast(other, w.dtype)), "...mn")
    return pointwise(w, w.let("x", f"{y} / {x.shape[-2]}"))


def view(w, x):
    if not x.shape:
        return w.let("x", f"{x}[None]")
    rank, axis = len(x.shape), w.random.randrange(len(x.shape))
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    start, stop = w.pick(0, 1, n // 2) % n, w.pick(n, n, n - n // 4)
    factor = w.pick(*(f for f in (1, 2, 3, 4, 8) if n % f == 0))
    padding = [(w.pick(0, 1), w.pick(0, 8)) if d == axis else (0, 0) for d in range(rank)]
    views = [
        f"{x}.transpose({w.shuffled(range(rank))})",
        f"{x}.reshape({(*before, -1, *after[1:])})",
        f"{x}.reshape({w.shuffled(x.shape)})",
        f"lax.slice_in_dim({x}, {start}, {stop}, {w.pick(1, 1, 2)}, {axis})",
        w.pick(f"jnp.flip({x}, {axis})", f"jnp.roll({x}, 1, {axis})"),
    ]
    if rank < 5:
        views += [f"{x}.reshape({(*before, *w.shuffled([factor, n // factor]), *after)})"]
    if rank < 5 and 2 * x.size <= LARGEST:
        other = w.earlier(lambda y: y.shape == x.shape) or x
        joined = f"jnp.concatenate([{x}, {other}], {axis})"
        views += [joined, w.pick(f"jnp.pad({x}, {padding})", f"jnp.repeat({x}, 2, {axis})")]
    return w.let("x", w.pick(*views))


def reduction(w, x):
    if not x.shape:
        return unary(w, x)
    axes = tuple(sorted(w.shuffled(range(len(x.shape)))[: w.pick(1, 1, 1, 2)]))
    kind = w.pick("mean", "mean", "sum", "sum", "max", "min")
    keep = w.chance(0.5)
    keepdims = ", keepdims=True" if keep else ""
    y = w.let("r", f"{x}.{kind}({axes}{keepdims})")
    y = w.let("r", f"{y} / {round((x.size // y.size) ** 0.5)}") if kind == "sum" else y
    w.share(y, 0.5)
    return w.let("x", w.pick(*BINARY).format(x, y)) if keep else w.pick(x, y)


def normalization(w, x):
    if not x.shape:
        return unary(w, x)
    axis = w.pick(-1, -1, -1, 0)
    return w.let(
        "x",
        w.pick(
            f"{x} * lax.rsqrt(({x} * {x}).mean({axis}, keepdims=True) + 0.01)",
            f"nn.softmax({x}, {axis}) * {round(x.shape[axis] ** 0.5)}",
            f"nn.log_softmax({x}, {axis}) / 4",
        ),
    )


def shaped_like(w, y, x):
    """Something of the shape and type of `x` that follows from `y`, as a loop's carry must be."""
    if y.shape != x.shape and x.shape and y.shape[:-1] == x.shape[:-1]:
        y = project(w, y, x.shape[-1])
    elif y.shape != x.shape:
        y = w.let("x", f"jnp.resize({y}, {x.shape})")
    return w.cast(w.let("x", f"{x} / 2 + {y}") if w.chance(0.6) else y, x.dtype)
