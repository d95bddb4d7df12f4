"""A module opened for rewriting: its graphs, and calls spliced in where their nodes were."""

import collections
import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from xla_ws import jax_internals
from xla_ws.errors import Reason
from xla_ws.hlo import annotations, decode, flow, frontend, walk
from xla_ws.hlo.caches import stacked_caches
from xla_ws.hlo.canonicalize import (
    constants,
    normalize,
    softmaxes,
    special_functions,
    tables,
)
from xla_ws.hlo.canonicalize.convolutions import centered_sums, matmuls
from xla_ws.hlo.canonicalize.dots import block_sums, gains, k_major, sums
from xla_ws.hlo.graph import Graph, Node
from xla_ws.hlo.overview import census, outline
from xla_ws.hlo.reader import BlockReader
from xla_ws.hlo.regions import barriers, edit, opening
from xla_ws.hlo.routing import combine, embeddings, moves
from xla_ws.hlo.safeguards import alignment
from xla_ws.hlo.safeguards.logits import LogitCopies
from xla_ws.hlo.safeguards.magnified import MagnifiedDots
from xla_ws.hlo.safeguards.recomputed import RecomputedScores
from xla_ws.hlo.sharding import hints, manual, propagation, shardy
from xla_ws.hlo.sharding.local import LocalReader
from xla_ws.hlo.sharding.mesh import Mesh, MeshAxes
from xla_ws.hlo.standalone import excerpt
from xla_ws.hlo.standalone.calling import Function

_GSPMD = Reason(
    "no-shardy", "the program is partitioned without Shardy (turn `jax_use_shardy_partitioner` on)"
)
_WHOLE = Reason("whole-function", "it is in a function that must stay whole, such as a composite")


@dataclass(frozen=True, eq=False)
class Replacement:
    """A function that was lowered apart, ready to be merged in."""

    name: str
    bytecode: bytes
    host_callbacks: Sequence[Any]


