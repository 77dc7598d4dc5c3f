"""Gains add up, whether candidates are compared with the baseline or climb on the best so far."""

import itertools
import json
import signal
import tomllib

import pytest

from experiments import wait_for
from stoker.errors import InputError
from stoker.sweep.judge import judge
from stoker.sweep.record import load_record
from test_sweep import rows_of, start, training_trials, write_sweep
from test_sweep_rules import SEED_NOISE, FormulaRunner, statuses, sweep

GAINS_AND_A_LOSER = ("test.a = -0.3", "test.b = -0.1", "test.c = 0.2")
both_modes = pytest.mark.parametrize("mode", ["compare", "climb"])


def by_sum(settings):
    effects = (value for key, value in settings.items() if key.startswith("test."))
    return 1 + sum(effects) + SEED_NOISE.get(settings["train.seed"], -0.5)


def listing(changes, mode=None):
    head = f'mode = "{mode}"\n' if mode else ""
    return head + "".join(f"[[candidate]]\n{change}\n" for change in changes)


def best_of(folder):
    return tomllib.loads((folder / "best.toml").read_text())


@both_modes
@pytest.mark.parametrize("slots", [1, 3])
def test_both_gains_are_kept_in_any_order(tmp_path, mode, slots):
    for number, order in enumerate(itertools.permutations(GAINS_AND_A_LOSER)):
        folder = tmp_path / str(number)
        rows = sweep(folder, listing(order, mode), FormulaRunner(by_sum, slots))
        assert best_of(folder)["test"] == {"a": -0.3, "b": -0.1}
        assert [row[4] for row in rows if row[3] != "keep"] == ["test.c=0.2"]
        assert min(row[1] for row in rows) == "0.600000"


@both_modes
def test_a_stop_at_any_stage_changes_nothing(tmp_path, mode):
    text = listing(GAINS_AND_A_LOSER[::-1], mode)
    runner = FormulaRunner(by_sum, 2)
    whole = sweep(tmp_path / "whole", text, runner)
    for count in range(1, len(runner.started), 3):
        folder = tmp_path / str(count)
        sweep(folder, text, FormulaRunner(by_sum, 2, interrupt_after=count), status=130)
        assert sweep(folder, text, FormulaRunner(by_sum)) == whole


@pytest.mark.parametrize(("mode", "order"), [("compare", 1), ("climb", -1)])
def test_real_gains_add_up_across_a_kill(stoker, prose_shards, tmp_path, mode, order):
    changes = ["optim.lr = 0.002", "train.warmup = 0.9", "optim.warmdown = 0.05"]
    baseline = 'train.steps = 40\ncheckpoint.every_steps = 10\noptim.kind = "adamw"\n'
    baseline += "optim.lr = 0.0005\n"
    file = write_sweep(tmp_path, prose_shards, baseline + listing(changes[::order]))
    file.write_text(f'mode = "{mode}"\nnoise.seeds = 2\n{file.read_text()}')
    out = tmp_path / "out"
    process = start(stoker, file, out)
    wait_for(lambda: len(training_trials(out)) >= 4, process)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    stoker("sweep", file, "--out", out)
    best = best_of(out)
    assert (best["optim"]["lr"], best["optim"]["warmdown"]) == (0.002, 0.05)
    assert "warmup" not in best["train"]
    scores = [float(row["val_bpb"]) for row in rows_of(out) if row["status"] == "keep"]
    assert scores[-1] < min(scores[:-1])


def test_a_comparison_gives_each_listed_candidate_the_same_row_in_any_order(tmp_path, capsys):
    changes = ["test.a = -0.3", "test.a = -0.2", "test.b = -0.1"]
    rows = sweep(tmp_path / "one", listing(changes), FormulaRunner(by_sum))
    assert "keep: #2 test.a=-0.2 (-0.2000 from the baseline;" in capsys.readouterr().err
    assert rows[-1][3:] == ["keep", "together: test.a=-0.3 + test.b=-0.1"]
    backwards = sweep(tmp_path / "two", listing(changes[::-1]), FormulaRunner(by_sum))
    assert sorted(backwards) == sorted(rows)


