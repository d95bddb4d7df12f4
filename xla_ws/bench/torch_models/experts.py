"""A layer of experts with its routing, as `workloads.experts.layer` computes it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def layer(x: Tensor, router: Tensor, gate: Tensor, up: Tensor, down: Tensor, *, top: int) -> Tensor:
    scores, chosen = (x.float() @ router.float()).topk(top)
    expert, order = chosen.flatten().int().sort(stable=True)
    each = torch.arange(len(gate), device=x.device, dtype=torch.int32)
    ends = torch.searchsorted(expert, each, right=True, out_int32=True)
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    rows = x[order // top]
    gated = F.silu(torch._grouped_mm(rows, gate, ends))
    y = torch._grouped_mm(gated * torch._grouped_mm(rows, up, ends), down, ends)
    return (y[inverse].view(len(x), top, -1) * scores.softmax(-1)[..., None]).sum(1).to(x.dtype)
