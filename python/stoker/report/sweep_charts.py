"""Charts of a sweep's progress."""

import itertools
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from stoker.report.drawing import Chart, draw_chart
from stoker.sweep.judge import Standings, Status
from stoker.sweep.record import Record

_INCHES = (6.4, 3.1)
_KEPT = "#16a34a"
_MARKS = {  # status: (legend, colour)
    Status.KEEP: ("kept", _KEPT),
    Status.DISCARD: ("discarded", "#94a3b8"),
    Status.PENDING: ("not judged", "#d97706"),
}


def sweep_charts(record: Record, standings: Standings) -> list[Chart]:
    if standings.best is None:
        return []
    spent = "time" if record.dollars(0) is None else "cost"
    return [
        draw_chart("Best so far", partial(_draw_candidates, record, standings), _INCHES),
        draw_chart(f"Best against {spent}", partial(_draw_spending, record, standings), _INCHES),
    ]


def difference_chart(record: Record, standings: Standings) -> Chart | None:
    if not any(map(standings.difference, standings.verdicts)):
        return None
    draw = partial(_draw_differences, record, standings)
    return draw_chart("Difference from the baseline", draw, (12.8, 2.5))


def best_so_far(standings: Standings) -> list[float]:
    best: list[float] = []
    for verdict in standings.verdicts:
        if verdict.status is Status.KEEP and verdict.score is not None:
            best.append(min(verdict.score, best[-1]) if best else verdict.score)
        else:
            best.append(best[-1])
    return best


def _draw_best(xs: list[float], record: Record, standings: Standings, axes: Axes) -> None:
    best, band = best_so_far(standings), standings.band or 0.0
    best.append(best[-1])
    lows, highs = [y - band for y in best], [y + band for y in best]
    axes.fill_between(
        xs, lows, highs, step="post", color=_KEPT, alpha=0.15, linewidth=0, label="noise band"
    )
    axes.step(xs, best, where="post", color=_KEPT, linewidth=1.5)
    axes.set_ylabel(f"{record.metric} (lower is better)")


def _worst_shown(standings: Standings) -> float:
    """A candidate that loses more sits on the top edge, so that the gains stay readable."""
    best = best_so_far(standings)
    return 2 * max(best[0] - best[-1], 4 * (standings.band or 0.0), 0.01 * best[0])


def _draw_differences(record: Record, standings: Standings, axes: Axes) -> None:
    band, ceiling = standings.band or 0.0, _worst_shown(standings)
    top_edge = axes.get_xaxis_transform()
    axes.axhspan(-band, band, color=_KEPT, alpha=0.15, linewidth=0)
    axes.axhline(0, color="#475569", linewidth=0.8)
    for verdict in standings.verdicts:
        if (difference := standings.difference(verdict)) is None:
            continue
        colour = _MARKS[verdict.status][1]
        if difference.mean > ceiling:
            axes.plot(verdict.number, 0.97, "^", color=colour, transform=top_edge)
            continue
        fill = colour if len(verdict.scores) > 1 else "white"
        point = verdict.number, difference.mean, difference.error
        axes.errorbar(*point, fmt="o", color=colour, markerfacecolor=fill, capsize=3)
    axes.set_xlabel("candidate (filled: a mean of seeds; hollow: one seed; bars: a standard error)")
    axes.set(ylabel=f"{record.metric} (lower is better)", xlim=(0.5, len(standings.verdicts) - 0.5))
    axes.margins(y=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=24, integer=True, min_n_ticks=1))


def _draw_candidates(record: Record, standings: Standings, axes: Axes) -> None:
    verdicts = standings.verdicts
    _draw_best([*range(len(verdicts)), len(verdicts) - 0.5], record, standings, axes)
    ceiling = best_so_far(standings)[0] + _worst_shown(standings)
    top_edge = axes.get_xaxis_transform()
    for status, (label, colour) in _MARKS.items():
        points = [
            (number, score)
            for number, verdict in enumerate(verdicts)
            for score in verdict.scores
            if verdict.status is status
        ]
        if shown := [point for point in points if point[1] <= ceiling]:
            xs, ys = zip(*shown, strict=True)
            axes.plot(xs, ys, "o", color=colour, markeredgecolor="white", label=label)
        if over := [number for number, score in points if score > ceiling]:
            ys = (0.97,) * len(over)
            axes.plot(over, ys, "^", color=colour, transform=top_edge, label="off the chart")
    if crashes := [number for number, each in enumerate(verdicts) if each.status is Status.CRASH]:
        ys = (0.97,) * len(crashes)
        axes.plot(crashes, ys, "x", color="#dc2626", transform=top_edge, label="crashed")
    axes.set(xlabel="candidate (a dot is one seed)", xlim=(-0.5, len(verdicts) - 0.5))
    axes.margins(y=0.12)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False, handletextpad=0.4)


def _draw_spending(record: Record, standings: Standings, axes: Axes) -> None:
    each_seconds = (sum(trial.seconds for trial in each.trials) for each in standings.verdicts)
    seconds = list(itertools.accumulate(each_seconds))
    xs = [record.dollars(total) or total / 60 for total in seconds]
    _draw_best([*xs, 1.03 * xs[-1]], record, standings, axes)
    for number, (x, verdict) in enumerate(zip(xs, standings.verdicts, strict=True)):
        if verdict.status is Status.KEEP and verdict.score is not None:
            axes.plot(x, verdict.score, "o", color=_KEPT, markeredgecolor="white")
            point = (x, verdict.score)
            axes.annotate(f"#{number}", point, xytext=(4, 5), textcoords="offset points")
    unit = "minutes" if record.dollars(0) is None else "dollars"
    axes.set_xlabel(f"{unit} spent, with repeats and crashes")
    axes.set_xlim(left=0)
    axes.margins(y=0.12)
