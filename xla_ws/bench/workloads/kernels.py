"""Cases of one matmul or one attention, written as a user would write them, with their peers."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench import pallas, pytorch
from xla_ws.bench.case import Case
from xla_ws.bench.workloads.programs import (
    BF16,
    F32,
    Program,
    attention_flops,
    normal,
    with_backward,
)

type _Shape = tuple[int, int, int, int]

_CAP = 50.0
_LONG, _SHORT = (2, 8192, 16, 128), (8, 2048, 32, 64)
_WIDE = 2, 4096, 8, 256
_PLAIN = ("full", _LONG), ("causal", _LONG), ("causal", _SHORT)


def _matmul(name: str, function: Callable[..., Array], m: int, n: int, k: int) -> Case:
    """`function` takes the activations, and then a weight for each of its dots."""
    dots = function.__code__.co_argcount - 1
    operands = [((m, k), 1.0)] + [((k, n), k**-0.5)] * dots
    return Case(
        name,
        (m, n, k),
        lambda: (function, normal(*operands)),
        flops=2 * dots * m * n * k,
        tokens=m,
        force=name.endswith("forced"),
    )


def _gated(x: Array, w: Array, u: Array) -> Array:
    return jax.nn.silu(x @ w) * (x @ u)


def _capped(q: Array, k: Array, v: Array) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    causal = jnp.tri(q.shape[1], dtype=bool)
    scores = jnp.where(causal, _CAP * jnp.tanh(scores / _CAP), -2.38e38)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def _two_heads(x: Array) -> Array:
    return x[-1:, :, -2:]


def _attention(name: str, shape: _Shape, backward: bool) -> Case:
    batch, length, _, _ = shape
    causal = name != "full"
    library = functools.partial(jax.nn.dot_product_attention, is_causal=causal)

    def program(attend: Callable[..., Array]) -> Program:
        if backward:
            return with_backward(attend), normal(*[(shape, 1)] * 4)
        return attend, normal(*[(shape, 1)] * 3)

    case = Case(
        f"{name}, {'with backward' if backward else 'forward'}",
        shape,
        lambda: program(functools.partial(library, implementation="xla")),
        attention_flops(shape, causal, backward),
        tokens=batch * length,
        peers={"cudnn": lambda: program(functools.partial(library, implementation="cudnn"))},
        sample=_two_heads,
    )
    if not name.endswith("cap"):
        return case
    # The library's function has no cap, so FlexAttention takes cuDNN's place.
    capped_flex = functools.partial(pytorch.flex_attention, causal=True, cap=_CAP)
    return replace(case, program=lambda: program(_capped), peers={}, foreign={"flex": capped_flex})


def _against_flash_attention(shape: _Shape, backward: bool) -> Case:
    """Plain XLA races too, though its results are checked on two heads."""
    case = _attention("causal", shape, backward)
    flash = functools.partial(pytorch.flash_attention, causal=True)
    return replace(case, peers={"xla": case.program}, foreign={"flash": flash})


def _decoding(batch: int, queries: int, keys: int, heads: int, kv_heads: int) -> Case:
    """A few queries attend to a cache that is three quarters full, with a head dim of 128."""

    def program(implementation: Any = "xla") -> Program:
        def attend(q: Array, k: Array, v: Array, lengths: Array) -> Array:
            return jax.nn.dot_product_attention(
                q, k, v, key_value_seq_lengths=lengths, implementation=implementation
            )

        qkv = normal(((batch, queries, heads, 128), 1), *[((batch, keys, kv_heads, 128), 1)] * 2)
        return attend, (*qkv, jnp.full(batch, keys * 3 // 4))

    sizes, peers = (batch, queries, keys, heads, kv_heads), {"cudnn": lambda: program("cudnn")}
    filled = 2 * batch * (keys * 3 // 4) * kv_heads * 128 * jnp.dtype(BF16).itemsize
    case = Case("attention", sizes, program, tokens=batch * queries, bytes=filled, peers=peers)
    return case.repeated(4)


def _mixed(operand: str, shape: _Shape) -> Case:
    """Causal attention whose scores are in f32, as is the named `operand` of one of its dots."""

    def attend(q: Array, k: Array, v: Array) -> Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) * shape[3] ** -0.5
        p = jax.nn.softmax(jnp.where(jnp.tri(shape[1], dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", p if operand == "probabilities" else p.astype(BF16), v)

    def program() -> Program:
        if operand == "gradient":
            return with_backward(attend), normal(*[(shape, 1)] * 4)
        (q,) = normal((shape, 1), dtype=F32 if operand == "queries" else BF16)
        return attend, (q, *normal(*[(shape, 1)] * 3)[1:])

    flops = attention_flops(shape, causal=True, backward=operand == "gradient")
    narrowed = {"narrow_float32": {"narrow_float32": True}}
    return Case(f"f32 {operand}", shape, program, flops, variants=narrowed, is_brief=True)


def _attention_in_f16(name: str, shape: _Shape) -> Case:
    """The scores are not scaled, since Pallas's kernel takes no scale."""
    causal, operands = name == "causal", ((shape, shape[3] ** -0.5), (shape, 1), (shape, 1))
    library = functools.partial(jax.nn.dot_product_attention, is_causal=causal, scale=1.0)
    return Case(
        f"{name}, forward",
        shape,
        lambda: (library, normal(*operands, dtype=jnp.float16)),
        attention_flops(shape, causal, backward=False),
        peers={
            "cudnn": lambda: (functools.partial(library, implementation="cudnn"), ()),
            "pallas": lambda: (pallas.attention(causal), ()),
        },
        foreign={"flex": functools.partial(pytorch.flex_attention, causal=causal, scale=1.0)},
        sample=_two_heads,
    )


def _matmul_in_f16(size: int) -> Case:
    operands = ((size, size), 1), ((size, size), size**-0.5)
    return Case(
        "x @ w, forced",
        (size,) * 3,
        lambda: (jnp.matmul, normal(*operands, dtype=jnp.float16)),
        2 * size**3,
        force=True,
        peers={"pallas": lambda: (pallas.matmul(), ())},
    )


MATMULS = (
    _matmul("silu(x @ w) * (x @ u)", _gated, 16384, 5632, 2048),
    _matmul("silu(x @ w) * (x @ u)", _gated, 8192, 14336, 4096),
    _matmul("gelu(x @ w)", lambda x, w: jax.nn.gelu(x @ w), 32768, 3072, 768),
    _matmul("x @ w, forced", lambda x, w: x @ w, 8192, 8192, 8192),
)
ATTENTIONS = tuple(
    _attention(*kernel, backward)
    for kernel in (*_PLAIN, ("causal, tanh cap", _LONG), ("causal", _WIDE))
    for backward in (False, True)
)
AGAINST_FLASH_ATTENTION = tuple(
    _against_flash_attention(shape, backward)
    for shape in (_LONG, _SHORT)
    for backward in (False, True)
)
DECODINGS = (
    _decoding(1, 1, 32768, 32, 8),
    _decoding(8, 4, 8192, 32, 8),
    _decoding(8, 1, 2048, 32, 32),
)
MIXED = tuple(_mixed(x, (4, 2048, 16, 128)) for x in ("queries", "probabilities", "gradient"))
IN_F16 = (*(_attention_in_f16(*kernel) for kernel in _PLAIN), _matmul_in_f16(8192))
