"""What attention's kernels must compute."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Self

from xla_ws import dtypes
from xla_ws.fusion.attention.concatenation import Concatenation
from xla_ws.fusion.attention.numerics.arithmetic import Arithmetic
from xla_ws.fusion.attention.numerics.probabilities import cannot_cancel
from xla_ws.fusion.attention.saved_output import rounding_error
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import ChainedDot, Id, Load, Reduction, Sum
from xla_ws.fusion.spec import Computation, KernelSpec


@dataclass(frozen=True)
class AttentionSpec(KernelSpec):
    """The forward kernel. Its rows are the queries, and its columns are the keys.

    A result that does not follow from the chained dot `P @ V` has one value for each query. Under
    `grad` there may be no chained dot, if nothing needs the output.
    """

    kind: ClassVar[str] = "attention"

    arithmetic: Arithmetic
    parts: Axes = ()
    """A batch axis along which several CTAs share out a row's keys. See `fusion.split`."""
    merge: Computation | None = None
    """What the last of those CTAs computes, if XLA does not. Its last inputs are the `outputs`."""
    is_decoding: bool = False
    """Whether a few queries meet a long cache in 16 bits or fewer, with no backward pass."""

    @property
    def delivered(self) -> Computation:
        return self.merge or self

    @property
    def cache(self) -> list[Load]:
        """The keys, and any values."""
        return [self.dots[0].rhs, *([self.chained_dot.values] if self.chained_dot else [])]

    @property
    def fallback(self) -> Self:
        return dataclasses.replace(super().fallback, arithmetic=Arithmetic.TWO_PARTS)

    @property
    def chained_dot(self) -> ChainedDot | None:
        return next(iter(self.expression.of_type(ChainedDot).values()), None)

    @property
    def features(self) -> Axes:
        """The head dimension of the values."""
        return self.chained_dot.along if self.chained_dot else ()

    @property
    def divisor(self) -> Id | None:
        """The row sum of P, if it may add up the same 16-bit P that `P @ V` multiplies.

        A sum that the program keeps in f32 cannot be so coarse, nor one that is saved without the
        output, nor one whose terms may cancel.
        """
        expression = self.expression
        chained_dots = expression.of_type(ChainedDot)
        may_be_coarse = expression.downstream(chained_dots)
        if self.saves_mean:
            may_be_coarse.update(expression.of_type(Reduction))
        if any(y.id not in may_be_coarse and y.dtype not in dtypes.HALVES for y in self.results):
            return None
        summable = [x.args for x in chained_dots.values() if cannot_cancel(expression, x.args[0])]
        return next((i for i, x in expression.of_type(Sum).items() if x.args in summable), None)

    @property
    def saves_mean(self) -> bool:
        """Whether `P @ V` is saved with all its bits, for the backward pass's row term.

        All that the values share must cancel in that mean, so both must be sums of the same P.
        """
        saved = {*self.expression.of_type(ChainedDot), rounding_error(self.expression)}
        return not self.parts and not saved.isdisjoint(self.expression.results)

    @property
    def sizes(self) -> dict[str, int]:
        return {**super().sizes, "v": extent(self.features)}


@dataclass(frozen=True)
class AttentionBackwardSpec(KernelSpec):
    """A backward kernel. Each result is a tile, such as a bias's gradient, or a reduction of one.

    The last few results may follow from no dot. XLA computes those beside the kernel.
    """

    kind: ClassVar[str] = "attention_backward"

    arithmetic: Arithmetic
    keys_are_stationary: bool
    """Whether the rows are the keys, and the queries stream past. Otherwise it is the reverse."""
    deterministic: bool
    concatenation: Concatenation | None = None

    @property
    def fallback(self) -> Self:
        return dataclasses.replace(super().fallback, arithmetic=Arithmetic.TWO_PARTS)

    @property
    def summed_in_memory(self) -> set[int]:
        chained_dots, own = self.expression.of_type(ChainedDot), set(self.batch + self.rows)
        parts = (y for y in self.results if y.id in chained_dots and not own <= set(y.index.axes))
        return set() if self.deterministic else {y.output for y in parts}

    @property
    def keys(self) -> Axes:
        return self.rows if self.keys_are_stationary else self.columns

    @property
    def queries(self) -> Axes:
        return self.columns if self.keys_are_stationary else self.rows
