"""The report of one or more modules."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xla_ws import dtypes
from xla_ws.configs import unmatched
from xla_ws.configs.unmatched import Reading
from xla_ws.emitters.kernel import BoundKernel, Kernel
from xla_ws.fusion.describe import describe
from xla_ws.fusion.plan import Skipped
from xla_ws.fusion.spec import ArrayType, Fusion
from xla_ws.hlo.graph import Node
from xla_ws.hlo.sharding.mesh import Mesh, spelled, without
from xla_ws.launch.choice import Choice
from xla_ws.launch.config import LaunchConfig
from xla_ws.launch.cuda.compiler import Binary
from xla_ws.report import text


@dataclass(frozen=True)
class Fused:
    choice: Choice
    bound: BoundKernel
    binary: Binary | None = None
    """If the kernel was compiled, the compiler's figures replace the computed ones."""


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or read `to_dict()`."""

    target: str
    fusions: tuple[Fused, ...]
    skipped: tuple[Skipped, ...]
    readings: tuple[Reading, ...] = ()
    """One for each module."""

    @classmethod
    def of_all(cls, reports: Sequence["Report"]) -> "Report":
        return cls(
            reports[0].target,
            tuple(fused for report in reports for fused in report.fusions),
            tuple(dot for report in reports for dot in report.skipped),
            tuple(reading for report in reports for reading in report.readings),
        )

    def to_dict(self) -> dict[str, Any]:
        names = self.kernel_names()
        return {
            "target": self.target,
            "fusions": [_fused(fused, names[fused.bound]) for fused in self.fusions],
            "skipped": list(map(_skipped, self.skipped)),
            "unmatched_configs": unmatched.entries(self.readings),
            "configs_for_other_cards": unmatched.for_other_cards(self.readings),
        }

    def kernel_names(self) -> dict[BoundKernel, str]:
        """Equal fusions share a kernel, and so a name."""
        distinct = dict.fromkeys(fused.bound for fused in self.fusions)
        return {bound: f"{bound.spec.kind}_{n}" for n, bound in enumerate(distinct)}

    def __rich__(self) -> Any:
        return text.render(self.to_dict())

    def __repr__(self) -> str:
        return text.plain(self.to_dict())


def _fused(fused: Fused, name: str) -> dict[str, Any]:
    choice = fused.choice
    spec, whole = choice.fusion.spec, choice.fusion.whole
    return {
        "kind": spec.kind,
        "kernel": name,
        "source": str(choice.fusion.dots[0].locate()),
        "expression": "; ".join(describe(whole)),
        "sizes": spec.sizes,
        "inputs": _arrays(whole.inputs),
        "outputs": _arrays(whole.outputs),
        "sharding": choice.fusion.mesh and _sharding(choice.fusion, choice.fusion.mesh),
        "scaled_f16": spec.is_scaled,
        "packed": _packed(fused.bound),
        "parameters": fused.bound.parameters.to_dict(),
        "origin": choice.origin,
        "launch": _launch(fused.bound.kernel, fused.binary),
        "bytes_saved": max(choice.bytes_saved, 0),
        "estimated_seconds": choice.time,
        "estimated_xla_seconds": choice.xla_time,
    }


def _skipped(skipped: Skipped) -> dict[str, Any]:
    return {
        "source": str(skipped.source),
        "operands": _arrays(skipped.operands),
        "reason": skipped.reason,
        "reason_name": skipped.reason_name,
    }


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
    return [f"{dtypes.short_name(x.dtype)}[{','.join(map(str, x.shape))}]" for x in arrays]
