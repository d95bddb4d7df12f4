"""Steps whose dots have operands in fp8 or int8, with scales by tensor, by line or by block."""

from tests.fuzz import steps
from tests.fuzz.program import Integers, Normal

_LARGEST = {"e4m3": 448, "e5m2": 57344, "i8": 127}
_PAIRS = {("e4m3", "e4m3"): 4, ("e5m2", "e4m3"): 1, ("e4m3", "e5m2"): 1, ("i8", "i8"): 3}
_SCALED_ALONG = {
    (-1, (1, 3)): 4,
    (-1, None): 1,
    (-1, (2, 3)): 1,
    (None, (1, 3)): 1,
    ((1, 2), (1, 3)): 1,
}
_WIDTHS = 8, 24, 64, 72, 128, 128, 136, 256
_OVER_ROWS = "jnp.einsum('km,kn->mn', {}, {}{})", "jnp.dot({}.T, {}{})"


def _quantized(w, x, dtype, axes):
    """The elements and their scale. With no `axes` the scale is one from an earlier step."""
    most = _LARGEST[dtype]
    if axes == ():
        scale = w.let("scale", f"(4 + abs({w.input('s', (), 'f32')})) / {most}")
        w.share(w.let("amax", f"abs({x}).max()"), 0.5)
    else:
        amax = w.let("amax", f"abs({x}).max({axes}, keepdims=True).astype(f32)")
        scale = w.let("scale", f"jnp.maximum({amax}, 1e-4) / {most}")
    y = f"{x} / {scale}"
    y = f"jnp.clip({y}, -{most}, {most})" if axes == () or w.chance(0.4) else y
    return w.let(
        "q", f"jnp.round({y}).astype(i8)" if dtype == "i8" else f"({y}).astype({dtype})"
    ), scale


def _dequantized(w, elements, scale):
    """Without the barrier, XLA on a GPU may drop a conversion to fp8 and back."""
    is_bare = elements.dtype == "i8" and w.chance(0.7)
    kept = elements if is_bare else w.let("q", f"lax.optimization_barrier({elements})")
    forms = f"({kept}.astype(f32) * {scale})", f"{kept}.astype(bf16) * {scale}.astype(bf16)"
    return w.cast(w.let("x", w.pick(*forms)), "bf16")


def _product(w, call, lhs, rhs, is_direct):
    """The scales of a direct product must broadcast to its result."""
    if not is_direct:
        return w.let("y", call.format(_dequantized(w, *lhs), _dequantized(w, *rhs), ""))
    result = "i32" if lhs[0].dtype == "i8" else w.pick("f32", "bf16")
    y = w.let("y", call.format(lhs[0], rhs[0], f", preferred_element_type={result}"))
    return w.cast(w.let("y", f"{y} * {lhs[1]} * {rhs[1]}"), w.dtype)


def _weights(w, *shape):
    return w.input("w", shape, "f32", Normal(shape[-2] ** -0.5))


def _rows(w, x):
    return w.let("x", f"{x}.reshape(-1, {x.shape[-1] if x.shape else 1})")


def _width(w, x):
    return w.pick(*(n for n in _WIDTHS if n == _WIDTHS[0] or n * x.shape[0] <= steps.LARGEST))


def _with_epilogue(w, product):
    y = w.share(product(), 0.3)
    if w.chance(0.3):
        y = w.let("x", w.pick(*steps.BINARY).format(y, product()))
    for _ in range(w.pick(0, 1, 1, 2)):
        y = w.share(steps.pointwise(w, y), 0.3)
    return y


def dense(w, x):
    x, (left, right), is_direct = _rows(w, x), w.weighted(_PAIRS), w.chance(0.6)
    lhs, width = _quantized(w, x, left, w.pick((), None, -1)), _width(w, x)

    def product():
        weights = _quantized(w, _weights(w, x.shape[1], width), right, w.pick(None, 0))
        return _product(w, "jnp.dot({}, {}{})", lhs, weights, is_direct)

    return _with_epilogue(w, product)


