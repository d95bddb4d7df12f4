"""Judges a program's results by the numerics contract."""

import dataclasses
import enum
import functools
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

import xla_ws
from tests.support import lines
from tests.support.noise import noisy_runs
from xla_ws import backend
from xla_ws.targets import cards
from xla_ws.targets.cards import targeted

from .references import (
    Exact,
    Jittering,
    Overflowing,
    SelectingExact,
    SelectingGpuDots,
    Spreading,
    as_written,
    has_a_dot_in_tf32,
    in_float64,
    jit_as_written,
    jit_like_a_gpu,
    wide,
)

ON_GPU = backend.card_of(jax.local_devices()[0]) is not None

DRAWS = 256
"""An error that is one number, or a few, is small by luck for XLA as often as for us. So an output
that misses the bound is judged together with those of further inputs, as if they were a batch."""
HOPELESS = 30
"""No luck explains an error of this many times the bound, in each of several draws."""
NEAR_ZERO = 0.01
"""The share of values whose sign, and so their product with an infinity, rounding may decide."""
JITTERS = 8
"""Each finds a sign that rounding decides about half of the time."""
LINE_DRAWS = 5
"""A rounding can tip a comparison too seldom for the noisy runs to show it. So a line that misses
its bound is a fault if the same output has one in most of this many draws."""
ANTIDOTES = (0.5, -3.0, 7.0)


class Allowance(enum.StrEnum):
    """What a program needed, beyond the plain bound."""

    DRAWS = "met the bound only together with further draws"
    LINE = "missed the bound of a line in one draw, and met it in most"
    OVERFLOW = "differed where an intermediate of XLA's overflowed"
    RANGE = "overflowed where a value is near the end of its type's range"
    SIGN = "gave a few infinities another sign"
    RESIDUE = "left a rounding error where terms cancel to zero"
    VANISHED = "lost a NaN or an infinity at a masked position"
    SPREAD = "gave no number where XLA has one that depends on a NaN or an infinity"
    SWAPPED = "gave a NaN for an infinity, or the reverse"


class Violation(AssertionError):
    pass


class NoYardstick(Exception):
    """XLA alone cannot run the program."""


@dataclass(frozen=True)
class Errors:
    """Squares of L2 norms, for one output."""

    ours: float = 0.0
    xla: float = 0.0
    size: float = 0.0

    def __add__(self, other):
        return Errors(self.ours + other.ours, self.xla + other.xla, self.size + other.size)

    @property
    def bound(self):
        return 2 * self.xla**0.5 + 1e-4 * self.size**0.5

    def exceed(self, factor=1):
        return self.ours**0.5 > factor * self.bound

    def __str__(self):
        ours, xla, size = np.sqrt(dataclasses.astuple(self))
        return f"our error is {ours:.3g} and XLA's {xla:.3g}, in a norm of {size:.3g}"


@dataclass
class Output:
    """In float64. An allowance moves the two references, element by element."""

    ours: np.ndarray
    xla: np.ndarray
    exact: np.ndarray

    def expect(self, where, xla, exact):
        self.xla, self.exact = np.where(where, xla, self.xla), np.where(where, exact, self.exact)
        return where.any()

    def excuse(self, where):
        return self.expect(where & self.misplaced, self.ours, self.ours)

    @property
    def is_a_residue(self):
        """Whether it should be nearly zero, and XLA came much nearer."""
        arrays = self.ours, self.xla, self.exact, self.xla - self.exact
        finite = np.isfinite(arrays).all(0)
        ours, xla, exact, xla_error = (np.linalg.norm(x[finite]) for x in arrays)
        return ours > 2 * xla and (ours > 1e3 * exact or xla_error > exact / 2)

    @property
    def spoiled(self):
        return ~np.isfinite(self.ours) & ~np.isfinite(self.xla)

    @property
    def misplaced(self):
        """Where a NaN or an infinity is only ours, or only XLA's."""
        same = (self.ours == self.xla) | (np.isnan(self.ours) & np.isnan(self.xla))
        return ~same & ~(np.isfinite(self.ours) & np.isfinite(self.xla))

    def errors(self, name):
        if (wrong := self.misplaced).any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            raise Violation(
                f"{name} has {self.ours[at]} at {at}, where XLA has {self.xla[at]} and float64 "
                f"{self.exact[at]} ({wrong.sum()} of {wrong.size} elements)"
            )
        finite, exact = (
            np.isfinite(self.xla),
            np.where(np.isfinite(self.exact), self.exact, self.xla),
        )
        return Errors(
            *(np.sum(x[finite] ** 2) for x in (self.ours - exact, self.xla - exact, exact))
        )


