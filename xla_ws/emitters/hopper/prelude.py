"""Gluon helpers of Hopper's lowering. The printer copies them as it does the shared ones."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def warp_wait(barrier: gl.shared_memory_descriptor, parity: gl.tensor) -> gl.tuple:
    """Each warp waits by itself. Triton's own call would make the partition's warps meet first."""
    text: gl.constexpr = """{ .reg .pred done; AGAIN:
        mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra.uni AGAIN; }"""
    return gl.inline_asm(text, "r,r,~{memory}", [barrier, gl.to_tensor(parity)])


@gluon.jit
def warp_arrive(barrier: gl.shared_memory_descriptor, pred: gl.tensor = True) -> gl.tuple:
    """One thread of each warp arrives, without waiting for the other warps."""
    text: gl.constexpr = """{ .reg .pred first; bar.warp.sync -1; elect.sync _|first, -1;
        and.pred first, first, $1; @first mbarrier.arrive.shared::cta.b64 _, [$0]; }"""
    return gl.inline_asm(text, "r,b,~{memory}", [barrier, gl.to_tensor(pred)])
