"""Layers of attention with shared biases, sums of dots, statistics, updated masks and tangents."""

from tests.fuzz import softmaxes
from tests.fuzz.program import Integers, Normal
from tests.fuzz.steps import einsum, project, shaped_like

_LENGTHS = 24, 72, 136, 200
_HEAD_DIMENSIONS = 16, 32, 32, 64, 136, 256


def layers(w, x):
    x = softmaxes.as_tokens(w, x)
    if x.shape[1] > max(_LENGTHS) or x.shape[1] < min(_LENGTHS):
        x = w.input("x", (w.pick(1, 2), w.pick(*_LENGTHS), 32))
    batch, length, _ = x.shape
    shape = batch, w.pick(1, 2, 2), length, length
    bias = _bias(w, shape) if w.chance(0.5) else None
    if bias and w.chance(0.3):
        return _scanned(w, x, shape, bias)
    for _ in range(w.pick(1, 2, 2) if bias else 1):
        x = _layer(w, x, shape, bias)
    return x


def _scanned(w, x, shape, bias):
    with w.scope() as scope:
        carry = w.declare("x", x.shape, x.dtype)
        y = shaped_like(w, _layer(w, carry, shape, bias), carry)
    function = w.define("layer", [carry, "_"], scope, f"{y}, None")
    result = w.declare("x", x.shape, x.dtype)
    w.write(f"{result}, _ = lax.scan({function}, {x}, length=2)")
    return result


def _bias(w, shape):
    batch, heads, length, _ = shape
    kind = w.pick("table", "table", "matrix", "sides")
    if kind == "table":
        buckets = w.input("buckets", (length, length), "i32", Integers(0, 5))
        table = w.input("table", (w.pick(4, 5), heads))
        lookup = w.pick("{0}[{1}]", "{0}.take({1}, 0, fill_value=0)").format(table, buckets)
        bias = w.let("bias", f"{lookup}.transpose(2, 0, 1)")
    elif kind == "matrix":
        bias = w.input("bias", w.some_axes(shape))
    else:
        rows, columns = w.input("u", (heads, length, 1)), w.input("u", (batch, 1, 1, length))
        bias = w.let("bias", f"{rows} * {columns}")
    lengths = w.input("n", (batch, 1, 1, 1), "i32", Integers(1, length + 1))
    is_token, fill = f"jnp.arange({length}) < {lengths}", w.pick("-1e4", "-inf")
    forms = f"{bias} + jnp.where({is_token}, 0, {fill})", f"jnp.where({is_token}, {bias}, {fill})"
    return w.let("bias", f"jnp.broadcast_to({w.pick(*forms, f'{bias} / 2')}, {shape})")


def _layer(w, x, shape, bias):
    batch, heads, length, _ = shape
    depth = 320 if w.chance(0.05) else w.pick(*_HEAD_DIMENSIONS)
    drawn = softmaxes.activations(w, 0, w.pick(1, 1, 8))
    own = batch, length, heads, depth
    q = w.let("q", f"{w.cast(project(w, x, heads * depth), w.dtype)}.reshape{own}")
    k, v = w.input("k", own, None, drawn), w.input("v", (*own[:3], w.pick(depth, 32)))

    def attend(q, k, v):
        s = _scores(w, q, k, bias)
        s = _updated(w, s) if w.chance(0.35) else s
        p = w.let("p", f"nn.softmax({s})")
        out = einsum(w, "o", ("bhqk", w.cast(p, v.dtype)), ("bkhd", v), "bqhd")
        return _with_statistic(w, out, s, p) if w.chance(0.35) else out

    out = _tangent(w, attend, (q, k, v)) if w.chance(0.12) else attend(q, k, v)
    return w.let("x", f"{out}.reshape({batch}, {length}, -1)")


def _scores(w, q, k, bias):
    widened, scale = w.pick(0, 1), round(q.shape[-1] ** -0.5, 3)
    s = einsum(w, "s", ("bqhd", q), ("bkhd", k), "bhqk", widened=widened)
    if w.chance(0.6):
        return w.let("s", f"{s} * {scale} + {bias}" if bias else f"{s} * {scale}")
    more = w.input("q", (*q.shape[:3], 8))
    letters = w.pick("bkhd", "bkd", "hkd")
    sizes = dict(zip("bkhd", more.shape, strict=True))
    keys = w.input("k", [sizes[letter] for letter in letters])
    t = einsum(w, "s", ("bqhd", more), (letters, keys), "bhqk", widened=widened)
    forms = f"({s} + {t}) * {scale}", f"{s} * {scale} + {t} / 3", f"{t} / 4 + {s} / 8"
    if bias:
        forms = (
            f"{w.pick(*forms)} + {bias}",
            f"{bias} + {s} * {scale} + {t} / 3",
            f"({s} + {bias}) * {scale} - {t} / 4",
            f"{t} / 4 - (-{bias} - {s} / 8)",
        )
    return w.let("s", w.pick(*forms))


def _updated(w, s):
    length = s.shape[-1]
    positions = w.input("at", (w.pick(1, 9),), "i32", Integers(1, length + 3))
    place = w.pick("..., 5:11", "..., 3:9, 1:", f"..., {positions}", f"..., {positions}, 1")
    update = w.pick("set(-1e4)", "set(-inf)", "add(-2)", "set(0.5)")
    if w.chance(0.3):
        keeps = f"jnp.ones({s.shape}, bool).at[{place}].set(False)"
        return w.let("s", f"jnp.where({keeps}, {s}, -inf)")
    return w.let("s", f"{s}.at[{place}].{update}")


def _with_statistic(w, out, s, p):
    """Scales the output by something of each head, so that the result shows it."""
    clipped = f"jnp.maximum({s}, -9)"
    statistics = (
        f"{s}.max((0, 2, 3))",
        f"abs({clipped}).max((0, 2, 3))",
        f"{clipped}.min((0, 2, 3))",
        f"({clipped} ** 2).astype(f32).mean((0, 2, 3))",
        f"({p} * {clipped}).astype(f32).sum(-1).mean((0, 2))",
        f"{p}.astype(f32).sum(-2).max((0, 2))",
    )
    statistic = w.let("stat", f"lax.stop_gradient({w.pick(*statistics)})")
    return w.let("o", f"{out} * jnp.tanh({statistic}[:, None] / 16).astype({out.dtype})")


def _tangent(w, attend, primals):
    with w.scope() as scope:
        parameters = [w.declare("x", x.shape, x.dtype) for x in primals]
        out = attend(*parameters)
    function = w.define("attend", parameters, scope, out)
    tangents = [w.input("d", x.shape, x.dtype, Normal(0.5)) for x in primals]
    result = w.declare("o", out.shape, out.dtype)
    arguments = (", ".join(map(str, values)) for values in (primals, tangents))
    w.write("{} = sum(jax.jvp({}, [{}], [{}]))".format(result, function, *arguments))
    return result
