"""PyTorch's compiled FlexAttention, as an optional peer."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from absl import logging
from jax import Array


@dataclass(frozen=True)
class Pending:
    """Results on PyTorch's stream, which `jax.block_until_ready` can wait for."""

    torch: Any
    tensors: tuple[Any, ...]

    def block_until_ready(self) -> "Pending":
        self.torch.cuda.synchronize()
        return self

    def arrays(self) -> list[Array]:
        return [
            jax.dlpack.from_dlpack(x.detach().transpose(1, 2).contiguous()) for x in self.tensors
        ]


def attention(
    *arrays: Array, causal: bool, cap: float | None = None, scale: float | None = None
) -> Callable[..., Pending] | None:
    """Takes q, k, v and perhaps a cotangent. Gives None without a CUDA build of PyTorch."""
    try:
        torch = importlib.import_module("torch")
        flex = importlib.import_module("torch.nn.attention.flex_attention")
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    q, k, v, *cotangent = (torch.from_dlpack(x).clone().transpose(1, 2) for x in arrays)
    qkv = [x.requires_grad_(bool(cotangent)) for x in (q, k, v)]
    variant: dict[str, Any] = {"scale": scale}
    if cap:
        variant["score_mod"] = lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    if causal:
        sizes = None, None, q.shape[2], k.shape[2]
        variant["block_mask"] = flex.create_block_mask(lambda b, h, i, j: j <= i, *sizes)
    compiled = torch.compile(flex.flex_attention, dynamic=False)

    def run(*_: Array) -> Pending:
        out = compiled(*qkv, **variant)
        gradients = torch.autograd.grad(out, qkv, cotangent) if cotangent else ()
        return Pending(torch, (out, *gradients))

    try:
        run()
    except Exception as error:  # PyTorch compiles with the Triton that is installed, not its own.
        logging.warning("FlexAttention is left out: %s", str(error).strip().splitlines()[0])
        return None
    return run
