"""Charts that lay runs over one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from stoker.report.drawing import Chart, draw_chart, run_colour, run_letter
from stoker.runs import Run, figure

_MOST_POINTS = 400
_AXIS_LABELS = {
    "tokens": "tokens",
    "seconds": "training seconds",
    "loss": "loss (dots: validation)",
    "tokens_per_second": "tokens a second",
    "mfu_percent": "% of the card's peak",
    "grad_norm": "before clipping",
}


@dataclass(frozen=True)
class Curve:
    x: NDArray[np.float64]
    y: NDArray[np.float64]


def run_charts(runs: Sequence[Run]) -> list[Chart]:
    """A chart is left out when no run knows its figure, as with MFU on a CPU."""
    charts = _validation_charts(runs)
    for title, x, y in (
        ("Loss against tokens", "tokens", "loss"),
        ("Loss against time", "seconds", "loss"),
        ("Gradient norm", "tokens", "grad_norm"),
        ("Throughput", "seconds", "tokens_per_second"),
        ("Model FLOPs utilisation", "seconds", "mfu_percent"),
    ):
        curves = [curve(run, x, y) for run in runs]
        if any(each.x.size for each in curves):
            dots = [curve(run, x, "val_loss") for run in runs] if y == "loss" else []
            charts.append(draw_chart(title, partial(_draw_curves, curves, dots, x, y)))
    peaks = [figure(run.summary, "peak_vram_mb") for run in runs]
    if any(peaks):
        charts.append(draw_chart("Peak memory", partial(_draw_memory, peaks)))
    return charts


def _validation_charts(runs: Sequence[Run]) -> list[Chart]:
    """In bits per byte if every run has them, since those compare across tokenizers."""
    scored = [run for run in runs if curve(run, "tokens", "val_loss").x.size]
    if not scored:
        return []
    has_bytes = all(curve(run, "tokens", "val_bpb").x.size for run in scored)
    metric = "val_bpb" if has_bytes else "val_loss"
    curves = [curve(run, "tokens", metric) for run in runs]
    return [draw_chart("Validation", partial(_draw_validation, curves, metric))]


def _draw_validation(curves: list[Curve], metric: str, axes: Axes) -> None:
    for index, line in enumerate(curves):
        size = 5 if line.x.size < 20 else 0
        axes.plot(line.x, line.y, "o-", color=run_colour(index), linewidth=1.1, markersize=size)
    is_curve = any(line.x.size > 1 for line in curves)
    axes.set_xlabel("tokens" if is_curve else "tokens (set eval.every_steps for a curve)")
    axes.set_ylabel(f"{metric} (lower is better)")
    axes.set_xlim(0, 1.05 * max(line.x.max(initial=1) for line in curves))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _frame_losses(curves, axes)


def curve(run: Run, x: str, y: str) -> Curve:
    pairs = ((figure(line, x), figure(line, y)) for line in run.metrics)
    points = np.array([pair for pair in pairs if None not in pair], dtype=float).reshape(-1, 2)
    if len(points) > _MOST_POINTS:
        # Means keep the page small, and a spike still shows where sampling would lose it.
        points = np.array([group.mean(axis=0) for group in np.array_split(points, _MOST_POINTS)])
    return Curve(points[:, 0], points[:, 1])


def _draw_curves(curves: list[Curve], dots: list[Curve], x: str, y: str, axes: Axes) -> None:
    for index, line in enumerate(curves):
        marker = "." if line.x.size == 1 else ""
        axes.plot(line.x, line.y, color=run_colour(index), linewidth=1.1, marker=marker)
    for index, line in enumerate(dots):
        axes.plot(line.x, line.y, "o", color=run_colour(index), markeredgecolor="white")
    axes.set(xlabel=_AXIS_LABELS[x], ylabel=_AXIS_LABELS[y])
    axes.set_xlim(left=0)
    if x == "tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if y == "grad_norm" and any((line.y > 0).any() for line in curves):
        axes.set_yscale("log")
    elif y == "loss":
        _frame_losses(curves + dots, axes)
    else:
        axes.set_ylim(0, 1.1 * max(line.y.max(initial=1e-9) for line in curves))
    if y == "tokens_per_second":
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def _frame_losses(curves: list[Curve], axes: Axes) -> None:
    """A run that diverges leaves the frame, so that it does not flatten the others."""
    drawn = [line.y for line in curves if line.y.size]
    start, lowest = max(ys[0] for ys in drawn), min(ys.min() for ys in drawn)
    if max(ys.max() for ys in drawn) > 1.5 * start:
        axes.set_ylim(0.95 * lowest, 1.5 * start)


def _draw_memory(peaks_mb: list[float | None], axes: Axes) -> None:
    for index, peak in enumerate(peaks_mb):
        if peak is not None:
            axes.bar(index, peak / 1024, color=run_colour(index), width=0.6)
    axes.set(xlabel="run", ylabel="GiB", xlim=(-0.8, len(peaks_mb) - 0.2))
    axes.set_xticks(range(len(peaks_mb)), [run_letter(index) for index in range(len(peaks_mb))])
    axes.grid(axis="x", visible=False)