class Module:
    """A canonicalized copy of a module, so that the original stays as it was whatever happens.

    Read its `graphs`, `splice` in a call for each fusion, and then `finish`. The methods that ask
    about a node are valid only until the first splice.
    """

    def __init__(self, original: ir.Module, host_callbacks: Sequence[Any] = ()) -> None:
        self.host_callbacks = list(host_callbacks)
        """The original's callbacks, and then those of the replacements."""
        self._context = original.context
        self._functions: dict[tuple[Replacement, Mesh | None], str] = {}
        """The name under which each replacement has been merged in."""
        self._replaced: dict[ir.Value, ir.Value] = {}
        """The values that have given way to a call's result, or to a barrier's."""
        self._kept_apart = collections.Counter[Node]()
        """How many of an operand's dots have been."""
        self._made_by = functools.cache(decode.made_by)
        """For the splices, whose searches overlap. They erase nothing, so it does not go stale."""
        with self._context, ir.Location.unknown():
            self._module = normalize.normalized_copy(original)
            constants.embed(self._module, jax_internals.constant_arguments(original))
            self.is_faster = matmuls.rewrite(self._module)
            """Whether it has a dot in the place of a convolution on which cuDNN is slow."""
            sums.join_dots(self._module)
            self._logits = LogitCopies(self._module)
            self._recomputed = RecomputedScores(self._module)
            self._meshes = shardy.Meshes(self._module)
            mesh, refusal = self._learn_shardings()
            if not walk.is_partitioned(self._module):
                stacked_caches.update_in_place(self._module)
            self._contracted = special_functions.contract(self._module)
            self._joined = [] if refusal else opening.open_all(self._module)
            self._readers = {reader.graph: reader for reader in self._read(mesh, refusal)}
        self._magnified = MagnifiedDots(self._module, self._joined)
        self._census = census.Census(self._module)

    @property
    def graphs(self) -> list[Graph]:
        """A graph for each block that holds a dot."""
        return list(self._readers)

    @property
    def mlir(self) -> ir.Module:
        """The copy, as it stands."""
        return self._module

    def outlined(self, sites: Sequence[outline.Site]) -> list[outline.Step]:
        """The outline of each function, for the report."""
        values = {node: x for reader in self._readers.values() for node, x in reader.values.items()}
        return list(map(outline.Reader(values, sites).step, walk.functions(self._module)))

    def occurrence(self, graph: Graph, dot: Node) -> census.Occurrence:
        with self._context:
            return self._census.occurrence(self._operation(graph, dot))

    def attribute(self, graph: Graph, name: str, dot: Node) -> Any:
        """One of the `annotations` on a dot."""
        return annotations.read(self._operation(graph, dot), name)

    def runs_only(self, graph: Graph, dots: Sequence[Node]) -> bool:
        """Whether the program has no dots but these, and runs them once."""
        if len(self._readers) > 1 or not all(x in dots for x in graph.nodes if x.is_dot):
            return False
        return all(self._operation(graph, x).parent.name == "func.func" for x in dots)

    def shares_logits(self, graph: Graph, dot: Node) -> bool:
        """Whether another program may compute the dot's logits too, and round them otherwise."""
        return self._logits.may_differ_from_another_program(self._operation(graph, dot))

    def recomputes_scores(self, graph: Graph, dot: Node) -> bool:
        """Whether another dot gives its scores too, and a logsumexp passes between the two."""
        return self._operation(graph, dot) in self._recomputed

    def magnifying_use(self, graph: Graph, dot: Node) -> str | None:
        """What the program does that shows all the digits of the dot's least elements."""
        with self._context:
            return self._magnified.use_of(self._operation(graph, dot))

    def separate_scores(
        self, fused: Iterable[tuple[Graph, Node]], as_attention: Iterable[tuple[Graph, Node]]
    ) -> bool:
        """Notes which dots a plan has fused. If that changes `recomputes_scores`, it gives True."""
        operations = ({self._operation(*dot) for dot in dots} for dots in (fused, as_attention))
        return self._recomputed.separate(*operations)

    def excerpt(self, graph: Graph, arguments: Sequence[Node], results: Sequence[Node]) -> Function:
        """XLA's version of a part of a graph, as a function of its own."""
        with self._context, ir.Location.unknown():
            return Function.of(excerpt.excerpt(self._readers[graph].values, arguments, results))

    def splice(
        self,
        graph: Graph,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        replacement: Replacement,
        anchors: Sequence[Node],
        across: MeshAxes = (),
    ) -> None:
        """Computes `outputs` as `replacement(*inputs)`. No input may depend on an output.

        An output may be a new value, for a later call to read. If all are, the call is put beside
        `anchors[0]`. It replaces all the `anchors`, and its all-reduces run `across` those axes.
        """
        reader, beside = self._readers[graph], anchors[0]
        values = reader.values
        existing = [node for node in outputs if node in values]
        first = _earliest(self._operation(graph, node) for node in existing or [beside])
        with self._context, first.location, ir.InsertionPoint(first):
            function = self._function(replacement, graph.mesh, across)
            operands = [self._replaced.get(values[node], values[node]) for node in inputs]
            ends = [values[node] for node in (beside, *existing)]
            covered = flow.between(operands, ends, self._made_by) if reader.has_metadata else ()
            inherited = frontend.inheritable(covered)
            for dot in (self._operation(graph, x) for x in anchors if x.op == "dot"):
                self._logits.note_fused(dot)
            call, results = self._call(graph, function, operands, inputs, outputs, across)
            for op in walk.collected(call, func.CallOp):
                frontend.add(op, inherited)
        edit.hoist_inputs(call)
        for node, result in zip(outputs, results, strict=True):
            if node in existing:
                values[node].replace_all_uses_with(result)
                self._replaced[values[node]] = result
            else:
                values[node] = result

    def share(self, graph: Graph, node: Node) -> None:
        """Has XLA's dots read the copy of a value that a call gets, not make their own."""
        value = self._readers[graph].values[node]
        op = walk.owner(value)
        if op is None or value in self._replaced:
            return
        with self._context, op.location, ir.InsertionPoint.after(op):
            barrier = stablehlo.OptimizationBarrierOp([op.result])
        op.result.replace_all_uses_except(barrier.results[0], barrier.operation)
        self._replaced[op.result] = barrier.results[0]

    def keep_apart(self, graph: Graph, dot: Node, side: int) -> None:
        """Hides from XLA that a dot shares an operand.

        XLA would merge equal barriers too, so each dot gets one more than the last.
        """
        op = self._operation(graph, dot)
        self._kept_apart[dot.operands[side]] += 1
        with self._context, op.location, ir.InsertionPoint(op):
            for _ in range(self._kept_apart[dot.operands[side]]):
                op.operands[side] = stablehlo.OptimizationBarrierOp([op.operands[side]]).results[0]

    def share_reshard(self, graph: Graph, node: Node, left_to_xla: Container[Node]) -> None:
        """Has XLA's dots ask for a resharded value in the words of the call that reads it.

        The partitioner then finds the call's copy. Left to itself it may gather the value again,
        or abort on a copy whose sharding has another form than its own.
        """
        assert graph.mesh and node.sharding
        for dot in (x for x in node.users if x in left_to_xla and "obstacle" not in x.attributes):
            op = self._operation(graph, dot)
            with self._context, op.location, ir.InsertionPoint(op):
                wanted = shardy.written(node.sharding, graph.mesh)
                for side in (n for n, x in enumerate(dot.operands) if x is node):
                    op.operands[side] = sdy.sharding_constraint(op.operands[side], wanted)

    def finish(self) -> ir.Module:
        """Undoes what was done only for fusion's sake, and returns the rewritten module."""
        with self._context, ir.Location.unknown():
            self._erase_dead_operations()
            for pair in reversed(self._joined):
                pair.split()
            barriers.restore_roundings(self._module)
            self._logits.keep_roundings()
            special_functions.expand(self._module, self._contracted)
            self._align_calls()
            if walk.is_partitioned(self._module):
                propagation.constrain(self._module)
            self._module.operation.verify()
        return self._module

    def _erase_dead_operations(self) -> None:
        for reader in reversed(self._readers.values()):
            for op in reversed(reader.pure):
                if not walk.is_used(op.result):
                    op.erase()

    def _align_calls(self) -> None:
        ours = set(self._functions.values())
        calls = jax_internals.operations_named(self._module, "func.call")
        calls = [op for op in calls if walk.callee(op) in ours]
        alignment.protect(self._module, calls, closed=ours, devices=walk.partitions(self._module))

    def _call(
        self,
        graph: Graph,
        function: str,
        operands: Sequence[ir.Value],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        across: MeshAxes,
    ) -> tuple[ir.Operation, list[ir.Value]]:
        """Inserts a call, which under a mesh runs on each device. Returns it and its results."""
        values = self._readers[graph].values
        if graph.mesh and graph.mesh.free:
            call, results = manual.call(function, operands, inputs, outputs, graph.mesh, across)
            return call, list(map(_sharded_like, results, map(values.get, outputs)))
        types = [values[y].type if y in values else decode.tensor_type(y) for y in outputs]
        call = func.CallOp(types, function, operands).operation
        return call, list(call.results)

    def _function(self, replacement: Replacement, mesh: Mesh | None, across: MeshAxes) -> str:
        """Merges a replacement into the module, if it is not there yet, and returns its name."""
        if (replacement, mesh) not in self._functions:
            source = ir.Module.parse(replacement.bytecode)
            _shift_callbacks(source, len(self.host_callbacks))
            self.host_callbacks += replacement.host_callbacks
            manual.adapt(source, mesh, across)
            kernels = walk.collected(source.operation, stablehlo.CustomCallOp)
            alignment.protect(source, kernels, closed=(), devices=1)
            self._functions[replacement, mesh] = jax_internals.merge_mlir_modules(
                self._module, replacement.name, source
            )
        return self._functions[replacement, mesh]

    def _operation(self, graph: Graph, node: Node) -> ir.Operation:
        return self._readers[graph].values[node].owner.operation

    def _learn_shardings(self) -> tuple[Mesh | None, Reason | None]:
        """The mesh, if there is one; and why nothing can be fused, if that is so."""
        if not walk.is_partitioned(self._module):
            propagation.remove_constraints(self._module)
            return None, None
        mesh = self._meshes.main
        if mesh is None:
            return None, _GSPMD
        opening.capture_all(self._module)
        propagation.propagate(self._module, self._meshes, mesh)
        return mesh, None

    def _read(self, mesh: Mesh | None, refusal: Reason | None) -> Iterator[BlockReader]:
        for function in walk.operations(self._module.body):
            yield from self._read_regions(function, refusal or self._why_whole(function), mesh)

    def _why_whole(self, function: ir.Operation) -> Reason | None:
        """Why a function is off limits. A private one that is left could not be inlined."""
        if not walk.is_private(function):
            return None
        calls = jax_internals.operations_named(self._module, "func.call")
        own = (op for op in calls if walk.callee(op) == function.attributes["sym_name"].value)
        pin = next(filter(None, map(frontend.pin, own)), None)
        return _pinned("function", pin) if pin else _WHOLE

    def _read_regions(
        self, parent: ir.Operation, off_limits: Reason | None, mesh: Mesh | None
    ) -> Iterator[BlockReader]:
        """Outer blocks come first: reading one may merge values that an inner one captures."""
        mesh = mesh and self._meshes.inside(parent, mesh)
        if not off_limits and (pin := frontend.pin(parent)):
            off_limits = _pinned("region", pin)
        for block in walk.blocks(parent):
            if not off_limits:
                tables.spread_scatters(block)
            if walk.named(block, *walk.ALL_DOTS):
                yield _with_unhandled_types(self._read_block(block, off_limits, mesh))
            for op in walk.around(block, *walk.ALL_DOTS, "stablehlo.scatter"):
                yield from self._read_regions(op, off_limits, mesh)

    def _read_block(
        self, block: ir.Block, off_limits: Reason | None, mesh: Mesh | None
    ) -> BlockReader:
        if off_limits:
            return BlockReader(block, off_limits, mesh)
        gains.expand(block)
        centered_sums.close(block)
        if not (mesh and mesh.free):
            block_sums.join(block)
        softmaxes.prepare(block)
        if mesh and mesh.free:
            return LocalReader(block, mesh, self._meshes)
        embeddings.gather_gradients(block)
        k_major.transpose_operands(block)
        if walk.named(block, walk.CHLO_RAGGED_DOT):
            moves.rewrite(block)
            combine.rewrite(block)
        return BlockReader(block, None, mesh)