def transposed(w, x):
    """A sum over the rows, as a weight's gradient is."""
    x, (left, right) = _rows(w, x), w.weighted(_PAIRS)
    other = steps.project(w, x, _width(w, x))
    lhs, rhs = _quantized(w, x, left, w.pick((), None)), _quantized(w, other, right, w.pick((), 0))
    y = _product(w, w.pick(*_OVER_ROWS), lhs, rhs, w.chance(0.5))
    return steps.pointwise(w, w.let("x", f"{y} / {x.shape[0]}"))


def by_blocks(w, x):
    x, (left, right), block = _rows(w, x), w.weighted(_PAIRS), w.pick(32, 64, 128, 128)
    x = w.let("x", f"{x}[:{steps.LARGEST // (3 * block)}]")
    depth, (groups, columns) = block * w.pick(1, 2, 3), w.pick((1, 128), (2, 128), (24, 1), (3, 64))
    x = w.let(
        "x", f"{steps.unary(w, steps.project(w, x, depth))}.reshape(-1, {depth // block}, {block})"
    )
    size = w.pick(1, 1, 1e-17, 1e17)  # The product of two such scales may underflow.

    def operand(x, dtype, axes):
        elements, scale = _quantized(w, x, dtype, axes)
        return _dequantized(w, elements, w.let("scale", f"{scale} * {size}"))

    # One of the two can instead have a scale for the whole tensor, or for each row or column.
    lhs_axes, rhs_axes = w.weighted(_SCALED_ALONG)
    lhs = operand(x, left, lhs_axes)

    def product():
        shape = groups, columns, depth // block, block
        weights = w.input("w", shape, "f32", Normal(depth**-0.5))
        rhs = operand(weights, right, rhs_axes)
        y = w.let("y", f"{lhs}.reshape(-1, {depth}) @ {rhs}.reshape(-1, {depth}).T")
        return y if size == 1 else w.let("y", f"{y} * {size**-2:.0e}")

    return _with_epilogue(w, product)


def by_partial_sums(w, x):
    """It has a dot for each block, as qwix does."""
    x, (left, right), blocks = _rows(w, x), w.weighted(_PAIRS), w.pick(1, 2, 3)
    block, x = w.pick(32, 64, 128), w.let("x", f"{x}[:136]")
    x = w.let("x", f"{steps.project(w, x, blocks * block)}.reshape(-1, {blocks}, {block})")
    (lhs, lhs_scale), width = _quantized(w, x, left, -1), w.pick(*_WIDTHS)
    wide = w.pick("bf16", "f32")
    result = "i32" if left == "i8" else wide

    def product():
        weights = w.input("w", (blocks, block, width), "f32", Normal((blocks * block) ** -0.5))
        rhs, rhs_scale = _quantized(w, weights, right, 1)
        y = w.let("y", f"jnp.einsum('mbk,bkn->bmn', {lhs}, {rhs}, preferred_element_type={result})")
        scales = f"{lhs_scale}.swapaxes(0, 1).astype({wide}) * {rhs_scale}.astype({wide})"
        return w.cast(w.let("y", f"({y}.astype({wide}) * {scales}).sum(0)"), w.dtype)

    return _with_epilogue(w, product)


def ragged(w, x):
    x, (left, right), groups = _rows(w, x), w.weighted(_PAIRS), w.pick(1, 3, 8)
    ends = w.input("ends", (groups,), "i32", Integers(0, x.shape[0] + 1, ascending=True))
    sizes, width = w.let("sizes", f"jnp.diff({ends}, prepend=0)"), _width(w, x)
    lhs, is_direct = _quantized(w, x, left, w.pick(None, -1)), w.chance(0.6)

    def product():
        weights, scale = _quantized(w, _weights(w, groups, x.shape[1], width), right, None)
        rhs = weights, w.let("scale", f"{scale}.reshape(())")
        return _product(w, f"lax.ragged_dot({{}}, {{}}, {sizes}{{}})", lhs, rhs, is_direct)

    return _with_epilogue(w, product)


