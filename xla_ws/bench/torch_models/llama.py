"""The Llama-style decoder."""

import torch
import torch.nn.functional as F
from jax import Array
from torch import Tensor

from xla_ws.bench.models.common import Tree
from xla_ws.bench.models.llama import Config
from xla_ws.bench.torch_models import steps
from xla_ws.bench.torch_models.common import Rope, attention, indices


class Llama:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.head_dim = config.width // config.heads
        self.rope = Rope(config.seq, self.head_dim, device)

    def __call__(self, params: Tree, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, params["embedding"])
        for p in params["layers"]:
            h = _norm(p["attention_norm"], x)
            q, k, v = ((h @ p[name]).unflatten(-1, (-1, self.head_dim)) for name in "qkv")
            x = x + attention(self.rope(q), self.rope(k), v, is_causal=True) @ p["out"]
            x = x + self.mlp(p, _norm(p["mlp_norm"], x))
        return _norm(params["norm"], x) @ params["head"]

    def mlp(self, p: Tree, h: Tensor) -> Tensor:
        return (F.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]


def _norm(scale: Tensor, x: Tensor) -> Tensor:
    return F.rms_norm(x, scale.shape, scale, eps=1e-5)


def inference(config: Config, params: Tree, tokens: Array) -> steps.Step:
    inputs = indices(tokens)
    return steps.inference(Llama(config, inputs.device), params, inputs)


def training(config: Config, params: Tree, momentum: Tree, *text: Array) -> steps.Step:
    tokens, targets = map(indices, text)
    model = Llama(config, tokens.device)
    return steps.training(model, steps.sgd(momentum), params, tokens, targets)
