"""Our lowering to LLVM must give the PTX that Triton's own gives."""

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import kernel_of, spec
from xla_ws.launch.cuda import compiler, footprints, lowering


def gated_residual():
    layer = lambda x, w, residual: jnp.tanh(x @ w) * residual
    return kernel_of(layer, *[spec(64, 64)] * 3).kernel


def gather_in_one_partition():
    return kernel_of(jnp.matmul, spec(64, 64), spec(64, 2), warp_specialize=False).kernel


def attention_backward():
    def gradients(q, k, v):
        return jax.vjp(jax.nn.dot_product_attention, q, k, v)[1](q)

    report = xla_ws.inspect(gradients, *[spec(1, 256, 1, 64)] * 3, force=True, strict=True)
    return report.fusions[-1].bound.kernel


def tritons_lowering(module, options, kernel):
    backend = compiler._backend(kernel.architecture)
    return backend.make_llir(module, {}, options, kernel.architecture.ptx)


@pytest.mark.parametrize(
    "make, hidden_buffers",
    [(gated_residual, 4), (gather_in_one_partition, 0), (attention_backward, 0)],
)
def test_the_ptx_is_tritons(make, hidden_buffers, monkeypatch):
    kernel = make()
    settings = {**compiler.OPTIONS, "num_warps": kernel.partitions[0].warps}
    counts, needless = [], footprints._needless

    def counted(module):
        counts.append(len(allocations := needless(module)))
        return allocations

    monkeypatch.setattr(footprints, "_needless", counted)
    ours = compiler._compile(kernel, kernel.source, settings, "key")
    monkeypatch.setattr(lowering, "to_llvm", tritons_lowering)
    assert ours == compiler._compile(kernel, kernel.source, settings, "key")
    assert counts == [hidden_buffers]


def test_triton_fences_a_gather_from_an_mma_of_its_partition():
    ptx = compiler.compile_kernel(gather_in_one_partition()).ptx
    before_the_mma = ptx.partition("wgmma.mma_async")[0]
    assert "fence.proxy.async" in before_the_mma.rpartition("cp.async.ca")[2]
    assert "cp.async.ca" in before_the_mma
