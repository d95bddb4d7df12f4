"""Arithmetic on tiles that keeps their row factors apart, so that those can cancel or combine.

A multiplication of a tile costs an instruction for each element, and one of row values costs next
to nothing. So a value is carried as a tile times a monomial in row values, and multiplied out only
where it must be. With the row values l and t, and with `P = E * l`:

    value                       tile                    monomial
    dP / l                      dP                      1 / l
    dP / l - t                  dP - t * l              1 / l
    (dP / l - t) * P            (dP - t * l) * E        1
    (dP / l - t) * P * 0.125    (dP - t * l) * E        0.125

The last is multiplied out as `(dP * 0.125 - t * l * 0.125) * E`, which is one FMA and one product.
"""

import collections
from dataclasses import dataclass

from xla_ws.fusion.ir.expression import Builder
from xla_ws.fusion.ir.instructions import Constant, Dot, Id, Pointwise


@dataclass(frozen=True)
class Monomial:
    """`constant`, times each row value in `powers` to its power."""

    constant: float = 1.0
    powers: tuple[tuple[Id, int], ...] = ()

    def __mul__(self, other: "Monomial") -> "Monomial":
        powers = collections.Counter(dict(self.powers))
        powers.update(dict(other.powers))
        remaining = sorted((row, power) for row, power in powers.items() if power != 0)
        return Monomial(self.constant * other.constant, tuple(remaining))

    def __truediv__(self, other: "Monomial") -> "Monomial":
        inverted = tuple((row, -power) for row, power in other.powers)
        return self * Monomial(other.constant**-1, inverted)

    @property
    def divisors(self) -> set[Id]:
        return {row for row, power in self.powers if power < 0}


ONE = Monomial()


@dataclass(frozen=True)
class Factored:
    """`tile * monomial`. A row value has no tile."""

    tile: Id | None
    monomial: Monomial = ONE

    @classmethod
    def row(cls, value: Id) -> "Factored":
        return cls(None, Monomial(powers=((value, 1),)))

    def __neg__(self) -> "Factored":
        return Factored(self.tile, self.monomial * Monomial(-1.0))


class Factoring:
    """Adds instructions to `builder`. A method gives None if it can keep no monomial apart."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._shifted_dots: set[Id] = set()
        """The tiles of the form `dot + row value`, which can take a factor as part of an FMA."""

    def multiply(self, a: Factored, b: Factored) -> Factored:
        if a.tile is None or b.tile is None:
            tile = b.tile if a.tile is None else a.tile
        else:
            tile = self._builder.apply("multiply", a.tile, b.tile)
        return Factored(tile, a.monomial * b.monomial)

    def divide(self, a: Factored, b: Factored) -> Factored | None:
        return Factored(a.tile, a.monomial / b.monomial) if b.tile is None else None

    def add(self, a: Factored, b: Factored) -> Factored | None:
        """`x * f + y * g` as `(x + y * g / f) * f`, if that divides by nothing that may be zero.

        It does not if the row values of f and g cancel, or if f only has divisors.
        """
        if a.tile is None:
            a, b = b, a
        if a.tile is None:
            return None
        if common := self._with_common_tile(a, b) or self._with_common_tile(b, a):
            return common
        rows_cancel = a.monomial.powers == b.monomial.powers
        only_has_divisors = all(power < 0 for _, power in a.monomial.powers)
        if rows_cancel or (b.tile is None and only_has_divisors):
            term = Factored(b.tile, b.monomial / a.monomial)
            return Factored(self._plus(a.tile, term), a.monomial)
        return None

    def clear(self, kept: Factored, condition: Id, keeps: bool, zero: Id) -> Factored | None:
        """`where(condition, x * 2, 0)` as `where(condition, x, 0) * 2`.

        Row values stay inside, since one may be infinite in a row that is cleared.
        """
        if kept.tile is None:
            return None
        inside = self.value(Factored(kept.tile, Monomial(powers=kept.monomial.powers)))
        tile = self._builder.masked(inside, condition, keeps, zero)
        return Factored(tile, Monomial(kept.monomial.constant))

    def value(self, x: Factored) -> Id:
        """Multiplies it out."""
        if x.tile is None:
            return self._row_value(x.monomial)
        if x.monomial == ONE:
            return x.tile
        factor = self._row_value(x.monomial)
        for_free = self._times_within_fma(x.tile, factor)
        return self._builder.apply("multiply", x.tile, factor) if for_free is None else for_free

    def _with_common_tile(self, a: Factored, b: Factored) -> Factored | None:
        """`P * dP + P * t` as `(dP + t) * P`. JAX 0.12 writes the former."""
        if a.tile is None or b.tile is None:
            return None
        product = self._builder[a.tile]
        if not isinstance(product, Pointwise) or product.op != "multiply":
            return None
        offset = b.monomial / a.monomial
        has_new_divisor = not offset.divisors <= b.monomial.divisors
        if b.tile not in product.args or has_new_divisor:
            return None
        left, right = product.args
        total = self._plus(right if left == b.tile else left, Factored(None, offset))
        return Factored(self._builder.apply("multiply", total, b.tile), a.monomial)

    def _plus(self, tile: Id, term: Factored) -> Id:
        total = self._builder.apply("add", tile, self.value(term))
        if term.tile is None and isinstance(self._builder[tile], Dot):
            self._shifted_dots.add(total)
        return total

    def _row_value(self, monomial: Monomial) -> Id:
        value = self._builder.constant(monomial.constant)
        for row, power in sorted(monomial.powers, key=lambda item: item[1], reverse=True):
            for _ in range(abs(power)):
                value = self._builder.apply("multiply" if power > 0 else "divide", value, row)
        return value

    def _times_within_fma(self, tile: Id, factor: Id) -> Id | None:
        """`tile * factor`, if an addition within the tile can take the factor and become an FMA."""
        apply, x = self._builder.apply, self._builder[tile]
        if not isinstance(x, Pointwise):
            return None
        if tile in self._shifted_dots:
            dot, shift = x.args
            return apply("add", apply("multiply", dot, factor), apply("multiply", shift, factor))
        for position in self._positions_that_take(x, factor):
            scaled = self._times_within_fma(x.args[position], factor)
            if scaled is not None:
                return apply(x.op, *x.args[:position], scaled, *x.args[position + 1 :])
        return None

    def _positions_that_take(self, x: Pointwise, factor: Id) -> tuple[int, ...]:
        """The arguments of `x` of which any one may be multiplied by `factor` in its place."""
        if x.op == "multiply":
            return 0, 1
        is_constant = isinstance(self._builder[factor], Constant)
        if x.op == "select" and is_constant and self._builder.constant(0) in x.args:
            return 1, 2
        return ()
