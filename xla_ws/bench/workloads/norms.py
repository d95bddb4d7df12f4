"""Norms, residuals and rotary embeddings between dots."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
from jax import Array

from xla_ws.bench.case import Case
from xla_ws.bench.models import dit
from xla_ws.bench.workloads.layers import swiglu
from xla_ws.bench.workloads.programs import Program, Tree, normal, with_backward
from xla_ws.launch.kinds import KINDS

_LAYERS = 4
_WITHOUT = {"without rowwise": {"kinds": [name for name in KINDS if name != "rowwise"]}}


def _norm_mlp_stack(tokens: int, width: int, hidden: int) -> Program:
    """SwiGLU MLPs, each with an RMSNorm and a residual."""

    def stack(x: Array, layers: Tree) -> Array:
        for gain, *weights in layers:
            x += swiglu(dit.rms_norm(x, gain), *weights)
        return x

    up, down = ((width, hidden), width**-0.5), ((hidden, width), hidden**-0.5)
    layer = [((width,), 0.1), up, up, down]
    x, *drawn = normal(((tokens, width), 1), *layer * _LAYERS)
    layers = [drawn[i : i + len(layer)] for i in range(0, len(drawn), len(layer))]
    return stack, (x, [(1 + gain, *weights) for gain, *weights in layers])


def _dit_block(config: dit.Config) -> Program:
    """Modulated LayerNorms, a packed QKV projection, QK norm, RoPE and gated residuals."""
    width = config.width
    x, modulation, gains, qkv, out, up, down = normal(
        ((config.batch, config.seq, width), 1),
        ((config.batch, 6 * width), 0.3),
        ((2, width // config.heads), 0.1),
        ((width, 3 * width), width**-0.5),
        ((width, width), width**-0.5),
        ((width, 4 * width), width**-0.5),
        ((4 * width, width), (4 * width) ** -0.5),
    )
    weights = {"qkv": qkv, "qk_norm": 1 + gains, "out": out, "up": up, "down": down}
    return functools.partial(dit.block, config), (weights, x, modulation)


def and_its_gradient(case: Case) -> tuple[Case, Case]:
    """The second also gives the gradients of all arguments, under a random cotangent."""

    def differentiated(program: Callable[[], Program]) -> Program:
        function, args = program()
        out = jax.eval_shape(function, *args)
        cotangent = jax.random.normal(jax.random.key(99), out.shape).astype(out.dtype)
        return with_backward(function), (*args, cotangent)

    return case, replace(
        case,
        name=f"{case.name}_grad",
        program=functools.partial(differentiated, case.program),
        peers={name: functools.partial(differentiated, x) for name, x in case.peers.items()},
    )


def cases(size: str = "full") -> tuple[Case, ...]:
    """At the size "tiny" they run on the simulator."""
    is_full = size == "full"
    sizes = (16384, 1024, 2816) if is_full else (256, 128, 256)
    stack = Case(
        "norm_mlp_stack",
        sizes,
        functools.partial(_norm_mlp_stack, *sizes),
        tokens=sizes[0],
        variants=_WITHOUT,
    )
    batch, seq, heads, head_dim = (32, 1024, 16, 64) if is_full else (2, 128, 2, 64)
    config = dit.Config(batch=batch, seq=seq, width=heads * head_dim, heads=heads)
    block = Case(
        "dit_block",
        (batch, seq, heads, head_dim),
        functools.partial(_dit_block, config),
        tokens=batch * seq,
        variants=_WITHOUT,
        peers={"cudnn": functools.partial(_dit_block, replace(config, cudnn=True))},
    )
    return *and_its_gradient(stack), *and_its_gradient(block)