class Trial:
    """One program, compiled by the backend, by XLA alone, and in float64."""

    def __init__(self, program, target="h100"):
        self._program = program
        self._jaxpr = jax.jit(program.function()).trace(*(x.spec for x in program.inputs)).jaxpr
        platform = "cuda" if ON_GPU else "cpu"
        ours, self.kinds = lowered(program, jaxpr_as_fun(self._jaxpr), platform, target)
        self._ours = ours.compile()
        self._yardstick = as_written(jaxpr_as_fun(self._jaxpr))
        interpreters = Exact(), Spreading(), Jittering(), Overflowing()
        self._exact, self._spread, self._jittered, self._overflowing = (
            in_float64(self._evaluator(x)) for x in interpreters
        )
        self._selecting = (
            jit_as_written(self._evaluator(SelectingGpuDots())),
            in_float64(self._evaluator(SelectingExact())),
        )
        self._noisy = noisy_runs(self._jaxpr)
        self.allowances = set()

    @np.errstate(all="ignore")
    def judge(self):
        """The errors of each output. Raises `Violation`."""
        first = self._with_allowances(0)
        totals, draws = _errors(first, 0), 1
        missed = [i for i, total in enumerate(totals) if total.exceed()]
        hopeless = {i for i in missed if totals[i].exceed(HOPELESS)}
        while missed:
            if draws == DRAWS or (draws > 3 and hopeless):
                i = min(hopeless or missed)
                raise Violation(f"output {i} misses the bound over {draws} draws: {totals[i]}")
            errors = _errors(self._with_allowances(draws), draws)
            hopeless = {i for i in hopeless if errors[i].exceed(HOPELESS)}
            totals = [a + b for a, b in zip(totals, errors, strict=True)]
            missed, draws = [i for i in missed if totals[i].exceed()], draws + 1
            self.allowances.add(Allowance.DRAWS)
        if self._program.is_f32:
            self._judge_lines(first)
        return totals

    def outputs(self, draw):
        arguments = self._program.arguments(draw)
        xla, ours = self._xla(arguments), self._ours(*arguments)
        mine, theirs = list(map(jax.typeof, ours)), list(map(jax.typeof, xla))
        if mine != theirs:
            raise Violation(f"the results are {mine}, and XLA's are {theirs}")
        return list(map(Output, wide(ours), wide(xla), self._exact(arguments)))

    def _judge_lines(self, first):
        suspects = self._missed_lines(first, 0)
        if not suspects:
            return
        others = [self._missed_lines(self._with_allowances(x), x) for x in range(1, LINE_DRAWS)]
        for i, miss in suspects.items():
            if 1 + sum(i in missed for missed in others) > LINE_DRAWS / 2:
                raise Violation(f"a line misses the bound in most draws: {miss}")
        self.allowances.add(Allowance.LINE)

    def _missed_lines(self, outputs, draw):
        """One miss for each output that has any."""
        poisoned, cured = (self._program.arguments(draw, x) for x in (None, ANTIDOTES[0]))

        def noisy(number):
            run = self._noisy(poisoned, number)
            if not self._program.poison:
                return run
            pairs = zip(run, self._noisy(cured, number), strict=True)
            return [np.where(np.isfinite(x), x, without) for x, without in pairs]

        ours, xla, exact = zip(*((y.ours, y.xla, y.exact) for y in outputs), strict=True)
        return {miss.output: miss for miss in lines.misses(ours, xla, exact, noisy)}

    def _with_allowances(self, draw):
        outputs = self.outputs(draw)
        for i, y in enumerate(outputs):
            self._note(Allowance.OVERFLOW, y.excuse(~np.isfinite(y.xla) & np.isfinite(y.exact)))
            if np.sum(y.spoiled & y.misplaced) <= NEAR_ZERO * np.sum(y.spoiled):
                self._note(Allowance.SIGN, y.excuse(y.spoiled))
            # XLA itself gives either, as it makes a product with a one-hot a select or does not.
            self._note(Allowance.SWAPPED, y.excuse(y.spoiled & (y.ours == y.exact)))
            if y.is_a_residue:
                jittered = self._with_noise(self._program.arguments(draw))[i]
                y.xla = np.where(np.isfinite(y.xla), jittered, y.xla)
                self.allowances.add(Allowance.RESIDUE)
        if self._program.poison:
            self._allow_for_poison(outputs, draw)
        if self.kinds & {"attention", "cross_entropy"}:
            for y in outputs:  # A program can make its own infinities, by dividing by zero.
                self._note(Allowance.SWAPPED, y.excuse(y.spoiled))
        if any((y.misplaced & np.isfinite(y.xla)).any() for y in outputs):
            self._allow_for_overflow(outputs, draw)
        if any((y.misplaced & np.isfinite(y.ours)).any() for y in outputs):
            self._allow_for_selects(outputs, draw)
        has_an_infinity = np.isinf(list(self._program.poison.values())).any()
        if has_an_infinity and any(y.misplaced.any() for y in outputs):
            self._allow_for_nans(outputs, draw)
            self._allow_for_signs(outputs, draw)
        return outputs

    def _with_noise(self, arguments):
        """Only the noisy runs know that a dot rounds its f32 operands."""
        if self._program.is_f32 or has_a_dot_in_tf32(self._jaxpr):
            return self._noisy(arguments, 0)
        return self._jittered(arguments)

    def _allow_for_poison(self, outputs, draw):
        """Poison is masked from an element if no finite number in its place changes that."""
        cured = [self._program.arguments(draw, antidote) for antidote in ANTIDOTES]
        references = wide(self._xla(cured[0])), *map(self._exact, cured)
        for y, xla, exact, *others in zip(outputs, *references, strict=True):
            is_masked = np.all([np.isclose(x, exact, 1e-12, 0) for x in others], axis=0)
            stayed = abs(y.ours - y.exact) <= abs(y.ours - exact)
            vanished = is_masked & np.isfinite(y.ours) & ~stayed & ~np.isclose(y.exact, exact)
            self._note(Allowance.VANISHED, y.expect(vanished, xla, exact))
            self._note(Allowance.SWAPPED, y.excuse(y.spoiled))
        if any(y.misplaced.any() for y in outputs):
            dependent = self._spread(self._program.arguments(draw, np.nan))
            for y, spread in zip(outputs, dependent, strict=True):
                self._note(Allowance.SPREAD, y.excuse(~np.isfinite(y.ours) & np.isnan(spread)))

    def _allow_for_overflow(self, outputs, draw):
        """XLA may avoid one by luck, as where it multiplies two constant factors first."""
        runs = self._overflowing(self._program.arguments(draw))
        for y, run in zip(outputs, runs, strict=True):
            overflows = ~np.isfinite(y.ours) & ~np.isfinite(run) & np.isfinite(y.exact)
            self._note(Allowance.RANGE, y.excuse(overflows))

    def _allow_for_selects(self, outputs, draw):
        """A one-hot label may ignore the logits of -inf that the program itself has written."""
        arguments, (as_xla, exactly) = self._program.arguments(draw), self._selecting
        references = wide(as_xla(*arguments)), exactly(arguments)
        for y, xla, exact in zip(outputs, *references, strict=True):
            vanished = y.misplaced & np.isnan(y.exact) & np.isfinite([y.ours, xla, exact]).all(0)
            self._note(Allowance.VANISHED, y.expect(vanished, xla, exact))

    def _allow_for_nans(self, outputs, draw):
        """An infinity that is split into parts is a NaN, which a ReLU's gradient makes zero."""
        arguments = self._program.arguments(draw, np.nan)
        references = wide(self._xla(arguments)), self._exact(arguments)
        for y, xla, exact in zip(outputs, *references, strict=True):
            is_lost = y.misplaced & np.isfinite([y.ours, xla, exact]).all(0)
            self._note(Allowance.SWAPPED, y.expect(is_lost, xla, exact))

    def _allow_for_signs(self, outputs, draw):
        """A score of infinity makes its row NaN. One of minus infinity leaves it finite."""
        poisoned, cured = (self._program.arguments(draw, x) for x in (None, ANTIDOTES[0]))
        exact = self._exact(poisoned)
        for phase in range(JITTERS):
            jittered = in_float64(self._evaluator(Jittering(phase)))
            for y, *runs in zip(outputs, exact, jittered(poisoned), jittered(cured), strict=True):
                before, after, without = map(np.isfinite, runs)
                self._note(Allowance.SIGN, y.excuse((before != after) & without))

    def _note(self, allowance, was_needed):
        if was_needed:
            self.allowances.add(allowance)

    def _evaluator(self, interpreter):
        return functools.partial(interpreter.evaluate, self._jaxpr)

    def _xla(self, arguments):
        try:
            return jax.block_until_ready(self._yardstick(*arguments))
        except jax.errors.JaxRuntimeError as error:
            if "UNIMPLEMENTED" in str(error) or "cublasLtMatmulAlgoGetHeuristic" in str(error):
                raise NoYardstick from error
            raise


def _errors(outputs, draw):
    return [y.errors(f"output {i} of draw {draw}") for i, y in enumerate(outputs)]


def lowered(program, function, platform, target):
    """With the backend forced on, and the kinds of kernel that it has."""
    options = {"target": target, "simulate": platform == "cpu", "force": True, "strict": True}

    def with_few_sms(target, present):
        return dataclasses.replace(targeted(target, present), sms=program.sms)

    with (
        mock.patch.object(cards, "targeted", with_few_sms),
        xla_ws.enabled(**options, **program.options),
        backend.recording() as reports,
        jit_like_a_gpu() as jit,
    ):
        traced = jit(function).trace(*(x.spec for x in program.inputs))
        result = traced.lower(lowering_platforms=(platform,))
    return result, {fused.bound.spec.kind for report in reports for fused in report.fusions}
