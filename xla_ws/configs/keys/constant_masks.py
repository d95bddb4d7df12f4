"""Works out the masks that are made of indices and constants, and names them by what they hide."""

import hashlib
from collections.abc import Mapping

import numpy as np

from xla_ws.configs.keys import constants
from xla_ws.configs.keys.constants import ConstantArray, Values
from xla_ws.configs.keys.masks import Part
from xla_ws.configs.keys.subject import Subject
from xla_ws.fusion.attention import masks
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent, in_order, row_major
from xla_ws.fusion.ir.instructions import (
    Constant,
    Instruction,
    Iota,
    Load,
    Operation,
    Reduction,
)

type Inputs = Mapping[int, ConstantArray]
"""Those of a fusion's inputs that are constant."""

_MOST_ELEMENTS = 2**20
"""A larger mask is judged by some of its rows, unless the program holds it as an array."""
_FEWEST_ROWS = 16
_LEAST_BIAS = -1000.0
"""A lower one hides its score."""


def named(subject: Subject, parts: list[Part]) -> tuple[str, list[Part]]:
    """The name of all that the constant ones among `parts` hide, and those that it stands for."""
    spec, expression, inputs = subject.spec, subject.whole.expression, dict(subject.constants)
    steps = {part: subject.terms.index(part.term) for part in parts if part.term in subject.terms}
    steps = {part: i for part, i in steps.items() if _is_constant(expression, inputs, i)}
    if not steps:
        return "", []
    keeps_keys = isinstance(spec, AttentionBackwardSpec) and spec.keys_are_stationary
    queries, keys = (spec.columns, spec.rows) if keeps_keys else (spec.rows, spec.columns)
    sample = _Sample(expression, inputs, list(steps.values()), queries, keys)

    settled, hidden = [], np.zeros(sample.shape, bool)
    for part, step in steps.items():
        hides = _hidden(part, sample.values[step])
        hidden |= hides
        if hides.any() or part.is_condition:
            settled.append(part)
    if not hidden.any():
        return "", settled
    is_attention = isinstance(spec, AttentionSpec | AttentionBackwardSpec)
    is_computed = is_attention and masks.find(spec.expression) is None
    return sample.name(~hidden) + (", skips no blocks" if is_computed else ""), settled


def _hidden(part: Part, values: Values) -> Values:
    if part.role == "bias":
        return np.asarray(values < _LEAST_BIAS)
    return np.asarray(values != 0 if part.role == "hides" else values == 0)


def _is_constant(expression: Expression, inputs: Inputs, root: int) -> bool:
    def is_known(step: Instruction) -> bool:
        if isinstance(step, Load):
            return step.input in inputs
        if isinstance(step, Operation) and not isinstance(step, Reduction):
            return step.op in constants.POINTWISE
        return isinstance(step, Iota | Constant)

    return all(is_known(expression.instructions[i]) for i in expression.upstream([root]))


class _Sample:
    """Whole rows of the scores, along the axes that some constant steps depend on."""

    def __init__(
        self, expression: Expression, inputs: Inputs, roots: list[int], queries: Axes, keys: Axes
    ) -> None:
        used = frozenset[Axis]().union(*(expression.axes[root] for root in roots))
        needed = sorted(expression.upstream(roots))
        arrays = (inputs[load.input] for i, load in expression.of_type(Load).items() if i in needed)
        budget = max([_MOST_ELEMENTS, *(array.stored_elements for array in arrays)])

        outer, inner = in_order(used.difference(keys)), in_order(used.intersection(keys))
        count = min(extent(outer), max(budget // extent(inner), _FEWEST_ROWS))
        rows = _spread(count, extent(outer))[:, None]
        columns = np.arange(extent(inner))[None, :]
        self._at = _coordinates(rows, outer) | _coordinates(columns, inner)
        self.shape = len(rows), extent(inner)
        self._distance = self._position(row_major(in_order(used.intersection(queries)))) - columns

        self.values: dict[int, Values] = {}
        for i in needed:
            self.values[i] = self._evaluate(expression.instructions[i], inputs)

    def name(self, kept: Values) -> str:
        """`causal`, a `window` with its width, another band, or any other pattern's digest."""
        distance = np.broadcast_to(self._distance, self.shape)
        if kept.any() and min(self.shape) > 1:
            least, most = int(distance[kept].min()), int(distance[kept].max())
            if np.array_equal(kept, (distance >= least) & (distance <= most)):
                return _band(least, most, is_open=most == distance.max())
        digest = hashlib.sha256(np.packbits(kept).tobytes()).hexdigest()[:8]
        return f"constant {digest}, keeps {kept.mean():.0%}"

    def _position(self, index: Index) -> Values:
        return np.asarray(index.offset + sum(self._at[a] * stride for a, stride in index.terms))

    def _evaluate(self, step: Instruction, inputs: Inputs) -> Values:
        if isinstance(step, Load):
            return inputs[step.input].at(self._position(step.index))
        if isinstance(step, Iota):
            return constants.typed(self._position(step.index), step.dtype)
        if isinstance(step, Constant):
            return constants.typed(step.value, step.dtype)
        assert isinstance(step, Operation)
        args = [self.values[arg] for arg in step.args]
        return constants.applied(step.op, dict(step.attributes), args, step.dtype)


def _spread(count: int, size: int) -> Values:
    """Positions from the first to the last. Their steps vary, so they fall in with no period."""
    if count == size:
        return np.arange(size)
    steps = np.arange(count)
    return np.unique([0, size - 1, *(steps * size // count + steps**2 % (size // count))])


def _coordinates(positions: Values, axes: Axes) -> dict[Axis, Values]:
    return {axis: positions // row_major(axes).stride(axis) % axis.size for axis in axes}


def _band(least: int, most: int, is_open: bool) -> str:
    """It keeps the keys that lie from `least` to `most` positions before their query."""
    if least == 0:
        return "causal" if is_open else f"window {most + 1}"
    return f"{least} <= query - key" + ("" if is_open else f" <= {most}")
