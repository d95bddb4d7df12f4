"""What one kernel can hold. The matchers cut a program into kernels within these limits."""

from xla_ws.dtypes import BF16
from xla_ws.targets.cards import ALIGNMENT, CACHE_LINE
from xla_ws.targets.mma import MMA_MAX_COLUMNS

WIDEST_TILE = MMA_MAX_COLUMNS
MAX_HEAD_DIMENSION = MMA_MAX_COLUMNS
"""A chained dot gives all of its features in one MMA."""
MAX_DECODING_HEAD = 640
"""With no backward pass, heads can be wider, as those of a latent cache or an autoencoder are."""
SHORTEST_PAGE = 8
"""The rows over which shared memory is swizzled. A page of a cache has a multiple of them."""

RESIDENT_ACTIVATIONS = 2**15
"""The elements that a skinny matmul keeps in shared memory, beside its ring of weights."""
MAX_DOTS = 4
"""The most dots before one epilogue. Each may need an accumulator in registers."""
MAX_CHAINED_DOTS = 2
"""How many chained dots a kernel's registers can sum at once, beside the tiles of S and dP."""
WIDEST_PAIRED_ACCUMULATOR = 128
"""One with more features takes all the registers that a thread has for accumulators."""

ALIGNED_HALVES = ALIGNMENT // BF16.itemsize
"""The 16-bit elements that must divide a stride for TMA to take it."""
CACHE_LINE_HALVES = CACHE_LINE // BF16.itemsize

MAX_TMA_RANK = 5
RAGGED_EXTRA_RANK = 2
"""The dimensions that a descriptor needs beyond its array's, for rows that end anywhere."""
LEAST_ASYNC_COPY = 4
"""The fewest bytes that a thread can copy with `cp.async`."""

LONGEST_RAGGED = 2**29
"""The most positions in a ragged dimension. Its TMA coordinates run on to 2**30 and a tile."""
