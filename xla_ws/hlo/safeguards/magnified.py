"""Finds the dots of whose results the program shows all the digits, even in a tiny element.

Scaled f16 gets each row and column right, but an element far below its neighbours may lose digits
that TF32 keeps. A logarithm or a divisor would make that a large error.
"""

import functools
import sys
from collections.abc import Container, Iterable, Iterator, Sequence

from jax.extend.mlir import ir

from xla_ws import jax_internals
from xla_ws.hlo import decode, flow, walk
from xla_ws.hlo.boundaries import Boundaries, is_boundary
from xla_ws.hlo.regions.pairs import Pair
from xla_ws.pointwise import EXPONENTIALS
from xla_ws.utils.closure import closure

_LOGARITHMS = "stablehlo.log", "chlo.lgamma", "chlo.digamma"
"""The last two have a pole at zero too."""
_AWAY_FROM_ZERO = *EXPONENTIALS, "add", "subtract", "logistic", "cosine", "cosh", "erfc"
"""The operations whose result is not small just because an operand is.

So a divisor such as `sqrt(v) + eps` or `1 + abs(y)` magnifies nothing.
"""
_MIXING = *walk.ALL_DOTS, "stablehlo.custom_call"


class MagnifiedDots:
    def __init__(self, module: ir.Module, joined: Sequence[Pair]) -> None:
        self._module, self._joined = module, joined

    def use_of(self, dot: ir.Operation) -> str | None:
        """What the program does to the dot's result, if it magnifies it."""
        return next((use for use, values in self._by_use.items() if dot.result in values), None)

    @functools.cached_property
    def _by_use(self) -> dict[str, Container[ir.Value]]:
        logarithms = (op.operands[0] for op in self._named(*_LOGARITHMS))
        divisors = (op.operands[1] for op in self._named("stablehlo.divide"))
        powers = filter(_is_steep, self._named("stablehlo.power"))
        bases = (op.operands[0] for op in (*powers, *self._named("stablehlo.rsqrt")))
        return {
            "takes the logarithm of": self._before(logarithms, stop=EXPONENTIALS),
            "divides by": self._before(divisors, stop=_AWAY_FROM_ZERO),
            "takes a negative or fractional power of": self._before(bases, stop=_AWAY_FROM_ZERO),
        }

    def _named(self, *names: str) -> list[ir.Operation]:
        return jax_internals.operations_named(self._module, *names)

    def _before(self, values: Iterable[ir.Value], stop: Container[str]) -> Container[ir.Value]:
        """The floats from whose single elements `values` follow, by no operation in `stop`."""

        def sources(value: ir.Value) -> Iterator[ir.Value]:
            yield from self._boundaries.sources(value)
            op = walk.owner(value)
            if op and _keeps_elements_apart(op) and decode.name_of(op) not in stop:
                yield from (x for x in op.operands if decode.array_type(x)[1].kind not in "biu")

        return closure(values, sources, limit=sys.maxsize // 2)

    @functools.cached_property
    def _boundaries(self) -> Boundaries:
        boundaries = Boundaries(self._module)
        for pair in self._joined:
            for sources, targets in pair.seams:
                boundaries.link(sources, targets)
        return boundaries


def _keeps_elements_apart(op: ir.Operation) -> bool:
    """A sum or a maximum is as large as its row. A minimum or a product is not."""
    if op.name == "stablehlo.reduce":
        reduces_nothing = decode.size(op.results[0]) == decode.size(op.operands[0])
        return reduces_nothing or decode.reducer_of(op) not in ("add", "maximum")
    if op.name == "stablehlo.optimization_barrier":
        return len(op.results) == 1
    return op.name not in _MIXING and not is_boundary(op)


def _is_steep(power: ir.Operation) -> bool:
    """Whether its exponent may be under one, which makes it steep at zero."""
    exponent = _constant(power.operands[1])
    return exponent is None or exponent < 1


def _constant(value: ir.Value) -> float | None:
    """The value of all its elements, if that is known. A power's gradient subtracts one from it."""
    name = decode.made_by(value)
    if name in ("broadcast", "reshape", "convert"):
        return _constant(value.owner.operands[0])
    if name == "subtract":
        x, y = map(_constant, value.owner.operands)
        return None if x is None or y is None else x - y
    return flow.number(value)
