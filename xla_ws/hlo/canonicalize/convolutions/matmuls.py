"""Rewrites the convolutions that are matmuls, and folds zero padding into the others.

If no element of the input meets two taps, its patches are only a view of it. That is so for a
kernel of 1x1, for a ViT's patch embedding, and for the gradient of either's kernel:

    conv(x[n, 224, c], w[16, c, o], stride=16)    ->    dot(x[n, 14, 16, c], w)

If no element of the result does, as in their other gradient, it is a view of a dot's result.
"""

import math
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes, jax_internals
from xla_ws.hlo import annotations, build, convolutions, decode, flow, frontend, walk
from xla_ws.hlo.graph import Convolution, Spatial

_CONVOLUTION = "stablehlo.convolution"
_FAST_CHANNELS = 8
"""cuDNN is slow on patches whose channels are no multiple of this."""
_WORTH_A_COPY = 32
"""With fewer channels and features, rearranging the patches may take longer than cuDNN does."""


class _Cut(NamedTuple):
    """A dimension as some `periods`, with only the first `used` elements of each."""

    periods: int
    period: int
    used: int


def rewrite(module: ir.Module) -> bool:
    """Says whether the module is now faster even if nothing in it is fused."""
    is_faster = False
    for op in jax_internals.operations_named(module, _CONVOLUTION):
        types = {decode.array_type(x)[1] for x in (*op.operands, op.result)}
        is_plain = types <= {dtypes.F32, *dtypes.HALVES} and not frontend.pin(op)
        if not is_plain or convolutions.decoded(op).groups > 1:
            continue
        with ir.InsertionPoint(op), op.location:
            _fold_padding(op)
            convolution = convolutions.decoded(op)
            is_slow = _is_slow_in_cudnn(op, convolution)
            if _needs_a_transpose(op, convolution) and not is_slow:
                continue
            if value := _of_patches(op, convolution) or _into_patches(op, convolution):
                is_faster |= is_slow
                frontend.replace(op, value)
                op.erase()
    return is_faster


def _fold_padding(op: ir.Operation) -> None:
    """XLA does the same."""
    pad, spatial = walk.owner(op.operands[0]), convolutions.decoded(op).spatial
    if not pad or pad.name != "stablehlo.pad" or flow.number(pad.operands[1]) != 0:
        return
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    low, high, interior = (list(pad.attributes[name]) for name in names)
    padded = {d for d, edges in enumerate(zip(low, high, strict=True)) if any(edges)}
    if any(interior) or min(low + high) < 0:
        return
    if not padded <= {x.input for x in spatial if x.input_dilation == 1}:
        return
    own = convolutions.padding(op, len(spatial))
    edges = [(a + low[x.input], b + high[x.input]) for x, (a, b) in zip(spatial, own, strict=True)]
    op.operands[0] = pad.operands[0]
    op.attributes["padding"] = ir.DenseIntElementsAttr.get(np.array(edges, np.int64))


def _is_slow_in_cudnn(op: ir.Operation, convolution: Convolution) -> bool:
    """Whether it has patches of a few channels, or XLA would write out its dilated input."""
    image, kernel = op.operands
    channels = image.type.shape[convolution.stored_channels]
    narrow, wide = sorted((channels, op.result.type.shape[convolution.features[1]]))
    is_dilated = any(x.input_dilation > 1 for x in convolution.spatial)
    is_written_out = is_dilated and _reversal(kernel) is None
    has_patches = any(_has_patches(op, x) for x in convolution.spatial)
    return has_patches and wide >= _WORTH_A_COPY and (is_written_out or narrow % _FAST_CHANNELS > 0)


def _needs_a_transpose(op: ir.Operation, convolution: Convolution) -> bool:
    """A dot does for patches of several rows, or for channels that are not last. cuDNN does not."""
    image, spatial = op.operands[0].type.shape, convolution.spatial
    is_last = len(image) - 1 in (convolution.batch[0], convolution.channels[0])
    has_pixels = math.prod(image[x.input] for x in spatial) > 1
    return (has_pixels and not is_last) or any(_has_patches(op, x) for x in spatial[:-1])


def _has_patches(op: ir.Operation, x: Spatial) -> bool:
    """Whether there are several along a dimension, each of several elements."""
    return min(op.operands[1].type.shape[x.kernel], op.result.type.shape[x.result]) > 1


def _of_patches(op: ir.Operation, convolution: Convolution) -> ir.Value | None:
    """The dot of the input's patches with the kernel, if they do not overlap."""
    image, kernel = op.operands
    if any(x.input_dilation > 1 or x.is_reversed for x in convolution.spatial):
        return None
    cuts, names = {}, _names(convolution, 0)
    for n, x in enumerate(convolution.spatial):
        positions, taps = op.result.type.shape[x.result], kernel.type.shape[x.kernel]
        if positions == 1 or (taps > 1 and x.stride == 1 and positions <= x.kernel_dilation):
            cuts[x.input] = _Cut(taps, x.kernel_dilation, positions)
            names[x.input] = [f"tap{n}", f"position{n}"]
        elif taps == 1 or (x.kernel_dilation == 1 and taps <= x.stride):
            cuts[x.input] = _Cut(positions, x.stride, taps)
            names[x.input] = [f"position{n}", f"tap{n}"]
        else:
            return None
    for x in sorted(convolution.spatial, key=lambda x: -x.input):
        image = _cut(image, x.input, x.padding, cuts[x.input])
    kernel = _reversed(kernel, [])
    product = _dot(op, _Named.of(image, names), _Named.of(kernel, _names(convolution, 1)))
    return product.arranged(_names(convolution, 2), op.result.type.shape)


