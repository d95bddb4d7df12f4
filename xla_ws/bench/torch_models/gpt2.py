"""GPT-2, with LayerNorm or RMSNorm, and with or without biases."""

import torch.nn.functional as F
from jax import Array
from torch import Tensor

from xla_ws.bench.models.common import Tree
from xla_ws.bench.models.gpt2 import Config
from xla_ws.bench.torch_models import steps
from xla_ws.bench.torch_models.common import attention, gelu, indices, linear


class GPT2:
    def __init__(self, config: Config) -> None:
        self.config = config

    def __call__(self, params: Tree, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, params["wte"]["weight"]) + params["wpe"]["weight"]
        for p in params["h"]:
            qkv = linear(self._norm(p["ln_1"], x), **p["attn"]["c_attn"]).chunk(3, -1)
            q, k, v = (t.unflatten(-1, (self.config.heads, -1)) for t in qkv)
            x = x + linear(attention(q, k, v, is_causal=True), **p["attn"]["c_proj"])
            hidden = gelu(linear(self._norm(p["ln_2"], x), **p["mlp"]["c_fc"]))
            x = x + linear(hidden, **p["mlp"]["c_proj"])
        return F.linear(self._norm(params["ln_f"], x), params["wte"]["weight"])

    def _norm(self, p: Tree, x: Tensor) -> Tensor:
        norm = F.rms_norm if self.config.rms_norm else F.layer_norm
        return norm(x, x.shape[-1:], **p, eps=1e-5)


def inference(config: Config, params: Tree, tokens: Array) -> steps.Step:
    return steps.inference(GPT2(config), params, indices(tokens))


def training(config: Config, params: Tree, momentum: Tree, *text: Array) -> steps.Step:
    return steps.training(GPT2(config), steps.sgd(momentum), params, *map(indices, text))
