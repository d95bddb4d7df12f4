"""Programs under `torch.compile`, as peers. Each is None without a CUDA build of PyTorch."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from absl import logging
from jax import Array


@dataclass(frozen=True)
class Pending:
    """Results on PyTorch's stream, which `jax.block_until_ready` can wait for."""

    torch: Any
    tensors: tuple[Any, ...]

    def block_until_ready(self) -> "Pending":
        self.torch.cuda.synchronize()
        return self

    def arrays(self) -> list[Array]:
        return [jax.dlpack.from_dlpack(x.detach().contiguous()) for x in self.tensors]


type Contender = Callable[..., Pending]


def flex_attention(
    *arrays: Array, causal: bool, cap: float | None = None, scale: float | None = None
) -> Contender | None:
    """Takes q, k, v and perhaps a cotangent."""
    if not (torch := _torch()):
        return None
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    q, k, v, *cotangent = (torch.from_dlpack(x).clone().transpose(1, 2) for x in arrays)
    qkv = [x.requires_grad_(bool(cotangent)) for x in (q, k, v)]
    variant: dict[str, Any] = {"scale": scale}
    if cap:
        variant["score_mod"] = lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    if causal:
        sizes = None, None, q.shape[2], k.shape[2]
        variant["block_mask"] = flex.create_block_mask(lambda b, h, i, j: j <= i, *sizes)
    compiled = torch.compile(flex.flex_attention, dynamic=False)

    def run(*_: Array) -> Pending:
        out = compiled(*qkv, **variant)
        gradients = torch.autograd.grad(out, qkv, cotangent) if cotangent else ()
        return Pending(torch, tuple(x.transpose(1, 2) for x in (out, *gradients)))

    return _if_it_runs(run, "FlexAttention")


def experts(*arrays: Array, top: int) -> Contender | None:
    """Takes the arguments of `workloads.experts.layer`, and perhaps a cotangent."""
    if not (torch := _torch()):
        return None
    torch.set_float32_matmul_precision("high")  # The router's operands are exact in TF32.
    tensors = [torch.from_dlpack(x).clone() for x in arrays]
    cotangent = tensors[5:]
    inputs = [x.requires_grad_(bool(cotangent)) for x in tensors[:5]]

    @torch.compile(dynamic=False, fullgraph=True)
    def layer(x: Any, router: Any, gate: Any, up: Any, down: Any) -> Any:
        scores, chosen = (x.float() @ router.float()).topk(top)
        expert, order = chosen.flatten().int().sort(stable=True)
        each = torch.arange(len(gate), device=x.device, dtype=torch.int32)
        ends = torch.searchsorted(expert, each, right=True, out_int32=True)
        inverse = torch.empty_like(order).scatter(
            0, order, torch.arange(len(order), device=x.device)
        )
        rows = x[order // top]
        gated = torch.nn.functional.silu(torch._grouped_mm(rows, gate, ends))
        y = torch._grouped_mm(gated * torch._grouped_mm(rows, up, ends), down, ends)
        return (y[inverse].view(len(x), top, -1) * scores.softmax(-1)[..., None]).sum(1).to(x.dtype)

    def run(*_: Array) -> Pending:
        out = layer(*inputs)
        gradients = torch.autograd.grad(out, inputs, cotangent) if cotangent else ()
        return Pending(torch, (out, *gradients))

    return _if_it_runs(run, "PyTorch's grouped GEMM")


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
