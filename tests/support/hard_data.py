"""Data that needs the range of f32: ways to distort an array, and named cases made of them.

Every case has exact results that f32 can hold, unless it has a NaN or an infinity.
"""

import zlib

import numpy as np

GARBAGE = 1e30


def scaled(x, axis, factors):
    """`x` with one factor for each index along `axis`."""
    return np.moveaxis(np.moveaxis(x, axis, -1) * factors, -1, axis)


def magnitudes(rng, count, low=-15, high=15):
    """Factors at even steps from `10**low` to `10**high`, shuffled."""
    return 10.0 ** rng.permutation(np.linspace(low, high, count))


def spread(rng, x, axis, low=-15, high=15):
    return scaled(x, axis, magnitudes(rng, x.shape[axis], low, high))


def one_scaled(rng, x, axis, factor):
    """`x` with `factor` at one index along `axis`."""
    return scaled(x, axis, np.where(rng.permutation(x.shape[axis]) == 0, factor, 1))


def with_zeros(rng, x, axis):
    """A third of the indices along `axis` hold zeros."""
    return scaled(x, axis, rng.permutation(x.shape[axis]) % 3 != 0)


def constant(x, axis):
    """All elements along `axis` are equal, so their rounding errors add up."""
    return np.broadcast_to(np.take(x, [0], axis), x.shape)


def with_probabilities(rng, x, axis, low=-20):
    """The first half of the indices along `axis` hold values from `10**low` to one."""
    is_first = np.indices(x.shape)[axis] < x.shape[axis] // 2
    return np.where(is_first, 10.0 ** rng.uniform(low, 0, x.shape), x)


