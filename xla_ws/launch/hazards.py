"""Checks that machine code leaves each MMA's accumulator alone until a wait has retired it.

ptxas can move an instruction above the wait that the PTX puts before it. The kernel then gives
wrong numbers, on some runs, and neither the simulator nor ptxas has anything to say.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

type _Groups = tuple[frozenset[int], ...]
"""The registers that MMAs in flight will write, by group. The last group is still open."""

_LINE = re.compile(r"(?m)^(?:(\.L\w+):|\s*/\*[0-9a-f]+\*/\s+(@!?\w+ )?\s*([^;]+);)")
_FILLER = re.compile(r"(?<=, 0x7610, )R\d+")
"""A `PRMT` that moves a 16-bit value takes the unused half of its result from any register."""
_MOST_GROUPS = 8


@dataclass(frozen=True)
class _Instruction:
    text: str
    is_conditional: bool


def first_hazard(sass: str) -> str | None:
    """An instruction that, on some path, touches a register which an MMA is still writing."""
    code: list[_Instruction] = []
    labels: dict[str, int] = {}
    for label, predicate, text in _LINE.findall(sass):
        if label:
            labels[label] = len(code)
        else:
            code.append(_Instruction(text.strip(), bool(predicate)))

    pending: list[tuple[int, _Groups]] = [
        (at, (frozenset(),)) for at, x in enumerate(code) if x.text.startswith("HGMMA")
    ]
    seen = set(pending)
    while pending:
        at, groups = pending.pop()
        text = code[at].text
        if not text.startswith("HGMMA") and _registers(text) & frozenset().union(*groups):
            return text
        if any(groups := _after(text, groups)):
            states = {(to, groups) for to in _successors(code[at], at, labels) if to < len(code)}
            pending += states - seen
            seen |= states
    return None


def _after(text: str, groups: _Groups) -> _Groups:
    *closed, current = groups
    if mma := re.match(r"HGMMA\.64x(\d+)x\S+ R(\d+)", text):
        columns, first = map(int, mma.groups())
        current = current.union(range(first, first + columns // 2))
    if text.startswith("HGMMA") and text.endswith("gsb0"):
        closed, current = [*closed, current][-_MOST_GROUPS:], frozenset()
    if wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", text):
        closed = closed[max(0, len(closed) - int(wait[1], 16)) :]
    return *closed, current


def _successors(instruction: _Instruction, at: int, labels: dict[str, int]) -> Iterator[int]:
    text = instruction.text
    if jumps := text.startswith(("BRA", "BRX")):
        yield from (labels[label] for label in re.findall(r"\.L\w+", text))
    may_fall = instruction.is_conditional or re.match(r"BRA\S* !?U?[PR]\d", text)
    if may_fall or not (jumps or text.startswith(("EXIT", "RET"))):
        yield at + 1


def _registers(text: str) -> set[int]:
    """Of an operand that spans several, only the first is named."""
    return set(map(int, re.findall(r"\bR(\d+)", _FILLER.sub("", text))))
