"""Avoids a crash of ptxas 12.9, which cannot assemble a proxy fence just before an MMA's wait.

The fence orders accesses to shared memory. The wait makes none, so the two can change places.
"""

import re

_FENCE = re.compile(r"\s*fence\.proxy\.async\S*;")
_WAIT = re.compile(r"\s*wgmma\.wait_group\S* \d+;")
_ON_REGISTERS = (
    "abs|add|and|bfe|cvt|div|ex2|fma|mad|max|min|mov|mul|neg|not|or|prmt|rem|selp|setp|shl|shr|sub"
    "|xor"
)
_NO_ACCESS = re.compile(
    rf"""\s* (?: //.* | \.loc\s.* | \$L__tmp\d+: | wgmma\.commit_group\S*;
               | (?:{_ON_REGISTERS})\.[^;]*; )?""",
    re.VERBOSE,
)
"""A line that neither touches memory nor takes part in a jump. ptxas may move it out of the way."""


def after_waits(ptx: str) -> str:
    """Moves each fence below the waits that follow it with no access to memory in between."""
    lines: list[str] = []
    movable: list[int] = []
    for line in ptx.split("\n"):
        lines.append(line)
        if _FENCE.fullmatch(line):
            movable.append(len(lines) - 1)
        elif _WAIT.fullmatch(line):
            fences = [lines.pop(at) for at in reversed(movable)]
            movable = list(range(len(lines), len(lines) + len(fences)))
            lines += reversed(fences)
        elif movable and not _NO_ACCESS.fullmatch(line):
            movable = []
    return "\n".join(lines)
