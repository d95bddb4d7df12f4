"""Spares XLA the gradient of a tied embedding in f32, if the weights are cast to 16 bits.

That gradient is the head's, widened, plus a scatter of each token's row. XLA would store the first
in f32 to scatter into it. But it can compute a gather inside the optimizer's own pass:

    widened + zeros.at[tokens].add(x)    ->    widened + few_zeros.at[slot[tokens]].add(x)[slot]

A word's slot is the position of its first token. Words that do not occur share a row of zeros.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.routing import rows

_WORDS_TO_A_TOKEN = 4
"""With fewer, the rows of the tokens are not much smaller than the table."""
_WORTH_FOUR_LAUNCHES = 2**22
"""The elements of a table."""


def gather_gradients(block: ir.Block) -> None:
    for op in walk.named(block, "stablehlo.scatter"):
        if _is_sparse(op) and _is_added_to_a_widened_array(op.result):
            with ir.InsertionPoint(op), op.location:
                frontend.replace(op, _gathered(op))
            op.erase()


def _is_sparse(op: ir.Operation) -> bool:
    if decode.row_scatter(op) != "add" or frontend.pin(op):
        return False
    table, tokens, _ = op.operands
    return (
        flow.is_zero(table)
        and decode.array_type(tokens)[1] == dtypes.I32
        and decode.size(table) >= _WORTH_FOUR_LAUNCHES
        and 0 < _WORDS_TO_A_TOKEN * decode.size(tokens) <= table.type.shape[0]
    )


def _is_added_to_a_widened_array(value: ir.Value) -> bool:
    users = flow.users(value)
    if [op.name for op in users] != ["stablehlo.add"]:
        return False
    (other,) = (x for x in users[0].operands if x != value)
    while decode.made_by(other) in ("transpose", "reshape"):
        other = other.owner.operands[0]
    is_converted = decode.made_by(other) == "convert"
    return is_converted and decode.array_type(other.owner.operands[0])[1] in dtypes.HALVES


def _gathered(op: ir.Operation) -> ir.Value:
    table, indices, updates = op.operands
    tokens, (words, *row) = rows.flat(indices), table.type.shape
    count = decode.size(tokens)
    slots = rows.first_positions(tokens, words)

    # A token that is out of range was dropped, and so it must be now.
    is_a_word, dropped = build.within(tokens, 0, words), build.full(count + 1, tokens)
    places = stablehlo.select(is_a_word, rows.taken(slots, tokens), dropped)
    sums = build.scatter(
        "add",
        build.full(0, table, [count + 1, *row]),
        build.reshaped(places, indices.type.shape),
        updates,
        op.attributes["scatter_dimension_numbers"],
    )
    return rows.taken(sums, slots)
