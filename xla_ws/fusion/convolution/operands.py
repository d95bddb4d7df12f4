"""Finds the elements that a convolution multiplies for one element of its result."""

import dataclasses
import math
from collections.abc import Sequence

from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.convolution import upsampling
from xla_ws.fusion.ir.indexing import Axes, Index, ravel, row_major, unravel
from xla_ws.fusion.ir.instructions import Coordinate, Dot, Load, Patches
from xla_ws.hlo.graph import Convolution, Node, Spatial

type _Coordinates = dict[int, Coordinate]
"""For each dimension of an operand."""


class ConvolutionExtractor(Extractor):
    def _dot(self, node: Node, index: Index) -> Dot:
        """The sum runs over one operand's spatial dimensions, and the other is read in patches."""
        self.dots[node] = None
        convolution: Convolution = node.attributes["dot"].convolution
        image, (kernel, spatial) = node.operands[0], _unreversed(node.operands[1], convolution)
        result = unravel(index, node.shape)
        sums_over_input = _sums_over_input(node, convolution)
        lengths = [
            image.shape[x.input] if sums_over_input else kernel.shape[x.kernel] for x in spatial
        ]
        channels = image.shape[convolution.channels[0]]
        over = self._space.inner(math.prod(lengths) * channels)
        *summed, channel = unravel(row_major(over), (*lengths, channels))

        lhs = {convolution.batch[0]: result[convolution.batch[1]], convolution.channels[0]: channel}
        rhs = {
            convolution.features[0]: result[convolution.features[1]],
            convolution.channels[1]: channel,
        }
        if sums_over_input:
            lhs |= {x.input: i for x, i in zip(spatial, summed, strict=True)}
            taps = {
                x.kernel: _tap(x, result[x.result], lhs[x.input], kernel.shape[x.kernel])
                for x in spatial
            }
            plain = {d: Coordinate(at, kernel.shape[d]) for d, at in rhs.items()}
            loads = self._whole(image, lhs), self._in_patches(kernel, plain, taps, over)
        else:
            rhs |= {x.kernel: tap for x, tap in zip(spatial, summed, strict=True)}
            elements = {
                x.input: _element(x, result[x.result], rhs[x.kernel], node) for x in spatial
            }
            if upsampled := upsampling.before(node):
                image = upsampled.source
                for x in spatial:
                    factor = upsampled.factors[x.input]
                    _cut_into_phases(result[x.result], node.shape[x.result], factor)
                    at, size = elements[x.input].at, elements[x.input].size
                    elements[x.input] = Coordinate(at, size // factor, factor, is_repeated=True)
            plain = {d: Coordinate(at, node.operands[0].shape[d]) for d, at in lhs.items()}
            loads = self._in_patches(image, plain, elements, over), self._whole(kernel, rhs)
        return Dot(*loads, node.dtype, over, node.locate())

    def _whole(self, operand: Node, at: dict[int, Index]) -> Load:
        return self.dot_operand(operand, ravel([at[d] for d in sorted(at)], operand.shape))

    def _in_patches(
        self, operand: Node, plain: _Coordinates, sliding: _Coordinates, over: Axes
    ) -> Load:
        """It reads from behind transposes, reshapes and widenings.

        Of the two `plain` dimensions, the later one in memory counts as the channels.
        """
        known = sliding | plain
        order = sorted(known)
        shape = tuple(known[d].size for d in order)
        for node in dot_nodes.lineage(operand):
            if node.op == "transpose" and node.shape == shape:
                permutation, shape = node.attributes["permutation"], node.operands[0].shape
                order = [order[permutation.index(d)] for d in range(len(order))]
            elif node.op not in ("reshape", "convert"):
                break
        patches = Patches(tuple(known[d] for d in order), max(map(order.index, plain)))
        index = row_major(_nesting(patches, over))
        return dataclasses.replace(self._load(node, index), patches=patches)


def _unreversed(kernel: Node, convolution: Convolution) -> tuple[Node, Sequence[Spatial]]:
    """The input's gradient reverses the kernel. The taps can run backwards in its place."""
    dimensions = set(kernel.attributes.get("reverses", ()))
    if not dimensions or not dimensions <= {x.kernel for x in convolution.spatial}:
        return kernel, convolution.spatial
    if kernel.operands[0].sharding != kernel.sharding:
        return kernel, convolution.spatial
    return kernel.operands[0], [
        dataclasses.replace(x, is_reversed=x.is_reversed != (x.kernel in dimensions))
        for x in convolution.spatial
    ]


def _sums_over_input(node: Node, convolution: Convolution) -> bool:
    """The gradient of a transposed convolution's kernel does, or most of its terms were zero."""
    spatial, kernel = convolution.spatial, node.operands[1]
    if all(x.input_dilation == 1 for x in spatial):
        return False
    taps = math.prod(kernel.shape[x.kernel] for x in spatial)
    is_gradient = taps > math.prod(node.shape[x.result] for x in spatial)
    return is_gradient and all(x.kernel_dilation == 1 for x in spatial)


def _element(x: Spatial, position: Index, tap: Index, node: Node) -> Coordinate:
    """The input's element that a tap meets."""
    image, kernel = node.factors
    if x.is_reversed:
        tap = _from_the_end(tap, kernel.shape[x.kernel])
    if x.input_dilation > 1 and x.stride == 1 and node.shape[x.result] % x.input_dilation == 0:
        _cut_into_phases(position, node.shape[x.result], x.input_dilation)
    at = position * x.stride + tap * x.kernel_dilation + Index(-x.padding)
    return Coordinate(at, image.shape[x.input], x.input_dilation)


def _cut_into_phases(position: Index, size: int, period: int) -> None:
    """Gives an axis to a position modulo `period`, so that a tile can have one value of that."""
    unravel(position, (size // period, period))


def _tap(x: Spatial, position: Index, element: Index, taps: int) -> Coordinate:
    """The tap that meets an element of the input."""
    at = element * x.input_dilation + position * -x.stride + Index(x.padding)
    return Coordinate(_from_the_end(at, taps) if x.is_reversed else at, taps)


def _from_the_end(position: Index, size: int) -> Index:
    return position * -1 + Index(size - 1)


def _nesting(patches: Patches, over: Axes) -> Axes:
    """The axes of the array of all patches. The side that has the channels comes last."""
    channels = patches.channels.at.nesting
    axes = [axis for x in patches.pixels for axis in x.at.nesting]
    are_summed = not set(channels).isdisjoint(over)
    return (*sorted(axes, key=lambda axis: (axis in over) == are_summed), *channels)
