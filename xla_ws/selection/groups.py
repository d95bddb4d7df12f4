"""Plans a graph under the stored configs, and records every fusion group that was tried."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from xla_ws.configs import store
from xla_ws.configs.annotation import Annotation
from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.configs.lookup import Lookup
from xla_ws.configs.version_1 import old_digests
from xla_ws.dtypes import I8
from xla_ws.errors import ConfigError, FinalRefusal, ParameterError, Reason, Refusal
from xla_ws.fusion.analysis import dot_nodes, quantized, scaled
from xla_ws.fusion.describe import describe
from xla_ws.fusion.ir.instructions import ChainedDot
from xla_ws.fusion.plan import Skipped, plan
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo import annotations
from xla_ws.hlo.graph import Graph, Node, Precision
from xla_ws.hlo.module import Module
from xla_ws.launch.choice import Choice
from xla_ws.launch.completion import completed
from xla_ws.launch.cuda import cache
from xla_ws.launch.kinds import MATCHERS
from xla_ws.options import Options
from xla_ws.selection.choose import choose
from xla_ws.targets.cards import Card

_DEPTHS = "stages", "operand_stages", "exchange_stages"
_YIELDING = _DEPTHS, ("piece", "deferred", "resident", "tile_k")
"""What an adaptable entry gives up to fit, in turn. After that it keeps only its verdict."""
_SHARES_LOGITS = Reason(
    "shared-logsumexp",
    "its logsumexp passes between programs, and XLA may round the other's logits differently: put"
    " one jit around both passes, or use 16-bit operands with any bias or scale in f32",
)
_RECOMPUTES_SCORES = Reason(
    "recomputed-scores",
    "its scores from f32 or fp8 are computed twice and share a logsumexp, and two kernels may sum"
    " them differently: compute them once, or cast the operands to bf16",
)
_FULL_F32 = Reason(
    "full-f32",
    "XLA multiplies a vector or tiny matrices in full f32, with more bits than f16 has",
)


@dataclass(eq=False)
class FusionGroup:
    """Fusions that stand or fall together."""

    module: Module
    graph: Graph
    card: Card
    fusions: Sequence[Fusion]
    entries: Sequence[Entry | None]
    choices: Sequence[Choice] = ()
    """Empty if it was refused."""
    annotations: Sequence[Sequence[Annotation]] = ()
    """For each fusion, those of its kind on its dots."""

    @property
    def anchor(self) -> Node:
        return self.fusions[0].anchors[0]

    @property
    def is_configurable(self) -> bool:
        """Entries are for dots. The cost model alone decides about a fusion that has none."""
        return bool(self.fusions[0].dots)

    @functools.cached_property
    def keys(self) -> tuple[Key, ...]:
        return tuple(Key.of(fusion, self.card) for fusion in self.fusions)

    def records(self, entries: Sequence[Entry]) -> dict[Key, Entry]:
        """New entries for its fusions as a file holds them, with an expression for its reader."""
        texts = ("; ".join(describe(fusion.whole)) for fusion in self.fusions)
        triples = zip(self.keys, entries, texts, strict=True)
        return {key: dataclasses.replace(entry, expression=text) for key, entry, text in triples}


def surveys(
    module: Module, options: Options, lookup: Lookup, on_error: Callable[[], None] = lambda: None
) -> list[tuple[list[FusionGroup], list[Skipped]]]:
    """Plans each graph, and again if two copies of some scores would not agree."""
    if lookup.obeys_attributes:
        lookup = dataclasses.replace(lookup, digests=old_digests.find(module, options))
    while True:
        plans = [_survey(module, graph, options, lookup, on_error) for graph in module.graphs]
        taken = [group for groups, _ in plans for group in groups if group.choices]
        fused = _inexact_dots(taken, options)
        as_attention = _inexact_dots(filter(_chains_dots, taken), options)
        if not fused or not module.separate_scores(fused, as_attention):
            return plans


def _inexact_dots(groups: Iterable[FusionGroup], options: Options) -> list[tuple[Graph, Node]]:
    dots = ((group.graph, dot) for group in groups for x in group.fusions for dot in x.dots)
    return [(graph, dot) for graph, dot in dots if _is_inexact(dot, options)]


def _is_inexact(dot: Node, options: Options) -> bool:
    """Whether its sum has an order that shows, so that a kernel's result may not be XLA's."""
    is_integer = dot.operands[0].dtype == I8
    is_8_bit_float = quantized.is_8_bit_for_xla(dot) and not is_integer
    return scaled.applies(dot, options) or _asks_for_full_f32(dot) or is_8_bit_float


def _asks_for_full_f32(dot: Node) -> bool:
    return (
        dot.is_dot and dot_nodes.is_wide(dot) and dot.attributes["dot"].precision == Precision.F32
    )


def _chains_dots(group: FusionGroup) -> bool:
    return any(x.spec.expression.of_type(ChainedDot) for x in group.fusions)


def _survey(
    module: Module, graph: Graph, options: Options, lookup: Lookup, on_error: Callable[[], None]
) -> tuple[list[FusionGroup], list[Skipped]]:
    """Every group that was tried on a graph, taken or not, and the dots that are left to XLA."""
    groups = []
    attribute_of = functools.partial(module.attribute, graph, annotations.CONFIG)

    def accept(fusions: Sequence[Fusion]) -> None:
        dots = [dot for fusion in fusions for dot in fusion.dots]
        for dot in (dot for x in fusions if x.spec.is_scaled for dot in x.dots):
            _check_scaled_f16(module, graph, dot)
        if not options.force and any(module.shares_logits(graph, dot) for dot in dots):
            raise FinalRefusal(*_SHARES_LOGITS)
        if any(_is_inexact(x, options) and module.recomputes_scores(graph, x) for x in dots):
            raise FinalRefusal(*_RECOMPUTES_SCORES)
        written = [lookup.annotations(fusion, attribute_of) for fusion in fusions]
        entries = list(map(lookup.find, fusions, written))
        group = FusionGroup(module, graph, lookup.card, fusions, entries, annotations=written)
        groups.append(group)
        is_alone = module.runs_only(graph, dots)
        try:
            group.choices = choose(fusions, entries, options, lookup.card, is_alone)
        except ConfigError:
            group.entries = [
                _adapted(entry, fusion, lookup.card) if entry else None
                for entry, fusion in zip(entries, fusions, strict=True)
            ]
            group.choices = choose(fusions, group.entries, options, lookup.card, is_alone)

    def is_stored(fusion: Fusion) -> bool:
        return lookup.find(fusion, lookup.annotations(fusion, attribute_of)) is not None

    has_entries = lookup.own or any(attribute_of(x) for x in graph.nodes if x.is_dot)
    return groups, plan(
        graph, MATCHERS, options, accept, is_stored if has_entries else None, on_error
    )


def _check_scaled_f16(module: Module, graph: Graph, dot: Node) -> None:
    """Raises `Refusal` if XLA's result has digits that scaled f16 lacks, and that count."""
    is_a_gemm = dot.attributes["dot"].convolution is None
    if is_a_gemm and dot_nodes.is_wide(dot) and dot_nodes.sizes(dot).skips_tensor_cores:
        raise Refusal(*_FULL_F32)
    if use := module.magnifying_use(graph, dot):
        raise Refusal(
            "magnified-result",
            f"the program {use} its f32 result, whose least elements f16 may lose",
        )


def _adapted(entry: Entry, fusion: Fusion, card: Card) -> Entry:
    """An adaptable entry, with those of its parameters that the fusion can have."""
    if not entry.is_adaptable:
        return entry
    given = dict(entry.parameters)
    for names in (*_YIELDING, tuple(given)):
        try:
            fitting = completed(fusion, given, card).to_dict()
        except ParameterError:
            given = {name: value for name, value in given.items() if name not in names}
        else:
            given = {name: x for name, x in entry.parameters.items() if fitting[name] == x}
            break
    refitted = tuple(name for name in entry.parameters if name not in given)
    return dataclasses.replace(entry, parameters=given, refitted=refitted)


def config_file(options: Options) -> Path | None:
    """The file to read. Under `tune`, one that is not yet written or a damaged cache is none."""
    if not options.tune:
        return options.configs
    if options.configs:
        return options.configs if options.configs.exists() else None
    try:
        store.read(tuning_file(options))
    except ConfigError:
        return None
    return tuning_file(options)


def tuning_file(options: Options) -> Path:
    return options.configs or cache.folder() / "configs.jsonl"
