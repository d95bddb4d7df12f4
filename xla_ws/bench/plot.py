"""Results as a bar chart."""

import os
from pathlib import Path
from typing import Any

from xla_ws.bench import optional
from xla_ws.bench.measure import Row
from xla_ws.bench.table import label
from xla_ws.errors import InputError

_FORMATS = ".png", ".svg", ".pdf"
_CONTENDERS = {
    "xla": ("XLA", "#a6adb5"),
    "cudnn": ("XLA with cuDNN attention", "#e69f00"),
    "torch": ("torch.compile", "#d55e00"),
    "flex": ("FlexAttention", "#cc79a7"),
    "flash": ("FlashAttention-2", "#8c564b"),
    "pallas": ("Pallas", "#009e73"),
    "unspecialized": ("xla_ws without specialization", "#56b4e9"),
    "tuned": ("xla_ws, tuned", "#003f63"),
    "xla_ws": ("xla_ws", "#0072b2"),
}


def check(path: Path) -> None:
    """Raises what `write` would, before the time is spent on measuring."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: a plot's name must end in one of {', '.join(_FORMATS)}")
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
    except OSError as error:
        raise _unwritable(path, error) from None
    if not existed:
        path.unlink()
    optional.load("matplotlib", "--plot")


def write(path: Path, title: str, rows: list[Row]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    lines = sum(len(row["timings"]) + 1 for row in rows)
    with rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(9, 1.4 + 0.22 * lines), layout="constrained")
        figure.suptitle(title)
        bars = _draw(figure.subplots(), rows)
        shown = {legend: bars[name] for name, (legend, _) in _CONTENDERS.items() if name in bars}
        figure.legend(shown.values(), shown, loc="outside lower center", ncols=4, frameon=False)
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise _unwritable(path, error) from None


def _draw(axes: Any, rows: list[Row]) -> dict[str, Any]:
    """Each row has its own scale, since their times are far apart. Returns a bar of each colour."""
    bars, middles, y, end = {}, [], 0, 1.0
    for row in rows:
        timings = {name: row["timings"][name] for name in _CONTENDERS if name in row["timings"]}
        slowest = max(timing["seconds"] for timing in timings.values())
        middles.append(y + (len(timings) - 1) / 2)
        for name, timing in timings.items():
            width = timing["seconds"] / slowest
            spread = width * timing["spread"]
            style = {"color": _CONTENDERS[name][1], "error_kw": {"elinewidth": 1, "capsize": 2}}
            bars[name] = axes.barh(y, width, 0.9, xerr=spread, **style)
            axes.bar_label(bars[name], [f"{timing['seconds'] * 1e3:.4g} ms"], padding=4, size=9)
            y, end = y + 1, max(end, width + spread)
        y += 1
    names = [f"{label(row)}\n{', '.join(map(str, row['sizes']))}".strip() for row in rows]
    axes.set_yticks(middles, names)
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "25%", "50%", "75%", "100%"])
    axes.set(xlim=(0, 1.15 * end), ylim=(y - 1, -1))
    axes.set_xlabel("time, as a share of the slowest contender's (shorter is better)")
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    return bars


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot write a plot there: {error.strerror}")
