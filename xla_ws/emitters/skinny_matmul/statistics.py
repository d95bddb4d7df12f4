"""The reductions in the activations' prologue, such as a norm's, which each CTA takes for itself.

The producer fills its ring with weights meanwhile, so memory is not left idle.
"""

from xla_ws.emitters.ir.program import Block, Let, Loop, Statement
from xla_ws.emitters.ir.register_tiles import column_of, row_maximum, row_sum
from xla_ws.emitters.ir.terms import Fragment, Var, call
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.prologue import PrologueEvaluator
from xla_ws.emitters.parts.reductions import MINUS_INFINITY
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Id, Reduction, Sum
from xla_ws.fusion.skinny_matmul.spec import SkinnySpec

AT_A_TIME = 8192
"""The elements that a warpgroup loads at once."""
_COLUMN = Var("column")


class RowStatistics:
    def __init__(self, spec: SkinnySpec, arguments: Arguments, rows: int, tile_k: int) -> None:
        self._operand, self._arguments = spec.activations, arguments
        self._expression = Expression.of_prologue(spec.activations)
        self.fragment = Fragment.by_rows(rows, tile_k)
        """The layout of a step's activations, which the statistics share."""
        self.values: dict[Id, Var] = {}
        """Each reduction, and all that follows from those and has one value to a row."""

        terms = spec.activations.index.nested(spec.contracted)
        width = min(AT_A_TIME // rows, 2 ** (extent(terms) - 1).bit_length())
        columns = Side(terms, _COLUMN, width, Var("columns"))
        self._tile = Tile({}, Side(spec.rows, 0, rows, Var("rows")), columns)
        statements: list[Statement] = []
        for i, reduction in self._expression.of_type(Reduction).items():
            statements += self._reduce(i, reduction)
        self.statements: Block = (*statements, *self._finish(spec))

    def bind(self, evaluator: PrologueEvaluator) -> None:
        for i, value in self.values.items():
            evaluator.bind(i, value, varies=False)

    def _evaluator(self, prefix: str) -> PrologueEvaluator:
        vector = self.fragment.vector
        evaluator = PrologueEvaluator(
            self._operand, {}, self._arguments, self._tile, prefix, vector
        )
        self.bind(evaluator)
        return evaluator

    def _reduce(self, i: Id, reduction: Reduction) -> Block:
        total, evaluator = Var(f"statistic{i}"), self._evaluator(f"s{i}_")
        identity = "0.0" if isinstance(reduction, Sum) else MINUS_INFINITY
        terms = evaluator.whole(reduction.args[0], evaluator.tile.columns.in_bounds, identity)
        if isinstance(reduction, Sum):
            updated = total + row_sum(terms)
        else:
            updated = call("maximum({0}, {1})", total, row_maximum(terms))
        self.values[i] = total
        columns, body = self._tile.columns, (*evaluator.per_subtile, Let(total, updated))
        return (
            Let(total, column_of(identity, evaluator.fragment), note="A statistic of each row."),
            *evaluator.preamble,
            Loop(_COLUMN, 0, extent(columns.axes), columns.size, body),
        )

    def _finish(self, spec: SkinnySpec) -> Block:
        """Computes once what every step would, such as the reciprocal of a root."""
        expression, evaluator = self._expression, self._evaluator("s_")
        for i in sorted(expression.downstream(self.values)):
            if expression.axes[i].isdisjoint(spec.contracted) and i not in self.values:
                value = evaluator.value(i)
                assert isinstance(value, Var)
                self.values[i] = value
        return tuple(evaluator.preamble)
