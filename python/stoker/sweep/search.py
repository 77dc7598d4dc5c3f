"""Proposes candidates with Optuna's TPE sampler."""

import math

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from stoker.settings import Settings, Value, describe
from stoker.sweep.judge import judge
from stoker.sweep.record import Record, State
from stoker.sweep.spec import Candidate, Range, SearchSpace, Source

_GUIDED_DRAWS = 8
_RANDOM_DRAWS = 500
_DIGITS = 4  # significant ones: more would only clutter best.toml


def propose(space: SearchSpace, record: Record) -> Candidate | None:
    """A candidate not tried yet, or None when the space is used up.

    The study is rebuilt from the record each time, so a restarted sweep proposes the same.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: _distribution(dimension) for key, dimension in space.items()}
    seed = len(record.candidates)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.add_trials(_history(space, distributions, record))
    tried = {record.proposal(candidate) for candidate in record.candidates}
    for draw in range(_GUIDED_DRAWS + _RANDOM_DRAWS):
        if draw == _GUIDED_DRAWS:  # TPE keeps returning to its best points in a small space
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=seed))
        point = study.ask(distributions).params
        changes: Settings = {key: _value(space[key], point[key]) for key in space}
        candidate = Candidate(describe(changes), changes, Source.SEARCH)
        if record.proposal(candidate) not in tried:
            return candidate
    return None


def _distribution(dimension: Range | list[Value]) -> BaseDistribution:
    if isinstance(dimension, list):
        return CategoricalDistribution(range(len(dimension)))
    low, high, step = dimension.low, dimension.high, dimension.step
    if isinstance(low, int) and isinstance(high, int) and not isinstance(step, float):
        return IntDistribution(low, high, log=dimension.log, step=step or 1)
    return FloatDistribution(low, high, log=dimension.log, step=step)


def _value(dimension: Range | list[Value], drawn: float) -> Value:
    if isinstance(dimension, list):
        return dimension[int(drawn)]
    if isinstance(drawn, int):
        return drawn
    digits = _DIGITS if dimension.step is None else 12
    # A narrow range, such as 0.9990 to 0.9999, sets the precision in place of the value.
    scale = min(abs(drawn) or math.inf, dimension.high - dimension.low)
    rounded = round(drawn, digits - 1 - math.floor(math.log10(scale)))
    return min(max(rounded, dimension.low), dimension.high)


def _history(
    space: SearchSpace, distributions: dict[str, BaseDistribution], record: Record
) -> list[optuna.trial.FrozenTrial]:
    history = []
    metric = record.metric
    for candidate, verdict in zip(record.candidates, judge(record).verdicts, strict=True):
        first = record.trials_of(verdict.candidate)[0]
        if first is None or first.state is State.UNFINISHED or set(candidate.changes) != set(space):
            continue
        # A failure counts as the worst score, which steers the search away from it.
        score = math.inf if first.failed else first.summary[metric]
        try:
            point = {key: _drawn(space[key], value) for key, value in candidate.changes.items()}
            history.append(
                optuna.trial.create_trial(params=point, distributions=distributions, value=score)
            )
        except ValueError:  # a listed candidate, or one from before the space was narrowed
            continue
    return history


def _drawn(dimension: Range | list[Value], value: Value) -> Value:
    return dimension.index(value) if isinstance(dimension, list) else value
