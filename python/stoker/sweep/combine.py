"""Proposes the winners of a comparison together."""

from stoker.settings import Settings, overridden
from stoker.sweep.judge import Standings, Status, Verdict, best_first
from stoker.sweep.record import Record
from stoker.sweep.spec import Candidate, Source


def next_combination(record: Record, standings: Standings) -> Candidate | None:
    """All winners at once. If that is not kept, the best with each of the others in turn."""
    # A search always has draws under way, so those hold nothing up.
    if any(
        each.status is Status.PENDING and each.candidate.source is not Source.SEARCH
        for each in standings.verdicts
    ):
        return None
    winners = best_first(
        record,
        (
            each
            for each in standings.verdicts[1:]
            if each.status is Status.KEEP and each.candidate.source is not Source.COMBINATION
        ),
    )
    statuses = {record.commit(each.candidate): each.status for each in standings.verdicts}
    everything = _together(winners)
    if everything is None or statuses.get(record.commit(everything)) is Status.KEEP:
        return None
    if record.commit(everything) not in statuses:
        return everything
    parts = winners[:1]
    for winner in winners[1:]:
        if (candidate := _together([*parts, winner])) is None:
            continue
        if record.commit(candidate) not in statuses:
            return candidate
        if statuses[record.commit(candidate)] is Status.KEEP:
            parts.append(winner)
    return None


def _together(winners: list[Verdict]) -> Candidate | None:
    """Where two set the same key, the earlier has its way. None unless two or more have a part."""
    changes: Settings = {}
    descriptions = []
    for winner in winners:
        if (merged := overridden(winner.lasting_changes, changes)) != changes:
            changes = merged
            descriptions.append(winner.candidate.description)
    if len(descriptions) < 2:
        return None
    return Candidate("together: " + " + ".join(descriptions), changes, Source.COMBINATION)
