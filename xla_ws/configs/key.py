"""What tells one fusion from another, in words that a person can read."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from xla_ws import dtypes, options
from xla_ws.cards import Card
from xla_ws.fusion.describe import describe
from xla_ws.fusion.indexing import Index
from xla_ws.fusion.work import Array, Computation, Fusion, Work

KINDS = *options.KINDS, "attention_backward"


@dataclass(frozen=True)
class Key:
    card: str
    kind: str
    shape: tuple[tuple[str, int], ...]
    """Sorted by name."""
    dtypes: str
    layout: str
    expression: str

    @classmethod
    def of(cls, fusion: Fusion, card: Card) -> "Key":
        return _key(fusion.work, fusion.whole, fusion.unfused.epilogue_rides, card.name)

    def to_dict(self) -> dict[str, Any]:
        order = {name: n for n, name in enumerate(("batch", "m", "n", "k"))}
        shape = sorted(self.shape, key=lambda size: order.get(size[0], len(order)))
        return {**vars(self), "shape": dict(shape)}

    @property
    def digest(self) -> str:
        """The same on every card."""
        text = json.dumps({**vars(self), "card": None}, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def is_among(self, kinds: Iterable[str]) -> bool:
        """A kind includes its backward pass."""
        return self.kind.removesuffix("_backward") in kinds


@functools.lru_cache(maxsize=1024)
def _key(work: Work, whole: Computation, rides: bool, card: str) -> Key:
    def types(arrays: Iterable[Array]) -> str:
        return " ".join(dtypes.short_name(x.dtype) for x in arrays)

    def layouts(indices: Iterable[Index]) -> str:
        return " ".join(_layout(work, index) for index in indices)

    loads = work.expression.loads
    return Key(
        card,
        work.kind,
        tuple(sorted(work.sizes.items())),
        f"{types(whole.inputs)} -> {types(whole.outputs)}",
        f"{layouts(x.index for x in loads)} -> {layouts(work.output_indices)}{', rides' * rides}",
        "; ".join(describe(whole)),
    )


def _layout(work: Work, index: Index) -> str:
    """A letter for each run of axes in memory, outermost first. A scalar is `1`."""
    groups = {"b": work.batch, "m": work.rows, "n": work.columns}
    letters = {axis: letter for letter, axes in groups.items() for axis in axes}
    runs = itertools.groupby(letters.get(axis, "k") for axis in index.nesting)
    return "".join(letter for letter, _ in runs) or "1"