@pytest.mark.parametrize("together", [5.0, None], ids=["worse", "crash"])
def test_winners_that_spoil_each_other_are_added_one_at_a_time(tmp_path, together):
    def score(settings):
        return together if {"test.a", "test.b"} <= settings.keys() else by_sum(settings)

    changes = ["test.c = -0.1", "test.b = -0.2", "test.a = -0.3"]
    sweep(tmp_path, listing(changes), FormulaRunner(score))
    assert best_of(tmp_path)["test"] == {"a": -0.3, "c": -0.1}


@both_modes
def test_the_list_the_grid_and_the_search_add_up(tmp_path, mode):
    text = listing(["test.a = -0.1"], mode) + "[grid]\ntest.b = [-0.1, -0.2, 0.1]\n"
    text += "[search]\ntest.c = [0.1, -0.3]\n[limits]\ntrials = 99"
    sweep(tmp_path, text, FormulaRunner(by_sum, 2))
    assert best_of(tmp_path)["test"] == {"a": -0.1, "b": -0.2, "c": -0.3}


def test_a_climb_finds_a_gain_that_needs_an_earlier_one(tmp_path):
    def score(settings):
        return None if "test.b" in settings and "test.a" not in settings else by_sum(settings)

    text = listing(["test.a = -0.1", "test.b = -0.1"], "climb")
    assert statuses(sweep(tmp_path, text, FormulaRunner(score, 8))) == ["keep"] * 3


def test_a_climb_may_go_back_and_pays_for_no_config_twice(tmp_path):
    changes = ["test.a = -0.1\ntest.b = 0.05\ntrain.seed = 1", "test.b = 0", "test.a = -0.1"]
    runner = FormulaRunner(by_sum)
    rows = sweep(tmp_path, listing(changes, "climb") + "[config]\ntest.b = 0", runner)
    assert statuses(rows) == ["keep", "keep", "keep", "discard"]
    assert judge(load_record(tmp_path)).verdicts[3].reason == "the same config as #2"
    assert len(runner.started) == 9
    assert best_of(tmp_path) == {"preset": "tiny", "test": {"a": -0.1, "b": 0}}


def test_a_sweep_keeps_its_mode(tmp_path):
    sweep(tmp_path, listing(["test.a = -0.3"], "climb"), FormulaRunner(by_sum))
    with pytest.raises(InputError, match='did not begin with mode = "compare"'):
        sweep(tmp_path, listing(GAINS_AND_A_LOSER, "compare"))
    rows = sweep(tmp_path, listing(GAINS_AND_A_LOSER), FormulaRunner(by_sum))
    assert [row[1] for row in rows] == ["1.000000", "0.700000", "0.600000", "0.800000"]
    with pytest.raises(InputError, match='should be "compare" or "climb"'):
        sweep(tmp_path, 'mode = "knockout"')


@pytest.mark.parametrize("stored_format", [1, 2])
def test_an_earlier_format_goes_on_by_the_rule_that_it_began_with(tmp_path, stored_format):
    before = sweep(tmp_path, listing(GAINS_AND_A_LOSER[:1]), FormulaRunner(by_sum))
    record = json.loads((tmp_path / "sweep.json").read_text())
    fields = ["base", "data", "noise", "candidates", "trials", "elapsed_seconds", "token"]
    stored = {"format": stored_format} | {name: record[name] for name in fields}
    for candidate in stored["candidates"]:
        del candidate["source"]
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    for count in (2, 3):
        runner = FormulaRunner(by_sum)
        rows = sweep(tmp_path, listing(GAINS_AND_A_LOSER[:count]), runner)
        assert len(runner.started) == 1
    assert rows[:2] == before
    assert statuses(rows) == ["keep", "keep", "discard", "discard"]
    assert json.loads((tmp_path / "sweep.json").read_text())["format"] == 3
