"""Whole programs through XLA's real GPU compiler, which needs no device."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec as P

import xla_ws
from tests.support import losses, meshes, xla_gpu
from tests.support.harness import BF16, F32, spec, with_gradients
from xla_ws.bench.measure import abstract
from xla_ws.bench.models import llama

pytestmark = xla_gpu.needs_the_compiler

TRAINING = {"matmul", "attention", "attention_backward", "cross_entropy"}


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


def kernels(program):
    return program.as_text().count(xla_gpu.KERNEL)


def compiled_as_inspected(fn, *args):
    """Asserts that each fusion which `inspect` reports is a kernel of the program."""
    program, report = xla_gpu.compiled(fn, *args)
    assert kinds(report) == kinds(xla_ws.inspect(fn, *args, target="h100").to_dict())
    assert kernels(program) >= len(report["fusions"]) > 0
    return program, report


def causal(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def test_causal_attention_whose_block_map_is_a_large_constant():
    q = spec(1, 8192, 8, 128)
    program, report = compiled_as_inspected(with_gradients(causal), q, q, q)
    assert kinds(report) == ["attention", "attention_backward"] and kernels(program) == 3
    one_heads_scores = 8192 * 8192 * 2
    assert program.memory_analysis().temp_size_in_bytes < one_heads_scores


def test_a_models_training_step_holds_less_memory_than_xlas():
    config = dataclasses.replace(llama.SIZES["full"], layers=1)
    step, args = abstract(lambda: llama.training(config))
    program, report = compiled_as_inspected(step, *args)
    assert set(kinds(report)) == {*TRAINING, "rowwise"}
    plain, _ = xla_gpu.compiled(step, *args, plain=True)
    ours, theirs = (x.memory_analysis().temp_size_in_bytes for x in (program, plain))
    assert ours < theirs


def conversions(program):
    """Only the first of a conversion's steps has the f16 array as its first result."""
    return len(re.findall(rf"= \(f16\[.*{xla_gpu.KERNEL}", program.as_text()))


def test_each_operand_of_an_f32_mlps_gradient_is_converted_once():
    def mlp(x, up, down):
        return jax.nn.gelu(x @ up) @ down

    shapes = (8192, 2048), (2048, 8192), (8192, 2048)
    args = [spec(*shape, dtype=F32) for shape in shapes]
    program, report = xla_gpu.compiled(with_gradients(mlp), *args, force=True)
    assert kinds(report) == ["matmul"] * 6
    assert conversions(program) == len(["x", "up", "down", "activation", "dy", "dh"])


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_loss_in_chunks_converts_no_chunk_and_holds_one(dtype):
    """XLA takes a chunk of the head in place, in a call that also gets the chunk's start."""

    def loss(x, w, b, labels):
        return losses.integer_labels(x @ w.T + b, labels).mean()

    args = spec(32768, 768, dtype=dtype), spec(50257, 768, dtype=dtype), spec(50257, dtype=dtype)
    step = jax.value_and_grad(loss, (0, 1))
    program, report = compiled_as_inspected(step, *args, spec(32768, dtype=jnp.int32))
    assert kinds(report) == ["cross_entropy"] * 2
    assert conversions(program) == (2 if dtype == F32 else 0)
    assert program.memory_analysis().temp_size_in_bytes < 1.75 * 2**30


def layer(x, w):
    h = jax.nn.gelu(x @ w[0], approximate=False) * (x @ w[1])
    q = h.reshape(*x.shape[:2], -1, 128)
    return x + causal(q, q, q).reshape(x.shape), None


def stack(w, head, x, labels):
    logits = lax.scan(layer, x, w)[0] @ head
    return losses.integer_labels(logits.astype(F32), labels).mean()


def stack_arguments(batch):
    layers = spec(4, 1024, 1024), spec(4, 1024, 1024)
    return layers, spec(1024, 32768), spec(batch, 2048, 1024), spec(batch, 2048, dtype=jnp.int32)


def test_a_step_under_a_loop_hint_is_fused_and_its_loops_keep_the_hint():
    def step(*args):
        with set_xla_metadata(_xla_loop_unroll_strategy="double-buffer"):
            return jax.grad(stack, (0, 1))(*args)

    program, report = compiled_as_inspected(step, *stack_arguments(4))
    assert set(kinds(report)) == TRAINING
    loops = [line for line in program.as_text().splitlines() if " while(" in line]
    assert ['_xla_loop_unroll_strategy="double-buffer"' in line for line in loops] == [True, True]


def test_a_data_parallel_step_communicates_no_more_than_xlas():
    step, args = jax.grad(stack, (0, 1)), stack_arguments(16)
    placement = {"devices": 4, "specs": (P(), P(), P("d"), P("d"))}
    program, report = xla_gpu.compiled(step, *args, **placement)
    plain, _ = xla_gpu.compiled(step, *args, plain=True, **placement)
    assert set(kinds(report)) == TRAINING and kernels(program) >= len(report["fusions"])
    assert meshes.moved(plain) and not meshes.moved(program) - meshes.moved(plain)


def test_xla_neither_sums_the_row_term_nor_clears_dq():
    x = spec(4, 1024, 8, 64)
    program, _ = xla_gpu.compiled(with_gradients(jax.nn.dot_product_attention), x, x, x)
    entry = program.as_text().partition("\nENTRY")[2]
    assert entry.count(xla_gpu.KERNEL) == 3
    assert not [x for x in entry.splitlines() if "= f32[4,1024,8,64]" in x and " fusion(" in x]


def attention_in_fp8(q, k, v):
    s = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32)
    return jax.nn.softmax(s).astype(jnp.bfloat16) @ v


def short_blocks_in_fp8(x, w, scales):
    x, w = x.reshape(-1, 2, 32), w.reshape(2, 32, -1)
    parts = jnp.einsum("mbk,bkn->bmn", x, w, preferred_element_type=jnp.bfloat16)
    return jnp.tanh((parts * scales[:, :1, :1]).sum(0))


@pytest.mark.parametrize("fn", [attention_in_fp8, short_blocks_in_fp8])
def test_xla_keeps_the_conversions_to_fp8_of_what_a_kernel_reads_in_16_bits(fn):
    def quantizing(a, b, c):
        return fn(a.astype(jnp.float8_e4m3fn), b.astype(jnp.float8_e4m3fn), c)

    program, report = xla_gpu.compiled(quantizing, *[spec(2, 128, 64)] * 3, force=True)
    assert report["fusions"]
    assert len(re.findall(r"= f8e4m3fn\S+ convert\(", program.as_text())) == 2
