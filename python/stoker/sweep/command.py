"""`stoker sweep FILE.toml --out DIR`."""

import argparse
import importlib
from pathlib import Path

from stoker.paths import local_path
from stoker.settings import check_key_names, overridden
from stoker.sweep.driver import Sweep
from stoker.sweep.folder import BASELINE, locked, open_record
from stoker.sweep.local import LocalRunner
from stoker.sweep.origin import OriginWatch
from stoker.sweep.spec import Spec, read_spec
from stoker.terminal import Parser, note, one_line


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="stoker sweep",
        description="Try many configs on one budget, and keep the gains that a repeat confirms.",
    )
    add_sweep_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="only plan the list and the grid")
    options = parser.parse_args(arguments)
    spec = load_spec(options.file)
    if options.dry_run:
        return _plan_all(spec)
    # `prepare` knows the log by this line, and skips it if it lies among the texts.
    note(f"sweep of {options.file}; its results go to {options.out}")
    with locked(options.out) as lock:
        record = open_record(spec, options.out, options.retry_crashes)
        runner, origin = LocalRunner(spec, lock), OriginWatch(record, options.out)
        origin.begin()
        return Sweep(spec, record, options.out, runner, origin.change).run()


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=local_path, metavar="FILE.toml", help="the sweep file")
    parser.add_argument(
        "--out",
        type=local_path,
        required=True,
        metavar="DIR",
        help="results; the same folder resumes",
    )
    parser.add_argument(
        "--retry-crashes", action="store_true", help="run crashed and rejected trials again"
    )


def load_spec(path: Path) -> Spec:
    spec = read_spec(path)
    listed = (key for candidate in spec.listed for key in candidate.changes)
    check_key_names([*spec.base, *listed, *spec.grid, *spec.search], str(path))
    if spec.search:  # a missing Optuna should show now, not after the baseline has been paid for
        importlib.import_module("stoker.sweep.search")
    return spec


def _plan_all(spec: Spec) -> int:
    runner = LocalRunner(spec)
    status = 0
    for candidate in (BASELINE, *spec.fixed_candidates()):
        refusal = runner.refusal(overridden(spec.base, candidate.changes))
        if refusal is None:
            print(one_line(f"fits: {candidate.description}"))
        else:
            print(one_line(f"rejected: {candidate.description} ({refusal})"))
            status = 2
    return status
