"""Steps with ragged dots. The routing is an input, so that no rounding can change it."""

from dataclasses import dataclass

from tests.fuzz import steps
from tests.fuzz.program import Integers, Normal

DISPATCHES = (
    "{x}[{order} // {top}]",
    "jnp.take({x}, {order} // {top}, 0)",
    "jnp.repeat({x}, {top}, 0)[{order}]",
    "{x}[jnp.repeat(jnp.arange(len({x})), {top})[{order}]]",
)
UNSORTS = (
    "{y}[jnp.argsort({order})]",
    "jnp.take({y}, jnp.zeros_like({order}).at[{order}].set(jnp.arange(len({y}))), 0)",
    "jnp.zeros_like({y}).at[{order}].set({y}, unique_indices=True)",
)
COMBINES = (
    "({y} * {weights}[..., None]).sum(1)",
    "jnp.einsum('tkd,tk->td', {y}, {weights})",
    "({y}.transpose(1, 0, 2) * {weights}.T[..., None]).sum(0)",
)


@dataclass(frozen=True)
class Sizes:
    """Uneven ones, many of them zero, that add up to `total`."""

    total: int

    def draw(self, rng, value):
        shares = rng.dirichlet([0.5] * value.shape[-1], value.shape[:-1])
        return rng.multinomial(self.total, shares)


def _as_matrix(w, x):
    return w.cast(w.let("x", f"{x}.reshape(-1, {(x.shape or (1,))[-1]})"), w.dtype)


def _width(w, rows):
    return w.pick(*(n for n in (*steps.WIDTHS, 100) if n == 1 or n * rows <= steps.LARGEST))


def _product(w, x, sizes, width):
    depth, groups = x.shape[1], sizes.shape[0]
    stored = "f32" if w.style == "master weights" else w.dtype
    is_transposed = w.chance(0.3)
    shape = (groups, width, depth) if is_transposed else (groups, depth, width)
    weights = w.cast(w.input("w", shape, stored, Normal(depth**-0.5)), w.dtype)
    extra = ", preferred_element_type=f32" if w.chance(0.15) else ""
    operands = f"{w.cast(x, w.dtype)}, {weights}{'.mT' if is_transposed else ''}"
    return w.let("y", f"lax.ragged_dot({operands}, {sizes}{extra})")


def _with_epilogue(w, x, sizes, width):
    y = w.share(_product(w, x, sizes, width), 0.2)
    if w.chance(0.25):
        table = w.input("b", (sizes.shape[0], w.pick(1, width)))
        each = f"jnp.repeat({table}, {sizes}, 0, total_repeat_length={x.shape[0]})"
        y = w.let("y", f"{y} {w.pick('+', '*')} {each}")
    if w.chance(0.4):
        y = w.let("x", w.pick(*steps.BINARY).format(y, _product(w, x, sizes, width)))
    elif width % 2 == 0 and w.chance(0.3):
        a, b = w.pick((f":{width // 2}", f"{width // 2}:"), ("::2", "1::2"))
        y = w.let("x", f"nn.silu({y}[:, {a}]) * {y}[:, {b}]")
    for _ in range(w.pick(0, 1, 1, 2)):
        y = steps.pointwise(w, y)
    return y


def ragged(w, x):
    """A ragged dot of rows as they come. Its groups may stop short of them, or run past them."""
    x = _as_matrix(w, x)
    rows = x.shape[0]
    total = int(rows * w.pick(1, 1, 0.6, 1.3))
    sizes = w.input("sizes", (w.pick(1, 2, 5, 16),), "i32", Sizes(total))
    return _with_epilogue(w, x, sizes, _width(w, rows))


def layer(w, x):
    """Tokens go to their experts and come back. Some may choose an expert that is elsewhere."""
    x, experts, top = _as_matrix(w, x), w.pick(2, 5, 16), w.pick(1, 2, 3)
    tokens, width = x.shape
    if x.size * top > steps.LARGEST:
        return ragged(w, x)
    chosen = w.input("chosen", (tokens, top), "i32", Integers(0, experts + w.pick(0, 0, 2)))
    order = w.let("order", f"jnp.argsort({chosen}.ravel())")
    sizes = w.let("sizes", f"jnp.bincount({chosen}.ravel(), length={experts})")
    rows = w.let("x", w.pick(*DISPATCHES).format(x=x, order=order, top=top))
    y = _product(w, _with_epilogue(w, rows, sizes, _width(w, tokens * top)), sizes, width)
    weights = w.input("weights", (tokens, top), w.pick("f32", w.dtype), Normal(0.3, 0.5))
    if w.chance(0.25):
        y = w.let("y", f"{y} * {weights}.ravel()[{order}, None]")
        return w.let("x", f"jnp.zeros({x.shape}, {y.dtype}).at[{order} // {top}].add({y})")
    y = w.let("y", f"{w.pick(*UNSORTS).format(y=y, order=order)}.reshape({tokens}, {top}, -1)")
    return w.let("x", w.pick(*COMBINES).format(y=y, weights=weights))
