"""The Gemma-style decoder, with FlexAttention for its capped scores and its windows."""

import torch
import torch.nn.functional as F
from flax import nnx
from jax import Array
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from xla_ws.bench.models.common import Tree
from xla_ws.bench.models.gemma import LEARNING_RATE, Config
from xla_ws.bench.torch_models import steps
from xla_ws.bench.torch_models.common import Rope, gelu, indices, linear


class Gemma:
    def __init__(self, config: Config, device: torch.device) -> None:
        def causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return query >= key

        def sliding(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (query >= key) & (query - key < config.window)

        self.config, self.head_dim = config, config.width // config.heads
        self.rope = Rope(config.seq, self.head_dim, device)
        self.masks = [
            create_block_mask(mask, None, None, config.seq, config.seq, device)
            for mask in (sliding, causal)
        ]

    def __call__(self, params: Tree, tokens: Tensor) -> Tensor:
        table = params["embed"]["embedding"]
        x = F.embedding(tokens, table).bfloat16() * self.config.width**0.5
        for n in range(self.config.layers):
            p = params["blocks"][n]
            out = self._attention(p["attention"], _norm(p["pre_attention"], x), self.masks[n % 2])
            x = x + _norm(p["post_attention"], out)
            h = _norm(p["pre_mlp"], x)
            hidden = gelu(linear(h, p["gate"]["kernel"])) * linear(h, p["up"]["kernel"])
            x = x + _norm(p["post_mlp"], linear(hidden, p["down"]["kernel"]))
        return 30.0 * torch.tanh(F.linear(_norm(params["norm"], x), table.bfloat16()) / 30.0)

    def _attention(self, p: Tree, x: Tensor, mask: BlockMask) -> Tensor:
        q, k, v = (linear(x, p[n]["kernel"]).unflatten(-1, (-1, self.head_dim)) for n in "qkv")
        q, k, v = (t.transpose(1, 2) for t in (self.rope(q), self.rope(k), v))
        out = flex_attention(q, k, v, _capped, mask, enable_gqa=True)
        return linear(out.transpose(1, 2).flatten(2), p["out"]["kernel"])


def _capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return 50.0 * torch.tanh(score / 50.0)


def _norm(p: Tree, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], p["scale"], eps=1e-6).to(x.dtype)


def inference(config: Config, params: Tree, tokens: Array) -> steps.Step:
    inputs = indices(tokens)
    return steps.inference(Gemma(config, inputs.device), nnx.to_pure_dict(params), inputs)


def training(config: Config, params: Tree, state: Tree, *text: Array) -> steps.Step:
    tokens, targets = map(indices, text)
    model, update = Gemma(config, tokens.device), steps.adamw(state, LEARNING_RATE)
    return steps.training(model, update, nnx.to_pure_dict(params), tokens, targets)
