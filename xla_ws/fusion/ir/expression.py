"""An expression over a tile space: a list of instructions, each of which refers to earlier ones.

Expressions are compared by structure, so that equal fusions share a kernel.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate

from xla_ws import dtypes
from xla_ws.fusion.ir.arithmetic import Arithmetic
from xla_ws.fusion.ir.indexing import Axis
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Constant,
    Dot,
    Id,
    Instruction,
    Iota,
    Load,
    Operation,
    Pick,
    Pointwise,
    Probability,
    Reduction,
)
from xla_ws.hlo.locations import Source
from xla_ws.pointwise import ALL_OPS, is_rounding_sensitive

type Rule = Callable[["Rewriter", Id, Instruction], Id | None]
"""Takes an instruction's old id, and a copy of it whose arguments are already rewritten.

It adds what should replace the instruction and returns that id. With None, the copy is added.
"""


@dataclass(frozen=True)
class Expression:
    instructions: tuple[Instruction, ...]
    results: tuple[Id, ...]

    @classmethod
    def of_prologue(cls, operand: Load) -> "Expression":
        """An operand with no prologue is just loaded."""
        instructions = operand.prologue or (operand,)
        return cls(instructions, (Id(len(instructions) - 1),))

    def __getitem__(self, i: Id) -> Instruction:
        return self.instructions[i]

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out what is cached, since a string has another hash in another process."""
        return Expression, (self.instructions, self.results)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.instructions, self.results))

    @functools.cached_property
    def sources(self) -> tuple[Source, ...]:
        """The user's lines, which equality ignores."""
        return tuple(x.source for x in self.instructions if isinstance(x, Dot | Operation))

    def items(self) -> Iterator[tuple[Id, Instruction]]:
        return ((Id(n), instruction) for n, instruction in enumerate(self.instructions))

    def of_type[T](self, kind: type[T]) -> dict[Id, T]:
        if kind not in self._by_type:
            numbered = enumerate(self.instructions)
            self._by_type[kind] = {Id(n): x for n, x in numbered if isinstance(x, kind)}
        return self._by_type[kind].copy()

    @functools.cached_property
    def _by_type(self) -> dict[type, dict[Id, Any]]:
        return {}

    @property
    def operands(self) -> list[Load]:
        """The loads that MMAs read: first those of the dots, then those of the chained dots."""
        sides = (x for dot in self.of_type(Dot).values() for x in (dot.lhs, dot.rhs))
        values = (dot.values for dot in self.of_type(ChainedDot).values())
        return list(dict.fromkeys((*sides, *values)))

    @property
    def loads(self) -> list[Load]:
        """The `operands`, the scales of their blocks, and the instructions that are loads."""
        scales = dict.fromkeys(x for dot in self.of_type(Dot).values() for x in dot.scales)
        return [*self.operands, *scales, *self.of_type(Load).values()]

    @property
    def probability(self) -> Id | None:
        """The first `Probability`. With no softmax there is none."""
        return next(iter(self.of_type(Probability)), None)

    def uses(self) -> collections.Counter[Id]:
        """How often each instruction is an argument or a result."""
        args = (arg for x in self.of_type(Operation).values() for arg in x.args)
        return collections.Counter((*args, *self.results))

    @functools.cached_property
    def axes(self) -> list[frozenset[Axis]]:
        """The axes that each instruction depends on."""
        axes: list[frozenset[Axis]] = []
        for instruction in self.instructions:
            axes.append(_axes(instruction, axes))
        return axes

    @functools.cached_property
    def rounded(self) -> frozenset[Id]:
        """The instructions that must be rounded as written, since a sensitive one follows.

        `floor(x @ w)` in f32 would differ by whole units from the program's, and
        `sqrt(1 - x @ w)` could be NaN where the program's is zero.
        """
        reductions, pointwise = self.of_type(Reduction), self.of_type(Pointwise).values()
        args = (arg for x in pointwise if is_rounding_sensitive(x.op, x.dtype) for arg in x.args)
        return frozenset(self.upstream(args, stop=reductions).difference(reductions))

    def template_and_cost(self, i: Id) -> tuple[str, int]:
        """The template that evaluates a pointwise operation, and its cost."""
        instruction = self[i]
        assert isinstance(instruction, Pointwise)
        op = ALL_OPS[instruction.op]
        if op.bfloat16 and instruction.dtype == dtypes.BF16 and i not in self.rounded:
            return op.bfloat16
        return op.template(self[instruction.args[0]].dtype) or "", op.cost

    def upstream(self, roots: Iterable[Id], stop: Container[Id] = ()) -> set[Id]:
        """`roots`, and all that they are computed from, going no further than `stop`."""
        needed = set(roots)
        for i, operation in reversed(self.of_type(Operation).items()):
            if i in needed and i not in stop:
                needed.update(operation.args)
        return needed

    def downstream(self, roots: Iterable[Id], stop: Container[Id] = ()) -> set[Id]:
        """`roots`, and all that is computed from them, short of `stop`."""
        reached = set(roots)
        for i, operation in self.of_type(Operation).items():
            if i not in stop and not reached.isdisjoint(operation.args):
                reached.add(i)
        return reached

    def rewrite(self, rule: Rule) -> "Expression":
        """Applies `rule` to each instruction in turn. What no result needs stays until `pruned`.

        This rule turns `a - b` into `a + -b`:

            def rule(new, _, x):
                if isinstance(x, Pointwise) and x.op == "subtract":
                    return new.apply("add", x.args[0], new.apply("negate", x.args[1]))
                return None
        """
        return Rewriter(self).run(rule)

    def pruned(self) -> "Expression":
        """Drops the instructions that no result needs."""
        new_ids = {old: Id(n) for n, old in enumerate(sorted(self.upstream(self.results)))}
        instructions = tuple(renumbered(self[old], new_ids.__getitem__) for old in new_ids)
        return Expression(instructions, tuple(new_ids[result] for result in self.results))

    def giving(self, results: Iterable[Id]) -> "Expression":
        return Expression(self.instructions, tuple(results)).pruned()

    def with_instructions(self, changes: Mapping[Id, Instruction]) -> "Expression":
        """Replaces some instructions, and keeps every id."""
        return Expression(tuple(changes.get(i, x) for i, x in self.items()), self.results)

    def with_loads(self, change: Callable[[Load], Load]) -> "Expression":
        """Changes every load, the operands of dots among them."""

        def changed(x: Instruction) -> Instruction:
            match x:
                case Dot():
                    lhs, rhs, *scales = map(change, (x.lhs, x.rhs, *x.scales))
                    return dataclasses.replace(x, lhs=lhs, rhs=rhs, scales=tuple(scales))
                case ChainedDot():
                    return dataclasses.replace(x, values=change(x.values))
            return change(x) if isinstance(x, Load) else x

        return Expression(tuple(map(changed, self.instructions)), self.results)


