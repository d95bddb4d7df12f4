"""Programs whose operands XLA reads where they lie, while a kernel would need them copied."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_ws.bench.case import Case, Suite
from xla_ws.bench.workloads.operands import Operand, from_memory
from xla_ws.bench.workloads.programs import BF16, F32, Program, normal
from xla_ws.bench.workloads.sweep import decoding, matmul

_FP8 = jnp.float8_e4m3fn
_FP8_MAX = 448
_BATCH, _KEYS, _HEADS, _KV_HEADS, _WIDTH = _CACHE = 32, 4096, 32, 8, 128
_PAGE = 64
_MATMUL = _M, _N, _K = 8192, 4096, 4096


def suite() -> Suite:
    cases = (
        matmul("gated", (64, 14336, 4096), "int8"),
        matmul("gated", (32, 10240, 2560), "f32"),
        decoding((32, 8192, 32, 128), "fp8"),
        Case("dequantized from fp8", _MATMUL, dequantized, is_brief=True),
        Case("quantized to fp8 and back", _MATMUL, requantized, is_brief=True),
        Case("stacked cache", _CACHE, stacked_cache, is_brief=True),
        Case("paged cache", _CACHE, paged_cache, is_brief=True),
    )
    return Suite(
        "M, N, K; or batch, keys, heads, (KV heads,) head dim", cases, times_only_fused=True
    )


def dequantized() -> Program:
    def layer(x: Array, w: Array) -> Array:
        return jnp.clip(x @ w.T * 3, -_FP8_MAX, _FP8_MAX).astype(_FP8)

    return from_memory(layer, (Operand((_M, _K), 1, "fp8"), Operand((_N, _K), _K**-0.5, "fp8")))


def requantized() -> Program:
    """The pattern that XLA turns into a GEMM in fp8, as Flax's `Fp8DotGeneralOp` writes it."""

    def through_fp8(x: Array, scale: Array) -> Array:
        return jnp.clip(x / scale, -_FP8_MAX, _FP8_MAX).astype(_FP8).astype(BF16) * scale

    def layer(x: Array, w: Array, scales: Array) -> Array:
        return jax.nn.gelu(through_fp8(x, scales[0]) @ through_fp8(w, scales[1]))

    return layer, (*normal(((_M, _K), 1), ((_K, _N), _K**-0.5)), jnp.array([2**-4, 2**-10], BF16))


def stacked_cache() -> Program:
    """One array holds the keys and the values of two layers."""

    def step(q: Array, cache: Array, position: Array) -> tuple[Array, Array]:
        layers = []
        for layer in range(cache.shape[1]):
            kv = [
                lax.dynamic_update_slice_in_dim(
                    cache[:, layer, n], q[:, :, :_KV_HEADS], position, 1
                )
                for n in range(2)
            ]
            layers.append(jnp.stack(kv, 1))
            k, v = (jnp.repeat(x, _HEADS // _KV_HEADS, 2) for x in kv)
            q += _attend(q, k, v, jnp.full(_BATCH, position + 1))
        return q, jnp.stack(layers, 1)

    shapes = (_BATCH, 1, _HEADS, _WIDTH), (_BATCH, 2, 2, _KEYS, _KV_HEADS, _WIDTH)
    return step, (*normal(*((shape, 0.3) for shape in shapes)), jnp.int32(_KEYS - 1))


def paged_cache() -> Program:
    def step(q: Array, keys: Array, values: Array, table: Array, lengths: Array) -> Array:
        k, v = (x[table].reshape(_BATCH, _KEYS, _KV_HEADS, _WIDTH) for x in (keys, values))
        return _attend(q, k, v, lengths)

    pages = _BATCH * _KEYS // _PAGE
    pool = (pages, _PAGE, _KV_HEADS, _WIDTH), 1
    arrays = normal(((_BATCH, _HEADS // _KV_HEADS, _KV_HEADS, _WIDTH), 1), pool, pool)
    table = jnp.arange(pages).reshape(-1, _BATCH).T
    return step, (*arrays, table, jnp.full(_BATCH, _KEYS))


def _attend(q: Array, k: Array, v: Array, lengths: Array) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) * _WIDTH**-0.5
    scores = jnp.where(jnp.arange(_KEYS) < lengths[:, None, None, None], scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(BF16), v)
