"""Programs in PyTorch, as peers. Each is None without a CUDA build of PyTorch."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
from absl import logging
from jax import Array

from xla_ws.bench.models.common import Tree


@dataclass(frozen=True)
class Pending:
    """Results on PyTorch's stream, which `jax.block_until_ready` can wait for."""

    torch: Any
    tensors: Tree

    def block_until_ready(self) -> "Pending":
        self.torch.cuda.synchronize()
        return self

    def arrays(self) -> Tree:
        return jax.tree.map(lambda x: jax.dlpack.from_dlpack(x.detach().contiguous()), self.tensors)


type Contender = Callable[..., Pending]


def flex_attention(
    *arrays: Array, causal: bool, cap: float | None = None, scale: float | None = None
) -> Contender | None:
    """Takes q, k, v and perhaps a cotangent."""
    if not (torch := _torch()):
        return None
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    variant: dict[str, Any] = {"scale": scale}
    if cap:
        variant["score_mod"] = lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    if causal:
        sizes = None, None, arrays[0].shape[1], arrays[1].shape[1]
        variant["block_mask"] = flex.create_block_mask(lambda b, h, i, j: j <= i, *sizes)
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return _attention(torch, functools.partial(compiled, **variant), arrays, "FlexAttention")


def flash_attention(*arrays: Array, causal: bool) -> Contender | None:
    """PyTorch's FlashAttention-2, which uses `mma.sync` and `cp.async` on every card."""
    if not (torch := _torch()):
        return None
    backends = importlib.import_module("torch.nn.attention")

    def attend(*qkv: Any) -> Any:
        with backends.sdpa_kernel(backends.SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=causal)

    return _attention(torch, attend, arrays, "FlashAttention-2")


def _attention(
    torch: Any, attend: Callable[..., Any], arrays: Sequence[Array], name: str
) -> Contender | None:
    q, k, v, *cotangent = (torch.from_dlpack(x).clone().transpose(1, 2) for x in arrays)
    qkv = [x.requires_grad_(bool(cotangent)) for x in (q, k, v)]

    def run(*_: Array) -> Pending:
        out = attend(*qkv)
        gradients = torch.autograd.grad(out, qkv, cotangent) if cotangent else ()
        return Pending(torch, tuple(x.transpose(1, 2) for x in (out, *gradients)))

    return _if_it_runs(run, name)


def experts(*arrays: Array, top: int) -> Contender | None:
    """Takes the arguments of `workloads.experts.layer`, and perhaps a cotangent."""
    if not (torch := _torch()):
        return None
    torch.set_float32_matmul_precision("high")  # The router's operands are exact in TF32.
    tensors = [torch.from_dlpack(x).clone() for x in arrays]
    cotangent = tensors[5:]
    inputs = [x.requires_grad_(bool(cotangent)) for x in tensors[:5]]
    layer = torch.compile(_written_in_pytorch("experts").layer, dynamic=False, fullgraph=True)

    def run(*_: Array) -> Pending:
        out = layer(*inputs, top=top)
        gradients = torch.autograd.grad(out, inputs, cotangent) if cotangent else ()
        return Pending(torch, (out, *gradients))

    return _if_it_runs(run, "PyTorch's grouped GEMM")


def fp8_mlp(x: Array, *weights: tuple[Array, Array]) -> Contender | None:
    """PyTorch takes only weights that are stored by columns, so it gets them transposed."""
    if not (torch := _torch()):
        return None

    def by_columns(w: Array) -> Any:
        return torch.from_dlpack(w.T.view("uint8")).clone().view(torch.float8_e4m3fn).T

    args = [(by_columns(w), torch.from_dlpack(scale).clone()) for w, scale in weights]
    rows = torch.from_dlpack(x).clone()
    mlp = torch.compile(_written_in_pytorch("quantized").mlp, dynamic=False, fullgraph=True)
    return _if_it_runs(lambda *_: Pending(torch, mlp(rows, *args)), "PyTorch's scaled GEMM")


def model(name: str, mode: str, config: Any, *args: Tree) -> Contender | None:
    """Takes the arguments of the JAX model of that name, in inference or in training."""
    if not (torch := _torch()):
        return None
    torch.compiler.reset()  # The models share functions, and one may be compiled only eight times.
    torch.set_float32_matmul_precision("high")  # TF32, which is XLA's default.
    torch.backends.cudnn.benchmark = True  # XLA tunes its convolutions too.
    step = getattr(_written_in_pytorch(name), mode)(config, *args)
    return _if_it_runs(lambda *_: Pending(torch, step()), "torch.compile")


def _written_in_pytorch(name: str) -> ModuleType:
    return importlib.import_module(f"xla_ws.bench.torch_models.{name}")


def _torch() -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def _if_it_runs(run: Contender, name: str) -> Contender | None:
    try:
        run()
    except Exception as error:  # PyTorch compiles with the Triton that is installed, not its own.
        logging.warning("%s is left out: %s", name, str(error).strip().splitlines()[0])
        return None
    return run
