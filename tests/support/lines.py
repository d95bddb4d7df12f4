"""Judges each line of a result, which is a row or a column, by the numerics contract.

    |ours - exact| <= 2 |xla - exact| + 1e-4 |exact|

XLA's error in one line can be small by luck, and is zero where its terms happen to cancel. So a
line that misses the bound is held to the error that XLA could as well have had, which comes from
runs with noise for each rounding. All norms are in float64, which holds the square of any f32.
"""

import functools
from dataclasses import dataclass

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from tests.fuzz.references import Exact, as_written, in_float64, wide
from tests.support.noise import noisy_runs

SLACK = 1e-4
RUNS = 32
DEVIATIONS = 4
"""The yardstick is this far above the runs' mean error. That is a third more in a line of 64
independent errors, and three times their standard deviation in a line that has only one."""
SHORTEST = 8
"""An axis that is shorter counts examples or heads, and has no lines along it."""


@dataclass(frozen=True)
class Miss:
    """The worst of the lines along one axis that miss their bound."""

    output: int
    index: str
    count: int
    error: float
    bound: float
    norm: float

    def __str__(self):
        return (
            f"output {self.output}[{self.index}] is off by {self.error:.3g} in a norm of "
            f"{self.norm:.3g}, and its bound is {self.bound:.3g} ({self.count} such lines miss)"
        )


class LineJudge:
    """The references of one function, compiled once for all arguments of these types."""

    def __init__(self, fn, *args):
        jaxpr = jax.make_jaxpr(fn)(*args)
        self._xla = as_written(jaxpr_as_fun(jaxpr))
        self._exact = in_float64(functools.partial(Exact().evaluate, jaxpr))
        self._noisy = noisy_runs(jaxpr)

    def check(self, result, args, slack=SLACK, may_vanish=False):
        """Asserts that `result` is finite where XLA's is, and that every line meets its bound."""
        args = jax.device_get(jax.tree.leaves(args))
        ours, xla, exact = wide(jax.tree.leaves(result)), wide(self._xla(*args)), self._exact(args)
        for i, arrays in enumerate(zip(ours, xla, exact, strict=True)):
            _check_finiteness(f"output {i}", *arrays, may_vanish)
        found = misses(ours, xla, exact, functools.partial(self._noisy, args), slack)
        assert not found, "\n".join(map(str, found))


@np.errstate(all="ignore")
def misses(ours, xla, exact, noisy, slack=SLACK):
    """Takes lists of float64 arrays, and `noisy(number)`, which gives another such list.

    Only the elements that are finite in all three lists count.
    """
    noisy, found = functools.cache(noisy), []
    for i, (mine, theirs, true) in enumerate(zip(ours, xla, exact, strict=True)):
        counts = np.isfinite(mine) & np.isfinite(theirs) & np.isfinite(true)
        for axis in _directions(true.shape):
            norms = functools.partial(_norms, axis=axis, counts=counts)
            error, norm = norms(mine - true), norms(true)
            noisy_errors = (norms(noisy(number)[i] - true) for number in range(RUNS))
            for yardstick in _yardsticks(norms(theirs - true), noisy_errors):
                bound = 2 * yardstick + slack * norm
                if not (error > bound).any():
                    break
            else:
                found.append(_worst(i, axis, error, bound, norm))
    return found


def _yardsticks(xla_error, noisy_errors):
    """They only grow, so the first that is met spares the other runs."""
    yield xla_error
    greatest, errors = xla_error, []
    for error in noisy_errors:
        errors.append(error)
        greatest = np.maximum(greatest, error)
        yield greatest
    yield np.maximum(greatest, np.mean(errors, 0) + DEVIATIONS * np.std(errors, 0))


def _directions(shape):
    """The axes along which lines run. In a vector each element is a line, along no axis."""
    long = [(axis,) for axis, size in enumerate(shape) if size >= SHORTEST]
    return long if len(long) > 1 else [*long, ()]


def _norms(x, axis, counts):
    return np.sqrt(np.sum(np.where(counts & np.isfinite(x), x, 0) ** 2, axis, keepdims=True))


def _worst(output, axis, error, bound, norm):
    is_missed = error > bound
    at = np.unravel_index(np.argmax(np.where(is_missed, error / bound, 0)), error.shape)
    index = ", ".join(":" if d in axis else str(i) for d, i in enumerate(at))
    return Miss(output, index, int(is_missed.sum()), error[at], bound[at], norm[at])


def _check_finiteness(name, ours, xla, exact, may_vanish):
    """Where only one of the two references overflows, either is right."""
    assert ours.shape == xla.shape, f"{name} has the shape {ours.shape}, and XLA's {xla.shape}"
    wrong = ~np.isfinite(ours) & np.isfinite(xla) & np.isfinite(exact)
    if not may_vanish:
        wrong |= np.isfinite(ours) & ~np.isfinite(xla) & ~np.isfinite(exact)
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{name} has {ours[at]} at {at}, where XLA has {xla[at]} ({wrong.sum()} such elements)"
        )
