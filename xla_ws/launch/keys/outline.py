"""The facts from which a key's fields are written."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from xla_ws.launch.keys.terms import DOTS, KeyTerm, upstream


@dataclass(frozen=True)
class Outline:
    """What a fusion and an entry of version 1 can both tell about themselves.

    A layout has a letter for each run of axes in memory, outermost first: `b` for the batch, `m`
    for rows, `n` for columns, `g` for groups and `k` for any other. In `x @ w`, a row-major `x` is
    `mk` and `w` is `kn`. A scalar's layout is `1`.
    """

    results: tuple[KeyTerm, ...]
    first_dot: KeyTerm | None
    operand_layouts: tuple[str, ...]
    """The layouts of the operands of the kernel's dots, with those of the first dot first."""
    other_layouts: tuple[str, ...]
    """The layouts of all else that the kernel loads."""
    output_types: tuple[str, ...]
    output_layouts: tuple[str, ...]
    context: str
    """What the expression does not tell. See `KeyFormat.context`."""

    @functools.cached_property
    def terms(self) -> list[KeyTerm]:
        return upstream(self.results)

    @property
    def dots(self) -> list[KeyTerm]:
        return [term for term in self.terms if term.op == "dot"]

    @property
    def other_loads(self) -> set[KeyTerm]:
        """The loads that are results, or that something other than a dot reads."""
        args = (arg for term in self.terms if term.op not in DOTS for arg in term.args)
        return {term for term in (*self.results, *args) if term.op == "load"}


def operands(terms: Iterable[KeyTerm]) -> set[KeyTerm]:
    """The loads that the dots and chained dots among `terms` multiply."""
    return {arg for term in terms if term.op in DOTS for arg in term.args if arg.op == "load"}


def is_tile(layout: str) -> bool:
    return "m" in layout and "n" in layout


def is_large(layout: str) -> bool:
    """Whether an array has more than one number for each row or column, unlike a statistic."""
    return "k" in layout or is_tile(layout)


def arrow(inputs: Iterable[str], outputs: Iterable[str]) -> str:
    """Writes `a b -> c`, with no arrow if either side is empty."""
    return " -> ".join(filter(None, (" ".join(inputs), " ".join(outputs))))
