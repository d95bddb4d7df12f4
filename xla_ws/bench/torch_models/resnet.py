"""ResNet in the format `channels_last`, with f32 parameters under Flax's names and bf16 compute."""

import torch.nn.functional as F
from jax import Array
from torch import Tensor

from xla_ws.bench.models.common import Tree
from xla_ws.bench.models.resnet import Config
from xla_ws.bench.torch_models import steps
from xla_ws.bench.torch_models.common import channels_last, convolution, dense, indices, tensors


class ResNet:
    def __init__(self, config: Config) -> None:
        self.strides = [stride for _, stride in config.blocks]

    def __call__(self, variables: Tree, images: Tensor) -> Tensor:
        x = F.relu(_normed_conv(_part(variables, "stem"), channels_last(images), 2))
        x = F.max_pool2d(x, 3, 2, 1)
        for n, stride in enumerate(self.strides):
            x = _bottleneck(_part(variables, f"block_{n}"), x, stride)
        return dense(variables["params"]["head"], x.mean((2, 3)))


def _part(variables: Tree, name: str) -> Tree:
    """A layer's parameters, and in inference its running averages too."""
    return {collection: tree[name] for collection, tree in variables.items()}


def _bottleneck(variables: Tree, x: Tensor, stride: int) -> Tensor:
    y = F.relu(_normed_conv(_part(variables, "narrow"), x))
    y = F.relu(_normed_conv(_part(variables, "spatial"), y, stride))
    y = _normed_conv(_part(variables, "widen"), y)
    if x.shape != y.shape:
        x = _normed_conv(_part(variables, "shortcut"), x, stride)
    return F.relu(x + y)


def _normed_conv(variables: Tree, x: Tensor, stride: int = 1) -> Tensor:
    y = convolution(variables["params"]["Conv_0"], x, stride)
    norm = _part(variables, "BatchNorm_0")
    affine = norm["params"]["scale"], norm["params"]["bias"]
    if "batch_stats" in norm:
        return F.batch_norm(y, norm["batch_stats"]["mean"], norm["batch_stats"]["var"], *affine)
    return F.batch_norm(y, None, None, *affine, training=True)


def inference(config: Config, variables: Tree, images: Array) -> steps.Step:
    return steps.inference(ResNet(config), variables, tensors(images))


def training(
    config: Config, params: Tree, momentum: Tree, images: Array, labels: Array
) -> steps.Step:
    batch = tensors(images), indices(labels)
    return steps.training(ResNet(config), steps.sgd(momentum), params, *batch)
