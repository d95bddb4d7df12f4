"""Monte Carlo arithmetic: runs in float64 that show what errors a program's roundings cause."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.references import DOTS, Exact, in_float64, operand_bits

_F32 = jnp.finfo(np.float32)
_EXPONENT = np.uint64(0x7FF << 52)
_PRODUCTS = {"mul", "div"}
_MOVES = {
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "slice", "pad", "concatenate"),
    *("convert_element_type", "select_n", "neg"),
}
_ROUNDED = {
    *(*_PRODUCTS, "add", "add_any", "sub", "square", "integer_pow", "pow", "sqrt", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos"),
    *(*DOTS, "reduce_sum", "convert_element_type"),
}


def noisy_runs(jaxpr):
    """A function of the arguments and a number, which gives other noise for each number."""
    flushes_parts = jax.default_backend() == "cpu"
    run = in_float64(lambda *xs: _Noisy(flushes_parts).evaluate(jaxpr, *xs))

    def nudged(x, number):
        """The noise is a hash of each value, so a few ulps of float64 draw all of it anew."""
        if not jnp.issubdtype(x.dtype, np.floating):
            return x
        return x.astype(np.float64) * (1 + (number + 1) * 2.0**-50)

    return lambda arguments, number: run([nudged(np.asarray(x), number) for x in arguments])


class _Noisy(Exact):
    """Each rounding that XLA does on a GPU becomes an error of up to half an ulp.

    Equal values get equal errors, so those of a constant row add up as real ones do. A sum is also
    off by an f32 rounding of its terms, and a dot may lose products that underflow.

    A kernel may swap a sum with the dot that gives its terms, as `rowsum(dO * O)` does for
    `rowsum(dP * P)`. So a sum draws that dot's errors anew. Otherwise they would cancel in
    `dP - rowsum(dP * P)`, and a one-hot row would have to be exactly zero.

    On a CPU, XLA flushes subnormal numbers, in the simulator's callback too. An operand in f32 then
    loses any part that is subnormal, which a GPU keeps.
    """

    def __init__(self, flushes_parts):
        super().__init__()
        self._flushes_parts = flushes_parts
        self._random = random.Random(0)
        self._spreads = {}
        """For a dot's result and its multiples, the width of the range of their errors."""

    def _apply(self, eqn, args):
        name = eqn.primitive.name
        if name not in _ROUNDED | _MOVES or not _is_float(eqn.outvars[0]):
            return super()._apply(eqn, args)
        if eqn.outvars[0].aval.dtype.itemsize == 1:  # The exact run rounds to fp8 too.
            return super()._apply(eqn, args)
        if name in DOTS:
            result, spread = self._dot(eqn, args)
        elif name == "reduce_sum":
            result, spread = self._sum(eqn, *args), None
        else:
            result, spread = self._exactly(eqn, *args), self._inherited_spread(eqn, args)
        if name in _ROUNDED and not _widens(eqn):
            result = self._stored(result, jnp.finfo(eqn.outvars[0].aval.dtype))
        if spread is not None:
            self._spreads[id(result)] = result, spread
        return [result]

    def _exactly(self, eqn, *args):
        return super()._apply(eqn, list(args))[0]

    def _dot(self, eqn, args):
        bits, operands = operand_bits(eqn), list(args)
        factors, sizes = args[:2], args[2:]
        total = self._exactly(eqn, *map(abs, factors), *sizes)
        underflow = jnp.minimum(total, math.sqrt(_terms(eqn)) * float(_F32.tiny))
        spread = total * float(_F32.eps) + underflow
        summing_error = self._within(spread)
        terms = jnp.sqrt(self._exactly(eqn, *map(jnp.square, factors), *sizes))
        for i, atom in enumerate(eqn.invars):
            if _is_float(atom) and jnp.finfo(atom.aval.dtype).nmant > bits:
                operands[i] += self._error(args[i], bits)
                spread = jnp.hypot(spread, terms * 2.0**-bits)
            if atom.aval.dtype == np.float32 and self._flushes_parts:
                operands[i] = jnp.trunc(operands[i] / float(_F32.tiny)) * float(_F32.tiny)
        return self._exactly(eqn, *operands) + summing_error, spread

    def _sum(self, eqn, x):
        if id(x) in self._spreads:
            x += self._within(self._spreads[id(x)][1])
        return self._exactly(eqn, x) + self._error(self._exactly(eqn, abs(x)), _F32.nmant)

    def _inherited_spread(self, eqn, args):
        name = eqn.primitive.name
        if name not in _PRODUCTS | _MOVES:
            return None
        for i, x in enumerate(args[:1] if name == "div" else args):
            if id(x) in self._spreads:
                others = list(args)
                if name in _MOVES:
                    first = int(name == "select_n")
                    others[first:] = map(jnp.zeros_like, args[first:])
                others[i] = self._spreads[id(x)][1]
                return abs(self._exactly(eqn, *others))
        return None

    def _within(self, spread):
        return jnp.where(jnp.isfinite(spread), self._uniform(spread) * spread, 0)

    def _stored(self, x, info):
        """f16 has subnormals. The wider types may flush theirs to zero."""
        is_subnormal = abs(x) < float(info.tiny)
        rounded = x + self._error(x, info.nmant)
        if info.dtype != np.float16:
            return jnp.where(is_subnormal, 0, rounded)
        error = self._uniform(x) * float(info.smallest_subnormal)
        return jnp.where(is_subnormal & (x != 0), x + error, rounded)

    def _error(self, x, bits):
        """It is zero for a value that has no more bits, such as a `tanh` that has reached one."""
        binade = lax.bitcast_convert_type(_bits_of(x) & _EXPONENT, np.float64)
        is_inexact = jnp.isfinite(x) & (lax.reduce_precision(x, 11, bits) != x)
        return jnp.where(is_inexact, self._uniform(x) * binade * 2.0**-bits, 0)

    def _uniform(self, x):
        """Between -0.5 and 0.5, by a multiplicative hash that differs for each operation."""
        hashed = _bits_of(x) * np.uint64(self._random.getrandbits(64) | 1)
        return hashed.astype(np.float64) * 2.0**-64 - 0.5


def _bits_of(x):
    return lax.bitcast_convert_type(jnp.asarray(x, np.float64), np.uint64)


def _is_float(atom):
    return jnp.issubdtype(atom.aval.dtype, np.floating)


def _widens(eqn):
    if eqn.primitive.name != "convert_element_type":
        return False
    source, target = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    return source == target or (_is_float(eqn.invars[0]) and source.itemsize < target.itemsize)


def _terms(dot):
    """The products in one of its sums."""
    lhs, rhs = (x.aval for x in dot.invars[:2])
    if dot.primitive.name == "conv_general_dilated":
        return math.prod(rhs.shape[d] for d in dot.params["dimension_numbers"].rhs_spec[1:])
    ragged = dot.params.get("ragged_dot_dimension_numbers")
    (contracted, _), _ = ragged.dot_dimension_numbers if ragged else dot.params["dimension_numbers"]
    return math.prod(lhs.shape[d] for d in contracted)
