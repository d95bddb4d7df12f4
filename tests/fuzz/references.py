"""Ways to evaluate a jaxpr, each of which spells out one clause of `docs/numerics.md`."""

import contextlib
import functools
import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from xla_ws.bench.reference import Widening
from xla_ws.fusion.attention.masks import FAR
from xla_ws.options import Options

DOTS = "dot_general", "ragged_dot_general", "conv_general_dilated"
jit_as_written = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


def operand_bits(dot):
    """The bits of mantissa to which a GPU rounds the operands of a `dot_general`."""
    asked = str(dot.params["precision"])
    if "BF16_BF16" in asked:
        return 7
    return 23 if "HIGHEST" in asked or _skips_tensor_cores(dot) else 10


def has_a_dot_in_tf32(jaxpr):
    """A program in 16 bits may have one too, as where it does not cast its probabilities."""
    dots = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in DOTS)
    wide = (dot for dot in dots if any(x.aval.dtype == np.float32 for x in dot.invars))
    nested = (x for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    return any(operand_bits(dot) == 10 for dot in wide) or any(map(has_a_dot_in_tf32, nested))


def _skips_tensor_cores(dot):
    """XLA runs a dot with a vector, and one of tiny matrices, as products and sums."""
    if dot.primitive.name != "dot_general":
        return False
    (contracted, _), (batch, _) = dot.params["dimension_numbers"]
    lhs, rhs = (x.aval for x in dot.invars)
    matrices, k = (math.prod(lhs.shape[d] for d in ds) for ds in (batch, contracted))
    m, n = (x.size // max(matrices * k, 1) for x in (lhs, rhs))
    return min(m, n, k) == 1 or (m + n) * k < 100


def in_float64(function):
    """Jitted for the CPU. It takes a list of arrays, and gives a list of NumPy arrays."""
    jitted = jax.jit(function)

    def run(arguments):
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return wide(jitted(*arguments))

    return run


def wide(arrays):
    return [np.asarray(x).astype(np.float64) for x in arrays]


class _ComputedOnce(Widening):
    """Computed twice, with other FMAs, a value might not equal its own maximum."""

    def __init__(self, dtype):
        super().__init__(dtype)
        self._held = {}

    def _apply(self, eqn, args):
        if eqn.primitive.name in ("reduce_max", "reduce_min"):
            self._held[id(args[0])] = args[0], jax.lax.optimization_barrier(args[0])
        return super()._apply(eqn, [self._held.get(id(x), (x, x))[1] for x in args])


class Exact(_ComputedOnce):
    """In float64, except where rounding decides the meaning: a score is lost beside -1e9.

    A large positive sum is no mask. It may be a logsumexp, which must stay as exact as its scores.
    """

    def __init__(self):
        super().__init__(np.float64)

    def _apply(self, eqn, args):
        results = super()._apply(eqn, args)
        if eqn.primitive.name != "add" or results[0].dtype != np.float64:
            return results
        return [jnp.where(x < -FAR, x.astype(np.float32), x) for x in results]


class Spreading(Exact):
    """A select that clears a dot's result keeps its NaNs, as `rowsum(dO * O)` does.

    A convolution multiplies the zeros of its padding, where XLA on a CPU may skip them.
    """

    _LINEAR = ("convert_element_type", "transpose", "reshape", "mul", "div", "select_n")

    def __init__(self):
        super().__init__()
        self._products = {}

    def _apply(self, eqn, args):
        if eqn.primitive.name == "conv_general_dilated":
            eqn, args = _with_explicit_padding(eqn, *args)
        name, results = eqn.primitive.name, super()._apply(eqn, args)
        products = [x for x in args if id(x) in self._products]
        if name == "select_n" and products:
            results = [jnp.where(results[0] == 0, 0 * products[0], results[0])]
        if name == "dot_general" or (products and name in self._LINEAR):
            self._products[id(results[0])] = results[0]
        return results


def _with_explicit_padding(convolution, image, kernel):
    """An equal convolution and its operands, whose image holds the zeros of the padding."""
    params, widths = convolution.params, [(0, 0, 0)] * image.ndim
    spatial = params["dimension_numbers"].lhs_spec[2:]
    for d, ends, dilation in zip(spatial, params["padding"], params["lhs_dilation"], strict=True):
        widths[d] = (*ends, dilation - 1)
    unpadded = {"padding": ((0, 0),) * len(spatial), "lhs_dilation": (1,) * len(spatial)}
    padded = lax.optimization_barrier(lax.pad(image, np.zeros((), image.dtype), widths))
    return convolution.replace(params=params | unpadded), [padded, kernel]


class Jittering(Exact):
    """Each arithmetic result is off by about its own type's rounding, and no two alike.

    A sum is off by that share of its terms.
    """

    _ARITHMETIC = (*DOTS, "reduce_sum", "add", "sub", "mul", "div", "convert_element_type")

    def __init__(self, phase=0):
        super().__init__()
        self._phases = itertools.count(phase)

    def _apply(self, eqn, args):
        results = super()._apply(eqn, args)
        if eqn.primitive.name not in self._ARITHMETIC or results[0].dtype != np.float64:
            return results
        noise = jnp.nan_to_num(jnp.sin(1e6 * results[0] + next(self._phases)))
        terms = [abs(x) for x in args] if eqn.primitive.name == "reduce_sum" else args
        scale = jnp.nan_to_num(*super()._apply(eqn, terms), posinf=0, neginf=0)
        return [results[0] + scale * noise * float(jnp.finfo(eqn.outvars[0].aval.dtype).eps) / 2]


class Overflowing(Exact):
    """A value beyond its range is an infinity. A dot or a sum near that of f32 may be a NaN.

    A kernel normalizes last, so its sum can be as many times the program's as it has terms.
    """

    _LIMIT = 1e37

    def _apply(self, eqn, args):
        name, results = eqn.primitive.name, super()._apply(eqn, args)
        if len(results) != 1 or results[0].dtype != np.float64:
            return results
        (x,) = results
        if name not in (*DOTS, "reduce_sum"):
            return [jnp.where(jnp.isinf(x.astype(eqn.outvars[0].aval.dtype)), x * np.inf, x)]
        terms = np.size(args[0]) / max(x.size, 1) if name == "reduce_sum" else 1
        return [jnp.where(jnp.isfinite(x) & (abs(x) * terms > self._LIMIT), np.nan, x)]


class GpuDots(_ComputedOnce):
    """Widens nothing. A dot rounds f32 operands to TF32, sums in f32, and rounds its result."""

    def __init__(self):
        super().__init__(np.float16)

    def _dtype(self, dtype):
        return dtype

    def _value(self, x, declared):
        """Some of the CPU's fusions would drop a conversion, whatever the flags say."""
        x = super()._value(x, declared)
        if isinstance(x, jax.Array) and x.dtype == jnp.bfloat16:
            return lax.reduce_precision(x, 8, 7)
        return x

    def _apply(self, eqn, args):
        name, dtype = eqn.primitive.name, eqn.outvars and eqn.outvars[0].aval.dtype
        if name == "reduce_precision":
            return [lax.reduce_precision(*args, **eqn.params)]
        if name == "scaled_dot":
            return [eqn.primitive.bind(*args, **eqn.params)]
        if name == "tanh":  # XLA's is exactly 1 from here on a GPU, and only from 20 on a CPU.
            return [jnp.where(abs(args[0]) >= 8, jnp.sign(args[0]), jnp.tanh(args[0]))]
        if name not in DOTS or dtype not in (jnp.bfloat16, np.float16, np.float32):
            return super()._apply(eqn, args)
        bits = operand_bits(eqn)
        operands = [lax.reduce_precision(jnp.asarray(x, np.float32), 8, bits) for x in args[:2]]
        in_f32 = {"precision": None, "preferred_element_type": np.dtype(np.float32)}
        return [eqn.primitive.bind(*operands, *args[2:], **eqn.params | in_f32).astype(dtype)]


class Selecting:
    """For an interpreter: a product with an array of zeros and ones is a select.

    XLA makes it one only where it sees the booleans, which it may not across a loop's boundary.
    """

    def _apply(self, eqn, args):
        results = super()._apply(eqn, args)
        if eqn.primitive.name != "mul":
            return results
        for x in args:
            is_a_mask = jnp.all((x == 0) | (x == 1)) & jnp.any(x == 1)
            results = [jnp.where(is_a_mask & (x == 0), 0, y) for y in results]
        return results


class SelectingExact(Selecting, Exact):
    pass


class SelectingGpuDots(Selecting, GpuDots):
    pass


@contextlib.contextmanager
def jit_like_a_gpu():
    """A `jax.jit` for the backend, under which a dot that is left to XLA rounds its result.

    The CPU does that only with no excess precision at all, which the kernels are not told of.
    """
    if jax.default_backend() == "gpu":
        yield jax.jit
        return
    with mock.patch.object(Options, "allows_excess_precision", True):
        yield jit_as_written


def as_written(fn):
    """`fn`, jitted to give what XLA gives on a GPU with every rounding that the program writes.

    A convolution's operands are rounded to TF32 there too. cuDNN may do that, and does so
    whenever it is faster.
    """

    def with_gpu_dots(*args):
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        if jax.default_backend() == "gpu" and "conv_general_dilated" not in str(program):
            return fn(*args)
        results = GpuDots().evaluate(program, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return jit_as_written(with_gpu_dots)
