"""ViT, with f32 parameters under Flax's names and bf16 compute."""

import torch
import torch.nn.functional as F
from jax import Array
from torch import Tensor

from xla_ws.bench.models.common import Tree
from xla_ws.bench.models.vit import Config
from xla_ws.bench.torch_models import steps
from xla_ws.bench.torch_models.common import attention, dense, gelu, indices, linear, tensors


class ViT:
    def __init__(self, config: Config) -> None:
        self.config = config

    def __call__(self, variables: Tree, images: Tensor) -> Tensor:
        params, batch, patch = variables["params"], len(images), self.config.patch
        side = self.config.image // patch
        patches = images.view(batch, side, patch, side, patch, 3).transpose(2, 3)
        x = dense(params["Dense_0"], patches.reshape(batch, side * side, -1))
        x = torch.cat([params["token"].to(x.dtype).expand(batch, 1, -1), x], 1)
        x = x + params["positions"].to(x.dtype)
        for n in range(self.config.layers):
            p = params[f"block_{n}"]
            x = x + _attention(p["MultiHeadDotProductAttention_0"], _norm(p["LayerNorm_0"], x))
            x = x + dense(p["Dense_1"], gelu(dense(p["Dense_0"], _norm(p["LayerNorm_1"], x))))
        return dense(params["Dense_1"], _norm(params["LayerNorm_0"], x[:, 0]))


def _attention(p: Tree, x: Tensor) -> Tensor:
    def heads(p: Tree) -> Tensor:
        return linear(x, p["kernel"].flatten(1), p["bias"].flatten()).unflatten(-1, p["bias"].shape)

    out = attention(heads(p["query"]), heads(p["key"]), heads(p["value"]), is_causal=False)
    return linear(out, p["out"]["kernel"].flatten(0, 1), p["out"]["bias"])


def _norm(p: Tree, x: Tensor) -> Tensor:
    return F.layer_norm(x.float(), x.shape[-1:], p["scale"], p["bias"], eps=1e-6).to(x.dtype)


def inference(config: Config, params: Tree, images: Array) -> steps.Step:
    return steps.inference(ViT(config), params, tensors(images))


def training(
    config: Config, params: Tree, momentum: Tree, images: Array, labels: Array
) -> steps.Step:
    batch = tensors(images), indices(labels)
    return steps.training(ViT(config), steps.sgd(momentum), params, *batch)
