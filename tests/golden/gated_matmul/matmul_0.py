from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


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


@gluon.jit
def split_columns(x: gl.tensor, count: gl.constexpr) -> gl.tuple:
    """Splits a tile into equal subtiles, from left to right. No value leaves its thread."""
    if count == 1:
        return (x,)
    else:
        left, right = gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))
        return split_columns(left, count // 2) + split_columns(right, count // 2)


@gluon.jit
def rounded_bf16(x: gl.tensor) -> gl.tensor:
    """Rounds in one instruction: a pair of bf16 whose lower half is zero is also an f32."""
    text: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
    return gl.inline_asm_elementwise(text, "=r,f", [x], gl.float32, True, 1)


@gluon.jit
def fast_exp2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def fast_logistic(x: gl.tensor) -> gl.tensor:
    """Unlike the form with one tanh, this keeps its relative accuracy far below zero."""
    y = 1.0 + fast_exp2(x * -1.4426950408889634)
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [y], gl.float32, True, 1)


@gluon.jit
def consumer(y0, lhs, rhs, staging, lhs_full, lhs_empty, CONSUMER: gl.constexpr):
    layout_256: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16])
    layout_32: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 32, 16])
    staging_state = 0
    lhs_state = 0
    for tile in range(gl.program_id(0), 128, 128):
        group_start = tile // 128 * 8
        in_group = tile % 128
        row = (group_start + in_group % 8) * 128
        column = in_group // 8 * 128
        acc0 = gl.zeros([64, 256], gl.float32, layout_256)
        # The main loop.
        for k in range(0, 64):
            warp_wait(lhs_full.index(lhs_state % 4), lhs_state // 4 & 1)
            # tests/snapshots/programs.py  return jax.nn.silu(x @ w) * (x @ u)
            acc0 = hopper.warpgroup_mma(lhs.index(lhs_state % 4).slice(CONSUMER * 64, 64, 0), rhs.index(lhs_state % 4), acc0, is_async=True)
            lhs_state = lhs_state + 1
            acc0 = hopper.warpgroup_mma_wait(1, deps=(acc0,))
            warp_arrive(lhs_empty.index((lhs_state - 2) % 4), pred=k > 0)
        acc0 = hopper.warpgroup_mma_wait(0, deps=(acc0,))
        warp_arrive(lhs_empty.index((lhs_state - 1) % 4))
        acc0_subtiles = split_columns(acc0, 8)
        # The epilogue.
        for subtile in gl.static_range(0, 4):
            v0 = rounded_bf16(gl.convert_layout(acc0_subtiles[subtile], layout_32, assert_trivial=True))
            v4 = rounded_bf16(gl.convert_layout(acc0_subtiles[subtile + 4], layout_32, assert_trivial=True))
            v1 = v0
            # tests/snapshots/programs.py  return jax.nn.silu(x @ w) * (x @ u)
            v2 = fast_logistic(v1)
            v3 = v1 * v2
            v5 = v4
            v6 = v3 * v5
            tma.store_wait(1)
            staging.index(staging_state % 2 + CONSUMER * 2).store(v6.to(gl.bfloat16))
            hopper.fence_async_shared()
            tma.async_store(y0, [row + CONSUMER * 64, column + subtile * 32], staging.index(staging_state % 2 + CONSUMER * 2))
            staging_state = staging_state + 1
    tma.store_wait(0)


@gluon.jit
def producer(x0, x1, x2, lhs, rhs, lhs_empty, lhs_full):
    lhs_state = 0
    for tile in range(gl.program_id(0), 128, 128):
        group_start = tile // 128 * 8
        in_group = tile % 128
        row = (group_start + in_group % 8) * 128
        column = in_group // 8 * 128
        # The main loop.
        for k in range(0, 64):
            mbarrier.wait(lhs_empty.index(lhs_state % 4), lhs_state // 4 & 1 ^ 1)
            mbarrier.expect(lhs_full.index(lhs_state % 4), 49152)
            tma.async_load(x0, [row, k * 64], lhs_full.index(lhs_state % 4), lhs.index(lhs_state % 4))
            tma.async_load(x1, [k * 64, column], lhs_full.index(lhs_state % 4), rhs.index(lhs_state % 4).slice(0, 128, 1))
            tma.async_load(x2, [k * 64, column], lhs_full.index(lhs_state % 4), rhs.index(lhs_state % 4).slice(128, 128, 1))
            lhs_state = lhs_state + 1


@gluon.jit
def matmul(x0, x1, x2, y0):
    lhs = gl.allocate_shared_memory(gl.bfloat16, [4, 128, 64], gl.NVMMASharedLayout(128, 16))
    rhs = gl.allocate_shared_memory(gl.bfloat16, [4, 64, 256], gl.NVMMASharedLayout(128, 16))
    staging = gl.allocate_shared_memory(gl.bfloat16, [4, 64, 32], gl.NVMMASharedLayout(64, 16))
    lhs_full = mbarrier.allocate_mbarrier(4)
    for slot in gl.static_range(4):
        mbarrier.init(lhs_full.index(slot), count=1)
    lhs_empty = mbarrier.allocate_mbarrier(4)
    for slot in gl.static_range(4):
        mbarrier.init(lhs_empty.index(slot), count=8)
    gl.warp_specialize(
        [
            (consumer, (y0, lhs, rhs, staging, lhs_full, lhs_empty, 0)),
            (consumer, (y0, lhs, rhs, staging, lhs_full, lhs_empty, 1)),
            (producer, (x0, x1, x2, lhs, rhs, lhs_empty, lhs_full)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
