"""Attention and losses, put together from parts, some of which only look like the usual ones."""

import numpy as np

from . import ranges
from .program import Integers, Normal
from .steps import LARGEST, einsum, pointwise, project

LENGTHS = (1, 5, 24, 64, 72, 129, 136, 200, 256, 264)
HEAD_DIMENSIONS = (8, 16, 16, 24, 32, 64, 64, 128, 136)
VOCABULARIES = (2, 10, 64, 129, 256, 300, 520, 777)


def tokens(w):
    shape = w.pick(1, 2), w.pick(*LENGTHS), w.pick(8, 16, 24, 32, 64, 72)
    return w.input("x", shape, None, activations(w, w.pick(0, 0, 0.5)))


def activations(w, mean, scale=1):
    channels, outliers = w.weighted({0: 6, 2: 2, 12: 1}), w.weighted({1: 5, 20: 1})
    return Normal(scale, mean, channels, outliers)


def as_tokens(w, x):
    """[batch, sequence, features]. If `x` cannot be that, it is left for others to use."""
    if len(x.shape) == 2:
        x = w.let("x", f"{x}[None]")
    if len(x.shape) > 3:
        x = w.let("x", f"{x}.reshape({(*x.shape[:2], -1)})")
    fits = len(x.shape) == 3 and x.shape[0] <= 4 and x.shape[0] * x.shape[1] <= 2 * max(LENGTHS)
    return x if fits else tokens(w)


