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
def to_bf16x2(x: gl.tensor) -> gl.tensor:
    """Converts in pairs. LLVM would move a select past a plain conversion, and unpack for it."""
    text: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(text, "=r,f,f", [x], gl.bfloat16, True, 2)


@gluon.jit
def fast_exp2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def difference(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """This never joins an FMA, so that it is zero where a rounded product `x` equals `y`."""
    return gl.inline_asm_elementwise(
        "sub.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], gl.float32, True, 1
    )


@gluon.jit
def consumer(y2, y0, y1, block_map, x12, exchange, stationary0, streaming1, stationary2, streaming3,
        x8_tile, x9_tile, x10_tile, staging, x11_tile, exchange_empty, exchange_full,
        stationary0_full, streaming1_full, streaming1_empty, stationary0_empty, CONSUMER:
        gl.constexpr):
    layout_64: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    layout_128: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    staging_state = 0
    stationary0_state = 0
    exchange_state = 0
    streaming1_state = 0
    group_start = gl.program_id(0) // 256 * 16
    in_group = gl.program_id(0) % 256
    batch0 = (group_start + in_group % 16) // 8
    batch1 = (group_start + in_group % 16) % 8
    row_tile = in_group // 16
    row = row_tile * 128
    low = gl.load(block_map + row_tile * 4)
    full_low = gl.load(block_map + row_tile * 4 + 1)
    full_high = gl.load(block_map + row_tile * 4 + 2)
    high = gl.load(block_map + row_tile * 4 + 3)
    full_high = full_high - gl.load(x12 + (batch0 * 8 + batch1)).to(gl.int32) * (full_high - full_low)
    rows = row + (gl.arange(0, 64, gl.SliceLayout(1, layout_64))[:, None] + CONSUMER * 64)
    v5 = gl.cast(rows, gl.int32)
    acc0 = gl.zeros([64, 128], gl.float32, layout_128)
    acc1 = gl.zeros([64, 128], gl.float32, layout_128)
    warp_wait(exchange_empty.index(exchange_state % 2), exchange_state // 2 & 1 ^ 1)
    exchange.index(exchange_state % 2).slice(CONSUMER * 64, 64, 0).store(gl.zeros([64, 64], gl.float32, layout_64).to(gl.bfloat16))
    hopper.fence_async_shared()
    warp_arrive(exchange_full.index(exchange_state % 2))
    previous_column = 2048
    warp_wait(stationary0_full.index(0), stationary0_state & 1)
    # The masked blocks.
    for j in range(0, high - low - (full_high - full_low)):
        column = (low + j + gl.where(low + j < full_low, 0, full_high - full_low)) * 64
        warp_wait(streaming1_full.index(streaming1_state % 2), streaming1_state // 2 & 1)
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        scores = hopper.warpgroup_mma(stationary0.index(0).slice(CONSUMER * 64, 64, 0), streaming1.index(streaming1_state % 2).permute((1, 0)), gl.zeros([64, 64], gl.float32, layout_64), use_acc=False, is_async=True)
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        dp = hopper.warpgroup_mma(stationary2.index(0).slice(CONSUMER * 64, 64, 0), streaming3.index(streaming1_state % 2).permute((1, 0)), gl.zeros([64, 64], gl.float32, layout_64), use_acc=False, is_async=True)
        columns = column + gl.arange(0, 64, gl.SliceLayout(0, layout_64))[None, :]
        scores = hopper.warpgroup_mma_wait(1, deps=(scores,))
        v0 = scores
        dp = hopper.warpgroup_mma_wait(0, deps=(dp,))
        v22 = dp
        v2 = gl.cast(columns, gl.int32)
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        v4 = v2 + gl.full([], 0, gl.int32)
        v6 = v4 >= v5
        v8 = gl.where(v6, gl.full([], True, gl.int1), gl.full([], False, gl.int1))
        v9 = gl.full([], True, gl.int1) & v8
        v12 = gl.where(v9, v0, gl.full([], -3.4028234663852886e+38, gl.float32))
        v14 = x8_tile.index(streaming1_state % 2).load(layout_64)
        v15 = x9_tile.index(streaming1_state % 2).load(layout_64)
        v16 = difference(v12, v14)
        v18 = v16 * 0.1275174286422308
        v19 = v18 + v15
        v20 = fast_exp2(v19)
        v23 = v22 * 0.0883883461356163
        v24 = x10_tile.index(streaming1_state % 2).load(layout_64)
        v25 = v23 + v24
        v26 = v25 * v20
        v27 = gl.where(v9, v26, gl.full([], 0.0, gl.float32))
        v20_narrow = to_bf16x2(v20)
        v20_narrow_lhs0 = gl.convert_layout(v20_narrow, gl.DotOperandLayout(0, layout_128, 2))
        v27_narrow = to_bf16x2(v27)
        v27_narrow_lhs1 = gl.convert_layout(v27_narrow, gl.DotOperandLayout(0, layout_128, 2))
        warp_wait(exchange_full.index(exchange_state % 2), exchange_state // 2 & 1)
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        partial2 = hopper.warpgroup_mma(stationary0.index(0).slice(CONSUMER * 64, 64, 1).permute((1, 0)), exchange.index(exchange_state % 2), gl.zeros([64, 64], gl.float32, layout_64), use_acc=False, is_async=True)
        exchange_state = exchange_state + 1
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        acc0 = hopper.warpgroup_mma(v20_narrow_lhs0, streaming3.index(streaming1_state % 2), acc0, is_async=True)
        warp_wait(exchange_empty.index(exchange_state % 2), exchange_state // 2 & 1 ^ 1)
        exchange.index(exchange_state % 2).slice(CONSUMER * 64, 64, 0).store(v27_narrow)
        hopper.fence_async_shared()
        warp_arrive(exchange_full.index(exchange_state % 2))
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        acc1 = hopper.warpgroup_mma(v27_narrow_lhs1, streaming1.index(streaming1_state % 2), acc1, is_async=True)
        streaming1_state = streaming1_state + 1
        partial2 = hopper.warpgroup_mma_wait(2, deps=(partial2,))
        warp_arrive(exchange_empty.index((exchange_state - 1) % 2))
        y2_subtiles = split_columns(partial2, 1)
        for subtile in gl.static_range(0, 1):
            tma.store_wait(1)
            staging.index(staging_state % 2 + CONSUMER * 2).permute((1, 0)).store(gl.convert_layout(y2_subtiles[subtile], layout_64, assert_trivial=True))
            hopper.fence_async_shared()
            tma.async_atomic_add(y2, [batch0, batch1, previous_column + subtile * 64, CONSUMER * 64], staging.index(staging_state % 2 + CONSUMER * 2))
            staging_state = staging_state + 1
        acc0, v20_narrow_lhs0, acc1, v27_narrow_lhs1 = hopper.warpgroup_mma_wait(0, deps=(acc0, v20_narrow_lhs0, acc1, v27_narrow_lhs1))
        warp_arrive(streaming1_empty.index((streaming1_state - 1) % 2))
        previous_column = column
    # The full blocks, which need no mask.
    for j in range(full_low, full_high):
        column = j * 64
        warp_wait(streaming1_full.index(streaming1_state % 2), streaming1_state // 2 & 1)
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        scores = hopper.warpgroup_mma(stationary0.index(0).slice(CONSUMER * 64, 64, 0), streaming1.index(streaming1_state % 2).permute((1, 0)), gl.zeros([64, 64], gl.float32, layout_64), use_acc=False, is_async=True)
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        dp = hopper.warpgroup_mma(stationary2.index(0).slice(CONSUMER * 64, 64, 0), streaming3.index(streaming1_state % 2).permute((1, 0)), gl.zeros([64, 64], gl.float32, layout_64), use_acc=False, is_async=True)
        columns = column + gl.arange(0, 64, gl.SliceLayout(0, layout_64))[None, :]
        scores = hopper.warpgroup_mma_wait(1, deps=(scores,))
        u0 = scores
        u30 = u0 * 0.1275174286422308
        u31 = x11_tile.index(streaming1_state % 2).load(layout_64)
        u32 = u30 + u31
        u33 = fast_exp2(u32)
        dp = hopper.warpgroup_mma_wait(0, deps=(dp,))
        u22 = dp
        u23 = u22 * 0.0883883461356163
        u24 = x10_tile.index(streaming1_state % 2).load(layout_64)
        u25 = u23 + u24
        u35 = u25 * u33
        u33_narrow = to_bf16x2(u33)
        u33_narrow_lhs0 = gl.convert_layout(u33_narrow, gl.DotOperandLayout(0, layout_128, 2))
        u35_narrow = to_bf16x2(u35)
        u35_narrow_lhs1 = gl.convert_layout(u35_narrow, gl.DotOperandLayout(0, layout_128, 2))
        warp_wait(exchange_full.index(exchange_state % 2), exchange_state // 2 & 1)
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        partial2 = hopper.warpgroup_mma(stationary0.index(0).slice(CONSUMER * 64, 64, 1).permute((1, 0)), exchange.index(exchange_state % 2), gl.zeros([64, 64], gl.float32, layout_64), use_acc=False, is_async=True)
        exchange_state = exchange_state + 1
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        acc0 = hopper.warpgroup_mma(u33_narrow_lhs0, streaming3.index(streaming1_state % 2), acc0, is_async=True)
        warp_wait(exchange_empty.index(exchange_state % 2), exchange_state // 2 & 1 ^ 1)
        exchange.index(exchange_state % 2).slice(CONSUMER * 64, 64, 0).store(u35_narrow)
        hopper.fence_async_shared()
        warp_arrive(exchange_full.index(exchange_state % 2))
        # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
        acc1 = hopper.warpgroup_mma(u35_narrow_lhs1, streaming1.index(streaming1_state % 2), acc1, is_async=True)
        streaming1_state = streaming1_state + 1
        partial2 = hopper.warpgroup_mma_wait(2, deps=(partial2,))
        warp_arrive(exchange_empty.index((exchange_state - 1) % 2))
        y2_subtiles = split_columns(partial2, 1)
        for subtile in gl.static_range(0, 1):
            tma.store_wait(1)
            staging.index(staging_state % 2 + CONSUMER * 2).permute((1, 0)).store(gl.convert_layout(y2_subtiles[subtile], layout_64, assert_trivial=True))
            hopper.fence_async_shared()
            tma.async_atomic_add(y2, [batch0, batch1, previous_column + subtile * 64, CONSUMER * 64], staging.index(staging_state % 2 + CONSUMER * 2))
            staging_state = staging_state + 1
        acc0, u33_narrow_lhs0, acc1, u35_narrow_lhs1 = hopper.warpgroup_mma_wait(0, deps=(acc0, u33_narrow_lhs0, acc1, u35_narrow_lhs1))
        warp_arrive(streaming1_empty.index((streaming1_state - 1) % 2))
        previous_column = column
    warp_wait(exchange_full.index(exchange_state % 2), exchange_state // 2 & 1)
    # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
    partial2 = hopper.warpgroup_mma(stationary0.index(0).slice(CONSUMER * 64, 64, 1).permute((1, 0)), exchange.index(exchange_state % 2), gl.zeros([64, 64], gl.float32, layout_64), use_acc=False, is_async=True)
    exchange_state = exchange_state + 1
    stationary0_state = stationary0_state + 1
    partial2 = hopper.warpgroup_mma_wait(0, deps=(partial2,))
    warp_arrive(exchange_empty.index((exchange_state - 1) % 2))
    warp_arrive(stationary0_empty.index(0))
    y2_subtiles = split_columns(partial2, 1)
    for subtile in gl.static_range(0, 1):
        tma.store_wait(1)
        staging.index(staging_state % 2 + CONSUMER * 2).permute((1, 0)).store(gl.convert_layout(y2_subtiles[subtile], layout_64, assert_trivial=True))
        hopper.fence_async_shared()
        tma.async_atomic_add(y2, [batch0, batch1, previous_column + subtile * 64, CONSUMER * 64], staging.index(staging_state % 2 + CONSUMER * 2))
        staging_state = staging_state + 1
    y0_subtiles = split_columns(acc0, 2)
    for subtile in gl.static_range(0, 2):
        tma.store_wait(1)
        staging.index(staging_state % 2 + CONSUMER * 2).reinterpret(gl.bfloat16, [64, 64], gl.NVMMASharedLayout(128, 16)).store(gl.convert_layout(y0_subtiles[subtile], layout_64, assert_trivial=True).to(gl.bfloat16))
        hopper.fence_async_shared()
        tma.async_store(y0, [batch0, batch1, row + CONSUMER * 64, subtile * 64], staging.index(staging_state % 2 + CONSUMER * 2).reinterpret(gl.bfloat16, [64, 64], gl.NVMMASharedLayout(128, 16)))
        staging_state = staging_state + 1
    y1_subtiles = split_columns(acc1, 2)
    for subtile in gl.static_range(0, 2):
        tma.store_wait(1)
        staging.index(staging_state % 2 + CONSUMER * 2).reinterpret(gl.bfloat16, [64, 64], gl.NVMMASharedLayout(128, 16)).store(gl.convert_layout(y1_subtiles[subtile], layout_64, assert_trivial=True).to(gl.bfloat16))
        hopper.fence_async_shared()
        tma.async_store(y1, [batch0, batch1, row + CONSUMER * 64, subtile * 64], staging.index(staging_state % 2 + CONSUMER * 2).reinterpret(gl.bfloat16, [64, 64], gl.NVMMASharedLayout(128, 16)))
        staging_state = staging_state + 1
    tma.store_wait(0)


@gluon.jit
def producer(x4, x7, x5, x6, x8, x9, x10, x11, block_map, x12, stationary0, stationary2, streaming1,
        streaming3, x8_tile, x9_tile, x10_tile, x11_tile, stationary0_empty, stationary0_full,
        streaming1_empty, streaming1_full):
    stationary0_state = 0
    streaming1_state = 0
    group_start = gl.program_id(0) // 256 * 16
    in_group = gl.program_id(0) % 256
    batch0 = (group_start + in_group % 16) // 8
    batch1 = (group_start + in_group % 16) % 8
    row_tile = in_group // 16
    row = row_tile * 128
    low = gl.load(block_map + row_tile * 4)
    full_low = gl.load(block_map + row_tile * 4 + 1)
    full_high = gl.load(block_map + row_tile * 4 + 2)
    high = gl.load(block_map + row_tile * 4 + 3)
    full_high = full_high - gl.load(x12 + (batch0 * 8 + batch1)).to(gl.int32) * (full_high - full_low)
    mbarrier.wait(stationary0_empty.index(0), stationary0_state & 1 ^ 1)
    mbarrier.expect(stationary0_full.index(0), 65536)
    tma.async_load(x4, [batch0, batch1, row, 0], stationary0_full.index(0), stationary0.index(0))
    tma.async_load(x7, [batch0, batch1, row, 0], stationary0_full.index(0), stationary2.index(0))
    # The masked blocks.
    for j in range(0, high - low - (full_high - full_low)):
        column = (low + j + gl.where(low + j < full_low, 0, full_high - full_low)) * 64
        mbarrier.wait(streaming1_empty.index(streaming1_state % 2), streaming1_state // 2 & 1 ^ 1)
        mbarrier.expect(streaming1_full.index(streaming1_state % 2), 33792)
        tma.async_load(x5, [batch0, batch1, column, 0], streaming1_full.index(streaming1_state % 2), streaming1.index(streaming1_state % 2))
        tma.async_load(x6, [batch0, batch1, column, 0], streaming1_full.index(streaming1_state % 2), streaming3.index(streaming1_state % 2))
        tma.async_load(x8, [batch0 * 8 + batch1, 0, column], streaming1_full.index(streaming1_state % 2), x8_tile.index(streaming1_state % 2))
        tma.async_load(x9, [batch0 * 8 + batch1, 0, column], streaming1_full.index(streaming1_state % 2), x9_tile.index(streaming1_state % 2))
        tma.async_load(x10, [batch0 * 8 + batch1, 0, column], streaming1_full.index(streaming1_state % 2), x10_tile.index(streaming1_state % 2))
        tma.async_load(x11, [batch0 * 8 + batch1, 0, column], streaming1_full.index(streaming1_state % 2), x11_tile.index(streaming1_state % 2))
        streaming1_state = streaming1_state + 1
    # The full blocks, which need no mask.
    for j in range(full_low, full_high):
        column = j * 64
        mbarrier.wait(streaming1_empty.index(streaming1_state % 2), streaming1_state // 2 & 1 ^ 1)
        mbarrier.expect(streaming1_full.index(streaming1_state % 2), 33792)
        tma.async_load(x5, [batch0, batch1, column, 0], streaming1_full.index(streaming1_state % 2), streaming1.index(streaming1_state % 2))
        tma.async_load(x6, [batch0, batch1, column, 0], streaming1_full.index(streaming1_state % 2), streaming3.index(streaming1_state % 2))
        tma.async_load(x8, [batch0 * 8 + batch1, 0, column], streaming1_full.index(streaming1_state % 2), x8_tile.index(streaming1_state % 2))
        tma.async_load(x9, [batch0 * 8 + batch1, 0, column], streaming1_full.index(streaming1_state % 2), x9_tile.index(streaming1_state % 2))
        tma.async_load(x10, [batch0 * 8 + batch1, 0, column], streaming1_full.index(streaming1_state % 2), x10_tile.index(streaming1_state % 2))
        tma.async_load(x11, [batch0 * 8 + batch1, 0, column], streaming1_full.index(streaming1_state % 2), x11_tile.index(streaming1_state % 2))
        streaming1_state = streaming1_state + 1
    stationary0_state = stationary0_state + 1


@gluon.jit
def attention_backward(block_map, x12, x4, x5, x7, x6, x8, x9, x10, x11, y2, y0, y1):
    exchange = gl.allocate_shared_memory(gl.bfloat16, [2, 128, 64], gl.NVMMASharedLayout(128, 16))
    stationary0 = gl.allocate_shared_memory(gl.bfloat16, [1, 128, 128], gl.NVMMASharedLayout(128, 16))
    streaming1 = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 128], gl.NVMMASharedLayout(128, 16))
    stationary2 = gl.allocate_shared_memory(gl.bfloat16, [1, 128, 128], gl.NVMMASharedLayout(128, 16))
    streaming3 = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 128], gl.NVMMASharedLayout(128, 16))
    x8_tile = gl.allocate_shared_memory(gl.float32, [2, 1, 64], gl.NVMMASharedLayout(0, 32))
    x9_tile = gl.allocate_shared_memory(gl.float32, [2, 1, 64], gl.NVMMASharedLayout(0, 32))
    x10_tile = gl.allocate_shared_memory(gl.float32, [2, 1, 64], gl.NVMMASharedLayout(0, 32))
    staging = gl.allocate_shared_memory(gl.float32, [4, 64, 64], gl.NVMMASharedLayout(128, 32))
    x11_tile = gl.allocate_shared_memory(gl.float32, [2, 1, 64], gl.NVMMASharedLayout(0, 32))
    exchange_empty = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(exchange_empty.index(slot), count=8)
    exchange_full = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(exchange_full.index(slot), count=8)
    stationary0_full = mbarrier.allocate_mbarrier(1)
    for slot in gl.static_range(1):
        mbarrier.init(stationary0_full.index(slot), count=1)
    streaming1_full = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(streaming1_full.index(slot), count=1)
    streaming1_empty = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(streaming1_empty.index(slot), count=8)
    stationary0_empty = mbarrier.allocate_mbarrier(1)
    for slot in gl.static_range(1):
        mbarrier.init(stationary0_empty.index(slot), count=8)
    gl.warp_specialize(
        [
            (consumer, (y2, y0, y1, block_map, x12, exchange, stationary0, streaming1, stationary2, streaming3, x8_tile, x9_tile, x10_tile, staging, x11_tile, exchange_empty, exchange_full, stationary0_full, streaming1_full, streaming1_empty, stationary0_empty, 0)),
            (consumer, (y2, y0, y1, block_map, x12, exchange, stationary0, streaming1, stationary2, streaming3, x8_tile, x9_tile, x10_tile, staging, x11_tile, exchange_empty, exchange_full, stationary0_full, streaming1_full, streaming1_empty, stationary0_empty, 1)),
            (producer, (x4, x7, x5, x6, x8, x9, x10, x11, block_map, x12, stationary0, stationary2, streaming1, streaming3, x8_tile, x9_tile, x10_tile, x11_tile, stationary0_empty, stationary0_full, streaming1_empty, streaming1_full)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
