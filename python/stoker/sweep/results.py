"""Writes a sweep's results.tsv and best.toml."""

from pathlib import Path

from stoker.files import write_atomically
from stoker.runs import figure
from stoker.settings import to_toml
from stoker.sweep.judge import Standings, Status, Verdict
from stoker.sweep.record import Record
from stoker.terminal import one_line

TABLE_FILE = "results.tsv"
BEST_FILE = "best.toml"


def write_results(folder: Path, record: Record, standings: Standings) -> None:
    rows = [("commit", record.metric, "memory_gb", "status", "description")]
    rows += [
        _row(record, verdict)
        for verdict in standings.verdicts
        if verdict.status is not Status.PENDING
    ]
    write_atomically(folder / TABLE_FILE, "".join("\t".join(row) + "\n" for row in rows))
    if standings.best is None:
        (folder / BEST_FILE).unlink(missing_ok=True)
    else:
        changes = standings.best.lasting_changes
        write_atomically(folder / BEST_FILE, to_toml(record.settings_with(changes)))


def _row(record: Record, verdict: Verdict) -> tuple[str, str, str, str, str]:
    description = verdict.candidate.description
    score, memory_gb = verdict.score or 0.0, peak_memory_gb(verdict) or 0.0
    if verdict.status is Status.CRASH:
        # Zeros are how autoresearch's table marks a crash, and its notebooks expect them.
        score, memory_gb, description = 0.0, 0.0, f"{description} ({verdict.reason})"
    commit = record.commit(verdict.candidate)
    return commit, f"{score:.6f}", f"{memory_gb:.1f}", verdict.status, table_cell(description)


def peak_memory_gb(verdict: Verdict) -> float | None:
    peaks = [figure(trial.summary, "peak_vram_mb") for trial in verdict.trials]
    return max((peak / 1024 for peak in peaks if peak is not None), default=None)


def table_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from reading a formula, or an opening quote."""
    line = one_line(text)
    return f"'{line}" if line.lstrip().startswith(("=", "+", "-", "@", '"')) else line
