"""Decides which candidates to keep, and which trials that still takes.

Verdicts follow from the finished trials alone, so they do not depend on which trial finished first
or on how often the sweep was restarted.
"""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TypeAlias

from stoker.settings import SEED_KEY, Settings, overridden
from stoker.sweep.record import Record, State, Trial
from stoker.sweep.spec import Candidate, Mode, Source


class Status(StrEnum):
    KEEP = "keep"
    DISCARD = "discard"
    CRASH = "crash"
    PENDING = "pending"


@dataclass(frozen=True)
class Verdict:
    candidate: Candidate  # as trained: in a climb, with the changes that it was built on
    trials: list[Trial]
    scores: list[float]
    status: Status
    reason: str
    number: int = 0

    @property
    def score(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def lasting_changes(self) -> Settings:
        """What it hands on if it is kept. A lucky seed is no part of that."""
        return {key: value for key, value in self.candidate.changes.items() if key != SEED_KEY}


@dataclass(frozen=True)
class Difference:
    """A candidate's mean score less the baseline's."""

    mean: float
    error: float  # the standard error of that


@dataclass
class Standings:
    verdicts: list[Verdict] = field(default_factory=list)
    band: float | None = None  # a gain must exceed this; known once the baseline's seeds have run
    best: Verdict | None = None
    wanted: list[tuple[Candidate, int]] = field(default_factory=list)  # most urgent first

    @property
    def best_score(self) -> float | None:
        return self.best.score if self.best else None

    @property
    def baseline_score(self) -> float | None:
        return self.verdicts[0].score if self.best else None

    def difference(self, verdict: Verdict) -> Difference | None:
        """One seed has no spread of its own, and is taken to have the baseline's."""
        if self.best is None or not verdict.number or verdict.status is Status.CRASH:
            return None
        own, baseline = verdict.scores, self.verdicts[0].scores
        if not own:
            return None
        variance = statistics.variance(own if len(own) > 1 else baseline) / len(own)
        variance += statistics.variance(baseline) / len(baseline)
        return Difference(statistics.fmean(own) - statistics.fmean(baseline), math.sqrt(variance))


# A status, its reason, and how many of the candidate's seeds must run.
_Finding: TypeAlias = tuple[Status, str, int]
_WAITS = "an earlier candidate has not been judged"


def judge(record: Record, final: bool = False) -> Standings:
    """With `final`, no more trials will come, and an unconfirmed gain holds no later one up."""
    standings = Standings()
    metric = record.metric
    first_with_config: dict[str, int] = {}
    waiting = False
    for number, candidate in enumerate(record.candidates):
        if record.mode is Mode.CLIMB and standings.best is not None:
            changes = overridden(standings.best.lasting_changes, candidate.changes)
            candidate = replace(candidate, changes=changes)
        twin = first_with_config.setdefault(record.commit(candidate), number)
        slots = record.trials_of(candidate)
        trials = [trial for trial in slots if trial is not None]
        scores = {
            repeat: float(trial.summary[metric])
            for repeat, trial in enumerate(slots)
            if trial is not None and trial.state is State.DONE
        }
        failure = next((trial for trial in trials if trial.failed), None)
        if waiting and record.mode is Mode.CLIMB:
            # Idle GPUs try it ahead of its turn. If the best then changes, that trial is wasted.
            status, reason, needed = Status.PENDING, _WAITS, 0 if failure else 1
        elif twin != number:
            status, reason, needed = Status.DISCARD, f"the same config as #{twin}", 0
        elif failure:
            status, reason, needed = Status.CRASH, _failure_reason(failure), 0
        elif number == 0:
            status, reason, needed = _judge_baseline(scores, len(slots))
            if status is Status.KEEP:
                standings.band = record.noise.sigmas * statistics.stdev(scores.values())
        else:
            status, reason, needed = _judge_candidate(record, candidate, scores, standings, waiting)
        own_trials = trials if twin == number else []
        verdict = Verdict(candidate, own_trials, list(scores.values()), status, reason, number)
        standings.verdicts.append(verdict)
        standings.wanted += [(candidate, each) for each in range(needed) if each not in scores]
        if status is Status.KEEP:
            standings.best = best_first(record, [standings.best or verdict, verdict])[0]
        waiting |= status is Status.PENDING and not final
    return standings


def best_first(record: Record, verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The config's hash breaks a tie, so that the order of candidates does not."""
    return sorted(verdicts, key=lambda each: (each.score, record.commit(each.candidate)))


def _failure_reason(trial: Trial) -> str:
    return f"rejected by plan: {trial.reason}" if trial.state is State.REJECTED else trial.reason


def _judge_baseline(scores: dict[int, float], seeds: int) -> _Finding:
    if len(scores) < seeds:
        return Status.PENDING, "its seeds have not all run", seeds
    return Status.KEEP, "the starting point", seeds


def _judge_candidate(
    record: Record,
    candidate: Candidate,
    scores: dict[int, float],
    standings: Standings,
    waiting: bool,
) -> _Finding:
    if 0 not in scores:
        return Status.PENDING, "its trial has not finished", 1
    if standings.best is None or standings.band is None:
        return Status.PENDING, "the baseline has not finished", 1
    if record.mode is Mode.COMPARE and candidate.source is Source.LIST:
        rival = standings.verdicts[0]
    elif waiting:
        return Status.PENDING, _WAITS, 1
    elif record.mode is Mode.COMPARE and candidate.source is not Source.COMBINATION:
        # Points of one grid or search set the same keys, so only the best of them can be used.
        kept = (
            each
            for each in standings.verdicts
            if each.status is Status.KEEP and each.candidate.source is candidate.source
        )
        rival = best_first(record, [standings.verdicts[0], *kept])[0]
    else:
        rival = standings.best
    is_combination = candidate.source is Source.COMBINATION
    rule = _judge_combination if is_combination else _judge_gain
    return rule(scores, record.noise.seeds, rival, standings.band)


def _name(rival: Verdict) -> str:
    return f"#{rival.number}" if rival.number else "the baseline"


def _judge_gain(scores: dict[int, float], seeds: int, rival: Verdict, band: float) -> _Finding:
    to_beat = statistics.fmean(rival.scores)
    gain = to_beat - scores[0]
    if gain < -band:
        return Status.DISCARD, f"worse than {_name(rival)}", 1
    if gain <= band:
        return Status.DISCARD, f"within the noise of {_name(rival)}", 1
    if len(scores) < seeds:
        return Status.PENDING, "its gain has not been confirmed", seeds
    # The first trial was picked out for being low, so it is no evidence: the repeats stand alone.
    confirmed_gain = to_beat - statistics.fmean(scores[repeat] for repeat in range(1, seeds))
    if confirmed_gain <= band:
        return Status.DISCARD, "its gain did not repeat", seeds
    return Status.KEEP, f"beat {_name(rival)} by {confirmed_gain:.4f} on repeating", seeds


def _judge_combination(
    scores: dict[int, float], seeds: int, rival: Verdict, band: float
) -> _Finding:
    """Each part has cleared the band by itself, so the whole need only have the better mean."""
    to_beat = statistics.fmean(rival.scores)
    if scores[0] > to_beat + band:
        return Status.DISCARD, f"worse than {_name(rival)}", 1
    if len(scores) < seeds:
        return Status.PENDING, "its seeds have not all run", seeds
    gain = to_beat - statistics.fmean(scores.values())
    if gain <= 0:
        return Status.DISCARD, f"no better than {_name(rival)}", seeds
    return Status.KEEP, f"beat {_name(rival)} by {gain:.4f}", seeds
