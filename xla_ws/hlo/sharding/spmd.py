"""The shardings under which an operation needs nothing from another device."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xla_ws.errors import Refusal
from xla_ws.hlo.graph import CONVOLUTION, JOINS, RAGGED_DOT, Convolution, DotAttributes
from xla_ws.hlo.sharding.mesh import MeshAxes, Sharding, count, spelled, without

type Shape = tuple[int, ...]
type _Links = Sequence[int | None]
"""For each dimension of an operand, the dimension of the result that runs along it, or None."""


@dataclass(frozen=True)
class Operation:
    """A known node's `op` and `attributes`, at the shapes of the whole arrays."""

    op: str
    attributes: Mapping[str, Any]
    operands: Sequence[Shape]
    shape: Shape
    devices: int

    def natural(self, given: Sequence[Sharding]) -> Sharding:
        """The result's sharding, from the operands'. The first to have an axis wins."""
        if self.op == "reshape":
            return given[0].reshaped(self.operands[0], self.shape)
        if self.op == RAGGED_DOT:
            return Sharding.replicated(len(self.shape))
        dimensions: list[MeshAxes] = [()] * len(self.shape)
        for sharding, links in zip(given, self._links(), strict=True):
            for axes, d in zip(sharding.dimensions, links, strict=True):
                is_unused = set(axes).isdisjoint(sum(dimensions, ()))
                if d is not None and not dimensions[d] and is_unused:
                    dimensions[d] = axes
        return Sharding(tuple(dimensions))

    def placed(
        self, given: Sequence[Sharding], wanted: Sharding
    ) -> tuple[list[Sharding], Sharding]:
        """The shardings of the operands and the result, as XLA would choose them.

        The operands come as `given`, and the result should be as `wanted`. Raises `Refusal` if XLA
        would move data between devices in a way of its own.
        """
        if self.op == "dot":
            return self._dot(given, wanted)
        if self.op == CONVOLUTION:
            _check_windows_are_whole(self.attributes["dot"].convolution, *given[:2], wanted)
            return self._dot(given, wanted)
        if self.op == RAGGED_DOT:
            if any(sharding.axes for sharding in (*given, wanted)):
                raise Refusal(
                    "sharded-ragged-dot",
                    "XLA chooses how to partition a ragged dot: put it in a shard_map",
                )
            return list(given), wanted
        if self.op == "reduce":
            summed = sum((given[0].dimensions[d] for d in self.attributes["dimensions"]), ())
            return list(given), Sharding(self.natural(given).dimensions, summed)
        if self.op == "reshape":
            needed = [wanted.reshaped(self.shape, self.operands[0])]
        else:
            needed = [_along(wanted, links) for links in self._links()]
        if self.op in ("reshape", "slice", *JOINS):
            is_kept = set(needed[0].axes) == set(wanted.axes)
            if not is_kept or not all(map(Sharding.holds, given, needed)):
                raise Refusal("xla-moves-shards", f"its {self.op} crosses shards")
        return needed, wanted

    def _dot(self, given: Sequence[Sharding], wanted: Sharding) -> tuple[list[Sharding], Sharding]:
        """A sum that both operands cut alike stays cut. Any other axis must be the result's."""
        spec: DotAttributes = self.attributes["dot"]
        lhs, rhs = given
        shared = [
            lhs.dimensions[i] if lhs.dimensions[i] == rhs.dimensions[j] else ()
            for i, j in zip(*spec.contracted, strict=True)
        ]
        partial = sum(shared, ())
        for sharding in given:
            if idle := without(sharding.axes, wanted.axes + partial):
                raise Refusal(
                    "xla-moves-shards",
                    f"an operand is sharded over {spelled(idle)} and its result is not, so XLA"
                    " chooses which of them to gather",
                )
        result = Sharding(tuple(_before(axes, partial) for axes in wanted.dimensions), partial)
        needed = []
        for links, contracted in zip(self._links(), spec.contracted, strict=True):
            dimensions = dict(enumerate(_along(result, links).dimensions))
            dimensions |= zip(contracted, shared, strict=True)
            needed.append(Sharding(tuple(dimensions.values())))
        # If the result is cut along one dimension only, XLA moves the operands as a kernel would.
        is_direct = all(x.holds(y) or y.holds(x) for x, y in zip(given, needed, strict=True))
        if not is_direct and sum(map(bool, result.dimensions)) > 1:
            raise Refusal(
                "xla-moves-shards",
                "an operand is sharded unlike its result, so XLA chooses how to move it",
            )
        return needed, result

    def needless_gathers(self, given: Sequence[Sharding], result: Sharding) -> Iterator[int]:
        """The sides of a dot that XLA does not gather, as it can split the sum another way."""
        spare = self.devices // count(result.axes + result.partial)
        for side, contracted in enumerate(self.attributes["dot"].contracted):
            summed = sum((given[side].dimensions[d] for d in contracted), ())
            parts = count(without(summed, result.partial))
            is_large = math.prod(self.operands[side]) > math.prod(result.local(self.shape))
            if parts > 1 and spare % parts == 0 and is_large:
                yield side

    def _links(self) -> list[_Links]:
        """The links of each operand."""
        if self.op == "dot":
            return self._dot_links(self.attributes["dot"])
        if self.op == CONVOLUTION:
            return self._convolution_links(self.attributes["dot"].convolution)
        if self.op == "transpose":
            return [[self.attributes["permutation"].index(d) for d in range(len(self.shape))]]
        if self.op == "broadcast":
            return [self._where_sizes_agree(self.attributes["dimensions"], self.operands[0])]
        if self.op == "reduce":
            dimensions = range(len(self.operands[0]))
            kept = [d for d in dimensions if d not in self.attributes["dimensions"]]
            return [[kept.index(d) if d in kept else None for d in dimensions], ()]
        return [self._where_sizes_agree(range(len(shape)), shape) for shape in self.operands]

    def _where_sizes_agree(self, dimensions: Sequence[int], shape: Shape) -> _Links:
        pairs = zip(dimensions, shape, strict=True)
        return [d if size == self.shape[d] else None for d, size in pairs]

    def _dot_links(self, spec: DotAttributes) -> list[_Links]:
        """A result has the batch dimensions, then the left operand's others, then the right's."""
        free = iter(range(len(spec.batch[0]), len(self.shape)))
        sides: list[_Links] = []
        for shape, batch, contracted in zip(
            self.operands, spec.batch, spec.contracted, strict=True
        ):
            links: list[int | None] = []
            for d in range(len(shape)):
                if d in batch:
                    links.append(batch.index(d))
                else:
                    links.append(None if d in contracted else next(free))
            sides.append(links)
        return sides

    def _convolution_links(self, convolution: Convolution) -> list[_Links]:
        links: list[list[int | None]] = [[None] * len(shape) for shape in self.operands]
        for side, (own, result) in enumerate((convolution.batch, convolution.features)):
            links[side][own] = result
        return list(links)


def _check_windows_are_whole(convolution: Convolution, *shardings: Sharding) -> None:
    """`shardings` are those of the input, the kernel and the result."""
    spatial = ((x.input, x.kernel, x.result) for x in convolution.spatial)
    if any(x.dimensions[d] for own in spatial for x, d in zip(shardings, own, strict=True)):
        raise Refusal("xla-moves-shards", "a spatial dimension is sharded, so XLA exchanges halos")
    if convolution.groups > 1 or convolution.is_dynamic:
        raise Refusal("xla-moves-shards", "XLA chooses how to partition such a convolution")


def _along(result: Sharding, links: _Links) -> Sharding:
    """The sharding of an operand that is cut just as the result is."""
    return Sharding(tuple(() if d is None else result.dimensions[d] for d in links))


def _before(axes: MeshAxes, others: MeshAxes) -> MeshAxes:
    """The leading `axes`, up to the first that is among the `others`."""
    return axes[: next((n for n, axis in enumerate(axes) if axis in others), len(axes))]
