"""The masks and biases in a softmax's scores, and words for those that arrive at run time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from xla_ws.launch.keys.terms import KeyTerm, upstream
from xla_ws.pointwise import RELATIONS
from xla_ws.utils.closure import closure

type Naming = Callable[[KeyTerm], str]
"""Gives the name of a load or an iota."""

_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_MAX_ADDENDS = 32
_LARGEST_SIZE = 2**26
"""A greater constant is taken for the value that fills masked scores, and not for a size."""


@dataclass(frozen=True)
class Part:
    """A value that joins the scores and does not depend on them."""

    term: KeyTerm
    role: str
    """A condition `keeps` or `hides` a score where it is true. Others are a `bias` or a `scale`."""

    @property
    def is_condition(self) -> bool:
        return self.role in ("keeps", "hides")


def probabilities(terms: Iterable[KeyTerm]) -> list[KeyTerm]:
    return [term for term in terms if term.op == "exponential" and term.is_tile]


def parts(terms: list[KeyTerm]) -> list[Part]:
    """The parts that lead to the softmax, or with no softmax to any tile."""
    tiles = probabilities(terms) or [term for term in terms if term.is_tile]
    scores = closure(tiles, lambda term: (arg for arg in term.args if arg.is_tile), len(terms))
    joining = (part for score in scores if score.op != "dot" for part in _joining(score))
    pieces = (part for part in closure(joining, _pieces, 4 * len(terms)) if not _pieces(part))
    return [part for part in pieces if _is_given(part.term)]


def described(found: Iterable[Part], name: Naming) -> list[str]:
    """Words for each part, but not for those of f32 arrays alone, such as saved statistics."""
    words = set()
    for part in found:
        if any(leaf.dtype != "f32" for leaf in _leaves(part.term)):
            words.add(_described(part, name))
    return sorted(words)


def _joining(score: KeyTerm) -> Iterator[Part]:
    if score.op == "select" and not score.args[0].is_tile:
        yield Part(score.args[0], "keeps" if score.args[1].is_tile else "hides")
    elif score.op in ("add", "subtract", "multiply", "divide"):
        role = "bias" if score.op in ("add", "subtract") else "scale"
        yield from (Part(arg, role) for arg in score.args if not arg.is_tile)


def _pieces(part: Part) -> list[Part]:
    """What a part consists of, if it can be taken apart.

    For example, the bias `where(a & b, 0, -inf)` comes apart into the conditions `a` and `b`, which
    both keep, and the bias 0.
    """
    match part.role, part.term.op, part.term.args:
        case ("keeps", "and", args) | ("hides", "or", args) | ("bias", "add", args):
            return [Part(arg, part.role) for arg in args]
        case "keeps" | "hides", "not", (condition,):
            return [Part(condition, "hides" if part.role == "keeps" else "keeps")]
        case "bias", "select", (condition, first, second) if _fill(first) != _fill(second):
            if _fill(second) < _fill(first):
                return [Part(condition, "keeps"), Part(first, "bias")]
            return [Part(condition, "hides"), Part(second, "bias")]
    return []


def _fill(term: KeyTerm) -> float:
    return math.inf if term.value is None else term.value


def _is_given(term: KeyTerm) -> bool:
    """Whether it varies, and follows from no dot."""
    return bool(_leaves(term)) and not any(x.op == "dot" for x in upstream([term]))


def _leaves(term: KeyTerm) -> list[KeyTerm]:
    return [x for x in upstream([term]) if x.op in ("load", "iota")]


def _described(part: Part, name: Naming) -> str:
    term = part.term
    if not part.is_condition:
        return f"{part.role}({', '.join(sorted(set(map(name, _leaves(term)))))})"
    if term.op in RELATIONS:
        relation = term.op if part.role == "keeps" else _OPPOSITES[term.op]
        return _comparison(relation, term.args[0], term.args[1], name)
    return _atom(term, name) if part.role == "keeps" else f"not {_atom(term, name)}"


def _comparison(relation: str, left: KeyTerm, right: KeyTerm, name: Naming) -> str:
    """Writes a comparison of integers as `sum < bound`, or with `==` or `!=`.

    So `k >= q - 63` and `q - k < 64` get the same words.
    """
    if relation in ("==", "!="):
        both = (_difference(a, b, relation, 0, name) for a, b in ((left, right), (right, left)))
        return min(both, key=lambda text: (text.startswith("-"), text))
    lesser, greater = (left, right) if relation in ("<", "<=") else (right, left)
    return _difference(lesser, greater, "<", int(relation in ("<=", ">=")), name)


def _difference(left: KeyTerm, right: KeyTerm, relation: str, bound: float, name: Naming) -> str:
    """Writes `left - right` as a sorted sum, with its constants moved into the `bound`."""
    addends, pending = list[str](), [(1.0, left), (-1.0, right)]
    for _ in range(_MAX_ADDENDS):
        if not pending:
            break
        factor, term = pending.pop()
        match term.op, term.args:
            case "constant", _:
                bound -= factor * _rounded(_fill(term))
            case "add" | "subtract", (a, b):
                pending += (factor, a), (factor if term.op == "add" else -factor, b)
            case "negate", (a,):
                pending.append((-factor, a))
            case "multiply", (KeyTerm("constant") as scale, a) | (a, KeyTerm("constant") as scale):
                pending.append((factor * _rounded(_fill(scale)), a))
            case _:
                size = "" if abs(factor) == 1 else f"{abs(factor):g} * "
                addends.append(f"{'-' if factor < 0 else '+'} {size}{_atom(term, name)}")
    if pending:
        addends = [f"+ {_atom(left, name)}", f"- {_atom(right, name)}"]
    return f"{' '.join(sorted(addends)).removeprefix('+ ')} {relation} {bound + 0:.10g}"


def _atom(term: KeyTerm, name: Naming) -> str:
    """Names a leaf. Any other term is named by the leaves and sizes that it depends on."""
    if not term.args:
        return name(term)
    constants = (abs(x.value) for x in upstream([term]) if x.value is not None)
    sizes = sorted({_rounded(x) for x in constants if 1 < x <= _LARGEST_SIZE})
    arguments = [*sorted(set(map(name, _leaves(term)))), *(f"{x:g}" for x in sizes)]
    return f"f({', '.join(arguments)})"


def _rounded(value: float) -> float:
    """Rounds to the six digits that an expression of version 1 has."""
    return float(f"{value:.6g}")
