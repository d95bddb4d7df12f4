"""Works out the masks that are made of indices and constants, and names them by what they hide."""

import hashlib
from collections.abc import Mapping

import numpy as np

from xla_ws.configs.keys import constants
from xla_ws.configs.keys.constants import ConstantArray, Values
from xla_ws.configs.keys.subject import Subject
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent, in_order, row_major
from xla_ws.fusion.ir.instructions import Constant, Id, Instruction, Iota, Load, Pointwise
from xla_ws.launch.keys.masks import Part
from xla_ws.launch.keys.terms import KeyTerm

type Inputs = Mapping[int, ConstantArray]
"""Those of a fusion's inputs that are constant."""

_MAX_ELEMENTS = 2**20
"""A larger mask is judged by some of its rows, unless the program holds it as an array."""
_FEWEST_ROWS = 16
_MIN_BIAS = -1000.0
"""A bias below this hides its score."""


def named(subject: Subject, parts: list[Part]) -> tuple[str, list[Part]]:
    """One name for all that the constant `parts` hide, and the parts that this name covers."""
    expression, inputs = subject.whole.expression, dict(subject.constants)
    first_ids: dict[KeyTerm, Id] = {}
    for i, term in subject.terms.items():
        first_ids.setdefault(term, i)
    ids = {part: first_ids[part.term] for part in parts if part.term in first_ids}
    ids = {part: i for part, i in ids.items() if _is_constant(expression, inputs, i)}
    if not ids:
        return "", []
    queries, keys = subject.format.mask_axes(subject.spec)
    sample = _Sample(expression, inputs, list(ids.values()), queries, keys)

    covered, hidden = [], np.zeros(sample.shape, bool)
    for part, i in ids.items():
        hides = _hidden(part, sample.values[i])
        hidden |= hides
        if hides.any() or part.is_condition:
            covered.append(part)
    if not hidden.any():
        return "", covered
    return sample.name(~hidden) + subject.format.mask_suffix(subject.spec), covered


def _hidden(part: Part, values: Values) -> Values:
    if part.role == "bias":
        return np.asarray(values < _MIN_BIAS)
    return np.asarray(values != 0 if part.role == "hides" else values == 0)


def _is_constant(expression: Expression, inputs: Inputs, root: Id) -> bool:
    def is_known(instruction: Instruction) -> bool:
        if isinstance(instruction, Load):
            return instruction.input in inputs
        if isinstance(instruction, Pointwise):
            return instruction.op in constants.POINTWISE
        return isinstance(instruction, Iota | Constant)

    return all(is_known(expression[i]) for i in expression.upstream([root]))


class _Sample:
    """Whole rows of the scores, along the axes that some constant instructions depend on."""

    def __init__(
        self, expression: Expression, inputs: Inputs, roots: list[Id], queries: Axes, keys: Axes
    ) -> None:
        used = frozenset[Axis]().union(*(expression.axes[root] for root in roots))
        needed = sorted(expression.upstream(roots))
        arrays = (inputs[load.input] for i, load in expression.of_type(Load).items() if i in needed)
        budget = max([_MAX_ELEMENTS, *(array.stored_elements for array in arrays)])

        outer, inner = in_order(used.difference(keys)), in_order(used.intersection(keys))
        count = min(extent(outer), max(budget // extent(inner), _FEWEST_ROWS))
        rows = _spread(count, extent(outer))[:, None]
        columns = np.arange(extent(inner))[None, :]
        self._at = _coordinates(rows, outer) | _coordinates(columns, inner)
        self.shape = len(rows), extent(inner)
        self._distance = self._position(row_major(in_order(used.intersection(queries)))) - columns

        self.values: dict[Id, Values] = {}
        for i in needed:
            self.values[i] = self._evaluate(expression[i], inputs)

    def name(self, kept: Values) -> str:
        """Names the scores that a mask keeps: as a band if they are one, or else by a digest."""
        distance = np.broadcast_to(self._distance, self.shape)
        if kept.any() and min(self.shape) > 1:
            least, most = int(distance[kept].min()), int(distance[kept].max())
            if np.array_equal(kept, (distance >= least) & (distance <= most)):
                return _band(least, most, is_open=most == distance.max())
        digest = hashlib.sha256(np.packbits(kept).tobytes()).hexdigest()[:8]
        return f"constant {digest}, keeps {kept.mean():.0%}"

    def _position(self, index: Index) -> Values:
        return np.asarray(index.offset + sum(self._at[a] * stride for a, stride in index.terms))

    def _evaluate(self, instruction: Instruction, inputs: Inputs) -> Values:
        if isinstance(instruction, Load):
            return inputs[instruction.input].at(self._position(instruction.index))
        if isinstance(instruction, Iota):
            return constants.typed(self._position(instruction.index), instruction.dtype)
        if isinstance(instruction, Constant):
            return constants.typed(instruction.value, instruction.dtype)
        assert isinstance(instruction, Pointwise)
        args = [self.values[arg] for arg in instruction.args]
        return constants.applied(
            instruction.op, dict(instruction.attributes), args, instruction.dtype
        )


def _spread(count: int, size: int) -> Values:
    """About `count` positions below `size`, spaced unevenly so that no period can hide."""
    if count == size:
        return np.arange(size)
    steps = np.arange(count)
    return np.unique([0, size - 1, *(steps * size // count + steps**2 % (size // count))])


def _coordinates(positions: Values, axes: Axes) -> dict[Axis, Values]:
    return {axis: positions // row_major(axes).stride(axis) % axis.size for axis in axes}


def _band(least: int, most: int, is_open: bool) -> str:
    """Names a mask that keeps the keys from `least` to `most` positions before their query."""
    if least == 0:
        return "causal" if is_open else f"window {most + 1}"
    return f"{least} <= query - key" + ("" if is_open else f" <= {most}")
