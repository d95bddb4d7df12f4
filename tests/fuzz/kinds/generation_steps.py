"""Steps that generate a token: a few rows, stored weights, and caches that are written and read."""

from tests.fuzz import steps
from tests.fuzz.program import Integers, Normal

ROWS = 1, 1, 2, 3, 8, 9, 17, 32
WIDTHS = 256, 256, 320, 384, 400, 512
_LEVELS = {"i8": (-127, 128), "u8": (0, 256), "i4": (-8, 8), "u4": (0, 16)}
_FP8 = "e4m3", "e5m2"


def tokens(w):
    rows = w.pick(*ROWS)
    shape = *w.pick((rows,), (rows, 1), (1, rows)), w.pick(*WIDTHS)
    return w.input("x", shape, w.dtype, Normal(channels=w.pick(0, 1), outliers=w.pick(1, 20)))


def _as_rows(w, x):
    if len(x.shape) < 2 or x.shape[-1] not in WIDTHS or x.size > 64 * x.shape[-1]:
        x = w.let("x", f"jnp.resize({x}, {(w.pick(*ROWS), w.pick(*WIDTHS))})")
    return w.cast(x, w.dtype)


def _stored(w, stem, shape, deviation, grouped):
    """An array as it is stored, and its widened form. Scales may vary along any of its axes."""
    kind = w.weighted({w.dtype: 3, "f32": 1, "nibbles": 2} | dict.fromkeys((*_LEVELS, *_FP8), 1))
    if kind in (w.dtype, "f32"):
        return w.cast(w.input(stem, shape, kind, Normal(deviation)), w.dtype)
    if kind in _FP8:
        levels, spread = w.input(stem, shape, kind, Normal()), 1
    elif kind == "nibbles":
        axis = w.pick(*(d for d, size in enumerate(shape) if size % 2 == 0 and size > 8))
        halved = [size // 2 if d == axis else size for d, size in enumerate(shape)]
        packed = w.input(stem, halved, "u8", Integers(0, 256))
        joined = f"jnp.stack([{packed} & 15, {packed} >> 4], {axis + w.pick(0, 1, 1)})"
        levels, spread = w.let(stem, f"{joined}.reshape({shape}).astype(i8) - 8"), 5
    else:
        low, high = _LEVELS[kind]
        levels, spread = w.input(stem, shape, kind, Integers(low, high)), (high - low) / 3
    wide, groups = w.cast(levels, w.dtype), shape
    if (group := w.pick(None, 16, 32, 64)) and shape[grouped] % group == 0:
        groups = *shape[:grouped], shape[grouped] // group, group, *shape[grouped + 1 :]
        grouped += 1
    small = [1 if d == grouped or w.chance(0.2) else size for d, size in enumerate(groups)]
    wide = w.let(stem, f"{wide}.reshape({tuple(groups)})")
    if kind.startswith("u"):
        wide = w.let(stem, f"{wide} - {w.input('zero', small, w.dtype, Normal(1, 1.5 * spread))}")
    unit = deviation / spread
    scale = w.input("scale", small, w.pick(w.dtype, "f32"), Normal(unit / 8, unit))
    return w.cast(w.let(stem, f"({wide} * {scale}).reshape({shape})"), w.dtype)


def _project(w, x, width):
    depth = x.shape[-1]
    if w.chance(0.3):
        return w.let("y", f"{x} @ {_stored(w, 'w', (width, depth), depth**-0.5, 1)}.T")
    return w.let("y", f"{x} @ {_stored(w, 'w', (depth, width), depth**-0.5, 0)}")


def _normalized(w, x):
    if w.chance(0.4):
        return x
    y = w.cast(x, w.pick("f32", "f32", w.dtype))
    if w.chance(0.4):
        y = w.let("x", f"{y} - {y}.mean(-1, keepdims=True)")
    y = w.let("x", f"{y} * lax.rsqrt(({y} * {y}).mean(-1, keepdims=True) + 0.01)")
    gain = w.input("gain", x.shape[-1:], w.dtype, Normal(0.2, 1))
    return w.share(w.cast(w.let("x", f"{y} * {gain}"), w.dtype), 0.1)


def _rotated(w, y, head):
    y = w.let("y", f"{y}.reshape(-1, 1, {y.shape[-1] // head}, {head})")
    cos, sin = (w.input("turn", (head // 2,), w.pick("f32", w.dtype), Normal(0.7)) for _ in "cs")
    is_paired = w.chance(0.4)
    cuts = ("::2", "1::2") if is_paired else (f":{head // 2}", f"{head // 2}:")
    a, b = (w.let("y", f"{y}[..., {cut}]") for cut in cuts)
    parts = f"[{a} * {cos} - {b} * {sin}, {b} * {cos} + {a} * {sin}]"
    joined = f"jnp.{'stack' if is_paired else 'concatenate'}({parts}, -1)"
    return w.cast(w.let("y", f"{joined}.reshape({y.shape})"), w.dtype)


def dense(w, x):
    x, width = _normalized(w, _as_rows(w, x)), w.pick(*WIDTHS)
    y = w.share(_project(w, x, width), 0.2)
    if w.chance(0.3):
        y = w.let("x", w.pick(*steps.BINARY).format(y, _project(w, x, width)))
    elif width % 64 == 0 and w.chance(0.3):
        y = w.let("x", f"{_rotated(w, y, w.pick(32, 64))}.reshape({y.shape})")
    for _ in range(w.pick(0, 1, 1, 2)):
        y = w.share(steps.pointwise(w, y), 0.2)
    return y


def _written(w, new, slots):
    """Some positions are out of range."""
    rows, _, heads, head = new.shape
    cache = w.input("cache", (rows, slots, heads, head), w.dtype)
    at = w.input("at", (rows,), "i32", Integers(-2, slots + 2))
    spellings = (
        f"lax.dynamic_update_slice_in_dim({cache}, {new}, {at}[0], 1)",
        f"{cache}.at[jnp.arange({rows}), {at}].set({new}[:, 0])",
        f"{cache}.at[:, {at}[0]].set({new}[:, 0])",
    )
    return w.share(w.let("cache", w.pick(*spellings)), 0.5)


def _cache(w, shape):
    rows, slots, *entry = shape
    page = w.pick(None, None, 8, 16, 48)
    if not page or slots % page:
        return _stored(w, "cache", shape, 1, 3)
    pool = w.input("pool", (7, page, *entry), w.pick(w.dtype, "e4m3"))
    table = w.input("table", (rows, slots // page), "i32", Integers(-9, 9))
    return w.let("cache", f"{pool}[{table}].astype({w.dtype}).reshape({shape})")


def attention(w, x):
    """Its projections are for a few rows, so that the cache stays small."""
    x = _as_rows(w, x)
    x = _normalized(w, w.let("x", f"{x}.reshape(-1, {x.shape[-1]})[:3]"))
    head, slots, rows = w.pick(64, 128), w.pick(48, 200, 528), x.shape[0]
    heads, group = 256 // head, w.pick(1, 2)
    q = _rotated(w, _project(w, x, 256 * group), head)
    if w.chance(0.5):
        k = _written(w, _rotated(w, _project(w, x, 256), head), slots)
        v = _written(
            w, w.let("y", f"{_project(w, x, 256)}.reshape({k.shape[0]}, 1, -1, {head})"), slots
        )
    else:
        k, v = (_cache(w, (rows, slots, heads, head)) for _ in "kv")
    q = w.let("q", f"{q}.reshape({rows}, {heads}, {group}, {head})")
    s = w.let("s", f"jnp.einsum('bhgd,bkhd->bhgk', {q}, {k}, preferred_element_type=f32) / 16")
    n, key = w.input("n", (rows, 1, 1, 1), "i32", Integers(0, slots + 9)), f"jnp.arange({slots})"
    keeps = w.pick(f"{key} < {n}", f"({key} <= {n}) & ({n} - {key} < 70)", f"{key} % 5 < {n}")
    p = w.let("p", f"nn.softmax(jnp.where({keeps}, {s}, {w.pick(-1e9, -1e30, -2.38e38)}))")
    y = w.let("y", f"jnp.einsum('bhgk,bkhd->bhgd', {w.cast(p, w.dtype)}, {v})")
    return w.let("x", f"{y}.reshape({rows}, -1)")
