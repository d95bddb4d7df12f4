"""A roofline for our kernels, and for what XLA would run in their place. Times are in seconds."""

from xla_ws.cards import Card
from xla_ws.emitters.main_loop import accumulators
from xla_ws.emitters.parameters import MMA_ROWS, BlockLevelParameters
from xla_ws.emitters.tiling import Counts, tile
from xla_ws.fusion.expression import Apply
from xla_ws.fusion.matmul import Matmul
from xla_ws.fusion.unfused import Gemm, Unfused

_LAUNCH = 2.5e-6
_FMAS_PER_CYCLE = 2048
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 50
_ISSUE_SLOTS_PER_CYCLE = 128


def kernel_time(work: Matmul, p: BlockLevelParameters, card: Card) -> float:
    tiling = tile(work)
    counts = Counts.of(tiling, p)
    waves = -(-counts.tiles // card.multiprocessors)
    cycles = waves * (counts.steps * _step_cycles(work, p) + _epilogue_cycles(work, p))
    packed = [load.bytes for side in (tiling.lhs, tiling.rhs) for load in side if side[load].packed]
    packed += [
        work.size * array.dtype.itemsize
        for array, placed in zip(work.outputs, tiling.outputs, strict=True)
        if placed.packed
    ]
    copies = sum(_LAUNCH + 2 * size / card.bandwidth for size in packed)
    return _LAUNCH + max(cycles / card.clock, work.bytes / card.bandwidth) + copies


def _step_cycles(work: Matmul, p: BlockLevelParameters) -> float:
    tiling, products = tile(work), len(work.products)
    tensor_cores = products * p.tile_m * p.tile_n * p.tile_k / _FMAS_PER_CYCLE
    read = len(accumulators(work, p)) * p.tile_m + products * p.tile_n * p.tile_m // MMA_ROWS
    loaded = len(tiling.lhs) * p.tile_m + len(tiling.rhs) * p.tile_n
    row = 2 * p.tile_k
    return max(
        tensor_cores, read * row / _SHARED_BYTES_PER_CYCLE, loaded * row / _L2_BYTES_PER_CYCLE
    )


def _epilogue_cycles(work: Matmul, p: BlockLevelParameters) -> float:
    expression = work.expression
    rows, columns = set(work.rows), set(work.columns)
    slots = sum(
        expression.form(i)[1]
        for i in expression.of_type(Apply)
        if expression.axes[i] & rows and expression.axes[i] & columns
    )
    slots += 2 * len(work.outputs)
    return 300 + p.tile_m * p.tile_n * slots / _ISSUE_SLOTS_PER_CYCLE


def xla_time(unfused: Unfused, card: Card) -> float:
    epilogue = _LAUNCH * unfused.epilogue_is_a_kernel + unfused.epilogue_bytes / card.bandwidth
    return sum(_gemm_time(gemm, card) for gemm in unfused.gemms) + epilogue


def _gemm_time(gemm: Gemm, card: Card) -> float:
    batch, m, n, k = gemm.sizes
    cycles = batch * m * n * k / _FMAS_PER_CYCLE / card.multiprocessors
    return _LAUNCH + max(cycles / card.clock, gemm.bytes / card.bandwidth)
