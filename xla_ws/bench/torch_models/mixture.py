"""The Llama-style decoder with a mixture of experts, on PyTorch's grouped GEMM."""

import torch
from jax import Array
from torch import Tensor

from xla_ws.bench.models.common import Tree
from xla_ws.bench.models.mixture import Config
from xla_ws.bench.torch_models import experts, steps
from xla_ws.bench.torch_models.common import indices
from xla_ws.bench.torch_models.llama import Llama


class Mixture(Llama):
    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.top = config.top

    def mlp(self, p: Tree, h: Tensor) -> Tensor:
        weights = p["router"], p["gate"], p["up"], p["down"]
        return experts.layer(h.flatten(0, 1), *weights, top=self.top).view(h.shape)


def inference(config: Config, params: Tree, tokens: Array) -> steps.Step:
    inputs = indices(tokens)
    return steps.inference(Mixture(config, inputs.device), params, inputs)


def training(config: Config, params: Tree, momentum: Tree, *text: Array) -> steps.Step:
    tokens, targets = map(indices, text)
    model = Mixture(config, tokens.device)
    return steps.training(model, steps.sgd(momentum), params, tokens, targets)
