"""Has a tile wait for its deferred epilogue in 16 bits, two values to a register.

That is for a dot which the program rounds, at once or after a bias or a scale. Half the registers
then hold the whole tile, and the loop over its subtiles need not be unrolled. Unrolled, the
epilogues of two consumers overflow the instruction cache.
"""

import functools

from xla_ws.dtypes import HALVES, gluon_name
from xla_ws.emitters.ir.program import Block, Let, Loop
from xla_ws.emitters.ir.terms import Fragment, Value, Var, Zeros, call
from xla_ws.emitters.parts.evaluator import SUBTILE, Evaluator
from xla_ws.fusion.ir.instructions import Dot, Id, Pointwise
from xla_ws.fusion.matmul.spec import MatmulSpec

_CHEAP = {"convert": "{0}", "add": "{0} + {1}", "multiply": "{0} * {1}"}
_FIRST, _OFFSET = Var("first_subtile"), Var("offset")
_SUBTILES_PER_TURN = 2
"""In the rolled loop. With one, moving the others up costs too much."""
_MOST_UNROLLED = 4
"""So few subtiles fit in the instruction cache, and are faster without the moves."""


@functools.lru_cache(maxsize=256)
def waiting_values(spec: MatmulSpec) -> tuple[Id, ...]:
    """For each dot, the 16-bit value that is all the epilogue needs of it. Or else none at all."""
    if len(spec.phases) != 1 or spec.is_scaled or spec.is_8_bit:
        return ()
    values = [_waiting_value(spec, dot) for dot in spec.expression.of_type(Dot)]
    found = tuple(i for i in values if i is not None)
    return found if len(found) == len(values) else ()


def _waiting_value(spec: MatmulSpec, dot: Id) -> Id | None:
    expression, i = spec.expression, dot
    while not _is_rounded(spec, i) and (user := _cheap_user(spec, i)) is not None:
        i = user
    may_round = i != dot and expression[i].dtype in HALVES and not _meets_a_residual(spec, i)
    return i if _is_rounded(spec, i) or may_round else None


def _meets_a_residual(spec: MatmulSpec, i: Id) -> bool:
    """Such a sum may cancel, so it is taken in f32, as in cuBLAS."""
    expression = spec.expression
    sums = (x for x in expression.of_type(Pointwise).values() if x.op in ("add", "subtract"))
    others = {arg for x in sums if i in x.args for arg in x.args} - expression.downstream([i])
    return not all(_is_a_vector(spec, other) for other in others)


def _is_a_vector(spec: MatmulSpec, i: Id) -> bool:
    """Whether it is the same in every row or in every column, and follows from no dot."""
    expression, axes = spec.expression, spec.expression.axes[i]
    is_after_a_dot = i in expression.downstream(expression.of_type(Dot))
    return not is_after_a_dot and (axes.isdisjoint(spec.rows) or axes.isdisjoint(spec.columns))


def _is_rounded(spec: MatmulSpec, i: Id) -> bool:
    expression = spec.expression
    is_only_stored = i in expression.results and expression.uses()[i] == 1
    return expression[i].dtype in HALVES and (i in expression.rounded or is_only_stored)


def _cheap_user(spec: MatmulSpec, i: Id) -> Id | None:
    """Its only user, if that narrows it, or applies a vector or a scalar to it."""
    expression = spec.expression
    users = [(j, x) for j, x in expression.of_type(Pointwise).items() if i in x.args]
    if expression.uses()[i] != 1 or not users:
        return None
    ((user, x),) = users
    if x.op == "convert":
        return user if x.dtype in HALVES and expression[i].dtype not in HALVES else None
    are_vectors = all(_is_a_vector(spec, arg) for arg in x.args if arg != i)
    return user if x.op in _CHEAP and are_vectors else None


class PackedTile:
    """The `count` subtiles of a spec's `waiting_values`, of which some are `deferred`."""

    def __init__(self, spec: MatmulSpec, count: int, deferred: int) -> None:
        self._expression, self._count = spec.expression, count
        self._words = {i: Var(f"waiting{i}") for i in waiting_values(spec)}
        has_softmax = spec.expression.probability is not None
        self.is_rolled = deferred == count > _MOST_UNROLLED and not has_softmax
        """A softmax stays unrolled, so that only its last subtiles mask what is past the edge."""

    def pack(self, evaluator: Evaluator) -> Block:
        """What follows the main loop. The evaluator's dots are bound, and it gains a preamble."""
        appended = [
            Let(words, call("{0} + ({1},)", words, self._to_words(i, _unrounded(evaluator, i))))
            for i, words in self._words.items()
        ]
        body, note = (*evaluator.per_subtile, *appended), "The tile waits in 16 bits."
        return (
            *(Let(words, call("()")) for words in self._words.values()),
            *evaluator.vector_copies,
            Loop(SUBTILE, 0, self._count, 1, body, unrolled=True, note=note),
        )

    def placeholders(self, subtile: Fragment) -> Block:
        """Zeros, for the first tile to run its deferred epilogue on."""
        a_tuple, zeros = "(" + "{0}, " * self._count + ")", Zeros(subtile)
        return tuple(
            Let(x, call(a_tuple, self._to_words(i, zeros))) for i, x in self._words.items()
        )

    def bind(self, evaluator: Evaluator) -> None:
        number = _OFFSET if self.is_rolled else SUBTILE
        for i, words in self._words.items():
            template = f"from_words({{0}}[{{1}}], {self._type_of(i)}, {{2}})"
            evaluator.bind(i, call(template, words, number, evaluator.fragment), is_rounded=True)

    def rolled(self, one_subtile: Block, note: str) -> Loop:
        """Registers cannot be indexed, so each turn takes the first few and moves the rest up."""
        body = Let(SUBTILE, _FIRST + _OFFSET), *one_subtile
        turn = Loop(_OFFSET, 0, _SUBTILES_PER_TURN, 1, body, unrolled=True)
        moved = f"{{0}}[{_SUBTILES_PER_TURN}:] + {{0}}[-{_SUBTILES_PER_TURN}:]"
        moves = (Let(words, call(moved, words)) for words in self._words.values())
        return Loop(_FIRST, 0, self._count, _SUBTILES_PER_TURN, (turn, *moves), note=note)

    def _to_words(self, i: Id, value: Value) -> Value:
        return call(f"to_words({{0}}, {self._type_of(i)})", value)

    def _type_of(self, i: Id) -> str:
        return gluon_name(self._expression[i].dtype)


def _unrounded(evaluator: Evaluator, i: Id) -> Value:
    """Packing rounds a value, so its last instruction need not."""
    x = evaluator.expression[i]
    if not isinstance(x, Pointwise):
        return evaluator.value(i)
    return call(_CHEAP[x.op], *map(evaluator.value, x.args))