def attention(w, x):
    is_bare = x in w.inputs and w.chance(0.75)
    x = as_tokens(w, x)
    batch, queries, _ = x.shape
    keys = queries if w.chance(0.7) else w.pick(*LENGTHS)
    heads = w.pick(*(n for n in (1, 2, 2, 4) if n == 1 or n * batch * queries * keys <= LARGEST))
    shared = w.pick(*(n for n in (heads, heads, heads // 2, 1) if n))
    depth = w.pick(*HEAD_DIMENSIONS)
    peak = w.weighted({1: 12, 8: 3, 1e3: 1, 1e3 / 4 if w.dtype == "f16" else 1e12: 1})

    def operand(stem, length, count, width):
        shape = batch, length, count, width
        if length == queries and not is_bare and w.chance(0.9 if stem == "q" else 0.35):
            return w.let(stem, f"{w.cast(project(w, x, count * width), w.dtype)}.reshape{shape}")
        order = w.pick([0, 1, 2, 3], [0, 1, 2, 3], [0, 2, 1, 3], w.shuffled(range(4)))
        dtype = "f32" if w.chance(0.08) else None
        drawn = activations(w, w.pick(0, 0.3), peak if stem == "q" else 1)
        y = w.input(stem, [shape[d] for d in order], dtype, drawn)
        back = [order.index(d) for d in range(4)]
        return y if back == sorted(back) else w.let(stem, f"{y}.transpose({back})")

    q, k = operand("q", queries, heads, depth), operand("k", keys, shared, depth)
    k = q if k.shape == q.shape and w.chance(0.05) else k
    if w.chance(0.15):
        attend, v = _library_attention, operand("v", keys, shared, depth)
    else:
        width = depth if w.chance(0.7) else w.pick(*HEAD_DIMENSIONS)
        attend, v = _written_attention, k if w.chance(0.05) else operand("v", keys, shared, width)
    channels, columns = ranges.factors(w, depth), ranges.factors(w, v.shape[-1])
    q, k = ranges.scaled(w, q, -1, "*", channels), ranges.scaled(w, k, -1, "/", channels)
    out = attend(w, *w.narrowed(q, k, ranges.scaled(w, v, -1, "*", columns)))
    out = ranges.scaled(w, out, -1, "/", columns)
    return w.let("x", f"{out}.reshape({batch}, {queries}, -1)")


def _library_attention(w, q, k, v):
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    shape = batch, heads, queries, keys
    lengths = lambda n: w.input("n", [batch], "i32", Integers(0, n + 1))
    options = {
        "is_causal": lambda: True,
        "bias": lambda: w.input("bias", w.some_axes(shape)),
        "mask": lambda: f"jnp.broadcast_to({_mask(w, shape)}, {shape})",
        "local_window_size": lambda: (w.pick(3, 70), w.pick(0, 40)),
        "query_seq_lengths": lambda: lengths(queries),
        "key_value_seq_lengths": lambda: lengths(keys),
    }
    given = "".join(f", {name}={make()}" for name, make in options.items() if w.chance(0.3))
    # For f16 it asks for an algorithm that XLA lacks on the CPU.
    q, k, v = (w.cast(x, "f32" if w.is_f32 else "bf16") for x in (q, k, v))
    return w.let("o", f"nn.dot_product_attention({q}, {k}, {v}{given})")


def _written_attention(w, q, k, v):
    group, scale = q.shape[2] // k.shape[2], round(w.pick(1, 1, 1, 4) * q.shape[3] ** -0.5, 3)
    if scale_first := w.chance(0.3):
        q = w.let("q", f"{q} * {scale}")
    is_grouped = group > 1 and w.chance(0.5)
    if is_grouped:
        q = w.let("q", f"{q}.reshape({(*q.shape[:2], -1, group, q.shape[3])})")
    elif group > 1:
        k, v = (w.let("kv", f"jnp.repeat({x}, {group}, 2)") for x in (k, v))
    h = "hg" if is_grouped else "h"
    scores = lambda k: einsum(w, "s", (f"bq{h}d", q), ("bkhd", k), f"b{h}qk", widened=0.5)
    s = scores(k)
    if w.chance(0.04):
        s = w.let("s", f"{s} {w.pick('+', '*')} {scores(w.input('k', k.shape, k.dtype))} / 8")
    grouped_shape = s.shape
    if is_grouped:
        s = w.let("s", f"{s}.reshape({(s.shape[0], -1, *s.shape[-2:])})")
    s = s if scale_first else w.let("s", f"{s} * {scale}")

    p, divisor = _weights(w, w.share(_scores(w, s), 0.03))
    p = w.cast(w.share(p, 0.04), v.dtype if w.chance(0.9) else p.dtype)
    if is_grouped:
        p = w.let("p", f"{p}.reshape({grouped_shape})")
    weighed = lambda v: einsum(w, "o", (f"b{h}qk", p), ("bkhd", v), f"bq{h}d")
    out = weighed(v)
    if w.chance(0.04):
        out = w.let("o", f"{out} * {weighed(w.input('v', v.shape, v.dtype))}")
    if divisor:
        divisor = f"{divisor}.transpose(0, 2, 1, 3).reshape({(*out.shape[:-1], 1)})"
        out = w.let("o", f"{out} / {divisor}")
    return out


def _scores(w, s):
    s = w.cast(s, "f32") if w.chance(0.5) else s
    for _ in range(w.pick(0, 0, 0, 1, 1, 2)):
        kind = w.pick("cap", "bias", "bias", "temperature", "distance", "any")
        if kind == "cap":
            s = w.let("s", f"5 * jnp.tanh({s} / 5)")
        elif kind == "bias":
            s = w.let("s", f"{s} + {w.input('bias', w.some_axes(s.shape), s.dtype)}")
        elif kind == "temperature":
            shape = w.pick((), (s.shape[-1],), (*s.shape[:-1], 1))
            s = w.let("s", f"{s} * {w.input('t', shape, s.dtype, Normal(0.2, 1))}")
        elif kind == "distance":
            i, j = _positions(w, s.shape)
            s = w.let("s", f"{s} - abs({i} - {j}).astype({s.dtype}) / 32")
        else:
            s = pointwise(w, s)
    return s


def _positions(w, shape):
    module = w.pick("jnp", "jnp", "np")
    return f"{module}.arange({shape[-2]})[:, None]", f"{module}.arange({shape[-1]})"


def _mask(w, shape):
    batch, _, queries, keys = shape
    i, j = _positions(w, shape)
    lengths = lambda: w.input("n", (batch, 1, 1, 1), "i32", Integers(0, keys + 1))

    def segments():
        ids = w.input("ids", (batch, 1, max(queries, keys)), "i32", Integers(0, 3, ascending=True))
        return f"{ids}[..., :{queries}, None] == {ids}[..., None, :{keys}]"

    kinds = {
        lambda: f"{j} <= {i} + {w.pick(0, 0, keys - queries, -1, 64)}": 5,
        lambda: f"jnp.tril(jnp.ones({(queries, keys)}, bool))": 1,
        lambda: f"{j} >= {i}": 1,
        lambda: f"abs({i} - {j}) < {w.pick(1, 20, 70)}": 2,
        lambda: f"{i} // 64 % 2 == {j} // {w.pick(64, 128)} % 2": 1,
        lambda: f"{j} {w.pick('<', '<', '>=')} {lengths()}": 2,
        lambda: f"jnp.maximum({i}, {j}) < {lengths()}": 1,
        segments: 2,
        lambda: str(w.input("keep", w.some_axes(shape), "bool", Normal(mean=0.7))): 2,
    }
    mask = w.let("mask", w.weighted(kinds)())
    if w.chance(0.25):
        mask = w.let("mask", f"{mask} {w.pick('&', '&', '|')} ({w.weighted(kinds)()})")
    if w.chance(0.2):  # As Flax has it.
        whole = np.broadcast_shapes(mask.shape, (batch, 1, queries, keys))
        mask = w.let("mask", f"jnp.broadcast_to({mask}, {whole}).astype(f32) != 0")
    return mask


def _masked(w, s, mask):
    large = ("-1e9", "-1e30") if s.dtype != "f16" else ()
    fill = w.pick(*large, f"jnp.finfo({s.dtype}).min", "-inf", w.pick("-1e4", "-5.0"))
    penalty = "-1e9" if large and w.chance(0.7) else "-inf"
    forms = {
        f"jnp.where({mask}, {s}, {fill})": 6,
        f"jnp.where(~{mask}, {fill}, {s})": 1,
        f"{s} + jnp.where({mask}, 0, {penalty}).astype({s.dtype})": 2,
    }
    masked = w.let("s", w.weighted(forms))
    after = (  # After some of these, the fill masks nothing.
        *("{0} * 0.5", "{0} + 1", "{0} + {1}", "5 * jnp.tanh({0} / 5)", "jnp.maximum({0}, -3)"),
        *("jnp.maximum({0}, {1} - 1)", "jnp.minimum({0} * jnp.tanh({1} + 1), 3)"),
    )
    return w.let("s", w.pick(*after).format(masked, s)) if w.chance(0.12) else masked


def _exponentials(w, s):
    """exp(s - m) and m, where m is the row's maximum or something like it."""
    top = f"{s}.max(-1, keepdims=True)"
    shifts = {
        f"lax.stop_gradient({top})": 8,
        top: 4,
        f"jnp.maximum({top}, 0.5)": 1,
        f"lax.stop_gradient({top}) + 1": 1,
        f"{top} * 0.9": 0.5,
        f"{s}.max((-2, -1), keepdims=True)": 0.5,
        f"jnp.full_like({top}, 4)": 1,
    }
    m = w.share(w.let("m", w.weighted(shifts)), 0.05)
    exponents = {
        f"jnp.exp({s} - {m})": 10,
        f"jnp.exp(({s} - {m}) / 2)": 1,
        f"jnp.exp2({s} - {m})": 1,
    }
    return w.let("e", w.weighted(exponents)), m


def _weights(w, s):
    """What multiplies the values, and what divides the result, if anything does."""
    mask = _mask(w, s.shape) if w.chance(0.75) else None
    kind = w.weighted({"library": 8, "by hand": 6, "where": 1, "none": 1})
    if kind == "none":
        p = w.pick(f"nn.sigmoid({s} - 2)", f"nn.relu({s}) ** 2 / {s.shape[-1]}")
        return w.let("p", f"jnp.where({mask}, {p}, 0)" if mask else p), None
    if mask and kind == "where":
        return w.let("p", f"nn.softmax({s}, where=jnp.broadcast_to({mask}, {s.shape}))"), None
    s, divisor = _masked(w, s, mask) if mask else s, None
    if kind == "by hand":
        e, m = _exponentials(w, s)
        summed = w.weighted({e: 12, f"({e} * {e})": 1, f"jnp.where({mask or True}, {e}, 0)": 1})
        extra = w.weighted({"": 8, " + 0.001": 1, f" + jnp.exp(0.5 - {m})": 1})
        total = w.share(w.let("l", f"{summed}.sum(-1, keepdims=True){extra}"), 0.05)
        p, divisor = (e, total) if w.chance(0.3) else (w.let("p", f"{e} / {total}"), None)
    else:
        sink = f"jnp.concatenate([{s}, jnp.ones_like({s}[..., :1])], -1)"
        forms = {
            f"nn.softmax({s})": 12,
            f"jnp.exp(nn.log_softmax({s}))": 1,
            f"jnp.exp({s} - nn.logsumexp({s}, -1, keepdims=True))": 1,
            f"nn.softmax({sink})[..., :-1]": 1,
            f"nn.softmax({s}, -2)": 0.5,
        }
        p = w.let("p", w.weighted(forms))
    return _disturbed(w, p) if w.chance(0.2) else p, divisor


def _disturbed(w, p):
    kept = lambda: w.input("keep", p.shape, "bool", Normal(mean=1.3))
    forms = (
        lambda: f"jnp.where({kept()}, {p} / 0.9, 0)",
        lambda: f"jnp.where({_mask(w, p.shape)}, {p}, 0)",
        lambda: f"(e := jnp.where({_mask(w, p.shape)}, {p}, 0)) / (e.sum(-1)[..., None] + 1e-6)",
        lambda: f"{p} * {w.input('gate', w.some_axes(p.shape), p.dtype)}",
        lambda: w.pick("{0} * {0}", "{0} + 0.01", "jnp.tanh({0})", "jnp.minimum({0}, 0.1)").format(
            p
        ),
    )
    return w.let("p", w.pick(*forms)())


def loss(w, x):
    x = as_tokens(w, x)
    rows = x.size // x.shape[-1]
    s = project(w, x, w.pick(*(n for n in VOCABULARIES if n * rows <= LARGEST)))
    if w.chance(0.3):
        s = w.let("s", f"{s} * {w.pick(4, 0.5, 20)} + {w.pick(0, 0, -20)}")
    s = w.share(_scores(w, s), 0.05)
    if min(s.shape[1:]) > 2 and w.chance(0.25):
        s = w.let("s", f"{s}[{w.pick(':, :-1', ':, 1:', '..., :-3', '..., 1:', ':, ::2')}]")
    s = w.cast(s, "f32") if w.chance(0.7) else s
    if w.chance(0.3):
        s = w.let("s", f"{s}.reshape(-1, {s.shape[-1]})")
    words = s.shape[-1]
    if words > 3 and w.chance(0.15):
        s, words = _masked(w, s, f"(jnp.arange({words}) < {words - 3})"), words - 3
    low, high = w.weighted({(0, words): 8, (-words, words): 1, (-1, s.shape[-1] + 2): 1})
    labels = w.input("labels", s.shape[:-1], "i32", Integers(low, high))

    y = _cross_entropy(w, s, labels)
    extras = {
        f"{y} + 0.01 * nn.logsumexp({s}, -1) ** 2": 2,
        f"{y} + (nn.softmax({s}) * nn.log_softmax({s})).sum(-1)": 1,
        f"{y} - 0.1 * nn.log_softmax({s}).mean(-1)": 1,
        f"jnp.where({labels} % 3 == 0, 0, {y})": 2,
        f"{y} * (1 - jnp.exp(-{y})) ** 2": 1,
        f"{y} + nn.softmax({s}).max(-1)": 0.5,
        f"{y} + ({s}.argmax(-1) == {labels})": 1,
    }
    y = w.let("loss", w.weighted(extras)) if w.chance(0.45) else y
    return w.let("loss", f"{y}.mean()") if w.chance(0.2) else y


def recomputed(w, x):
    """A softmax whose logsumexp is taken from one copy of the scores, and used with another.

    Hand-written backward passes do that. A kernel may compute either copy, or both.
    """
    x = w.cast(as_tokens(w, x), w.dtype)
    (batch, length, depth), scale = x.shape, w.pick(1, 4, 8)
    words = w.pick(*(n for n in VOCABULARIES[2:] if n == 64 or n * batch * length <= LARGEST))
    is_batched = w.chance(0.5)
    shape = (batch, words, depth) if is_batched else (words, depth)
    table = w.input("w", shape, None, Normal(scale * depth**-0.5))
    letters = "bkd" if is_batched else "kd"
    after = w.pick("{0}", "{0}", "{0} * 0.7", "{0} / 3", "8 * jnp.tanh({0} / 8)")

    def scores(x):
        s = w.let("s", f"jnp.einsum('bqd,{letters}->bqk', {x}, {table})")
        return w.cast(w.let("s", after.format(s)), "f32")

    total = w.let("lse", f"nn.logsumexp({scores(x)}, -1, keepdims=True)")
    again = scores(w.let("x", f"lax.optimization_barrier({x})"))
    p = w.let("p", f"jnp.exp({again} - {total})")
    if w.chance(0.4):
        return w.let("x", f"{p}.sum(-1, keepdims=True) * {x}")
    return w.let("x", f"jnp.einsum('bqk,{letters}->bqd', {p}.astype({w.dtype}), {table})")


def _cross_entropy(w, s, labels):
    words = s.shape[-1]

    def picked(x):
        forms = {
            f"jnp.take_along_axis({x}, {labels}[..., None], -1)[..., 0]": 4,
            f"({x} * nn.one_hot({labels}, {words}, dtype={x.dtype})).sum(-1)": 2,
            f"({x} * (0.9 * nn.one_hot({labels}, {words}) + {0.1 / words:.3g})).sum(-1)": 1,
            f"jnp.where({labels}[..., None] == jnp.arange({words}), {x}, 0).sum(-1)": 1,
            f"jnp.where({labels}[..., None] >= jnp.arange({words}), {x}, 0).mean(-1)": 0.5,
        }
        if len(x.shape) == 2:
            forms[f"{x}[jnp.arange({x.shape[0]}), {labels}]"] = 3
            forms[f"{x}[jnp.arange({x.shape[0]})[::-1], {labels}]"] = 0.5
            forms[f"jax.vmap(lambda row, at: row[at])({x}, {labels})"] = 2
        return w.weighted(forms)

    kind = w.weighted({"log_softmax": 4, "logsumexp": 4, "by hand": 3, "soft": 1, "late log": 0.5})
    if kind == "logsumexp":
        return w.let("loss", f"nn.logsumexp({s}, -1) - {picked(s)}")
    if kind == "by hand":
        e, m = _exponentials(w, s)
        return w.let("loss", f"jnp.log({e}.sum(-1)) + {m}[..., 0] - {picked(s)}")
    if kind == "late log":
        return w.let("loss", f"-jnp.log({picked(w.let('p', f'nn.softmax({s})'))} + 1e-3)")
    logs = w.share(w.let("logs", f"nn.log_softmax({s}, {w.weighted({-1: 15, -2: 1})})"), 0.04)
    if kind == "soft":
        targets = w.input("targets", s.shape, s.dtype, Normal(0.3 / words, 1 / words))
        return w.let("loss", f"-({logs} * {targets}).sum(-1)")
    return w.let("loss", f"-{picked(logs)}")
