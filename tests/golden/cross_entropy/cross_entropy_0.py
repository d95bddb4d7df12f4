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


@gluon.constexpr_function
def vote_any(outputs: tuple[tuple[str, ...], ...], inputs: tuple[tuple[str, ...], ...]) -> str:
    first, *others = inputs[0]
    merges = "".join(f"or.pred own, own, {x}; " for x in others)
    vote = f"vote.sync.any.pred {outputs[0][0]}, own, -1;"
    return f"{{ .reg .pred own; mov.pred own, {first}; {merges}{vote} }}"


@gluon.jit
def any_within(x: gl.tensor, stop: gl.constexpr, rows: gl.tensor) -> gl.tensor:
    """Whether `0 <= x < stop` in any row that this warp holds. Other warps may answer otherwise."""
    is_within = (x + 0 * rows).to(gl.uint32) < stop
    return gl.inline_asm(vote_any, ("=b", "b"), [is_within], gl.int1)


@gluon.jit
def rounded_bf16(x: gl.tensor) -> gl.tensor:
    """Rounds in one instruction: a pair of bf16 whose lower half is zero is also an f32."""
    text: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
    return gl.inline_asm_elementwise(text, "=r,f", [x], gl.float32, True, 1)


@gluon.jit
def maximum(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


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
def consumer(x2, y0, y1, y2, lhs, rhs, lhs_full, lhs_empty, CONSUMER: gl.constexpr):
    layout_256: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16])
    layout_128: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    lhs_state = 0
    for tile in range(gl.program_id(0), 4096, 128):
        group_start = tile // 4096 * 32
        in_group = tile % 4096
        row = (group_start + in_group % 32) * 128
        column = in_group // 32 * 256
        acc0 = gl.zeros([64, 256], gl.float32, layout_256)
        rows = row + (gl.arange(0, 64, gl.SliceLayout(1, layout_128))[:, None] + CONSUMER * 64)
        v9 = gl.load(x2 + rows)
        # tests/snapshots/programs.py  return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels, 1)[:, 0]
        v10 = v9 < gl.full([], 0, gl.int32)
        v12 = v9 + gl.full([], 32768, gl.int32)
        v13 = gl.where(v10, v12, v9)
        v15 = gl.minimum(gl.maximum(v13, gl.full([], 0, gl.int32)), gl.full([], 32767, gl.int32))
        row_max3 = gl.full_like(gl.arange(0, 64, gl.SliceLayout(1, layout_128))[:, None] + CONSUMER * 64, float('-inf'), dtype=gl.float32)
        row_sum6 = gl.full_like(gl.arange(0, 64, gl.SliceLayout(1, layout_128))[:, None] + CONSUMER * 64, 0.0, dtype=gl.float32)
        row_sum18 = gl.full_like(gl.arange(0, 64, gl.SliceLayout(1, layout_128))[:, None] + CONSUMER * 64, 0.0, dtype=gl.float32)
        # The main loop.
        for k in range(0, 16):
            warp_wait(lhs_full.index(lhs_state % 4), lhs_state // 4 & 1)
            # tests/snapshots/programs.py  logits = (x @ w).astype(jnp.float32)
            acc0 = hopper.warpgroup_mma(lhs.index(lhs_state % 4).slice(CONSUMER * 64, 64, 0), rhs.index(lhs_state % 4), acc0, is_async=True)
            lhs_state = lhs_state + 1
            acc0 = hopper.warpgroup_mma_wait(1, deps=(acc0,))
            warp_arrive(lhs_empty.index((lhs_state - 2) % 4), pred=k > 0)
        acc0 = hopper.warpgroup_mma_wait(0, deps=(acc0,))
        warp_arrive(lhs_empty.index((lhs_state - 1) % 4))
        acc0_subtiles = split_columns(acc0, 2)
        # The epilogue.
        for subtile in gl.static_range(0, 2):
            columns = column + subtile * 128 + gl.arange(0, 128, gl.SliceLayout(0, layout_128))[None, :]
            v0 = rounded_bf16(gl.convert_layout(acc0_subtiles[subtile], layout_128, assert_trivial=True))
            v1 = v0
            new_max = maximum(row_max3, row_maximum(v1))
            base = gl.where(new_max == float('-inf'), 0.0, new_max)
            correction = fast_exp2((row_max3 - base) * 1.4426950408889634)
            row_max3 = new_max
            v5 = fast_exp2(difference(v1, base) * 1.4426950408889634)
            row_sum6 = row_sum6 * correction + gl.sum(v5, 1, keep_dims=True)
            if any_within(v15 - gl.cast(column + subtile * 128, gl.int32), 128, gl.arange(0, 64, gl.SliceLayout(1, layout_128))[:, None] + CONSUMER * 64):
                # tests/snapshots/programs.py  logits = (x @ w).astype(jnp.float32)
                v2 = v1
                v7 = gl.cast(columns, gl.int32)
                # tests/snapshots/programs.py  return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels, 1)[:, 0]
                v16 = v7 == v15
                v17 = gl.where(v16, v2, gl.full([], 0.0, gl.float32))
                row_sum18 = row_sum18 + gl.sum(v17, 1, keep_dims=True)
        gl.store(y0 + (column // 256 * 4096 + rows), row_max3)
        gl.store(y1 + (column // 256 * 4096 + rows), row_sum6)
        gl.store(y2 + (column // 256 * 4096 + rows), row_sum18)


@gluon.jit
def producer(x0, x1, lhs, rhs, lhs_empty, lhs_full):
    lhs_state = 0
    for tile in range(gl.program_id(0), 4096, 128):
        group_start = tile // 4096 * 32
        in_group = tile % 4096
        row = (group_start + in_group % 32) * 128
        column = in_group // 32 * 256
        # The main loop.
        for k in range(0, 16):
            mbarrier.wait(lhs_empty.index(lhs_state % 4), lhs_state // 4 & 1 ^ 1)
            mbarrier.expect(lhs_full.index(lhs_state % 4), 49152)
            tma.async_load(x0, [row, k * 64], lhs_full.index(lhs_state % 4), lhs.index(lhs_state % 4))
            tma.async_load(x1, [k * 64, column], lhs_full.index(lhs_state % 4), rhs.index(lhs_state % 4))
            lhs_state = lhs_state + 1


@gluon.jit
def cross_entropy(x0, x1, x2, y0, y1, y2):
    lhs = gl.allocate_shared_memory(gl.bfloat16, [4, 128, 64], gl.NVMMASharedLayout(128, 16))
    rhs = gl.allocate_shared_memory(gl.bfloat16, [4, 64, 256], gl.NVMMASharedLayout(128, 16))
    lhs_full = mbarrier.allocate_mbarrier(4)
    for slot in gl.static_range(4):
        mbarrier.init(lhs_full.index(slot), count=1)
    lhs_empty = mbarrier.allocate_mbarrier(4)
    for slot in gl.static_range(4):
        mbarrier.init(lhs_empty.index(slot), count=8)
    gl.warp_specialize(
        [
            (consumer, (x2, y0, y1, y2, lhs, rhs, lhs_full, lhs_empty, 0)),
            (consumer, (x2, y0, y1, y2, lhs, rhs, lhs_full, lhs_empty, 1)),
            (producer, (x0, x1, lhs, rhs, lhs_empty, lhs_full)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