def ragged_by_blocks(w, x):
    x, (left, right), groups = _rows(w, x), w.weighted(_PAIRS), w.pick(1, 3, 8)
    x, block, blocks = w.let("x", f"{x}[:264]"), w.pick(64, 128), w.pick(1, 2, 3)
    ends = w.input("ends", (groups,), "i32", Integers(0, x.shape[0] + 1, ascending=True))
    sizes, depth = w.let("sizes", f"jnp.diff({ends}, prepend=0)"), blocks * block
    x = w.let("x", f"{steps.project(w, x, depth)}.reshape(-1, {blocks}, {block})")
    lhs = w.let("x", f"{_dequantized(w, *_quantized(w, x, left, -1))}.reshape(-1, {depth})")
    columns = w.pick((1, 128), (2, 128), (72, 1))

    def product():
        weights = w.input("w", (groups, blocks, block, *columns), "f32", Normal(depth**-0.5))
        rhs = _dequantized(w, *_quantized(w, weights, right, (2, 4)))
        return w.let("y", f"lax.ragged_dot({lhs}, {rhs}.reshape({groups}, {depth}, -1), {sizes})")

    return _with_epilogue(w, product)


def attention(w, x):
    """Its probabilities may be quantized too."""
    x, dtype, head = _rows(w, x), w.pick("e4m3", "i8"), w.pick(16, 64)
    x = w.let("x", f"{x}[:264]")
    q, k, v = (
        w.let("x", f"{steps.project(w, x, 2 * head)}.reshape(-1, 2, {head}).swapaxes(0, 1)")
        for _ in "qkv"
    )

    def matmul(a, b, is_direct):
        operands = _quantized(w, a, dtype, -1), _quantized(w, b, dtype, -2)
        return _product(w, "jnp.matmul({}, {}{})", *operands, is_direct)

    s = w.let("s", f"{matmul(q, w.let('x', f'{k}.mT'), w.chance(0.7))} * {head**-0.5}")
    if w.chance(0.6):
        s = w.let("s", f"jnp.where(jnp.tri({x.shape[0]}, dtype=bool), {s}, {w.pick('-inf', -1e4)})")
    p = w.let("p", f"nn.softmax({s}).astype({w.dtype})")
    return matmul(p, v, w.chance(0.6)) if w.chance(0.6) else w.let("y", f"{p} @ {v}")


def trained_head(w, x):
    """A loss's gradient, which is quantized under a scale from an earlier step."""
    x, (narrow, wide) = _rows(w, x), w.pick(("e4m3", "e5m2"), ("e4m3", "e5m2"), ("i8", "i8"))
    words, is_direct = _width(w, x) + w.pick(0, 0, 3), w.chance(0.6)
    inputs = _quantized(w, x, narrow, w.pick((), None))
    head, head_scale = _quantized(w, _weights(w, x.shape[1], words), narrow, None)
    s = _product(w, "jnp.dot({}, {}{})", inputs, (head, head_scale), is_direct)
    s = w.let("s", f"{s} + {w.input('b', (words,), s.dtype)}") if w.chance(0.4) else s
    s = w.share(w.let("s", w.pick("{}", "{}", "10 * jnp.tanh({} / 8)").format(s)), 0.1)
    labels = w.input("labels", x.shape[:1], "i32", Integers(0, words))
    loss = f"lambda s: -(nn.log_softmax(s.astype(f32)) * nn.one_hot({labels}, {words})).sum()"
    g = w.let("g", f"jax.grad({loss})({s})")
    w.share(w.let("db", f"{g}.sum(0)"), 0.4)
    gradient = _quantized(w, g, wide, ())
    w.share(_product(w, w.pick(*_OVER_ROWS), inputs, gradient, is_direct), 0.8)
    return _product(w, "jnp.dot({}, {}.T{})", gradient, (head, head_scale), is_direct)
