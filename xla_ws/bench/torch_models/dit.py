"""The diffusion transformer."""

import torch
import torch.nn.functional as F
from jax import Array
from torch import Tensor

from xla_ws.bench.models.common import Tree
from xla_ws.bench.models.dit import FREQUENCIES, Config
from xla_ws.bench.torch_models import steps
from xla_ws.bench.torch_models.common import (
    Rope,
    attention,
    frequencies,
    gelu,
    squared_error,
    tensors,
)


class DiT:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.head_dim = config.width // config.heads
        self.rope = Rope(config.seq, self.head_dim, device)
        self.frequencies = frequencies(FREQUENCIES, device)

    def __call__(self, params: Tree, patches: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        angle = timesteps[:, None] * self.frequencies
        waves = torch.cat([angle.cos(), angle.sin()], -1).bfloat16()
        time = F.silu(waves @ params["time_in"]) @ params["time_out"]
        condition = F.silu(time + F.embedding(labels, params["classes"]))[:, None]
        x = patches @ params["patches"]
        for p in params["layers"]:
            x = self._block(p, x, condition @ p["modulation"])
        shift, scale = (condition @ params["modulation"]).chunk(2, -1)
        return _modulated_norm(x, shift, scale) @ params["head"]

    def _block(self, p: Tree, x: Tensor, modulation: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, -1)
        qkv = (_modulated_norm(x, shift, scale) @ p["qkv"]).chunk(3, -1)
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)) for t in qkv)
        q = self.rope(F.rms_norm(q, (self.head_dim,), p["qk_norm"][0], eps=1e-6))
        k = self.rope(F.rms_norm(k, (self.head_dim,), p["qk_norm"][1], eps=1e-6))
        x = x + gate * (attention(q, k, v, is_causal=False) @ p["out"])
        hidden = gelu(_modulated_norm(x, mlp_shift, mlp_scale) @ p["up"])
        return x + mlp_gate * (hidden @ p["down"])


def _modulated_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-5) * (1 + scale) + shift


def inference(config: Config, params: Tree, *arrays: Array) -> steps.Step:
    inputs = tensors(arrays)
    return steps.inference(DiT(config, inputs[0].device), params, *inputs)


def training(config: Config, params: Tree, momentum: Tree, *arrays: Array) -> steps.Step:
    batch = tensors(arrays)
    model = DiT(config, batch[0].device)
    return steps.training(model, steps.sgd(momentum), params, *batch, loss=squared_error)
