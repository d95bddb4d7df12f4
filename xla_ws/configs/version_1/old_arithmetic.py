"""The keys of version 1 named no arithmetic.

An f32 operand was then narrowed, or met one in 16 bits, and one entry served both.
"""

import dataclasses

from xla_ws.configs.keys.subject import Subject
from xla_ws.launch.attention.key_format import IN_THREE_PARTS, IN_TWO_PARTS, NARROWED
from xla_ws.launch.keys.format import SCALED
from xla_ws.launch.keys.outline import Outline

_LATER = SCALED, IN_TWO_PARTS, IN_THREE_PARTS


def later_arithmetic(subject: Subject) -> str | None:
    """The fusion's arithmetic, if version 1 lacked it and so has no entry for the fusion."""
    return next((word for word in _words(subject.outline) if word in _LATER), None)


def without_narrowing(outline: Outline) -> Outline:
    context = ", ".join(word for word in _words(outline) if word != NARROWED)
    return dataclasses.replace(outline, context=context)


def _words(outline: Outline) -> list[str]:
    return outline.context.split(", ")
