"""The suites that `xla-ws bench` knows by name."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType

from xla_ws.bench import optional, pytorch
from xla_ws.bench.case import Case, Suite
from xla_ws.bench.models.common import NEW_TOKENS
from xla_ws.bench.workloads import (
    convolutions,
    copies,
    experts,
    float32,
    forms,
    generation,
    kernels,
    layers,
    norms,
    programs,
    quantized,
    sweep,
)
from xla_ws.errors import InputError

MODELS = "gpt2", "gpt2_rms", "llama", "gemma", "vit", "mixture", "dit", "resnet", "unet"
MODES = "inference", "training", "generation"
_FULL = programs.SIZES["full"]
_TOKENS = _FULL.batch * _FULL.seq


def _layer(builder: programs.Builder, grad: bool = True, inner: int | None = None) -> Case:
    """`inner` is the hidden size or the vocabulary."""
    name = f"{builder.__name__}_grad" if grad else builder.__name__
    build = functools.partial(programs.build, builder, grad, "full")
    if inner is None:
        return Case(name, (), build)
    return Case(name, (_TOKENS, _FULL.model, inner), build, tokens=_TOKENS)


def _model(module: ModuleType, name: str, mode: str, size: str) -> Case:
    config = module.SIZES[size]

    def program(**changes: bool) -> Callable[[], programs.Program]:
        return functools.partial(getattr(module, mode), replace(config, **changes))

    in_pytorch = functools.partial(pytorch.model, name, mode, config)
    return Case(
        f"{name}, {mode}",
        (config.batch, config.seq, config.layers, config.width),
        program(),
        tokens=config.batch * (NEW_TOKENS if mode == "generation" else config.seq),
        peers={"cudnn": program(cudnn=True)} if hasattr(config, "cudnn") else {},
        foreign={} if mode == "generation" else {"torch": in_pytorch},
        reference=program(remat=True) if mode == "training" else None,
    )


def models(names: Sequence[str], modes: Sequence[str] = MODES, size: str = "full") -> Suite:
    """Each model in those of the modes that it has."""
    modules = {name: optional.load(f"xla_ws.bench.models.{name}", name) for name in names}
    cases = tuple(
        _model(module, name, mode, size)
        for name, module in modules.items()
        for mode in modes
        if hasattr(module, mode)
    )
    if not cases:
        raise InputError(f"{' and '.join(names)} has no mode {' or '.join(modes)}")
    return Suite("batch, sequence or pixels, layers, width", cases)


def _named(name: str, cases: Sequence[Case]) -> Case:
    """Without its peers of other frameworks, which use Hopper's instructions where they can."""
    return replace(next(case for case in cases if case.name == name), foreign={})


def _unspecialized(case: Case) -> Case:
    return replace(case, peers={}, variants={"unspecialized": {"warp_specialize": False}})


SUITES = {
    "matmul": Suite("M, N, K", kernels.MATMULS),
    "attention": Suite(
        "batch, sequence, heads, head dim", (*kernels.ATTENTIONS, *map(_layer, programs.ATTENTION))
    ),
    "forms": Suite("batch, sequence, heads, head dim; or tokens, width, vocabulary", forms.CASES),
    "mixed": Suite("batch, sequence, heads, head dim", kernels.MIXED),
    "f32": Suite("sizes", float32.cases()),
    "fp8": Suite(
        "tokens, width, hidden; M, N, K; or batch, heads, sequence, head dim", quantized.cases()
    ),
    "moe": Suite("tokens, width, hidden, experts, top; or M, K, N, groups", experts.cases()),
    "decode": Suite(
        "batch, queries, keys, heads, KV heads",
        (_layer(programs.decode_step, grad=False), *kernels.DECODINGS),
    ),
    "generate": Suite("batch, then the model's or the cache's sizes", generation.cases()),
    "mlp": Suite(
        "tokens, width, hidden",
        tuple(_layer(mlp, inner=_FULL.hidden) for mlp in layers.MLP),
        needs=("flax",),
    ),
    "loss": Suite(
        "tokens, width, vocabulary",
        tuple(_layer(loss, grad, _FULL.vocab) for loss in layers.LOSS for grad in (False, True)),
        needs=("optax",),
    ),
    "stacks": Suite(
        "tokens, width, hidden", tuple(_layer(x, inner=_FULL.hidden) for x in layers.STACKS)
    ),
    "norms": Suite("tokens, width, hidden; or batch, sequence, heads, head dim", norms.cases()),
    "convolution": Suite("batch, side, channels", convolutions.cases()),
    "peers": Suite("batch, sequence, heads, head dim; or M, N, K", kernels.IN_F16),
    "portable": Suite(
        "sizes, as in attention, moe and generate",
        (
            *kernels.AGAINST_FLASH_ATTENTION,
            _named("coarse layer, with backward", experts.cases()),
            _named("int8 weights", generation.cases()),
        ),
    ),
    "specialization": Suite(
        "sizes",
        tuple(
            _unspecialized(case)
            for case in (
                kernels.MATMULS[0],
                *kernels.ATTENTIONS[:4],
                _layer(layers.cross_entropy, False, _FULL.vocab),
            )
        ),
        needs=("optax",),
    ),
    "sweep": sweep.suite(),
    "unseen": sweep.unseen(),
    "copies": copies.suite(),
}
