"""Checks that machine code leaves each MMA's accumulator alone until a wait has retired it.

ptxas can move an instruction above the wait that the PTX puts before it. The kernel then gives
wrong numbers, on some runs, and neither the simulator nor ptxas has anything to say. So whatever
this check does not understand is a `BuildError`, and never a pass.
"""

import functools
import re
from dataclasses import dataclass

from xla_ws.errors import BuildError
from xla_ws.targets.architectures import HOPPER
from xla_ws.targets.mma import WARPGROUP_THREADS, MmaAtom

type _Groups = tuple[frozenset[int], ...]
"""The registers that MMAs in flight will write, by group. The last group is still open."""

_LABEL = re.compile(r"(\S+):")
_ADDRESS = re.compile(r"\s*/\*[0-9a-f]+\*/")
_INSTRUCTION = re.compile(_ADDRESS.pattern + r"\s+(@!?\w+\s+)?([A-Z][^;]*);.*")
_TARGET = re.compile(r"\.L\w+|(?<=`\()[^)]+")
_MMA_OPERANDS = r" R(?P<accumulator>\d+), (?:R(?P<operand>\d+), )?gdesc\["
_EMPTY_MMA = re.compile(r"HGMMA\.\S+ RZ, gdesc\[URZ\], RZ, !UPT")
"""It writes nothing. ptxas closes a group with it, if no real MMA is at hand."""
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (0x[0-9a-f]+)")
_FILLER = re.compile(r"(?<=, 0x7610, )R\d+")
"""A `PRMT` that moves a 16-bit value takes the unused half of its result from any register."""
_JUMPS = "BRA", "BRX", "BRXU", "JMP", "JMX", "JMXU"
_MAX_GROUPS = 8


@dataclass(frozen=True)
class _Mma:
    accumulator: range
    """The registers that it writes."""
    operand: int | None
    """The first register of its left operand, unless that is in shared memory."""


@dataclass(frozen=True)
class _Instruction:
    text: str
    is_conditional: bool

    @property
    def opcode(self) -> str:
        return self.text.partition(" ")[0].partition(".")[0]

    @property
    def is_mma(self) -> bool:
        return "MMA" in self.opcode

    @functools.cached_property
    def mma(self) -> _Mma | None:
        """Its registers, if it is one of the architecture's MMA instructions."""
        for atom in HOPPER.mmas:
            if found := _pattern(atom).match(self.text):
                first = int(found["accumulator"])
                count = atom.rows * int(found["columns"]) // WARPGROUP_THREADS
                operand = int(found["operand"]) if found["operand"] else None
                return _Mma(range(first, first + count), operand)
        return None


@dataclass(frozen=True)
class _Listing:
    code: list[_Instruction]
    labels: dict[str, int]


def check(ptx: str, sass: str) -> str | None:
    """The first hazard in `sass`, which must be the whole disassembly of `ptx`."""
    listing = _parse(sass)
    if not any(x.opcode == "EXIT" for x in listing.code):
        raise cannot_check("its disassembly is empty or cut short")
    if "wgmma.mma_async" in ptx and not any(x.is_mma for x in listing.code):
        raise cannot_check("its PTX has an MMA, and its disassembly shows none")
    return first_hazard(sass)


def cannot_check(reason: str) -> BuildError:
    return BuildError(f"the kernel cannot be checked for races, because {reason}")


def first_hazard(sass: str) -> str | None:
    """An instruction that, on some path, touches a register which an MMA is still writing."""
    listing = _parse(sass)
    pending: list[tuple[int, _Groups]] = [
        (at, (frozenset(),)) for at, x in enumerate(listing.code) if x.is_mma
    ]
    seen = set(pending)
    while pending:
        at, groups = pending.pop()
        instruction = listing.code[at]
        if _registers(instruction) & frozenset().union(*groups):
            return instruction.text
        outcomes = {_after(instruction, groups)}
        if instruction.is_conditional:
            outcomes.add(groups)
        states = {(to, x) for x in outcomes if any(x) for to in _successors(listing, at)}
        pending += states - seen
        seen |= states
    return None


def _parse(sass: str) -> _Listing:
    listing = _Listing([], {})
    for line in sass.splitlines():
        if label := _LABEL.fullmatch(line):
            listing.labels[label[1]] = len(listing.code)
        elif found := _INSTRUCTION.fullmatch(line):
            instruction = _Instruction(found[2].strip(), is_conditional=bool(found[1]))
            if instruction.is_mma and not _is_known(instruction):
                raise cannot_check(f"`{instruction.text}` is an unknown kind of MMA")
            listing.code.append(instruction)
        elif _ADDRESS.match(line):
            raise cannot_check(f"`{' '.join(line.split())}` does not read as an instruction")
    return listing


@functools.cache
def _pattern(atom: MmaAtom) -> re.Pattern[str]:
    before, after = map(re.escape, atom.sass.split("{shape}"))
    return re.compile(rf"{before}{atom.rows}x(?P<columns>\d+)x{atom.depth}{after}{_MMA_OPERANDS}")


def _is_known(instruction: _Instruction) -> bool:
    return bool(instruction.mma or _EMPTY_MMA.match(instruction.text))


def _after(instruction: _Instruction, groups: _Groups) -> _Groups:
    """An MMA joins the open group, `gsb0` closes that, and a wait retires the oldest groups."""
    *closed, current = groups
    if instruction.mma:
        current = current.union(instruction.mma.accumulator)
    if instruction.is_mma and instruction.text.endswith("gsb0"):
        closed, current = [*closed, current], frozenset()
    if len(closed) > _MAX_GROUPS:  # A loop with no wait must still come to a fixed point.
        closed[:2] = [closed[0] | closed[1]]
    if wait := _WAIT.match(instruction.text):
        closed = closed[max(0, len(closed) - int(wait[1], 16)) :]
    return *closed, current


def _successors(listing: _Listing, at: int) -> list[int]:
    """Where control can go from an instruction that runs while an MMA is in flight."""
    instruction = listing.code[at]
    successors = []
    if instruction.opcode in (*_JUMPS, "CALL"):
        targets = _TARGET.findall(instruction.text)
        if not targets or not listing.labels.keys() >= set(targets):
            raise cannot_check(f"`{instruction.text}` takes an MMA in flight to an unknown place")
        successors += [listing.labels[target] for target in targets]
    may_fall = instruction.is_conditional or re.match(r"BRA\S* [!~]?U?[PR]\w+,", instruction.text)
    if may_fall or instruction.opcode not in (*_JUMPS, "EXIT", "RET"):
        successors.append(at + 1)
    if len(listing.code) in successors:
        raise cannot_check("its disassembly ends with an MMA in flight")
    return successors


def _registers(instruction: _Instruction) -> set[int]:
    """Those that must not be in flight. Of an operand that spans several, only the first is named.

    MMAs on one accumulator run in order, so of an MMA only the left operand counts.
    """
    if instruction.is_mma:
        mma = instruction.mma
        return set() if mma is None or mma.operand is None else {mma.operand}
    return set(map(int, re.findall(r"\bR(\d+)", _FILLER.sub("", instruction.text))))
