"""What tells one fusion from another, in words that a person can read.

A key holds what the program asks for, and nothing of how that is spelled or rounded.
`docs/tuning.md` has its fields.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from xla_ws.configs.keys import constant_masks
from xla_ws.configs.keys.subject import Subject
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import ChainedDot
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.launch.keys import masks
from xla_ws.launch.keys.terms import KeyTerm
from xla_ws.launch.kinds import name_of
from xla_ws.targets.cards import Card

type Shape = tuple[tuple[str, int], ...]
"""The sizes of a fusion, sorted by name."""


@dataclass(frozen=True)
class Key:
    card: str
    kind: str
    shape: Shape
    dtypes: str
    layout: str
    operations: str = ""
    mask: str = ""
    variant: str = ""

    @classmethod
    def of(cls, fusion: Fusion, card: Card) -> "Key":
        return key_of(Subject.of(fusion), card.name)

    def to_dict(self) -> dict[str, Any]:
        fields = {**vars(self), "shape": in_usual_order(self.shape)}
        return {name: value for name, value in fields.items() if value != "" or name in REQUIRED}

    @property
    def digest(self) -> str:
        return digest(vars(self))

    def is_among(self, kinds: Iterable[str]) -> bool:
        """Whether one of `kinds` is its own. A kind includes its backward pass."""
        return name_of(self.kind) in kinds


REQUIRED = "card", "kind", "shape", "dtypes", "layout"


def digest(fields: Mapping[str, Any]) -> str:
    """A short name for a key's fields, which is the same on every card."""
    text = json.dumps({**fields, "card": None}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def in_usual_order(shape: Shape) -> dict[str, int]:
    order = {name: n for n, name in enumerate(("batch", "m", "n", "k"))}
    return dict(sorted(shape, key=lambda size: order.get(size[0], len(order))))


def shape_of(subject: Subject) -> Shape:
    """A kernel that runs in a loop has the sizes of the whole loop, whatever its chunks are."""
    spec, wrapper, sizes = subject.spec, subject.whole, subject.spec.sizes
    if isinstance(wrapper, ChunkLoop):
        for name, axes in (("m", spec.rows), ("n", spec.columns)):
            sizes[name] = extent(wrapper.cut if axis == wrapper.chunk else axis for axis in axes)
        features = (extent(x.along) for x in wrapper.expression.of_type(ChainedDot).values())
        sizes["k"] = sizes["k"] or max(features, default=0)
    return tuple(sorted(sizes.items()))


@functools.lru_cache(maxsize=1024)
def key_of(subject: Subject, card: str) -> Key:
    format, outline = subject.format, subject.outline
    return Key(
        card,
        subject.spec.kind,
        shape_of(subject),
        format.all_dtypes(outline, subject.is_saved),
        format.layout(outline),
        format.operations(outline),
        _mask(subject),
        format.variant(outline),
    )


def _mask(subject: Subject) -> str:
    """Names the constant parts of the mask together, and then each that arrives at run time."""

    def name(leaf: KeyTerm) -> str:
        return f"{leaf.dtype or leaf.op}[{leaf.layout}]"

    parts = subject.format.mask_parts(subject.outline)
    pattern, settled = constant_masks.named(subject, parts)
    others = masks.described((part for part in parts if part not in settled), name)
    return " & ".join(filter(None, (pattern, *others)))