def _into_patches(op: ir.Operation, convolution: Convolution) -> ir.Value | None:
    """A transposed convolution whose taps do not overlap gives a patch for each input element."""
    image, kernel = op.operands
    for x in convolution.spatial:
        is_plain = x.stride == x.kernel_dilation == 1 and not x.is_reversed
        if not is_plain or kernel.type.shape[x.kernel] > x.input_dilation:
            return None
    names, patches = _names(convolution, 0), _names(convolution, 2)
    for n, x in enumerate(convolution.spatial):
        names[x.input], patches[x.result] = [f"position{n}"], [f"position{n}", f"tap{n}"]
    kernel = _reversed(kernel, [x.kernel for x in convolution.spatial])
    product = _dot(op, _Named.of(image, names), _Named.of(kernel, _names(convolution, 1)))
    value = product.arranged(patches)
    for x in sorted(convolution.spatial, key=lambda x: x.result):
        value = _spread(value, x, op.result.type.shape[x.result])
    return value


def _names(convolution: Convolution, array: int) -> dict[int, list[str]]:
    """Names for the dimensions of the input, the kernel or the result, as in an einsum."""
    batch, features = convolution.batch, convolution.features
    channels, spatial = convolution.channels, convolution.spatial
    return [
        {batch[0]: ["batch"], channels[0]: ["channel"]},
        {features[0]: ["feature"], channels[1]: ["channel"]}
        | {x.kernel: [f"tap{n}"] for n, x in enumerate(spatial)},
        {batch[1]: ["batch"], features[1]: ["feature"]}
        | {x.result: [f"position{n}"] for n, x in enumerate(spatial)},
    ][array]


class _Named(NamedTuple):
    """An array with a name for each dimension."""

    value: ir.Value
    names: list[str]

    @classmethod
    def of(cls, value: ir.Value, names: dict[int, list[str]]) -> "_Named":
        return cls(value, [name for d in sorted(names) for name in names[d]])

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.names, self.value.type.shape, strict=True))

    def squeezed(self) -> "_Named":
        kept = {name: size for name, size in self.sizes.items() if size > 1 or name == "channel"}
        return _Named(build.reshaped(self.value, list(kept.values())), list(kept))

    def arranged(self, names: dict[int, list[str]], shape: list[int] | None = None) -> ir.Value:
        """With a dimension for each of `names`, in their order."""
        wanted = [name for d in sorted(names) for name in names[d]]
        order = [self.names.index(name) for name in wanted if name in self.names]
        value = self.value if order == sorted(order) else stablehlo.transpose(self.value, order)
        return build.reshaped(value, shape or [self.sizes.get(name, 1) for name in wanted])


def _dot(op: ir.Operation, lhs: _Named, rhs: _Named) -> _Named:
    """It sums over the names that both have, and takes the place of `op`."""
    lhs, rhs = lhs.squeezed(), rhs.squeezed()
    summed = [name for name in lhs.names if name in rhs.names]
    kept = {name: size for name, size in (lhs.sizes | rhs.sizes).items() if name not in summed}
    contracted = ([x.names.index(name) for name in summed] for x in (lhs, rhs))
    precisions = [stablehlo.PrecisionAttr.get(name) for name in decode.precision_names(op)]
    value = stablehlo.dot_general(
        build.like(op.result, list(kept.values())),
        lhs.value,
        rhs.value,
        stablehlo.DotDimensionNumbers.get([], [], *contracted),
        precision_config=ir.ArrayAttr.get(precisions) if precisions else None,
    )
    annotations.move(op, value.owner.operation)
    frontend.add(value.owner.operation, frontend.inheritable([op]))
    return _Named(value, list(kept))


def _cut(value: ir.Value, dimension: int, padding: int, cut: _Cut) -> ir.Value:
    """Makes two dimensions of one."""
    value = _shifted(value, dimension, padding, cut.periods * cut.period)
    shape = list(value.type.shape)
    shape[dimension : dimension + 1] = cut.periods, cut.period
    return _shifted(build.reshaped(value, shape), dimension + 1, 0, cut.used)


def _spread(value: ir.Value, x: Spatial, length: int) -> ir.Value:
    """Makes one dimension of two, which count the patches and the elements in each."""
    shape = list(value.type.shape)
    count, taps = shape[x.result : x.result + 2]
    shape[x.result : x.result + 2] = [count * x.input_dilation]
    value = build.reshaped(_shifted(value, x.result + 1, 0, x.input_dilation), shape)
    return _shifted(value, x.result, x.padding - (taps - 1), length)


def _shifted(value: ir.Value, dimension: int, shift: int, length: int) -> ir.Value:
    """`length` elements along a dimension, of which the first `shift` and any new ones are zero."""
    size = value.type.shape[dimension]
    if shift <= 0 and length - shift <= size:
        return value if length == size else build.part(value, dimension, -shift, length - shift)
    low, high, none = ([0] * value.type.rank for _ in range(3))
    low[dimension], high[dimension] = shift, length - shift - size
    return stablehlo.pad(value, build.scalar(0, value.type.element_type), low, high, none)


def _reversal(kernel: ir.Value) -> ir.Operation | None:
    op = walk.owner(kernel)
    return op if op and op.name == "stablehlo.reverse" else None


def _reversed(kernel: ir.Value, dimensions: list[int]) -> ir.Value:
    """It merges with an earlier reversal, such as that of a gradient."""
    left = {d for d in dimensions if kernel.type.shape[d] > 1}
    if op := _reversal(kernel):
        kernel = op.operands[0]
        left ^= {d for d in op.attributes["dimensions"] if kernel.type.shape[d] > 1}
    return stablehlo.reverse(kernel, sorted(left)) if left else kernel
