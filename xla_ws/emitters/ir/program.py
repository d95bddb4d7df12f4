"""Tile programs: what an emitter writes.

A tile program has one thread of control. It has no barriers, buffer stages or warps: it reads as
if every copy had landed by the next statement. Only MMAs are asynchronous, since the order of
their waits is the consumer's software pipeline. Variables can be assigned again, as in Python.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xla_ws.emitters.ir.terms import Buffer, Pointer, Read, Rows, Tensor, Value, Var, Window


class Role(enum.Flag):
    """Which partitions run a statement. Emitters leave that to the `roles` pass."""

    PRODUCER = enum.auto()
    CONSUMER = enum.auto()
    BOTH = PRODUCER | CONSUMER


@dataclass(frozen=True)
class Statement:
    role: Role = field(default=Role.CONSUMER, kw_only=True)
    note: str = field(default="", kw_only=True)
    """This is printed above the statement, as a comment."""


type Block = tuple[Statement, ...]


@dataclass(frozen=True)
class Let(Statement):
    target: Var
    value: Value


@dataclass(frozen=True)
class Loop(Statement):
    variable: Var
    start: Value
    stop: Value
    step: int
    body: Block
    unrolled: bool = False
    is_never_empty: bool = False
    """A promise that it runs at least once, although its bounds are not constants."""

    @property
    def is_innermost(self) -> bool:
        """Whether every loop inside it is unrolled."""
        return all(s.unrolled for s in statements(self.body) if isinstance(s, Loop))

    @property
    def trips(self) -> int | None:
        """How often it runs, if that is a constant."""
        if isinstance(self.start, int) and isinstance(self.stop, int):
            return len(range(self.start, self.stop, self.step))
        return None


@dataclass(frozen=True)
class If(Statement):
    condition: Value
    body: Block


@dataclass(frozen=True)
class Copy(Statement):
    """Copies a tile from global to shared memory. Past the tensor's edge it reads zeros."""

    tensor: Tensor | Rows
    at: tuple[Value, ...]
    """For `Rows`, only the column."""
    window: Window
    evicts_first: bool = False
    """Whether the tile is read only once, so that L2 should keep other data in its place."""

    @property
    def gathers(self) -> bool:
        return isinstance(self.tensor, Rows)


@dataclass(frozen=True)
class Write(Statement):
    """Writes a tile from registers to shared memory."""

    window: Window
    value: Value


@dataclass(frozen=True)
class Store(Statement):
    """Stores a tile from registers to global memory. Past the tensor's edge it writes nothing."""

    tensor: Tensor
    at: tuple[Value, ...]
    value: Value
    shape: tuple[int, int]
    """The shape of the value, before any transpose."""
    transposed: bool = False
    adds: bool = False
    """Whether it adds to what is there, atomically."""


@dataclass(frozen=True)
class Put(Statement):
    """Each thread stores its own values to global memory, with no help from TMA."""

    address: Value
    value: Value
    mask: Value | None


@dataclass(frozen=True)
class Effect(Statement):
    """A call that is made for its effect on global memory, or on the order of what threads do."""

    call: Value


@dataclass(frozen=True)
class Fence(Statement):
    """Orders the threads' loads and stores of shared memory with those of asynchronous units."""


@dataclass(frozen=True)
class Mma(Statement):
    """Starts `target = lhs @ rhs + addend`. Unless it accumulates, `addend` is zeros."""

    target: Var
    lhs: Window | Var
    rhs: Window
    addend: Value
    accumulate: bool = True


@dataclass(frozen=True)
class MmaWait(Statement):
    """Waits until at most `pending` MMAs are in flight. `values` are the registers they touch."""

    pending: int
    values: tuple[Var, ...]


@dataclass(frozen=True)
class Program:
    name: str
    arguments: tuple[Tensor | Pointer, ...]
    """The inputs, and then the outputs."""
    body: Block
    grid: int
    """How many CTAs run it."""
    is_conditional: bool = False
    """Whether what it writes depends on a flag, so that it may leave an output unwritten."""
    ctas_per_sm: int = 1
    """How many of them should fit in the registers of an SM."""


def wait_for(mmas: Sequence[Mma], pending: int = 0) -> Block:
    """The wait that retires some MMAs, after which `pending` later ones are still in flight."""
    registers = (x for mma in mmas for x in (mma.target, mma.lhs) if isinstance(x, Var))
    return (MmaWait(pending, tuple(dict.fromkeys(registers))),) if mmas else ()


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, a loop or a branch before its body."""
    for statement in block:
        yield statement
        if isinstance(statement, Loop | If):
            yield from statements(statement.body)


def find[T](
    kind: type[T] | tuple[type[T], ...], node: object, *, into_bodies: bool = True
) -> list[T]:
    """Every distinct `kind` in a statement, a block or a term, in order of appearance."""
    found: dict[T, None] = {}
    seen: set[int] = set()  # Terms share their parts, which a plain walk would meet many times.

    def visit(nodes: Iterable[object]) -> None:
        for x in nodes:
            own_type: type = type(x)
            if not _has_parts(own_type) or id(x) in seen:
                continue
            seen.add(id(x))
            if isinstance(x, kind):
                found[x] = None
            if isinstance(x, tuple):
                visit(x)
            else:
                fields = vars(x)
                visit(fields.values() if into_bodies else {**fields, "body": ()}.values())

    visit([node])
    return list(found)


def rewrite[T](node: T, rule: Callable[[object], object]) -> T:
    """Applies `rule` to every statement and term, innermost first."""
    result: Any = node
    if isinstance(node, tuple):
        result = tuple(rewrite(item, rule) for item in node)
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = {name: rewrite(value, rule) for name, value in vars(node).items()}
        result = rule(type(node)(**fields))
    return result


@functools.cache
def _has_parts(kind: type) -> bool:
    """Whether it is a block, a statement or a term, and no plain value such as a name."""
    return kind is tuple or dataclasses.is_dataclass(kind)


def substitute(block: Block, values: Mapping[Var, Value]) -> Block:
    return rewrite(block, lambda node: values.get(node, node) if isinstance(node, Var) else node)


def expand(block: Block, rule: Callable[[Statement], Block]) -> Block:
    """Replaces every statement by those that `rule` gives for it, innermost first."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Loop | If):
            statement = dataclasses.replace(statement, body=expand(statement.body, rule))
        result += rule(statement)
    return tuple(result)


def assigned(statement: Statement) -> tuple[Var, ...]:
    """The variables that a statement sets, its body aside."""
    match statement:
        case Let() | Mma():
            return (statement.target,)
        case MmaWait():
            return statement.values
        case Loop():
            return (statement.variable,)
    return ()


def read_from(statement: Statement) -> list[Buffer]:
    """The buffers that a statement or its body reads."""
    return find(Buffer, tuple(find((Mma, Read), statement)))


def used(statement: Statement) -> list[Var]:
    """The variables that a statement reads, its body aside."""
    fields = tuple(v for k, v in vars(statement).items() if k not in ("target", "variable", "body"))
    return find(Var, fields)
