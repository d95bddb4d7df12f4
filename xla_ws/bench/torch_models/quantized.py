"""A gated MLP in fp8, as `workloads.quantized` computes it with scales by rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

type Quantized = tuple[Tensor, Tensor]


def by_rows(x: Tensor, weights: Quantized) -> Tensor:
    w, w_scale = weights
    x_scale = x.abs().amax(-1, keepdim=True).float() / 448
    x8 = (x / x_scale).to(w.dtype)
    return torch._scaled_mm(x8, w, x_scale, w_scale, out_dtype=x.dtype)


def mlp(x: Tensor, gate: Quantized, up: Quantized, down: Quantized) -> Tensor:
    return by_rows(F.silu(by_rows(x, gate)) * by_rows(x, up), down)
