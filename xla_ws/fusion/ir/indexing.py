"""Index maps: where each point of a tile space lies in a tensor.

An `Index` is a position in a tensor's row-major order, affine in the space's axes. So a reshape
leaves it as it is, and a transpose, a slice or a broadcast is arithmetic on its strides. A space
starts with as few axes as it can, and an axis is cut in two when some tensor needs that.

For a 4 x 6 tile with the axes `i` and `j`, an array of that shape is read at `6 * i + j`, its
transpose at `i + 4 * j`, and a bias at `j`. If the tile is reshaped to 4 x 2 x 3 and then
transposed, `j` is cut into an axis of size 2 and one of size 3, each with a stride of its own.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xla_ws.hlo.graph import Node


class Axis(NamedTuple):
    """A digit of a flat range: `position // unit % size`."""

    range: str
    unit: int
    size: int


type Axes = tuple[Axis, ...]


def extent(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def in_order(axes: Iterable[Axis]) -> Axes:
    """Outermost first."""
    return tuple(sorted(axes, reverse=True))


@dataclass(frozen=True)
class Index:
    """The position `offset + sum(stride * axis)`."""

    offset: int = 0
    terms: tuple[tuple[Axis, int], ...] = ()
    """Each axis that the position depends on, with its stride."""

    @functools.cached_property
    def axes(self) -> Axes:
        return tuple(axis for axis, _ in self.terms)

    @property
    def nesting(self) -> Axes:
        """Its axes as they lie in memory, outermost first."""
        return self.nested(self.axes)

    def nested(self, axes: Iterable[Axis]) -> Axes:
        """Any axes, by falling stride."""
        return tuple(sorted(axes, key=self.stride, reverse=True))

    def stride(self, axis: Axis) -> int:
        return dict(self.terms).get(axis, 0)

    def __add__(self, other: "Index") -> "Index":
        return Index(self.offset + other.offset, tuple(sorted(self.terms + other.terms)))

    def __mul__(self, factor: int) -> "Index":
        return Index(self.offset * factor, tuple((a, s * factor) for a, s in self.terms))


@functools.lru_cache(maxsize=4096)
def row_major(axes: Axes) -> Index:
    """The position in a dense array that has one dimension for each of `axes`."""
    return Index(0, tuple(sorted((axis, extent(axes[i + 1 :])) for i, axis in enumerate(axes))))


def runs(axes: Axes, indices: Sequence[Index]) -> list[Axes]:
    """Cuts `axes` into the longest runs that are one strided dimension under all the `indices`.

    Axes of sizes 2, 3 and 4 with strides 100, 4 and 1 make two runs: the first, and the other two.
    """

    def are_adjacent(outer: Axis, inner: Axis) -> bool:
        return all(index.stride(outer) == index.stride(inner) * inner.size for index in indices)

    result: list[Axes] = []
    for axis in axes:
        if result and are_adjacent(result[-1][-1], axis):
            result[-1] += (axis,)
        else:
            result.append((axis,))
    return result


def with_axes[T](node: T, replacement: Callable[[Axis], Axes]) -> T:
    """Replaces each axis in an index, an instruction or a spec, by some of the same extent."""
    result: Any = node
    if isinstance(node, Index):
        terms = (row_major(replacement(axis)) * stride for axis, stride in node.terms)
        result = sum(terms, Index(node.offset))
    elif isinstance(node, Axis):
        (result,) = replacement(node)
    elif isinstance(node, tuple):
        each = (
            replacement(x) if isinstance(x, Axis) else [with_axes(x, replacement)] for x in node
        )
        result = tuple(itertools.chain.from_iterable(each))
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (field.name for field in dataclasses.fields(node) if field.compare)
        fields = {name: with_axes(getattr(node, name), replacement) for name in names}
        result = dataclasses.replace(node, **fields)
    return result


class Inexpressible(Exception):
    """No affine index describes this."""


class _Cut(Exception):
    """An index would be affine if `axis` were two axes, of which the inner has the size `inner`."""

    def __init__(self, axis: Axis, inner: int) -> None:
        self.range, self.unit = axis.range, axis.unit * inner


class Space:
    """Named flat ranges, each cut into axes. At first there is one for each dimension."""

    def __init__(self, **shapes: Sequence[int]) -> None:
        self._cuts = {
            name: {math.prod(shape[i:]) for i in range(len(shape) + 1)}
            for name, shape in shapes.items()
        }

    @classmethod
    def of(cls, axes: Iterable[Axis]) -> "Space":
        """The space in which some axes lie, to cut them further."""
        space = cls()
        for axis in axes:
            space._cuts.setdefault(axis.range, set()).update((axis.unit, axis.unit * axis.size))
        return space

    def pieces(self, axis: Axis) -> Axes:
        """The axes that an earlier one has been cut into since. One that it lacks stays whole."""
        end = axis.unit * axis.size
        if not self._cuts.get(axis.range, set()).issuperset((axis.unit, end)):
            return (axis,)
        return tuple(x for x in self.axes(axis.range) if axis.unit <= x.unit < end) or (axis,)

    def axes(self, name: str) -> Axes:
        """Outermost first."""
        pairs = itertools.pairwise(sorted(self._cuts[name], reverse=True))
        return tuple(Axis(name, inner, outer // inner) for outer, inner in pairs)

    def index(self, name: str) -> Index:
        return row_major(self.axes(name))

    def inner(self, size: int) -> Axes:
        """The range of a dot's sum, or of its features. Dots share it, and so share operands."""
        return self._range(f"inner{size}", size)

    def groups(self, count: int) -> Axes:
        """The range that counts the groups of a ragged dot's rows."""
        return self._range(f"groups{count}", count)

    def _range(self, name: str, size: int) -> Axes:
        self._cuts.setdefault(name, {1, size})
        return self.axes(name)

    def refined_for[T](self, build: Callable[[], T]) -> T:
        """Runs `build` again after each cut that it turns out to need."""
        while True:
            try:
                return build()
            except _Cut as cut:
                if cut.range not in self._cuts:
                    raise Inexpressible from None
                self._cuts[cut.range].add(cut.unit)


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def ravel(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The flat position of the element that has these coordinates."""
    return _ravel(tuple(coordinates), tuple(shape))


@functools.lru_cache(maxsize=4096)
def _ravel(coordinates: tuple[Index, ...], shape: tuple[int, ...]) -> Index:
    pairs = zip(coordinates, row_major_strides(shape), strict=True)
    return sum((coordinate * stride for coordinate, stride in pairs), Index())


def unravel(index: Index, shape: Sequence[int]) -> list[Index]:
    """The coordinates of a flat position. Call it within `Space.refined_for`: it may need a cut."""
    return list(_unravel(index, tuple(shape)))


@functools.lru_cache(maxsize=4096)
def _unravel(index: Index, shape: tuple[int, ...]) -> tuple[Index, ...]:
    dimensions = zip(shape, row_major_strides(shape), strict=True)
    return tuple(_coordinate(index, size, unit) for size, unit in dimensions)


def _coordinate(index: Index, size: int, unit: int) -> Index:
    """`index // unit % size`, which is affine only if nothing carries between dimensions."""
    span = size * unit
    terms = [(axis, stride) for axis, stride in index.terms if unit <= stride < span]
    for axis, stride in terms:
        if stride % unit:
            raise Inexpressible
        reaches_the_next_dimension = stride * (axis.size - 1) >= span
        if reaches_the_next_dimension and span % stride == 0:
            inner = span // stride
            if axis.size % inner:
                raise Inexpressible
            raise _Cut(axis, inner)
    coordinate = Index(index.offset // unit % size, tuple((a, s // unit) for a, s in terms))
    last = coordinate.offset + sum(stride * (axis.size - 1) for axis, stride in coordinate.terms)
    if last >= size:
        raise Inexpressible
    return coordinate


def before(view: Node, index: Index) -> Index:
    """The position in a view's operand that holds the view's element at `index`."""
    if view.op == "reshape":
        return index
    shape, attributes = view.operands[0].shape, view.attributes
    at = unravel(index, view.shape)
    if view.op == "transpose":
        return ravel([at[attributes["permutation"].index(d)] for d in range(len(shape))], shape)
    if view.op == "slice":
        slices = zip(at, attributes["starts"], attributes["strides"], strict=True)
        return ravel([i * stride + Index(start) for i, start, stride in slices], shape)
    kept = zip(attributes["dimensions"], shape, strict=True)
    return ravel([at[d] if size > 1 else Index() for d, size in kept], shape)


def after(node: Node, index: Index) -> Index:
    """The inverse of `before`, for a node that keeps every element once."""
    if node.op not in ("broadcast", "transpose"):
        return index
    if node.size != node.operands[0].size:
        raise Inexpressible
    at = unravel(index, node.operands[0].shape)
    if node.op == "broadcast":
        moved = dict(zip(node.attributes["dimensions"], at, strict=True))
        return ravel([moved.get(d, Index()) for d in range(len(node.shape))], node.shape)
    return ravel([at[d] for d in node.attributes["permutation"]], node.shape)


def parts(join: Node) -> int:
    """How many equal parts a concatenation or a pad is made of."""
    d = join.attributes["dimension"]
    return join.shape[d] // join.operands[0].shape[d]


def joined(join: Node, index: Index, part: int) -> Index:
    """Where a join has the element at `index` of one of its parts."""
    shape, d = join.operands[0].shape, join.attributes["dimension"]
    at = unravel(index, shape)
    at[d] += Index(part * shape[d])
    return ravel(at, join.shape)


def in_parts(join: Node, index: Index) -> tuple[Index, Index]:
    """The number of the part that a join's element at `index` lies in, and its place there."""
    shape, d = join.operands[0].shape, join.attributes["dimension"]
    at = unravel(index, (*shape[:d], parts(join), *shape[d:]))
    part = at.pop(d)
    return part, ravel(at, shape)


def unjoined(join: Node, index: Index) -> tuple[Node, Index]:
    """The operand that a join's elements at `index` all come from, and their place in it."""
    part, within = in_parts(join, index)
    if part.terms:
        raise Inexpressible
    if join.op != "pad":
        return join.operands[part.offset], within
    padded, fill = join.operands
    if part.offset * padded.shape[join.attributes["dimension"]] == join.attributes["start"]:
        return padded, within
    return fill, Index()


def reduced(reduction: Node, operand: Index) -> tuple[Index, Axes]:
    """Where the element at `operand` goes in a reduction's result, and the axes that it loses."""
    dimensions = reduction.attributes["dimensions"]
    at = unravel(operand, reduction.operands[0].shape)
    kept = ravel([x for d, x in enumerate(at) if d not in dimensions], reduction.shape)
    return kept, in_order(set(operand.axes) - set(kept.axes))


def unreduced(reduction: Node, index: Index, operand: Index) -> Index:
    """The position in a reduction's operand that goes to `index` in its result.

    Along the reduced dimensions it has the coordinates of `operand`.
    """
    shape, dimensions = reduction.operands[0].shape, reduction.attributes["dimensions"]
    kept, summed = iter(unravel(index, reduction.shape)), unravel(operand, shape)
    if set(index.axes) & {axis for d in dimensions for axis in summed[d].axes}:
        raise Inexpressible
    return ravel([summed[d] if d in dimensions else next(kept) for d in range(len(shape))], shape)
