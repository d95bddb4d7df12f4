"""The tile program of a matmul fusion: a persistent loop over tiles, a main loop, an epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass

from xla_ws.emitters.arguments import Arguments, Positions, block_start, digits
from xla_ws.emitters.epilogue import PIECE, Epilogue, Side, quote
from xla_ws.emitters.parameters import MMA_MAX_COLUMNS, BlockLevelParameters
from xla_ws.emitters.program import Block, Copy, Let, Loop, Mma, MmaWait, Program, Statement
from xla_ws.emitters.terms import Buffer, Fragment, Value, Var, Window, Zeros, call
from xla_ws.emitters.tiling import Tiling, tile
from xla_ws.fusion.expression import Load, Product
from xla_ws.fusion.indexing import Axes, extent
from xla_ws.fusion.matmul import Matmul

_TILE, _ROW, _COLUMN, _K = map(Var, ("tile", "row", "column", "k"))


@dataclass(frozen=True)
class Counts:
    """Tiles along each tiled dimension, tiles in all, and iterations of the main loop."""

    m: int
    n: int
    k: int
    tiles: int
    steps: int

    @classmethod
    def of(cls, tiling: Tiling, p: BlockLevelParameters) -> "Counts":
        sizes = (tiling.m, p.tile_m), (tiling.n, p.tile_n), (tiling.k, p.tile_k)
        m, n, k = (-(-extent(axes) // size) for axes, size in sizes)
        return cls(m, n, k, extent(tiling.outer) * m * n, extent(tiling.outer_k) * k)


def mma_groups(work: Matmul, p: BlockLevelParameters) -> list[dict[int, Product]]:
    """The products that each MMA computes, by step number.

    Products with one left operand lay their right ones side by side and run as one wide MMA, which
    reads the left operand from shared memory once.
    """
    products = work.expression.of_type(Product)
    sides = {(x.lhs, tile(work).rhs[x.rhs].transposed) for x in products.values()}
    fits = (
        len(products) in (2, 4) and p.tile_n >= 64 and len(products) * p.tile_n <= MMA_MAX_COLUMNS
    )
    return [products] if len(sides) == 1 and fits else [{i: x} for i, x in products.items()]


def emit(work: Matmul, p: BlockLevelParameters, multiprocessors: int) -> tuple[Program, Arguments]:
    tiling, arguments = tile(work), Arguments()
    counts = Counts.of(tiling, p)
    origin, outer = _tile_origin(tiling, counts, p)
    groups = {Var(f"acc{n}"): group for n, group in enumerate(mma_groups(work, p))}
    main_loop = _MainLoop(work, p, arguments, outer).emit(groups)

    rows = Side(tiling.m, _ROW, p.tile_m, Var("rows"))
    columns = Side(tiling.n, _COLUMN, p.tile_n, Var("columns"))
    epilogue = Epilogue(work.expression, arguments, outer, rows, columns, p.piece)
    accumulators: dict[int, Value] = {}
    for acc, group in groups.items():
        parts = Var(f"{acc.name}_pieces")
        main_loop += (
            Let(parts, call("split_columns({0}, {1})", acc, epilogue.pieces * len(group))),
        )
        for n, step in enumerate(group):
            part = call("{0}[{1}]", parts, PIECE + n * epilogue.pieces)
            accumulators[step] = call("gl.convert_layout({0}, {1}, True)", part, epilogue.fragment)
    epilogue.evaluate(accumulators)
    for output in zip(work.expression.results, work.output_indices, tiling.outputs, strict=True):
        epilogue.store(*output)

    grid = min(counts.tiles, multiprocessors)
    body = (*origin, *epilogue.around(main_loop))
    tiles = Loop(_TILE, call("gl.program_id(0)"), counts.tiles, grid, body)
    bindings = (*arguments.inputs, *arguments.outputs)
    return Program("matmul", tuple(b.argument for b in bindings), (tiles,), grid), arguments


def _tile_origin(
    tiling: Tiling, counts: Counts, p: BlockLevelParameters
) -> tuple[Block, Positions]:
    """Tiles run down a band of rows, column after column, so that neighbours share operands."""
    place, first, height, inner = map(Var, ("place", "band", "height", "inner"))
    band = min(p.band, counts.m)
    outer = digits(_TILE // (counts.m * counts.n), tiling.outer)
    variables = {axes: Var(f"batch{n}") for n, axes in enumerate(outer)}
    return (
        *(Let(variables[axes], position) for axes, position in outer.items()),
        Let(place, _TILE % (counts.m * counts.n) if outer else _TILE),
        Let(first, place // (band * counts.n) * band),
        Let(
            height,
            call("gl.minimum({0}, {1})", counts.m - first, band) if counts.m % band else band,
        ),
        Let(inner, place % (band * counts.n)),
        Let(_ROW, (first + inner % height) * p.tile_m),
        Let(_COLUMN, inner // height * p.tile_n),
    ), variables


class _MainLoop:
    def __init__(
        self, work: Matmul, p: BlockLevelParameters, arguments: Arguments, outer: Positions
    ) -> None:
        self._work, self._p, self._arguments = work, p, arguments
        self._tiling = tiling = tile(work)
        self._counts = counts = Counts.of(tiling, p)
        self._outer: dict[Axes, Value] = {**outer, **digits(_K // counts.k, tiling.outer_k)}
        self._depth = (_K % counts.k if tiling.outer_k else _K) * p.tile_k
        self._copies: list[Statement] = []
        self._windows: dict[tuple[str, tuple[Load, ...]], Window] = {}

    def emit(self, groups: dict[Var, dict[int, Product]]) -> Block:
        """One step's MMAs stay in flight while the next step's are issued."""
        zeros, mmas = [], []
        for acc, group in groups.items():
            first, *_ = products = list(group.values())
            lhs = self._operand("lhs", [first.lhs])
            rhs = self._operand("rhs", [product.rhs for product in products])
            zeros.append(Let(acc, Zeros(Fragment(self._p.tile_m, self._p.tile_n * len(group)))))
            mmas.append(Mma(acc, lhs, rhs, acc, note=quote(first.source)))
        body = (*self._copies, *mmas, MmaWait(len(groups), tuple(groups)))
        return (*zeros, Loop(_K, 0, self._counts.steps, 1, body), MmaWait(0, tuple(groups)))

    def _operand(self, side: str, loads: Sequence[Load]) -> Window:
        """A window that holds the tiles of `loads` side by side."""
        key = side, tuple(loads)
        if key in self._windows:
            return self._windows[key]
        p = self._p
        start: tuple[Value, Value]
        if side == "lhs":
            placements, start, shape = self._tiling.lhs, (_ROW, self._depth), (p.tile_m, p.tile_k)
        else:
            placements, start = self._tiling.rhs, (self._depth, _COLUMN)
            shape = (p.tile_k, p.tile_n * len(loads))

        name = f"{side}{sum(other == side for other, _ in self._windows) or ''}"
        dtype, transposed = self._work.operand_type, placements[loads[0]].transposed
        window = (
            Buffer(name, dtype, shape[::-1]).whole.T
            if transposed
            else Buffer(name, dtype, shape).whole
        )
        for n, load in enumerate(loads):
            tensor = self._arguments.tensor(load.input, load.index, dtype, placements[load])
            part = window.part(1, n, len(loads))
            at = block_start(placements[load], self._outer, *start)
            self._copies.append(Copy(tensor, at, part.T if transposed else part))
        self._windows[key] = window
        return window