def _with_unhandled_types(reader: BlockReader) -> BlockReader:
    """A node does not tell apart the types that no kernel handles, and a dot's reason must."""
    for dot in (node for node in reader.graph.nodes if node.is_dot):
        if any(x.dtype == decode.UNHANDLED for x in (*dot.factors, dot)):
            op = reader.values[dot].owner
            types = tuple(map(census.spelled, (*op.operands[:2], op.result)))
            dot.attributes = {**dot.attributes, "types": types}
    return reader


def _pinned(place: str, pin: str) -> Reason:
    text = f"it is in a {place} that must stay whole, for its XLA metadata `{pin}`"
    return Reason("xla-metadata", text)


def _earliest(operations: Iterable[ir.Operation]) -> ir.Operation:
    return functools.reduce(lambda a, b: a if a.is_before_in_block(b) else b, operations)


def _sharded_like(value: ir.Value, model: ir.Value | None) -> ir.Value:
    hint = None if model is None else hints.of(model)
    return value if hint is None else sdy.sharding_constraint(value, hint)


def _shift_callbacks(module: ir.Module, shift: int) -> None:
    """A callback is called by its index in the whole module's list."""
    for op in walk.nested(module.operation):
        if op.name == "stablehlo.custom_call" and "_python_" in str(op.opview.call_target_name):
            index = op.attributes["mhlo.backend_config"]["index"]
            shifted = ir.IntegerAttr.get(index.type, index.value + shift)
            op.attributes["mhlo.backend_config"] = ir.DictAttr.get({"index": shifted})