def with_labels(rng, x, axis):
    """The first half of the indices along `axis` hold one-hot labels."""
    x, classes = np.moveaxis(x, axis, -1), max(x.shape[axis] // 2, 1)
    labels = np.eye(classes)[rng.integers(classes, size=x.shape[:-1])]
    return np.moveaxis(np.concatenate([labels, x[..., classes:]], -1), -1, axis)


def with_element(rng, x, value):
    return replaced(x, tuple(rng.integers(x.shape)), value)


def replaced(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def _opposed(rng, a, a_axis, b, b_axis, decades):
    """Each channel is as much larger in `a` as it is smaller in `b`."""
    factors = magnitudes(rng, a.shape[a_axis], -decades, decades)
    return scaled(a, a_axis, factors), scaled(b, b_axis, 1 / factors)


def _against_zeros(a, a_axis, b, b_axis, factor):
    """The large channels of `a` meet only zeros in `b`."""
    is_large = np.arange(a.shape[a_axis]) % 4 == 1
    return scaled(a, a_axis, np.where(is_large, factor, 1)), scaled(b, b_axis, ~is_large)


def _blocks(x, w, factor):
    """`w` is block diagonal, so half of the columns meet only the small channels of `x`."""
    k, n = w.shape
    is_first = np.arange(k) < k // 2
    return x * np.where(is_first, 1, factor), w * (is_first[:, None] == (np.arange(n) < n // 2))


def _padded(x, axis, value):
    return replaced(x, (*[slice(None)] * axis, slice(valid_length(x.shape[axis]), None)), value)


def valid_length(length):
    """In the cases with padding, the positions from this one on are padding."""
    return length * 3 // 4 - 3


DOT_CASES = {
    "normal": lambda r, x, w, dy: (x, w, dy),
    "all huge": lambda r, x, w, dy: (x * 1e30, w * 1e-30, dy),
    "all tiny": lambda r, x, w, dy: (x * 1e-15, w * 1e-12, dy),
    "rows": lambda r, x, w, dy: (spread(r, x, 0), w, dy),
    "rows down to 1e-4": lambda r, x, w, dy: (spread(r, x, 0, -4, 0), w, dy),
    "rows down to 1e-7": lambda r, x, w, dy: (spread(r, x, 0, -7, 0), w, dy),
    "rows down to 1e-9": lambda r, x, w, dy: (spread(r, x, 0, -9, 0), w, dy),
    "rows down to 1e-12": lambda r, x, w, dy: (spread(r, x, 0, -12, 0), w, dy),
    "columns": lambda r, x, w, dy: (x, spread(r, w, 1), dy),
    "columns down to 1e-10": lambda r, x, w, dy: (x, spread(r, w, 1, -10, 0), dy),
    "rows and columns": lambda r, x, w, dy: (spread(r, x, 0, -15, 0), spread(r, w, 1, -9, 9), dy),
    "channels": lambda r, x, w, dy: (spread(r, x, 1), w, dy),
    "opposed channels": lambda r, x, w, dy: (*_opposed(r, x, 1, w, 0, 15), dy),
    "opposed channels of 1e±5": lambda r, x, w, dy: (*_opposed(r, x, 1, w, 0, 5), dy),
    "one huge row": lambda r, x, w, dy: (one_scaled(r, x, 0, 1e15), w, dy),
    "one tiny row": lambda r, x, w, dy: (one_scaled(r, x, 0, 1e-10), w, dy),
    "an outlier": lambda r, x, w, dy: (with_element(r, x, 1e15), w, dy),
    "an outlier of 1e10 in w": lambda r, x, w, dy: (x, with_element(r, w, 1e10), dy),
    "zero lines": lambda r, x, w, dy: (with_zeros(r, x, 0), with_zeros(r, w, 1), dy),
    "all zero": lambda r, x, w, dy: (0 * x, w, dy),
    "constant rows": lambda r, x, w, dy: (constant(x, 1), w, dy),
    "positive": lambda r, x, w, dy: (abs(x), abs(w), abs(dy)),
    "probabilities beside signs": lambda r, x, w, dy: (abs(x), with_probabilities(r, w, 1), dy),
    "large against zeros": lambda r, x, w, dy: (*_against_zeros(x, 1, w, 0, 1e15), dy),
    "blocks": lambda r, x, w, dy: (*_blocks(x, w, 1e-15), dy),
    "blocks of 1e-9": lambda r, x, w, dy: (*_blocks(x, w, 1e-9), dy),
    "gradients of 1e-30": lambda r, x, w, dy: (x, w, dy * 1e-30),
    "rows of the gradient": lambda r, x, w, dy: (x, w, spread(r, dy, 0)),
    "columns of the gradient": lambda r, x, w, dy: (x, w, spread(r, dy, -1)),
    "padded rows": lambda r, x, w, dy: (_padded(x, 0, GARBAGE), w, _padded(dy, 0, 0)),
    "a NaN": lambda r, x, w, dy: (with_element(r, x, np.nan), w, dy),
    "an infinity in w": lambda r, x, w, dy: (x, with_element(r, w, np.inf), dy),
    "an infinite gradient": lambda r, x, w, dy: (x, w, with_element(r, dy, -np.inf)),
    "a NaN among rows": lambda r, x, w, dy: (with_element(r, spread(r, x, 0), np.nan), w, dy),
}
"""For `x @ w`, and the gradient `dy` of a result that has the rows of `x`."""

_EXAMPLE, _TOKEN, _HEAD, _CHANNEL = range(4)
ATTENTION_CASES = {
    "normal": lambda r, q, k, v, do: (q, k, v, do),
    "all huge": lambda r, q, k, v, do: (q * 1e15, k * 1e-15, v * 1e15, do),
    "peaked": lambda r, q, k, v, do: (q * 8, k, v, do),
    "one-hot": lambda r, q, k, v, do: (q * 1e4, k, v, do),
    "queries": lambda r, q, k, v, do: (spread(r, q, _TOKEN, -15, 1), k, v, do),
    "keys": lambda r, q, k, v, do: (q, spread(r, k, _TOKEN, -15, 1), v, do),
    "values": lambda r, q, k, v, do: (q, k, spread(r, v, _TOKEN), do),
    "values down to 1e-7": lambda r, q, k, v, do: (q, k, spread(r, v, _TOKEN, -7, 0), do),
    "values that grow": lambda r, q, k, v, do: (q, k, _growing(v, 15), do),
    "values that grow by 1e10": lambda r, q, k, v, do: (q, k, _growing(v, 5), do),
    "channels of the values": lambda r, q, k, v, do: (q, k, spread(r, v, _CHANNEL), do),
    "channels down to 1e-10": lambda r, q, k, v, do: (q, k, spread(r, v, _CHANNEL, -10, 0), do),
    "heads": lambda r, q, k, v, do: (*_opposed(r, q, _HEAD, k, _HEAD, 9), spread(r, v, _HEAD), do),
    "opposed channels": lambda r, q, k, v, do: (*_opposed(r, q, -1, k, -1, 15), v, do),
    "opposed channels of 1e±5": lambda r, q, k, v, do: (*_opposed(r, q, -1, k, -1, 5), v, do),
    "opposed values": lambda r, q, k, v, do: (q, k, *_opposed(r, v, -1, do, -1, 15)),
    "one huge example": lambda r, q, k, v, do: (q, k, one_scaled(r, v, _EXAMPLE, 1e15), do),
    "an outlier": lambda r, q, k, v, do: (q, k, with_element(r, v, 1e15), do),
    "an outlier in k": lambda r, q, k, v, do: (q, with_element(r, k, 1e10), v, do),
    "an unlikely key": lambda r, q, k, v, do: (*_unlikely_key(q, k, v, 1), do),
    "an unlikely, huge value": lambda r, q, k, v, do: (*_unlikely_key(q, k, v, 1e15), do),
    "zero rows": lambda r, *arrays: [with_zeros(r, x, _TOKEN) for x in arrays],
    "constant rows": lambda r, q, k, v, do: (constant(q, -1), k, constant(v, -1), do),
    "positive": lambda r, *arrays: [abs(x) for x in arrays],
    "labels beside signs": lambda r, q, k, v, do: (q * 8, k, with_labels(r, v, _CHANNEL), do),
    "large against zeros": lambda r, q, k, v, do: (*_against_zeros(q, -1, k, -1, 1e15), v, do),
    "gradients of 1e-30": lambda r, q, k, v, do: (q, k, v, do * 1e-30),
    "rows of the gradient": lambda r, q, k, v, do: (q, k, v, spread(r, do, _TOKEN)),
    "gradients down to 1e-10": lambda r, q, k, v, do: (q, k, v, spread(r, do, _TOKEN, -10, 0)),
    "padded keys": lambda r, q, k, v, do: (q, *(_padded(x, _TOKEN, GARBAGE) for x in (k, v)), do),
    "a NaN in q": lambda r, q, k, v, do: (with_element(r, q, np.nan), k, v, do),
    "an infinity in v": lambda r, q, k, v, do: (q, k, replaced(v, (0, 0, 0, 1), np.inf), do),
    "a NaN in the gradient": lambda r, q, k, v, do: (q, k, v, with_element(r, do, np.nan)),
}
"""For arrays of [batch, sequence, heads, channels]. Mask the keys from `valid_length` on."""


def _growing(v, decades):
    """Under a causal mask, each query sees only values that are far below the later ones."""
    return scaled(v, _TOKEN, np.logspace(-decades, decades, v.shape[_TOKEN]))


def _unlikely_key(q, k, v, factor):
    """Every query gives the second key a probability near 1e-13, if the scores are scaled."""
    q, k = replaced(q, (..., 0), q.shape[-1] ** 0.5), replaced(k, (slice(None), 1, ..., 0), -25)
    return q, k, scaled(v, _TOKEN, np.where(np.arange(v.shape[_TOKEN]) == 1, factor, 1))


def dot_data(case, m, k, n, dy_shape=None):
    """`x`, `w` and `dy`, in f32. Before the distortion, `x @ w` has a deviation of one."""
    rng = _generator(case)
    x, w, dy = map(rng.standard_normal, ((m, k), (k, n), dy_shape or (m, n)))
    return _in_f32(DOT_CASES[case](rng, x, w * k**-0.5, dy))


def attention_data(case, shape, kv_shape=None):
    """`q`, `k`, `v` and the output's gradient, in f32."""
    rng, kv_shape = _generator(case), kv_shape or shape
    arrays = map(rng.standard_normal, (shape, kv_shape, kv_shape, shape))
    return _in_f32(ATTENTION_CASES[case](rng, *arrays))


def _generator(case):
    return np.random.default_rng(zlib.crc32(case.encode()))


def _in_f32(arrays):
    return tuple(np.ascontiguousarray(x, np.float32) for x in arrays)
