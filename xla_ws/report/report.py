"""The report of one or more modules."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_ws import dtypes
from xla_ws.configs import unmatched
from xla_ws.configs.unmatched import Reading
from xla_ws.emitters.kernel import BoundKernel, Kernel
from xla_ws.errors import Reason
from xla_ws.fusion.describe import describe
from xla_ws.fusion.plan import Skipped
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.hlo.graph import Node
from xla_ws.hlo.overview.census import Occurrence
from xla_ws.hlo.sharding.mesh import Mesh, spelled, without
from xla_ws.launch.choice import Choice
from xla_ws.launch.config import LaunchConfig
from xla_ws.launch.cuda.compiler import Binary
from xla_ws.launch.kinds import title_of
from xla_ws.report import costs, text, totals
from xla_ws.targets.cards import Card


@dataclass(frozen=True)
class Fused:
    choice: Choice
    bound: BoundKernel
    anchor: Node
    """The first dot of its group. For a backward pass, that is in the forward pass."""
    binary: Binary | None = None
    """If the kernel was compiled, the compiler's figures replace the computed ones."""


class Setting(NamedTuple):
    """Where a dot stands in its program."""

    occurrence: Occurrence
    mesh: Mesh | None


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a summary, print its `details()`, or read `to_dict()`."""

    card: Card
    fusions: tuple[Fused, ...]
    skipped: tuple[Skipped, ...]
    settings: Mapping[Node, Setting] = field(compare=False)
    readings: tuple[Reading, ...] = ()
    """One for each module."""

    @classmethod
    def of_all(cls, reports: Sequence["Report"]) -> "Report":
        return cls(
            reports[0].card,
            tuple(fused for report in reports for fused in report.fusions),
            tuple(dot for report in reports for dot in report.skipped),
            {dot: x for report in reports for dot, x in report.settings.items()},
            tuple(reading for report in reports for reading in report.readings),
        )

    @property
    def target(self) -> str:
        return self.card.name

    def to_dict(self) -> dict[str, Any]:
        names, counted = self.kernel_names(), set[Node]()
        fusions = []
        for fused in self.fusions:
            # A backward pass multiplies the scores out again, which is no work of the program's.
            own = [dot for dot in fused.choice.fusion.dots if dot not in counted]
            counted.update(own)
            fusions.append(self._fused(fused, names[fused.bound], own))
        entries = {
            "fusions": fusions,
            "skipped": list(map(self._skipped, self.skipped)),
        }
        return {
            "target": self.target,
            "totals": totals.of(entries),
            **entries,
            "unmatched_configs": unmatched.entries(self.readings),
            "configs_for_other_cards": unmatched.for_other_cards(self.readings),
        }

    def details(self) -> str:
        """The summary, and then each fusion and each operation that is left to XLA."""
        return text.plain(self.to_dict(), in_detail=True)

    def kernel_names(self) -> dict[BoundKernel, str]:
        """Equal fusions share a kernel, and so a name."""
        anchors: dict[BoundKernel, Node] = {}
        for fused in self.fusions:
            anchors.setdefault(fused.bound, fused.anchor)
        numbered = enumerate(anchors.items())
        return {bound: f"{title_of(bound.spec, anchor)}_{n}" for n, (bound, anchor) in numbered}

    def __rich__(self) -> Any:
        return text.render(self.to_dict())

    def __repr__(self) -> str:
        return text.plain(self.to_dict())

    def _fused(self, fused: Fused, name: str, own_dots: Sequence[Node]) -> dict[str, Any]:
        choice, fusion = fused.choice, fused.choice.fusion
        spec, whole, shortfall = fusion.spec, fusion.whole, fusion.shortfall
        return {
            "kind": spec.kind,
            "kernel": name,
            **_occurrence(self.settings[fusion.anchors[0]].occurrence),
            "expression": "; ".join(describe(whole)),
            "sizes": spec.sizes,
            "inputs": _arrays(whole.inputs),
            "outputs": _arrays(whole.outputs),
            "sharding": fusion.mesh and _sharding(fusion, fusion.mesh),
            "scaled_f16": spec.is_scaled,
            "packed": _packed(fused.bound),
            "parameters": fused.bound.parameters.to_dict(),
            "origin": choice.origin,
            "launch": _launch(fused.bound.kernel, fused.binary),
            "dots": len(own_dots),
            "flops": sum(costs.flops(dot, fusion.mesh) for dot in own_dots),
            "bytes_saved": max(choice.bytes_saved, 0),
            "unstored_bytes": costs.unstored_bytes(fusion),
            "estimated_seconds": choice.time,
            "estimated_xla_seconds": choice.xla_time,
            "shortfall": shortfall and _reason(shortfall.reason),
            "starts_softmax": shortfall is not None and shortfall.scores in own_dots,
        }

    def _skipped(self, skipped: Skipped) -> dict[str, Any]:
        occurrence, mesh = self.settings[skipped.dot]
        runs = skipped.reason_name != "unused"
        return {
            "operation": skipped.dot.op,
            **_occurrence(occurrence),
            "operands": list(skipped.operands),
            **_reason(Reason(skipped.reason_name, skipped.reason)),
            "starts_softmax": skipped.scores is skipped.dot,
            "flops": costs.flops(skipped.dot, mesh) if runs else 0,
            "estimated_xla_seconds": costs.seconds_of_dot(skipped, mesh, self.card) if runs else 0,
        }


def _occurrence(occurrence: Occurrence) -> dict[str, Any]:
    place = occurrence.place
    return {
        "source": str(place.source),
        "scope": place.scope,
        "library_source": place.library,
        "runs": occurrence.runs,
        "runs_known": occurrence.is_counted,
    }


def _reason(reason: Reason) -> dict[str, str]:
    return {"reason": reason.text, "reason_name": reason.name}


def _packed(bound: BoundKernel) -> list[str]:
    """A record is none of the fusion's arrays, and XLA makes no copy of it."""
    return [b.name for b in bound.inputs + bound.outputs if b.packing and b.array is not None]


def _launch(kernel: Kernel, binary: Binary | None) -> dict[str, Any]:
    launch = dataclasses.asdict(LaunchConfig.of(kernel))
    if binary:
        launch.update(threads=binary.threads, shared_memory=binary.shared_memory)
    partitions = [
        {"role": p.name, "warps": p.warps, "registers": p.registers}
        for p in kernel.partitions
        for _ in range(p.copies)
    ]
    return {**launch, "partitions": partitions}


def _sharding(fusion: Fusion, mesh: Mesh) -> dict[str, Any]:
    parts = (
        without(y.sharding.partial, fusion.across) if y.sharding else () for y in fusion.outputs
    )
    return {
        "mesh": dict(mesh.sizes),
        "manual": [name for name, _ in mesh.sizes if name in mesh.manual],
        "inputs": list(map(_whole, fusion.inputs)),
        "outputs": list(map(_whole, fusion.outputs)),
        "reduced_over": [spelled(axes) if axes else None for axes in parts],
        "merged_over": spelled(fusion.across) if fusion.across else None,
    }


def _whole(node: Node) -> str | None:
    """As JAX writes a sharded type. None for an array that each device has to itself."""
    if not (sharding := node.sharding):
        return None
    pairs = zip(sharding.whole(node.shape), sharding.dimensions, strict=True)
    sizes = (f"{size}@{spelled(axes)}" if axes else str(size) for size, axes in pairs)
    return f"{dtypes.short_name(node.dtype)}[{','.join(sizes)}]"


def _arrays(arrays: tuple[ArrayType, ...]) -> list[str]:
    return [dtypes.spelled(x.dtype, x.shape) for x in arrays]
