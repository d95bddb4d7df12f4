"""A model's forward pass and its training step, under `torch.compile`.

An update writes new tensors, as the JAX step does, so every call starts from the same weights.
It uses the `foreach` operations of `torch.optim`, which Inductor fuses across parameters.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from xla_ws.bench.models.common import Tree
from xla_ws.bench.torch_models.common import compiled, cross_entropy, tensors

type Step = Callable[[], Tree]
type Forward = Callable[..., Tensor]
"""It takes the parameters, and then the inputs."""
type Update = Callable[[list[Tensor], list[Tensor]], dict[str, Tree]]
"""From the parameters and their gradients to the new parameters and the optimizer's state."""


def inference(forward: Forward, params: Tree, *inputs: Tensor) -> Step:
    params, forward = tensors(params), compiled(forward)

    def step() -> Tensor:
        with torch.no_grad(), _preferring_cudnn():
            return forward(params, *inputs)

    return step


def training(
    forward: Forward,
    update: Update,
    params: Tree,
    *batch: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
) -> Step:
    """The last of `batch` is what `loss` compares the model's output with."""
    params, update = tensors(params), compiled(update)
    leaves = [x.requires_grad_() for x in jax.tree.leaves(params)]
    *inputs, targets = batch

    @compiled
    def mean_and_terms() -> tuple[Tensor, Tensor]:
        each = loss(forward(params, *inputs), targets)
        return each.mean(), each.detach()

    def step() -> Tree:
        with _preferring_cudnn():
            mean, each = mean_and_terms()
        gradients = list(torch.autograd.grad(mean, leaves))
        with torch.no_grad():
            return {"loss": mean.detach(), "losses": each, **update(leaves, gradients)}

    return step


def sgd(momentum: Tree) -> Update:
    """The update of `models.common.momentum_training`."""
    old = jax.tree.leaves(tensors(momentum))

    def update(params: list[Tensor], gradients: list[Tensor]) -> dict[str, Tree]:
        new = torch._foreach_add(torch._foreach_mul(old, 0.9), gradients)
        return {"momentum": new, "params": torch._foreach_add(params, new, alpha=-0.01)}

    return update


def adamw(state: Tree, rate: float) -> Update:
    """The update of `optax.adamw(rate)`, from its state."""
    adam, *_ = state
    old_count, old_mean, old_square = (jax.tree.leaves(tensors(x)) for x in adam)
    beta1, beta2, epsilon, decay = 0.9, 0.999, 1e-8, 1e-4

    def update(params: list[Tensor], gradients: list[Tensor]) -> dict[str, Tree]:
        count = old_count[0] + 1
        mean = torch._foreach_lerp(old_mean, gradients, 1 - beta1)
        square = torch._foreach_addcmul(
            torch._foreach_mul(old_square, beta2), gradients, gradients, 1 - beta2
        )
        root = torch._foreach_sqrt(torch._foreach_div(square, 1 - beta2**count))
        direction = torch._foreach_div(
            torch._foreach_div(mean, 1 - beta1**count), torch._foreach_add(root, epsilon)
        )
        decayed = torch._foreach_mul(params, 1 - rate * decay)
        new = torch._foreach_add(decayed, direction, alpha=-rate)
        return {"optimizer": (count, mean, square), "params": new}

    return update


def _preferring_cudnn() -> AbstractContextManager[None]:
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    return sdpa_kernel(order, set_priority=True)
