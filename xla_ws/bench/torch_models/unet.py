"""The UNet in `channels_last`, with f32 parameters under Flax's names and bf16 compute."""

import torch
import torch.nn.functional as F
from jax import Array
from torch import Tensor

from xla_ws.bench.models.common import Tree
from xla_ws.bench.models.unet import Config
from xla_ws.bench.torch_models import steps
from xla_ws.bench.torch_models.common import (
    attention,
    channels_last,
    convolution,
    dense,
    frequencies,
    linear,
    squared_error,
    tensors,
)


class UNet:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self.frequencies = frequencies(config.width // 2, device)

    def __call__(self, variables: Tree, images: Tensor, timesteps: Tensor) -> Tensor:
        params, levels = variables["params"], range(len(self.config.widths))
        angle = timesteps[:, None] * self.frequencies
        waves = torch.cat([angle.cos(), angle.sin()], -1).bfloat16()
        time = F.silu(dense(params["time_out"], F.silu(dense(params["time_in"], waves))))
        x, skips = convolution(params["stem"], channels_last(images)), []
        for level in levels:
            if level:
                x = convolution(params[f"downsample_{level}"], x, stride=2)
            x = self._block(params[f"down_{level}"], x, time)
            skips.append(x)
        x = self._attention(params["attention"], x)
        for level in reversed(levels):
            x = self._block(params[f"up_{level}"], torch.cat([x, skips[level]], 1), time)
            if level:
                x = convolution(params[f"upsample_{level}"], F.interpolate(x, scale_factor=2))
        x = convolution(params["head"], F.silu(self._norm(params["GroupNorm_0"], x)))
        return x.permute(0, 2, 3, 1)

    def _block(self, p: Tree, x: Tensor, time: Tensor) -> Tensor:
        y = convolution(p["Conv_0"], F.silu(self._norm(p["GroupNorm_0"], x)))
        y = y + dense(p["time"], time)[..., None, None]
        y = convolution(p["Conv_1"], F.silu(self._norm(p["GroupNorm_1"], y)))
        return y + (x if x.shape == y.shape else convolution(p["shortcut"], x))

    def _attention(self, p: Tree, x: Tensor) -> Tensor:
        tokens = self._norm(p["GroupNorm_0"], x).flatten(2).transpose(1, 2)
        qkv = linear(tokens, p["qkv"]["kernel"]).unflatten(-1, (-1, self.config.head_dim))
        y = dense(p["out"], attention(*qkv.chunk(3, 2), is_causal=False))
        return x + channels_last(y.unflatten(1, x.shape[2:]))

    def _norm(self, p: Tree, x: Tensor) -> Tensor:
        return F.group_norm(x.float(), self.config.groups, p["scale"], p["bias"]).to(x.dtype)


def inference(config: Config, params: Tree, *arrays: Array) -> steps.Step:
    inputs = tensors(arrays)
    return steps.inference(UNet(config, inputs[0].device), params, *inputs)


def training(config: Config, params: Tree, momentum: Tree, *arrays: Array) -> steps.Step:
    batch = tensors(arrays)
    model = UNet(config, batch[0].device)
    return steps.training(model, steps.sgd(momentum), params, *batch, loss=squared_error)
