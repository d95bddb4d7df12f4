from triton import language as tl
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
def rounded_bf16(x: gl.tensor) -> gl.tensor:
    """Rounds in one instruction: a pair of bf16 whose lower half is zero is also an f32."""
    text: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
    return gl.inline_asm_elementwise(text, "=r,f", [x], gl.float32, True, 1)


@gluon.jit
def maximum(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def minimum(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def row_maximum(x: gl.tensor) -> gl.tensor:
    return gl.reduce(x, 1, maximum, keep_dims=True)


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
def product(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """This never joins an FMA, so that all its uses see the same rounding."""
    return gl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], gl.float32, True, 1
    )


@gluon.jit
def consumer(y0, y1, block_map, y2, y3, queries, keys, values, ones, staging, queries_full,
        queries_empty, keys_full, keys_empty, ping_pong, values_full, values_empty, CONSUMER:
        gl.constexpr):
    layout_128: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    layout_8: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16])
    layout_64: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    staging_state = 0
    ping_pong_state = 0
    queries_state = 0
    keys_state = 0
    values_state = 0
    for pair in range(gl.program_id(0) * 2, 512, 264):
        for tile in range(pair, gl.minimum(pair + 2, 512)):
            batch0 = tile // 16 // 8
            batch1 = tile // 16 % 8
            row_tile = 15 - gl.where(tile % 16 % 2 == 0, tile % 16 // 2, 15 - tile % 16 // 2)
            row = row_tile * 128
            low = gl.load(block_map + row_tile * 4)
            full_low = gl.load(block_map + row_tile * 4 + 1)
            full_high = gl.load(block_map + row_tile * 4 + 2)
            high = gl.load(block_map + row_tile * 4 + 3)
            rows = row + (gl.arange(0, 64, gl.SliceLayout(1, layout_128))[:, None] + CONSUMER * 64)
            v2 = gl.cast(rows, gl.int32)
            # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
            v4 = v2 + gl.full([], 0, gl.int32)
            row_max15 = gl.full_like(gl.arange(0, 64, gl.SliceLayout(1, layout_128))[:, None] + CONSUMER * 64, float('-inf'), dtype=gl.float32)
            offset = gl.full_like(gl.arange(0, 64, gl.SliceLayout(1, layout_128))[:, None] + CONSUMER * 64, float('-inf'), dtype=gl.float32)
            acc = gl.zeros([64, 128], gl.float32, layout_128)
            row_sums = gl.zeros([64, 8], gl.float32, layout_8)
            warp_wait(queries_full.index(0), queries_state & 1)
            resident_queries = gl.convert_layout(queries.index(0).slice(CONSUMER * 64, 64, 0).load(layout_128), gl.DotOperandLayout(0, layout_128, 2))
            hopper.fence_async_shared()
            warp_arrive(queries_empty.index(0))
            queries_state = queries_state + 1
            # The first block, which has no p @ v yet.
            column = (low + gl.where(low < full_low, 0, full_high - full_low)) * 128
            warp_wait(keys_full.index(keys_state % 2), keys_state // 2 & 1)
            # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
            scores = hopper.warpgroup_mma(resident_queries, keys.index(keys_state % 2).permute((1, 0)), gl.zeros([64, 128], gl.float32, layout_128), use_acc=False, is_async=True)
            keys_state = keys_state + 1
            scores = hopper.warpgroup_mma_wait(0, deps=(scores,))
            warp_arrive(keys_empty.index((keys_state - 1) % 2))
            columns = column + gl.arange(0, 128, gl.SliceLayout(0, layout_128))[None, :]
            v0 = scores
            v5 = gl.cast(columns, gl.int32)
            v6 = v4 >= v5
            v8 = gl.where(v6, gl.full([], True, gl.int1), gl.full([], False, gl.int1))
            v9 = gl.full([], True, gl.int1) & v8
            v14 = gl.where(v9, v0, gl.full([], -3.4028234663852886e+38, gl.float32))
            row_max15 = maximum(row_max15, row_maximum(v14))
            slope = gl.where(gl.abs(row_max15) < 526272000.0, 0.1275174286422308, 0.25)
            previous_offset = offset
            offset = product(maximum(row_max15, -3.4028234663852886e+38), slope)
            correction = fast_exp2(previous_offset - offset)
            v22 = fast_exp2(gl.fma(v14, slope, -offset))
            probabilities = to_bf16x2(v22)
            # The masked blocks.
            for j in range(1, high - low - (full_high - full_low)):
                column = (low + j + gl.where(low + j < full_low, 0, full_high - full_low)) * 128
                warp_wait(keys_full.index(keys_state % 2), keys_state // 2 & 1)
                warp_wait(ping_pong.index(CONSUMER), ping_pong_state & 1 ^ 1 >> CONSUMER)
                # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
                scores = hopper.warpgroup_mma(resident_queries, keys.index(keys_state % 2).permute((1, 0)), gl.zeros([64, 128], gl.float32, layout_128), use_acc=False, is_async=True)
                keys_state = keys_state + 1
                acc_lhs = gl.convert_layout(probabilities, gl.DotOperandLayout(0, layout_128, 2))
                row_sums_lhs = gl.convert_layout(probabilities, gl.DotOperandLayout(0, layout_8, 2))
                warp_wait(values_full.index(values_state % 2), values_state // 2 & 1)
                acc = hopper.warpgroup_mma(acc_lhs, values.index(values_state % 2), acc, is_async=True)
                values_state = values_state + 1
                row_sums = hopper.warpgroup_mma(row_sums_lhs, ones.index(0).permute((1, 0)), row_sums, is_async=True)
                warp_arrive(ping_pong.index((CONSUMER + 1) % 2))
                ping_pong_state = ping_pong_state + 1
                scores = hopper.warpgroup_mma_wait(2, deps=(scores,))
                warp_arrive(keys_empty.index((keys_state - 1) % 2))
                columns = column + gl.arange(0, 128, gl.SliceLayout(0, layout_128))[None, :]
                v0 = scores
                v5 = gl.cast(columns, gl.int32)
                v6 = v4 >= v5
                v8 = gl.where(v6, gl.full([], True, gl.int1), gl.full([], False, gl.int1))
                v9 = gl.full([], True, gl.int1) & v8
                v14 = gl.where(v9, v0, gl.full([], -3.4028234663852886e+38, gl.float32))
                row_max15 = maximum(row_max15, row_maximum(v14))
                slope = gl.where(gl.abs(row_max15) < 526272000.0, 0.1275174286422308, 0.25)
                previous_offset = offset
                offset = product(maximum(row_max15, -3.4028234663852886e+38), slope)
                correction = fast_exp2(previous_offset - offset)
                v22 = fast_exp2(gl.fma(v14, slope, -offset))
                acc, row_sums, acc_lhs, row_sums_lhs = hopper.warpgroup_mma_wait(0, deps=(acc, row_sums, acc_lhs, row_sums_lhs))
                warp_arrive(values_empty.index((values_state - 1) % 2))
                probabilities = to_bf16x2(v22)
                acc = acc * gl.convert_layout(correction, layout_128)
                row_sums = row_sums * gl.convert_layout(correction, layout_8)
            # The full blocks, which need no mask.
            for j in range(full_low, full_high):
                column = j * 128
                warp_wait(keys_full.index(keys_state % 2), keys_state // 2 & 1)
                warp_wait(ping_pong.index(CONSUMER), ping_pong_state & 1 ^ 1 >> CONSUMER)
                # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
                scores = hopper.warpgroup_mma(resident_queries, keys.index(keys_state % 2).permute((1, 0)), gl.zeros([64, 128], gl.float32, layout_128), use_acc=False, is_async=True)
                keys_state = keys_state + 1
                acc_lhs = gl.convert_layout(probabilities, gl.DotOperandLayout(0, layout_128, 2))
                row_sums_lhs = gl.convert_layout(probabilities, gl.DotOperandLayout(0, layout_8, 2))
                warp_wait(values_full.index(values_state % 2), values_state // 2 & 1)
                acc = hopper.warpgroup_mma(acc_lhs, values.index(values_state % 2), acc, is_async=True)
                values_state = values_state + 1
                row_sums = hopper.warpgroup_mma(row_sums_lhs, ones.index(0).permute((1, 0)), row_sums, is_async=True)
                warp_arrive(ping_pong.index((CONSUMER + 1) % 2))
                ping_pong_state = ping_pong_state + 1
                scores = hopper.warpgroup_mma_wait(2, deps=(scores,))
                warp_arrive(keys_empty.index((keys_state - 1) % 2))
                columns = column + gl.arange(0, 128, gl.SliceLayout(0, layout_128))[None, :]
                u0 = scores
                row_max15 = maximum(row_max15, row_maximum(u0))
                slope = gl.where(gl.abs(row_max15) < 526272000.0, 0.1275174286422308, 0.25)
                previous_offset = offset
                offset = product(maximum(row_max15, -3.4028234663852886e+38), slope)
                correction = fast_exp2(previous_offset - offset)
                u22 = fast_exp2(gl.fma(u0, slope, -offset))
                acc, row_sums, acc_lhs, row_sums_lhs = hopper.warpgroup_mma_wait(0, deps=(acc, row_sums, acc_lhs, row_sums_lhs))
                warp_arrive(values_empty.index((values_state - 1) % 2))
                probabilities = to_bf16x2(u22)
                acc = acc * gl.convert_layout(correction, layout_128)
                row_sums = row_sums * gl.convert_layout(correction, layout_8)
            acc_lhs = gl.convert_layout(probabilities, gl.DotOperandLayout(0, layout_128, 2))
            row_sums_lhs = gl.convert_layout(probabilities, gl.DotOperandLayout(0, layout_8, 2))
            warp_wait(values_full.index(values_state % 2), values_state // 2 & 1)
            acc = hopper.warpgroup_mma(acc_lhs, values.index(values_state % 2), acc, is_async=True)
            values_state = values_state + 1
            row_sums = hopper.warpgroup_mma(row_sums_lhs, ones.index(0).permute((1, 0)), row_sums, is_async=True)
            acc, row_sums, acc_lhs, row_sums_lhs = hopper.warpgroup_mma_wait(0, deps=(acc, row_sums, acc_lhs, row_sums_lhs))
            warp_arrive(values_empty.index((values_state - 1) % 2))
            rows = row + (gl.arange(0, 64, gl.SliceLayout(1, layout_64))[:, None] + CONSUMER * 64)
            v15 = gl.convert_layout(row_max15, layout_64, assert_trivial=True)
            v25 = gl.convert_layout(row_maximum(row_sums), layout_64) * (1.0 / rounded_bf16(gl.convert_layout(fast_exp2(gl.fma(maximum(row_max15, -3.4028234663852886e+38), gl.where(gl.abs(row_max15) < 526272000.0, 0.1275174286422308, 0.25), -product(maximum(row_max15, -3.4028234663852886e+38), gl.where(gl.abs(row_max15) < 526272000.0, 0.1275174286422308, 0.25)))), layout_64, assert_trivial=True)))
            v16 = v15 * 0.0883883461356163
            v18 = minimum(v16, 3.4028234663852886e+38)
            v19 = v15 == -3.4028234663852886e+38
            v20 = gl.where(v19, gl.full([], -2.381976325057654e+38, gl.float32), v18)
            v21 = maximum(gl.full([], float('-inf'), gl.float32), v20)
            v23 = v20 - v21
            v24 = gl.exp(v23)
            v26 = v25 * v24
            gl.store(y2 + (batch0 * 16384 + batch1 * 2048 + rows), v15)
            gl.store(y3 + (batch0 * 16384 + batch1 * 2048 + rows), v25)
            acc_subtiles = split_columns(acc, 2)
            # The epilogue.
            for subtile in gl.static_range(0, 2):
                # tests/snapshots/programs.py  out, pullback = jax.vjp(attend, q, k, v)
                v27 = gl.convert_layout(acc_subtiles[subtile], layout_64, assert_trivial=True) * (1.0 / rounded_bf16(gl.convert_layout(fast_exp2(gl.fma(maximum(row_max15, -3.4028234663852886e+38), gl.where(gl.abs(row_max15) < 526272000.0, 0.1275174286422308, 0.25), -product(maximum(row_max15, -3.4028234663852886e+38), gl.where(gl.abs(row_max15) < 526272000.0, 0.1275174286422308, 0.25)))), layout_64, assert_trivial=True)))
                v28 = v27 * v24
                v29 = v28 / v26
                v30 = difference(v29, v29.to(gl.bfloat16).to(gl.float32))
                tma.store_wait(1)
                staging.index(staging_state % 2 + CONSUMER * 2).store(v29.to(gl.bfloat16))
                hopper.fence_async_shared()
                tma.async_store(y0, [batch0, batch1, row + CONSUMER * 64, subtile * 64], staging.index(staging_state % 2 + CONSUMER * 2))
                staging_state = staging_state + 1
                tma.store_wait(1)
                staging.index(staging_state % 2 + CONSUMER * 2).store(v30.to(gl.bfloat16))
                hopper.fence_async_shared()
                tma.async_store(y1, [batch0, batch1, row + CONSUMER * 64, subtile * 64], staging.index(staging_state % 2 + CONSUMER * 2))
                staging_state = staging_state + 1
    tma.store_wait(0)


@gluon.jit
def producer(x0, x1, x2, block_map, queries, keys, values, queries_empty, queries_full, keys_empty,
        keys_full, values_empty, values_full):
    queries_state = 0
    keys_state = 0
    values_state = 0
    for pair in range(gl.program_id(0) * 2, 512, 264):
        for tile in range(pair, gl.minimum(pair + 2, 512)):
            batch0 = tile // 16 // 8
            batch1 = tile // 16 % 8
            row_tile = 15 - gl.where(tile % 16 % 2 == 0, tile % 16 // 2, 15 - tile % 16 // 2)
            row = row_tile * 128
            low = gl.load(block_map + row_tile * 4)
            full_low = gl.load(block_map + row_tile * 4 + 1)
            full_high = gl.load(block_map + row_tile * 4 + 2)
            high = gl.load(block_map + row_tile * 4 + 3)
            mbarrier.wait(queries_empty.index(0), queries_state & 1 ^ 1)
            mbarrier.expect(queries_full.index(0), 32768)
            tma.async_load(x0, [batch0, batch1, row, 0], queries_full.index(0), queries.index(0))
            queries_state = queries_state + 1
            # The first block, which has no p @ v yet.
            column = (low + gl.where(low < full_low, 0, full_high - full_low)) * 128
            mbarrier.wait(keys_empty.index(keys_state % 2), keys_state // 2 & 1 ^ 1)
            mbarrier.expect(keys_full.index(keys_state % 2), 32768)
            tma.async_load(x1, [batch0, batch1, column, 0], keys_full.index(keys_state % 2), keys.index(keys_state % 2))
            keys_state = keys_state + 1
            # The masked blocks.
            for j in range(1, high - low - (full_high - full_low)):
                previous_column = column
                column = (low + j + gl.where(low + j < full_low, 0, full_high - full_low)) * 128
                mbarrier.wait(keys_empty.index(keys_state % 2), keys_state // 2 & 1 ^ 1)
                mbarrier.expect(keys_full.index(keys_state % 2), 32768)
                tma.async_load(x1, [batch0, batch1, column, 0], keys_full.index(keys_state % 2), keys.index(keys_state % 2))
                keys_state = keys_state + 1
                mbarrier.wait(values_empty.index(values_state % 2), values_state // 2 & 1 ^ 1)
                mbarrier.expect(values_full.index(values_state % 2), 32768)
                tma.async_load(x2, [batch0, batch1, previous_column, 0], values_full.index(values_state % 2), values.index(values_state % 2))
                values_state = values_state + 1
            # The full blocks, which need no mask.
            for j in range(full_low, full_high):
                previous_column = column
                column = j * 128
                mbarrier.wait(keys_empty.index(keys_state % 2), keys_state // 2 & 1 ^ 1)
                mbarrier.expect(keys_full.index(keys_state % 2), 32768)
                tma.async_load(x1, [batch0, batch1, column, 0], keys_full.index(keys_state % 2), keys.index(keys_state % 2))
                keys_state = keys_state + 1
                mbarrier.wait(values_empty.index(values_state % 2), values_state // 2 & 1 ^ 1)
                mbarrier.expect(values_full.index(values_state % 2), 32768)
                tma.async_load(x2, [batch0, batch1, previous_column, 0], values_full.index(values_state % 2), values.index(values_state % 2))
                values_state = values_state + 1
            previous_column = column
            mbarrier.wait(values_empty.index(values_state % 2), values_state // 2 & 1 ^ 1)
            mbarrier.expect(values_full.index(values_state % 2), 32768)
            tma.async_load(x2, [batch0, batch1, previous_column, 0], values_full.index(values_state % 2), values.index(values_state % 2))
            values_state = values_state + 1


@gluon.jit
def attention(block_map, x0, x1, x2, y0, y1, y2, y3):
    queries = gl.allocate_shared_memory(gl.bfloat16, [1, 128, 128], gl.NVMMASharedLayout(128, 16))
    keys = gl.allocate_shared_memory(gl.bfloat16, [2, 128, 128], gl.NVMMASharedLayout(128, 16))
    values = gl.allocate_shared_memory(gl.bfloat16, [2, 128, 128], gl.NVMMASharedLayout(128, 16))
    ones = gl.allocate_shared_memory(gl.bfloat16, [1, 8, 128], gl.NVMMASharedLayout(128, 16))
    ones.index(0).store(gl.full([8, 128], 1.0, gl.bfloat16, gl.BlockedLayout([1, 2], [2, 16], [4, 1], [1, 0])))
    hopper.fence_async_shared()
    staging = gl.allocate_shared_memory(gl.bfloat16, [4, 64, 64], gl.NVMMASharedLayout(128, 16))
    queries_full = mbarrier.allocate_mbarrier(1)
    for slot in gl.static_range(1):
        mbarrier.init(queries_full.index(slot), count=1)
    queries_empty = mbarrier.allocate_mbarrier(1)
    for slot in gl.static_range(1):
        mbarrier.init(queries_empty.index(slot), count=8)
    keys_full = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(keys_full.index(slot), count=1)
    keys_empty = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(keys_empty.index(slot), count=8)
    ping_pong = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(ping_pong.index(slot), count=4)
    values_full = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(values_full.index(slot), count=1)
    values_empty = mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(values_empty.index(slot), count=8)
    gl.warp_specialize(
        [
            (consumer, (y0, y1, block_map, y2, y3, queries, keys, values, ones, staging, queries_full, queries_empty, keys_full, keys_empty, ping_pong, values_full, values_empty, 0)),
            (consumer, (y0, y1, block_map, y2, y3, queries, keys, values, ones, staging, queries_full, queries_empty, keys_full, keys_empty, ping_pong, values_full, values_empty, 1)),
            (producer, (x0, x1, x2, block_map, queries, keys, values, queries_empty, queries_full, keys_empty, keys_full, values_empty, values_full)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
