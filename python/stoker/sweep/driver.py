"""The sweep's loop: keeps every slot busy with the most urgent trial, until a limit."""

import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.errors import InputError, RunError
from stoker.runs import figure
from stoker.sweep.combine import next_combination
from stoker.sweep.judge import Standings, Status, Verdict, judge
from stoker.sweep.origin import builds, mismatch
from stoker.sweep.record import FASTEST_KEY, Record, State, Trial, trial_folder
from stoker.sweep.results import write_results
from stoker.sweep.runner import Runner
from stoker.sweep.spec import Candidate, Mode, Spec
from stoker.terminal import note

_SAVE_EVERY_SECONDS = 5  # the most spending that a kill can leave unrecorded
_REJECTIONS_IN_A_ROW = 100  # these are free, so no limit would end a search of impossible configs


class Sweep:
    def __init__(
        self,
        spec: Spec,
        record: Record,
        folder: Path,
        runner: Runner,
        change: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`change` tells what has happened, if anything, that makes new trials incomparable."""
        self._change = change
        self._builds = builds(record)
        self._started_a_trial = False
        self._free_to_choose: set[str] = set()  # trials that began with no precision to share
        self._spec = spec
        self._record = record
        self._folder = folder
        self._runner = runner
        self._began = time.monotonic() - record.elapsed_seconds
        self._saved = time.monotonic()
        self._limit_reached: str | None = None
        self._announced = {
            number
            for number, verdict in enumerate(judge(record).verdicts)
            if verdict.status is not Status.PENDING
        }

    def run(self) -> int:
        """Returns the exit status."""
        with _caught_signals() as signals:
            try:
                self._loop(signals)
            finally:
                self._runner.leave()
                standings = self._save(final=True)
        self._raise_if_baseline_failed(standings)
        if signals:
            note("stopped; the same command goes on from here")
        elif self._limit_reached:
            note(f"reached the limit on {self._limit_reached}; raise it and run again to go on")
        if not self._started_a_trial and self._record.finished:
            note(f"no trial ran: these are earlier results, from {self._folder}")
        self._print_summary(standings)
        return 128 + signals[0] if signals else 0

    def _loop(self, signals: list[int]) -> None:
        while not signals:
            while not signals and len(self._runner.running) < self._runner.slots:
                if not self._start_next():
                    break
            if not self._runner.running:
                return
            if not self._wait_for_a_trial(signals):
                return

    def _wait_for_a_trial(self, signals: list[int]) -> bool:
        """Returns whether the sweep may go on."""
        while not signals:
            ended = self._runner.poll()
            self._raise_if_incomparable(ended)
            for trial in ended:
                if signals and trial.failed:  # a shutdown signals the sweep and its trials at once
                    trial.retry()
                elif self._chose_another_precision(trial):
                    note(
                        f"  trial {trial.name} runs again, in {self._record.fastest} like the rest"
                    )
                    trial.set_aside("it chose another precision", self._folder)
                    trial.retry()
                else:
                    self._announce_trial(trial)
            if ended or time.monotonic() - self._saved > _SAVE_EVERY_SECONDS:
                self._save()
            if limit := self._limit_passed(0, 0):
                self._limit_reached = limit
                self._runner.stop()
                return False
            if ended:
                return True
        return False

    def _chose_another_precision(self, trial: Trial) -> bool:
        """The first trial to end with a choice makes it for all, also for those beside it."""
        if trial.name not in self._free_to_choose or "fastest" not in trial.summary:
            return False
        self._free_to_choose.remove(trial.name)
        self._record.fastest = self._record.fastest or trial.summary["fastest"]
        return bool(trial.summary["fastest"] != self._record.fastest)

    def _start_next(self) -> bool:
        """Starts or rejects one trial. Returns False if there is none to start just now."""
        record = self._record
        standings = judge(record)
        if standings.verdicts[0].status is Status.CRASH:
            self._runner.stop()
            return False
        proposal = None
        while (wanted := self._most_urgent(standings)) is None:
            if (proposal := self._propose(standings)) is None:
                return False
            record.candidates.append(proposal)
            standings = judge(record)
        candidate, repeat = wanted
        name = record.trial_name(candidate, repeat)
        if limit := self._limit_forbidding(record.trials.get(name)):
            self._limit_reached = limit
            if proposal is not None:
                record.candidates.pop()
            return False
        settings = record.trial_settings(candidate, repeat)
        refusal = self._runner.refusal(settings) if repeat == 0 else None
        trial = record.trials.setdefault(name, Trial(name))
        if refusal is not None:
            trial.state, trial.reason = State.REJECTED, refusal
            self._raise_if_incomparable([trial])  # missing data is not the candidate's fault
        self._save()
        if refusal is None:
            self._started_a_trial = True
            if FASTEST_KEY not in settings:
                self._free_to_choose.add(name)
            self._runner.start(trial, settings, trial_folder(self._folder, trial))
        return True

    def _most_urgent(self, standings: Standings) -> tuple[Candidate, int] | None:
        record = self._record
        running = {trial.name for trial in self._runner.running}
        wanted = (each for each in standings.wanted if record.trial_name(*each) not in running)
        # A trial that was cut short is part-paid for, and remotely it may still be running.
        return min(
            wanted, key=lambda each: record.trial_name(*each) not in record.trials, default=None
        )

    def _propose(self, standings: Standings) -> Candidate | None:
        record = self._record
        tried = {record.proposal(candidate) for candidate in record.candidates}
        for candidate in self._spec.fixed_candidates():
            if record.proposal(candidate) not in tried:
                return candidate
        if record.mode is Mode.COMPARE and (combination := next_combination(record, standings)):
            return combination
        if not self._spec.search:
            return None
        latest = list(record.trials.values())[-_REJECTIONS_IN_A_ROW:]
        if sum(trial.state is State.REJECTED for trial in latest) == _REJECTIONS_IN_A_ROW:
            raise InputError(
                f"plan rejected {_REJECTIONS_IN_A_ROW} candidates in a row; mend [search] and use "
                f"a new --out. The last reason: {latest[-1].reason}"
            )
        from stoker.sweep.search import propose  # only a search needs Optuna installed

        return propose(self._spec.search, record)

    def _limit_forbidding(self, resumed: Trial | None) -> str | None:
        """The limit that one more trial of the usual length would pass."""
        trials = self._record.trials.values()
        begun = sum(trial.state is not State.REJECTED for trial in trials)
        if resumed is None and begun >= self._spec.limits.trials:
            return "trials"
        lengths = [trial.seconds for trial in trials if trial.state is State.DONE]
        usual = statistics.median(lengths) if lengths else figure(self._spec.base, "train.seconds")
        spent = [resumed.seconds if resumed else 0.0]
        spent += [trial.seconds for trial in self._runner.running]
        remaining = [max((usual or 0.0) - seconds, 0.0) for seconds in spent]
        return self._limit_passed(remaining[0], sum(remaining))

    def _limit_passed(self, more_elapsed_seconds: float, more_paid_seconds: float) -> str | None:
        limits = self._spec.limits
        if time.monotonic() - self._began + more_elapsed_seconds > limits.hours * 3600:
            return "hours"
        dollars = self._record.dollars(self._record.paid_seconds + more_paid_seconds)
        return "dollars" if (dollars or 0.0) > limits.dollars else None

    def _save(self, final: bool = False) -> Standings:
        self._saved = time.monotonic()
        self._record.elapsed_seconds = self._saved - self._began
        self._record.save(self._folder)
        standings = judge(self._record, final)
        write_results(self._folder, self._record, standings)
        for number, verdict in enumerate(standings.verdicts):
            if number not in self._announced and (final or verdict.status is not Status.PENDING):
                self._announced.add(number)
                _announce_verdict(verdict, standings)
        return standings

    def _announce_trial(self, trial: Trial) -> None:
        record = self._record
        outcome = "crashed"
        if not trial.failed:
            outcome = f"{record.metric} {trial.summary[record.metric]:.6f}"
        cost, total = record.dollars(trial.seconds), record.dollars(record.paid_seconds)
        spending = "" if cost is None else f", ${cost:.4f} (${total:.4f} so far)"
        note(f"  trial {trial.name}: {outcome} after {trial.seconds:.1f} s{spending}")

    def _raise_if_incomparable(self, ended: list[Trial]) -> None:
        if not ended:
            return
        if change := self._change() or mismatch(self._record, ended):
            suspects = [*ended, *self._runner.running]
            self._runner.stop()
            for trial in suspects:
                trial.set_aside("it could not be compared with earlier trials", self._folder)
            raise InputError(change)
        if self._builds and builds(self._record) - self._builds:
            note(
                "warning: stoker was rebuilt since earlier trials. No change to the model was "
                "found, but one to the optimizer or the speed would count as a candidate's doing"
            )
        self._builds = builds(self._record)

    def _raise_if_baseline_failed(self, standings: Standings) -> None:
        baseline = standings.verdicts[0]
        if baseline.status is Status.CRASH:
            rejected = any(trial.state is State.REJECTED for trial in baseline.trials)
            message = f"the baseline failed, so nothing can be judged: {baseline.reason}"
            raise InputError(message) if rejected else RunError(message)

    def _print_summary(self, standings: Standings) -> None:
        record = self._record
        statuses = [verdict.status for verdict in standings.verdicts[1:]]
        figures = {
            record.metric: standings.best_score,
            f"baseline_{record.metric}": standings.baseline_score,
            "noise_band": standings.band,
            "total_seconds": record.elapsed_seconds,
            "paid_seconds": record.paid_seconds,
            "cost_usd": record.dollars(record.paid_seconds),
        }
        print("---")
        for name, value in figures.items():
            if value is not None:
                print(f"{name}: {value:.{1 if name.endswith('seconds') else 6}f}")
        for status in Status:
            print(f"{status}: {statuses.count(status)}")


def _announce_verdict(verdict: Verdict, standings: Standings) -> None:
    why = verdict.reason
    if difference := standings.difference(verdict):
        why = f"{difference.mean:+.4f} from the baseline; {why}"
    note(f"{verdict.status}: #{verdict.number} {verdict.candidate.description} ({why})")


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collects stop signals in a list, so that none lands in the middle of bookkeeping."""
    caught: list[int] = []
    earlier = {
        number: signal.signal(number, lambda received, _: caught.append(received))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        yield caught
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
