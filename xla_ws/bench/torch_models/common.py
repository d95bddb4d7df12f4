"""What the models share. Activations are laid out as in JAX: batch, sequence, heads, head dim."""

from collections.abc import Callable
from typing import Any

import jax
import torch
import torch.nn.functional as F
from jax import Array
from torch import Tensor

from xla_ws.bench.models.common import Tree


def tensors(tree: Tree) -> Tree:
    """A copy of each array, on the same device."""
    return jax.tree.map(lambda x: torch.from_dlpack(x).clone(), tree)


def indices(array: Array) -> Tensor:
    return tensors(array).long()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` has a column for each output. Parameters in f32 are cast, as under autocast."""
    return F.linear(x, weight.to(x.dtype).T, None if bias is None else bias.to(x.dtype))


def dense(p: Tree, x: Tensor) -> Tensor:
    """`p` holds the parameters of Flax's `Dense`."""
    return linear(x, p["kernel"], p["bias"])


def channels_last(images: Tensor) -> Tensor:
    """A view of JAX's images in PyTorch's order of dimensions, which has that memory format."""
    return images.permute(0, 3, 1, 2)


def convolution(p: Tree, x: Tensor, stride: int = 1) -> Tensor:
    """`p` holds the parameters of Flax's `Conv`. They are cast, as under autocast."""
    weight = p["kernel"].permute(3, 2, 0, 1).to(x.dtype, memory_format=torch.channels_last)
    bias = p["bias"].to(x.dtype) if "bias" in p else None
    return F.conv2d(x, weight, bias, stride, padding=weight.shape[-1] // 2)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def attention(q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool) -> Tensor:
    """The heads of its result are side by side."""
    is_grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=is_grouped)
    return out.transpose(1, 2).flatten(2)


def frequencies(count: int, device: torch.device) -> Tensor:
    return 10_000.0 ** (-torch.arange(count, device=device) / count)


class Rope:
    """The rotary embedding. Its tables are computed once, and not in each step."""

    def __init__(self, seq: int, head_dim: int, device: torch.device) -> None:
        angle = torch.arange(seq, device=device)[:, None, None] * frequencies(head_dim // 2, device)
        self.cos, self.sin = angle.cos(), angle.sin()

    def __call__(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        halves = a * self.cos - b * self.sin, a * self.sin + b * self.cos
        return torch.cat([half.to(x.dtype) for half in halves], -1)


def squared_error(predicted: Tensor, noise: Tensor) -> Tensor:
    return F.mse_loss(predicted.float(), noise.float(), reduction="none").mean(-1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss of each target, in f32."""
    each = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="none")
    return each.view(targets.shape)
