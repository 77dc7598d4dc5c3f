"""Gathers what the page shows, and fills in its template."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from stoker.report.drawing import Chart, run_colour, run_letter
from stoker.report.run_charts import run_charts
from stoker.report.sweep_charts import difference_chart, sweep_charts
from stoker.runs import Run, figure, read_run
from stoker.settings import value_text
from stoker.sweep.judge import Standings, Status, Verdict, judge
from stoker.sweep.record import RECORD_FILE, Record, load_record, trial_folder
from stoker.sweep.results import peak_memory_gb
from stoker.sweep.spec import Mode

_RUNS_OF_A_SWEEP = 8  # more curves than this cannot be told apart
_UNKNOWN = "\N{EN DASH}"
_SUMMARY_COLUMNS = {  # key: (heading, format)
    "val_bpb": ("val_bpb", ".4f"),
    "val_loss": ("val_loss", ".4f"),
    "num_params_M": ("M parameters", ",.2f"),
    "total_tokens_M": ("M tokens", ",.2f"),
    "training_seconds": ("training seconds", ",.1f"),
    "tokens_per_second": ("tokens a second", ",.0f"),
    "mfu_percent": ("MFU %", ".1f"),
    "peak_vram_mb": ("peak MiB", ",.0f"),
    "cost_usd": ("cost $", ",.4f"),
}
_MODES = {
    Mode.COMPARE: "Each candidate changes the baseline, and the winners are then tried together.",
    Mode.CLIMB: "Each candidate builds on the last one kept, so its difference includes theirs.",
    Mode.KNOCKOUT: "Each candidate changes the baseline, and is kept if it beats the best so far.",
}


@dataclass(frozen=True)
class SweepSection:
    name: str
    metric: str
    headlines: dict[str, str]
    charts: list[Chart]
    rows: list[dict[str, str]]
    notes: list[str]
    differences: Chart | None


def render_page(folders: Sequence[Path]) -> str:
    sweeps: list[SweepSection] = []
    runs: list[Run] = []
    for folder, name in _named(folders).items():
        if (folder / RECORD_FILE).is_file():
            record = load_record(folder)
            standings = judge(record, final=True)
            sweeps.append(_sweep_section(name, record, standings))
            prefix = f"{name} " if len(folders) > 1 else ""
            runs += [replace(run, name=prefix + run.name) for run in _leaders(folder, standings)]
        else:
            runs.append(read_run(folder, name))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    costs = [cost for run in runs if (cost := figure(run.summary, "cost_usd")) is not None]
    return environment.get_template("page.html.jinja").render(
        sweeps=sweeps,
        runs=runs,
        run_colour=run_colour,
        run_letter=run_letter,
        charts=run_charts(runs),
        figures=_figure_columns(runs),
        differences=_config_differences(runs),
        total_cost=_text(sum(costs), ",.4f") if costs and not sweeps else None,
    )


def _named(folders: Sequence[Path]) -> dict[Path, str]:
    """Each folder once, under its last component unless another ends the same."""
    unique = {Path(os.path.realpath(folder)): folder for folder in folders}
    uses = Counter(real.name for real in unique)
    return {
        given: real.name if uses[real.name] == 1 else str(given) for real, given in unique.items()
    }


def _text(value: float | None, style: str, prefix: str = "") -> str:
    return _UNKNOWN if value is None else f"{prefix}{value:{style}}"


def _sweep_section(name: str, record: Record, standings: Standings) -> SweepSection:
    statuses = Counter(verdict.status for verdict in standings.verdicts[1:])
    seeds = _seeds_text(record.noise.seeds)
    headlines = {
        f"best {record.metric}, {seeds}": _text(standings.best_score, ".4f"),
        f"baseline, {seeds}": _text(standings.baseline_score, ".4f"),
        "noise band": _text(standings.band, ".4f", "±"),
        "candidates kept": f"{statuses[Status.KEEP]} of {statuses.total()}",
        "elapsed": _duration(record.elapsed_seconds),
        "cost": _text(record.dollars(record.paid_seconds), ",.4f", "$"),
    }
    rows = []
    seconds_so_far = 0.0
    for verdict in standings.verdicts:
        seconds = sum(trial.seconds for trial in verdict.trials)
        seconds_so_far += seconds
        difference = standings.difference(verdict)
        rows.append(
            {
                "commit": record.commit(verdict.candidate),
                "description": verdict.candidate.description,
                "status": verdict.status,
                "reason": verdict.reason,
                "score": _text(verdict.score, ".4f"),
                "seeds": _seeds_text(len(verdict.scores)),
                "difference": _text(difference.mean if difference else None, "+.4f"),
                "spread": f"± {difference.error:.4f}" if difference else "",
                "memory": _text(peak_memory_gb(verdict), ".1f"),
                "seconds": _text(seconds, ",.1f"),
                "cost": _text(record.dollars(seconds), ",.4f", "$"),
                "cost_so_far": _text(record.dollars(seconds_so_far), ",.4f", "$"),
            }
        )
    notes = [_MODES[record.mode]]
    if (unused_seconds := record.paid_seconds - seconds_so_far) > 0.05:
        notes.append(
            f"Trials that no verdict uses took another {unused_seconds:,.1f} s, such as those "
            "begun before the best changed. The total cost includes them."
        )
    charts, differences = sweep_charts(record, standings), difference_chart(record, standings)
    return SweepSection(name, record.metric, headlines, charts, rows, notes, differences)


def _seeds_text(count: int) -> str:
    return {0: "", 1: "one seed"}.get(count, f"mean of {count} seeds")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _leaders(folder: Path, standings: Standings) -> list[Run]:
    """The first trials of the baseline, the kept candidates and then the nearest misses."""

    def rank(numbered: tuple[int, Verdict]) -> tuple[bool, bool, float]:
        number, verdict = numbered
        return number != 0, verdict.status is not Status.KEEP, verdict.score or float("inf")

    started = [
        (number, verdict)
        for number, verdict in enumerate(standings.verdicts)
        if verdict.trials and (trial_folder(folder, verdict.trials[0]) / "config.toml").is_file()
    ]
    return [
        read_run(trial_folder(folder, each.trials[0]), f"#{number} {each.candidate.description}")
        for number, each in sorted(sorted(started, key=rank)[:_RUNS_OF_A_SWEEP])
    ]


def _figure_columns(runs: Sequence[Run]) -> dict[str, list[str]]:
    return {
        heading: [_text(figure(run.summary, key), style) for run in runs]
        for key, (heading, style) in _SUMMARY_COLUMNS.items()
        if any(figure(run.summary, key) is not None for run in runs)
    }


def _config_differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The keys on which the runs disagree. A lone run shows its whole config."""
    rows = {
        key: [value_text(run.settings[key]) if key in run.settings else _UNKNOWN for run in runs]
        for key in sorted({key for run in runs for key in run.settings})
    }
    return {key: row for key, row in rows.items() if len(runs) == 1 or len(set(row)) > 1}
