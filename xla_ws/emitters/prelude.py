"""Gluon helpers. The printer copies those that a kernel calls into its source; none is imported."""

from triton import language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy


@gluon.jit
def split_columns(x: gl.tensor, count: gl.constexpr) -> gl.tuple:
    """Splits a tile into equal subtiles, from left to right. No value leaves its thread."""
    if count == 1:
        return (x,)
    else:
        left, right = gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))
        return split_columns(left, count // 2) + split_columns(right, count // 2)


@gluon.jit
def scheduling_barrier() -> gl.tuple:
    """ptxas moves no instruction across this one, which only counts for a profiler."""
    return gl.inline_asm("pmevent 0;", "~{memory}", [])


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
def clamped_index(x: gl.tensor, last: gl.constexpr) -> gl.tensor:
    if x.dtype.primitive_bitwidth < 32:
        x = x.to(gl.int32)
    return gl.minimum(gl.maximum(x, 0), last).to(gl.int32)


@gluon.jit
def is_within(x: gl.tensor, size: gl.constexpr) -> gl.tensor:
    return (x >= 0) & (x < size)


@gluon.jit
def row_numbers(
    start: gl.tensor, count: gl.constexpr, vector: gl.constexpr, lanes: gl.constexpr
) -> gl.tensor:
    """Spread over the threads as `gather` needs them."""
    threads: gl.constexpr = [32 // lanes, lanes]
    layout: gl.constexpr = gl.BlockedLayout([1, vector], threads, [gl.num_warps(), 1], [1, 0])
    return start + gl.arange(0, count, gl.SliceLayout(1, layout))


@gluon.jit
def gather(
    pointer: gl.tensor,
    offsets: gl.tensor,
    column: gl.tensor,
    width: gl.constexpr,
    vector: gl.constexpr,
    lanes: gl.constexpr,
    window: gl.shared_memory_descriptor,
) -> gl.tuple:
    """A row is shared by `lanes` threads. What is masked becomes zero."""
    threads: gl.constexpr = [32 // lanes, lanes]
    layout: gl.constexpr = gl.BlockedLayout([1, vector], threads, [gl.num_warps(), 1], [1, 0])
    columns = column + gl.arange(0, window.shape[1], gl.SliceLayout(0, layout))[None, :]
    rows = offsets[:, None] * vector
    mask = (rows >= 0) & (columns < width)
    is_16_bytes: gl.constexpr = vector * window.dtype.primitive_bitwidth == 128
    return async_copy.async_load(
        window, pointer + (rows + columns), mask, ".cg" if is_16_bytes else ".ca"
    )


@gluon.jit
def repeated(
    x: gl.tensor, rows: gl.constexpr, times: gl.constexpr, layout: gl.constexpr
) -> gl.tensor:
    """Repeats each column of a thinned tile. No value leaves its thread."""
    copies = x[:, :, None].broadcast_to([rows, x.shape[1], times])
    return gl.convert_layout(
        copies.reshape([rows, x.shape[1] * times]), layout, assert_trivial=True
    )


@gluon.jit
def bit_field(
    word: gl.tensor, position: gl.tensor, width: gl.constexpr, is_signed: gl.constexpr
) -> gl.tensor:
    sign: gl.constexpr = is_signed << (width - 1)
    return (word.to(gl.int32) >> position & ((1 << width) - 1) ^ sign) - sign


@gluon.jit
def bit_field_as_float(
    word: gl.tensor, position: gl.tensor, width: gl.constexpr, is_signed: gl.constexpr
) -> gl.tensor:
    """Puts the bits, where they lie, into the mantissa of a float in which the lowest counts one.

    That takes one logical operation and a subtraction. A conversion has a quarter of their rate.
    """
    at = gl.to_tensor(position)
    zero = (150 - at) << 23 | gl.to_tensor(is_signed << (width - 1)) << at
    mask = gl.to_tensor((1 << width) - 1) << at
    text: gl.constexpr = (
        "lop3.b32 $0, $1, $2, $3, 0x6A;"  # `$1 & $2 ^ $3`, which ptxas would split.
    )
    operands = [word.to(gl.int32), mask, zero]
    bits = gl.inline_asm_elementwise(text, "=r,r,r,r", operands, gl.int32, True, 1)
    return bits.to(gl.float32, bitcast=True) - zero.to(gl.float32, bitcast=True)


@gluon.jit
def spliced(
    word: gl.tensor,
    position: gl.tensor,
    mask: gl.constexpr,
    rest: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """The bits of `word >> position & mask ^ rest`. The two of a pair must have one position."""
    text: gl.constexpr = (
        "{ .reg .b32 t; and.b32 t, $2, 15; shr.b32 t, $1, t; lop3.b32 $0, t, $3, $4, 0x6A; }"
    )
    at = gl.to_tensor(position).to(gl.uint16)
    operands = [word.to(gl.uint16), at, gl.full([], mask, gl.uint16), gl.full([], rest, gl.uint16)]
    bits = gl.inline_asm_elementwise(text, "=r,r,r,r,r", operands, gl.uint16, True, 2)
    return bits.to(dtype, bitcast=True)


@gluon.jit
def bit_field_in_pairs(
    word: gl.tensor,
    position: gl.tensor,
    width: gl.constexpr,
    is_signed: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """As `bit_field_as_float`, to 16 bits. Each instruction serves two adjacent columns.

    A byte does not fit the mantissa of a bf16, so its top bit becomes a float of its own.
    """
    sign: gl.constexpr = is_signed << (width - 1)
    if dtype == gl.bfloat16 and width == 8:
        low = spliced(word, position, 0x7F, 0x4300, dtype)
        value = low - spliced(word, position, 0x80, 0x4380 - sign, dtype)
        if not is_signed:
            value += gl.full([], 128, dtype)
    else:
        zero: gl.constexpr = (0x4300 if dtype == gl.bfloat16 else 0x6400) + sign
        value = spliced(word, position, (1 << width) - 1, zero, dtype)
        value -= gl.full([], zero, gl.uint16).to(dtype, bitcast=True)
    return value


@gluon.jit
def start_counting(counter: gl.tensor) -> gl.tensor:
    """Sets a counter to zero unless another CTA has, which a tag in its upper 56 bits shows."""
    tag = gl.full([], 0x7FC5A3F17FB9D400, gl.int64)
    found = gl.load(counter)
    return gl.atomic_cas(counter, gl.where(found >> 8 == tag >> 8, tag, found), tag, sem="relaxed")


@gluon.jit
def count_in(counter: gl.tensor) -> gl.tensor:
    """How many CTAs have counted before this one. It now sees all that they had stored by then."""
    return gl.atomic_add(counter, 1, sem="acq_rel") & 255


@gluon.jit
def row_argmax(x: gl.tensor, position: gl.tensor, in_bounds: gl.tensor) -> gl.tensor:
    """Orders by value and then by falling position, in one integer. Any NaN is the greatest."""
    bits = gl.where(x == 0.0, 0, x.to(gl.int32, bitcast=True))
    rank = gl.where(x != x, 0x7FFFFFFF, gl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    rank = gl.where(in_bounds, rank, -0x7FFFFFFF)
    return gl.max(rank.to(gl.int64) << 32 | (0x7FFFFFFF - position).to(gl.int64), 1, keep_dims=True)


@gluon.jit
def to_bf16x2(x: gl.tensor) -> gl.tensor:
    """Converts in pairs. LLVM would move a select past a plain conversion, and unpack for it."""
    text: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(text, "=r,f,f", [x], gl.bfloat16, True, 2)


@gluon.jit
def to_f16x2(x: gl.tensor) -> gl.tensor:
    text: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(text, "=r,f,f", [x], gl.float16, True, 2)


@gluon.jit
def to_fp8(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The instruction saturates. XLA overflows to NaN in e4m3, and to infinity in e5m2."""
    if dtype == gl.float8e4nv:
        return gl.where(gl.abs(x) > 464.0, float("nan"), x).to(dtype)
    else:
        bits = x.to(dtype).to(gl.uint8, bitcast=True) + (gl.abs(x) >= 61440.0).to(gl.uint8)
        return bits.to(dtype, bitcast=True)


@gluon.jit
def to_words(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds a tile to 16 bits, two columns to a register. A loop would not pair them itself."""
    even, odd = gl.split(x.reshape([x.shape[0], x.shape[1] // 2, 2]))
    to_bf16: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
    text: gl.constexpr = to_bf16 if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(text, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def from_words(words: gl.tensor, dtype: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """The tile that `to_words` has rounded, in f32."""
    if dtype == gl.bfloat16:
        even = (words << 16).to(gl.float32, bitcast=True)
        odd = (words & -0x10000).to(gl.float32, bitcast=True)
    else:
        even = words.to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
        odd = (words >> 16).to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
    both = gl.join(even, odd).reshape([words.shape[0], 2 * words.shape[1]])
    return gl.convert_layout(both, layout, assert_trivial=True)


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
def load_few(pointer: gl.tensor, count: gl.constexpr, width: gl.constexpr) -> gl.tensor:
    """Each warp loads all, and zeros up to `width`, and so needs no other to reduce them."""
    layout: gl.constexpr = gl.BlockedLayout([(width + 31) // 32], [32], [gl.num_warps()], [0])
    at = gl.arange(0, width, layout)
    return gl.load(pointer + at, at < count, other=0)


@gluon.jit
def f16_unit(x: gl.tensor) -> gl.tensor:
    """The power of two in which `x` counts from 2**15 to 2**16, as far as f32 has one."""
    exponent = gl.maximum(x.to(gl.int32, bitcast=True) >> 23 & 255, 16) - 15
    return gl.where(x == 0.0, 1.0, (exponent << 23).to(gl.float32, bitcast=True))


@gluon.jit
def reciprocal_of_power(x: gl.tensor) -> gl.tensor:
    """A division would be approximate."""
    return (0x7F000000 - x.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)


@gluon.jit
def biased_exponent(x: gl.tensor) -> gl.tensor:
    """A finite `abs(x)` is under two to the power of this less 126."""
    return x.to(gl.int32, bitcast=True) >> 23 & 255


@gluon.jit
def power_of_two(exponent: gl.tensor) -> gl.tensor:
    return ((exponent + 127) << 23).to(gl.float32, bitcast=True)


@gluon.jit
def position_hash(position: gl.tensor) -> gl.tensor:
    """Multiplies by the golden ratio, so the hash of a sum is the sum of the hashes."""
    return gl.cast(position, gl.uint32) * 0x9E3779B9


@gluon.jit
def scaled_to_f16(x: gl.tensor, scale: gl.tensor, hashes: gl.tensor) -> gl.tensor:
    """Rounds a tiny value without bias, and to zero only if it is zero."""
    least: gl.constexpr = 2.0**-24
    noise = ((hashes >> 9 | 0x3F800000).to(gl.float32, bitcast=True) - 1.5) * (least * 0.999)
    y = x * scale
    tiny = gl.where(y > 2 * noise, least, -least)
    return gl.where((gl.abs(y) < least) & (x != 0.0), tiny, y + noise).to(gl.float16)


@gluon.jit
def shift_in(words: gl.tensor, x: gl.tensor) -> gl.tensor:
    """Appends the first four bits of each f32, in one funnel shift."""
    return words << 4 | (x.to(gl.uint32, bitcast=True) >> 28).to(words.dtype)


@gluon.jit
def bitwise_or(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return x | y


@gluon.jit
def row_or(x: gl.tensor) -> gl.tensor:
    return gl.reduce(x, 1, bitwise_or, keep_dims=True)


@gluon.jit
def or_over_warp_rows(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Merges each column over the 16 rows that a warp holds, which takes no shared memory."""
    by_warp = x.reshape([x.shape[0] // 16, 16, x.shape[1]])
    merged = by_warp | gl.reduce(by_warp, 1, bitwise_or, keep_dims=True)
    return gl.convert_layout(merged.reshape([x.shape[0], x.shape[1]]), layout, assert_trivial=True)


@gluon.jit
def add_own_rows(total: gl.tensor, x: gl.tensor) -> gl.tensor:
    """Adds to each row of `total` those of a taller tile that lie in the same threads."""
    layers = x.reshape([x.shape[0] // total.shape[0], total.shape[0], total.shape[1]])
    return total + gl.convert_layout(gl.sum(layers, 0), total.type.layout, assert_trivial=True)


@gluon.jit
def spread(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Repeats a row, a column or a scalar over a whole tile."""
    return gl.where(like == 0.0, x, x)


@gluon.jit
def deinterleaved(x: gl.tensor, parity: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """The even or the odd columns. No value leaves its thread."""
    halves = gl.split(x.reshape([x.shape[0], x.shape[1] // 2, 2]))
    return gl.convert_layout(halves[parity], layout, assert_trivial=True)


@gluon.jit
def interleaved(even: gl.tensor, odd: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    both = gl.join(even, odd).reshape([even.shape[0], 2 * even.shape[1]])
    return gl.convert_layout(both, layout, assert_trivial=True)


@gluon.jit
def sign(x: gl.tensor) -> gl.tensor:
    return gl.where(x > 0, 1, gl.where(x < 0, 0 - gl.full([], 1, x.dtype), x))


@gluon.jit
def fast_tanh(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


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
def fast_logistic(x: gl.tensor) -> gl.tensor:
    """Unlike the form with one tanh, this keeps its relative accuracy far below zero."""
    y = 1.0 + fast_exp2(x * -1.4426950408889634)
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [y], gl.float32, True, 1)


@gluon.jit
def fast_erf(x: gl.tensor) -> gl.tensor:
    """A minimax fit of atanh(erf(x)), with a relative error under 4e-4."""
    return fast_tanh(x * (1.128783 + 0.1006833 * (x * x)))


@gluon.jit
def fast_erfc(x: gl.tensor) -> gl.tensor:
    """A minimax fit of log2(erfc(x)) as far as f32 reaches, with a relative error under 7e-4."""
    t = minimum(gl.abs(x), 9.4)
    high = 0.02226931 + t * (-0.002425315 + t * (0.0001463411 + t * -3.712525e-06))
    tail = fast_exp2(t * (-1.619577 + t * (-0.9422163 + t * (-0.1274039 + t * high))))
    return gl.where(x < 0.0, 2.0 - tail, tail)


@gluon.jit
def saturate(x: gl.tensor, dtype: gl.constexpr, low: gl.constexpr, high: gl.constexpr) -> gl.tensor:
    """XLA's conversion of a float to an integer, which takes NaN to zero."""
    inside = gl.where(x == x, x.to(dtype), 0)
    inside = gl.where(x >= gl.full([], float(high), x.dtype), gl.full([], high, dtype), inside)
    return gl.where(x <= gl.full([], float(low), x.dtype), gl.full([], low, dtype), inside)


@gluon.jit
def safe_divisor(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """The divisor, or one where the hardware would leave the quotient undefined."""
    if x.dtype.is_int_signed():
        lowest: gl.constexpr = -(1 << (x.dtype.primitive_bitwidth - 1))
        return gl.where((y == 0) | ((y == -1) & (x == lowest)), 1, y)
    else:
        return gl.where(y == 0, 1, y)


@gluon.jit
def quotient(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.where(y == 0, ~y, x // safe_divisor(x, y))


@gluon.jit
def remainder(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.where(y == 0, x, x % safe_divisor(x, y))


@gluon.jit
def integer_power(x: gl.tensor, y: gl.tensor, bits: gl.constexpr) -> gl.tensor:
    result = gl.where((y & 1) != 0, x, 1)
    square = x
    for bit in gl.static_range(1, bits):
        square = square * square
        result = gl.where(((y >> bit) & 1) != 0, result * square, result)
    return gl.where((y < 0) & (gl.abs(x) != 1), 0, result)


@gluon.jit
def total_order(x: gl.tensor, signed: gl.constexpr) -> gl.tensor:
    """An integer that sorts as IEEE 754's totalOrder does."""
    bits = x.to(signed, bitcast=True)
    return gl.where(bits < 0, bits ^ ((1 << (signed.primitive_bitwidth - 1)) - 1), bits)


@gluon.jit
def reduce_precision(
    x: gl.tensor, unsigned: gl.constexpr, exponent_bits: gl.constexpr, mantissa_bits: gl.constexpr
) -> gl.tensor:
    """Rounds to nearest even; then takes what is too large to infinity, and too small to zero."""
    width: gl.constexpr = x.dtype.fp_mantissa_width
    bias: gl.constexpr = x.dtype.exponent_bias
    bits = x.to(unsigned, bitcast=True)
    if mantissa_bits < width:
        dropped: gl.constexpr = width - mantissa_bits
        bits = bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
        bits = bits >> dropped << dropped
    if (1 << (exponent_bits - 1)) - 1 < bias:
        reach: gl.constexpr = (1 << (exponent_bits - 1)) - 1
        exponent = (bits >> width) & (2 * bias + 1)
        zero = bits >> (unsigned.primitive_bitwidth - 1) << (unsigned.primitive_bitwidth - 1)
        bits = gl.where(exponent > bias + reach, zero | ((2 * bias + 1) << width), bits)
        bits = gl.where(exponent <= bias - reach, zero, bits)
    return gl.where(x != x, x, bits.to(x.dtype, bitcast=True))