def remembered[**P, T](
    function: Callable[Concatenate[Expression, P], T],
) -> Callable[Concatenate[Expression, P], T]:
    """Caches a pure function of an expression, since the layers of a model have equal ones.

    Equal expressions from different lines do not share a result, which would name the wrong ones.
    """

    @functools.lru_cache(maxsize=512)
    def cached(_: object, expression: Expression, /, *args: Any, **kwargs: Any) -> T:
        return function(expression, *args, **kwargs)

    @functools.wraps(function)
    def wrapper(expression: Expression, /, *args: Any, **kwargs: Any) -> T:
        return cached(expression.sources, expression, *args, **kwargs)

    return wrapper


class Builder(Arithmetic[Id]):
    """An expression in the making. Equal instructions get one id."""

    def __init__(self) -> None:
        self.axes: list[frozenset[Axis]] = []
        self._instructions: list[Instruction] = []
        self._ids: dict[Instruction, Id] = {}

    def __getitem__(self, i: Id) -> Instruction:
        return self._instructions[i]

    def add(self, instruction: Instruction) -> Id:
        unused = Id(len(self._instructions))
        i = self._ids.setdefault(instruction, unused)
        if i is unused:
            self._instructions.append(instruction)
            self.axes.append(_axes(instruction, self.axes))
        return i

    def apply(self, op: str, *args: Id) -> Id:
        return self.add(Pointwise(op, args, dtypes.F32))

    def constant(self, value: float) -> Id:
        return self.add(Constant(repr(float(value)), dtypes.F32))

    def compare(self, a: Id, relation: str, b: Id) -> Id:
        return self.add(Pointwise("compare", (a, b), dtypes.BOOL, (("relation", relation),)))

    def masked(self, kept: Id, condition: Id, keeps: bool, fill: Id) -> Id:
        """`kept` where `condition == keeps`, and `fill` elsewhere."""
        if_true, if_false = (kept, fill) if keeps else (fill, kept)
        return self.apply("select", condition, if_true, if_false)

    def expression(self, results: Iterable[Id] = ()) -> Expression:
        return Expression(tuple(self._instructions), tuple(results))


class Rewriter(Builder):
    """Builds a new expression from `source`. Use one directly to keep its `new_ids`."""

    def __init__(self, source: Expression) -> None:
        super().__init__()
        self.source = source
        self.new_ids: dict[Id, Id] = {}
        """What has replaced each instruction of the source so far."""

    def run(self, rule: Rule) -> Expression:
        for i, instruction in self.source.items():
            copy = renumbered(instruction, self.new_ids.__getitem__)
            replacement = rule(self, i, copy)
            self.new_ids[i] = self.add(copy) if replacement is None else replacement
        return self.expression(self.new_ids[i] for i in self.source.results)


def renumbered[T: Instruction](instruction: T, new_id: Callable[[Id], Id]) -> T:
    if isinstance(instruction, Operation):
        return instruction.with_args(map(new_id, instruction.args))
    return instruction


def _axes(instruction: Instruction, earlier: Sequence[frozenset[Axis]]) -> frozenset[Axis]:
    match instruction:
        case Pointwise():  # It is by far the most common.
            return frozenset().union(*map(earlier.__getitem__, instruction.args))
        case ChainedDot(args=(tile, *_), values=values, over=over):
            return earlier[tile].union(values.index.axes).difference(over)
        case Reduction(args=args, over=over):
            return frozenset().union(*(earlier[arg] for arg in args)).difference(over)
        case Pick(row=row, column=column):
            return frozenset(row.axes + column.axes)
        case Operation(args=args):
            return frozenset().union(*(earlier[arg] for arg in args))
        case Dot(lhs=lhs, rhs=rhs, over=over, groups=groups):
            counted = groups.axes if groups else ()
            return frozenset(lhs.index.axes + rhs.index.axes + counted).difference(over)
        case Load():
            return frozenset(instruction.axes)
        case Iota(index=index):
            return frozenset(index.axes)
    return frozenset()
