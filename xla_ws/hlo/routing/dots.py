"""`ragged_dot` and its gradients, which are the forms that layers of experts use."""

from jax.extend.mlir import ir

from xla_ws.hlo import decode, frontend, walk
from xla_ws.hlo.graph import Ragged
from xla_ws.hlo.regions import reshapes


def has_ragged_rows(op: ir.Operation) -> bool:
    """Whether it is `x @ w[group]`, or the same with the weights transposed."""
    return _has_form(op, ranks=[2, 3, 1], contracted=1, group_dimension=0)


def sums_rows(op: ir.Operation) -> bool:
    """Whether it is `x.T @ y` for each group."""
    has_form = _has_form(op, ranks=[2, 2, 1], contracted=0, group_dimension=None)
    return has_form and decode.ragged_dot_attributes(op).contracted[1] == (0,)


def _has_form(
    op: ir.Operation, ranks: list[int], contracted: int, group_dimension: int | None
) -> bool:
    if op.name != walk.CHLO_RAGGED_DOT or frontend.pin(op):
        return False
    dot = decode.ragged_dot_attributes(op)
    return (
        [x.type.rank for x in op.operands] == ranks
        and (dot.batch[0], dot.contracted[0]) == ((), (contracted,))
        and dot.ragged == Ragged(0, group_dimension)
        and decode.array_type(op.operands[2])[1].kind == "i"
    )


def transposes(dot: ir.Operation, forward: ir.Operation) -> bool:
    """Whether two dots with ragged rows have the same groups and weights, summed either way."""
    pairs = zip(list(forward.operands)[1:], list(dot.operands)[1:], strict=True)
    ours, theirs = (decode.ragged_dot_attributes(x).contracted[1] for x in (dot, forward))
    has_its_rows = dot.operands[0].type.shape == forward.result.type.shape
    return ours != theirs and has_its_rows and all(is_same_array(a, b) for a, b in pairs)


def is_same_array(a: ir.Value, b: ir.Value) -> bool:
    """A loop's residuals may have been reshaped on their way."""
    return bool(a.type == b.type and reshapes.origin(a) == reshapes.origin(b))
