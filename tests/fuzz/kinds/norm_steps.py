"""Norms with what surrounds them: residuals, gains, modulation, dropout and rotary embeddings."""

from tests.fuzz import softmaxes
from tests.fuzz.program import Integers, Normal
from tests.fuzz.steps import pointwise, project

_WIDTHS = 16, 24, 37, 64, 96, 200, 520
_WIDEST = 4096
"""A block's weights are square, so a wider one could take all the memory."""
_HEAD_DIMENSIONS = 16, 32, 48


def block(w, x):
    x = softmaxes.as_tokens(w, x)
    if w.chance(0.1):
        table = w.input("table", (9, w.pick(*_WIDTHS)))
        tokens = w.input("tokens", x.shape[:2], "i32", Integers(-2, 9))
        x = w.let("x", w.pick(f"{table}[{tokens}]", f"jnp.take({table}, {tokens}, 0)"))
    elif x.shape[-1] < min(_WIDTHS) or w.chance(0.4) or x.shape[-1] > _WIDEST:
        x = project(w, x, w.pick(*_WIDTHS, max(x.shape[0] * x.shape[1], min(_WIDTHS))))
    if w.chance(0.6):
        x = w.share(_residual(w, x))
    y = w.share(_heads(w, x) if w.chance(0.35) else _norm(w, x), 0.4)
    y = pointwise(w, y) if w.chance(0.3) else y
    if w.chance(0.2):  # As in BatchNorm, or in a squeeze and excitation.
        mean = f"{y}.mean({w.pick(0, 1, (0, 1))}, keepdims=True)"
        y = w.let("x", w.pick(f"{y} - {mean}", f"{y} * nn.sigmoid({mean})"))
    y = project(w, y, x.shape[-1])
    return w.let("x", f"{x} / 2 + {y}") if w.chance(0.7) else y


def _gain(w, x, mean):
    """For each column, and at times for each example or each head too."""
    leading = w.some_axes(x.shape[:-1]) if w.chance(0.3) else ()
    dtype = w.pick(x.dtype, x.dtype, "f32")
    return w.input("g", (*leading, x.shape[-1]), dtype, Normal(0.3, mean))


def _residual(w, x):
    branch = project(w, x, x.shape[-1])
    if w.chance(0.25):
        branch = _norm(w, branch)
    if w.chance(0.25):
        keep = w.input("keep", x.shape, "bool", Normal(mean=1))
        branch = w.let("x", f"jnp.where({keep}, {branch} / 0.8, 0)")
    if w.chance(0.3):
        branch = w.let("x", f"{_gain(w, x, 0.5)} * {branch}")
    return w.cast(w.let("x", f"{x} + {branch}"), x.dtype)


def _norm(w, x):
    y = w.cast(x, "f32") if w.chance(0.75) or x.dtype == "f16" else x
    axes = (-2, -1) if w.chance(0.08) else -1
    mean = lambda text: f"({text}).mean({axes}, keepdims=True)"
    square = w.pick("{0} * {0}", "{0} ** 2", "jnp.square({0})", "jnp.power({0}, 2.0)").format
    kind = w.pick("rms", "rms", "layer", "fast", "length")
    if kind == "layer":
        y = w.share(w.let("x", f"{y} - {mean(y)}"), 0.15)
    variance = mean(square(y))
    if kind == "fast" and y.dtype == "f32":
        variance = f"jnp.maximum(0, {variance} - {mean(y)} ** 2)"
        y = f"({y} - {mean(y)})"
    variance = w.share(w.let("r", f"{variance} + 0.01"), 0.15)
    scaled = f"{y} / jnp.sqrt({variance})" if kind == "length" else f"{y} * lax.rsqrt({variance})"
    y = w.let("x", scaled)
    y = w.cast(y, x.dtype) if w.chance(0.5) else y
    if w.chance(0.1):
        gain = w.input("g", y.shape[-1:], y.dtype, Normal(0.3, 1))
        y = w.let("x", f"jnp.einsum('...k,k->...k', {y}, {gain})")
    elif w.chance(0.8):
        y = w.let("x", w.pick(f"{y} * {_gain(w, y, 1)}", f"{y} * (1 + {_gain(w, y, 0)})"))
    if w.chance(0.4):
        y = w.let("x", f"{y} + {_gain(w, y, 0)}")
    return w.cast(y, x.dtype)


def _heads(w, x):
    """Parts of a packed projection, often with a norm over each head, and at times attended to."""
    heads, depth = w.pick(1, 2, 3), w.pick(*_HEAD_DIMENSIONS)
    packed, shape = w.cast(project(w, x, 3 * heads * depth), w.dtype), (*x.shape[:2], heads, depth)
    width = heads * depth
    cut = w.pick(
        lambda n: f"jnp.split({packed}, 3, -1)[{n}].reshape{shape}",
        lambda n: f"{packed}[..., {n * width}:{(n + 1) * width}].reshape{shape}",
        lambda n: f"{packed}.reshape{(*shape[:3], 3, depth)}[..., {n}, :]",
    )
    q, k, v = (w.let(name, cut(n)) for n, name in enumerate("qkv"))
    if w.chance(0.75):
        q, k = (_rotated(w, _norm(w, t)) for t in (q, k))
    p = f"nn.softmax(jnp.einsum('bqhd,bkhd->bhqk', {q}, {k}) / 8)"
    mixed = w.pick(f"jnp.einsum('bhqk,bkhd->bqhd', {p}, {v})", f"{q} * {k} + {v}")
    return w.let("x", f"({mixed}).reshape({(*x.shape[:2], width)})")


def _rotated(w, x):
    half, dtype = x.shape[-1] // 2, w.pick("f32", x.dtype)
    angle = w.input("angle", (x.shape[1], 1, half), "f32", Normal(2))
    cos, sin = (w.let("t", f"jnp.{f}({angle}).astype({dtype})") for f in ("cos", "sin"))
    pairs = f"{x}.reshape({(*x.shape[:-1], half, 2)})"
    a, b, join = w.pick(
        (f"{x}[..., :{half}]", f"{x}[..., {half}:]", "concatenate"),
        (f"{x}[..., ::2]", f"{x}[..., 1::2]", "stack"),
        (f"{pairs}[..., 0]", f"{pairs}[..., 1]", "stack"),
    )
    twice = lambda t: f"jnp.{join}([{t}, {t}], -1).reshape({x.shape[1]}, 1, -1)"
    joined = lambda first, second: f"jnp.{join}([{first}, {second}], -1).reshape({x.shape})"
    rotated = w.pick(
        joined(f"{a} * {cos} - {b} * {sin}", f"{b} * {cos} + {a} * {sin}"),
        f"{x} * {twice(cos)} + {joined(f'-{b}', a)} * {twice(sin)}",
        f"{x}",
    )
    return w.cast(w.let("x", rotated), x.dtype)
