"""Gives fusion a special function as one operation, where JAX has written out how to compute it.

Since 0.12, JAX expands `erfc` into a polynomial and `logistic` into two branches, for accuracy in
the last bit. A kernel has quicker ways, and the analyses would see rounding-sensitive comparisons.
What to look for is learned by lowering each function with the installed JAX. Whatever no kernel
takes is expanded again, so XLA gets what JAX wrote.

    e = exp(-abs(x));  where(x < 0, e, 1) / (1 + e)    <->    logistic(x)
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.scipy.special import ndtr

from xla_ws import dtypes, jax_internals, options
from xla_ws.hlo import walk
from xla_ws.hlo.canonicalize import normalize, patterns
from xla_ws.hlo.canonicalize.patterns import ARGUMENT, Pattern, constant

_MARK = "xla_ws.expansion"
"""Marks the last operation of a short form with the number of its rule."""


def _op(name: str, element: str, *operands: Pattern) -> Pattern:
    return Pattern(name if "." in name else f"stablehlo.{name}", element, operands)


def _for_each_float(name: str) -> tuple[Pattern, ...]:
    return tuple(_op(name, element, ARGUMENT) for element in ("f32", "bf16", "f16"))


def _times(factor: float, x: Pattern) -> Pattern:
    return _op("multiply", "f32", constant(factor, "f32"), x)


def _normal_distribution(x: Pattern) -> Pattern:
    return _times(0.5, _op("chlo.erfc", "f32", _times(-math.sqrt(0.5), x)))


def _erf_slope(x: Pattern) -> Pattern:
    return _op("exponential", "f32", _op("negate", "f32", _op("chlo.square", "f32", x)))


def _normal_density(x: Pattern) -> Pattern:
    bell = _op("exponential", "f32", _times(-0.5, _op("chlo.square", "f32", x)))
    return _times(1 / math.sqrt(math.tau), bell)


def _residual(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """The one array that the gradient of `function` keeps."""

    def residual(x: jax.Array) -> jax.Array:
        _, pullback = jax.vjp(function, x)
        return next((y for y in jax.tree.leaves(pullback) if y.shape == x.shape), x)

    return residual


@dataclass(frozen=True)
class _Function:
    written: Callable[[jax.Array], jax.Array]
    short: tuple[Pattern, ...]
    """The short form for each element type."""
    telltale: str
    """An operation of the expansion. Nothing is lowered for a module that has none."""
    formula: Callable[[np.ndarray], np.ndarray] | None = None
    """What `short` computes, if JAX does not promise that `written` computes the same."""


_FMA = "stablehlo.fma"
_FUNCTIONS = (
    # One whose expansion holds another comes before that other.
    _Function(ndtr, (_normal_distribution(ARGUMENT),), _FMA),
    _Function(lax.erfc, _for_each_float("chlo.erfc"), _FMA),
    _Function(lax.erf_inv, _for_each_float("chlo.erf_inv"), _FMA),
    _Function(lax.logistic, _for_each_float("logistic"), "stablehlo.abs"),
    _Function(_residual(lax.erf), (_erf_slope(ARGUMENT),), _FMA, lambda x: np.exp(-x * x)),
    _Function(
        _residual(ndtr),
        (_normal_density(ARGUMENT),),
        _FMA,
        lambda x: np.exp(-x * x / 2) / math.sqrt(math.tau),
    ),
)


@dataclass(frozen=True)
class Rule:
    expansion: Pattern
    short: Pattern


def contract(module: ir.Module) -> list[Rule]:
    """Puts the short forms in. Returns the rules that `expand` needs to take them out again."""
    used: list[Rule] = []
    for function in _FUNCTIONS:
        if jax_internals.operations_named(module, function.telltale):
            for rule in _rules(function):
                _apply(rule, module, ir.IntegerAttr.get(ir.IndexType.get(), len(used)))
                used.append(rule)
    return used


def expand(module: ir.Module, rules: list[Rule]) -> None:
    """Undoes `contract`, except where a kernel has taken a part of a short form."""
    names = dict.fromkeys(rule.short.name for rule in rules)
    for op in jax_internals.operations_named(module, *names):
        if _MARK in op.attributes:
            rule = rules[op.attributes[_MARK].value]
            del op.attributes[_MARK]
            if found := patterns.match(rule.short, op.result):
                patterns.replace(found, op, rule.expansion)


def _apply(rule: Rule, module: ir.Module, mark: ir.Attribute) -> None:
    for op in jax_internals.operations_named(module, rule.expansion.name):
        if op.result.type.has_static_shape and (found := patterns.match(rule.expansion, op.result)):
            patterns.replace(found, op, rule.short).attributes[_MARK] = mark


@functools.cache
def _rules(function: _Function) -> list[Rule]:
    """They are lowered in a new thread, which has neither the user's mesh nor XLA metadata."""
    with ThreadPoolExecutor(1, "xla_ws") as pool:
        return pool.submit(_lowered_rules, function).result()


def _agree(written: Callable[..., jax.Array], formula: Callable[..., np.ndarray]) -> bool:
    samples = np.linspace(-3, 3, 13, dtype=np.float32)
    with options.own_settings():
        return np.allclose(jax.jit(written)(samples), formula(samples), rtol=1e-5, atol=0)


def _lowered_rules(function: _Function) -> list[Rule]:
    """Learns the expansions for a GPU, and for the CPU, on which the simulator runs."""
    rules: list[Rule] = []
    if function.formula and not _agree(function.written, function.formula):
        return rules
    for short in function.short:
        with options.own_settings():
            argument = jax.ShapeDtypeStruct((2,), dtypes.FROM_MLIR[short.element])
            traced = jax.jit(function.written).trace(argument)
            modules = [traced.lower(lowering_platforms=(x,)).compiler_ir() for x in ("cuda", "cpu")]
        for module in {str(x): x for x in modules}.values():
            if jax_internals.operations_named(module, function.telltale):
                with module.context, ir.Location.unknown():
                    inlined = normalize.normalized_copy(module)
                    expansion = patterns.of(walk.functions(inlined)[0])
                rules.append(Rule(expansion, short))
    return rules
