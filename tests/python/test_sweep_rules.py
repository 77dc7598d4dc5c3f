"""The sweep's verdicts, limits and search, with scores from a formula in place of training."""

import json
import math
import os
import random
import signal
import tomllib

import pytest

from stoker.errors import InputError, RunError
from stoker.sweep.driver import Sweep
from stoker.sweep.folder import BASELINE, locked, open_record
from stoker.sweep.judge import judge
from stoker.sweep.record import Record, State, Trial, load_record
from stoker.sweep.spec import Candidate, Noise, read_spec

SEED_NOISE = {0: 0.0, 1: 0.01, 2: -0.01}  # a deviation of 0.01, so a band of 0.02


def by_offset(settings):
    return 1 + settings.get("test.offset", 0) + SEED_NOISE.get(settings["train.seed"], -0.5)


class FormulaRunner:
    """Each trial takes an hour. The one started last ends first."""

    def __init__(self, score, slots=1, interrupt_after=None):
        self.score, self.slots, self.interrupt_after = score, slots, interrupt_after
        self.running, self.started, self.settings = [], [], {}
        self.most_at_once = 0
        self.data_hash = "first"

    def refusal(self, settings):
        return "too big" if settings.get("test.size", 0) > 10 else None

    def start(self, trial, settings, folder):
        self.running.append(trial)
        self.started.append(settings)
        self.settings[trial.name] = settings
        self.most_at_once = max(self.most_at_once, len(self.running))

    def poll(self):
        if self.interrupt_after is not None and len(self.started) > self.interrupt_after:
            os.kill(os.getpid(), signal.SIGINT)
            return []
        trial = self.running.pop()
        score = self.score(self.settings[trial.name])
        trial.seconds += 3600
        trial.finish({"val_loss": score, "val_bpb": score, "data_hash": self.data_hash}, None)
        return [trial]

    def stop(self):
        self.running.clear()

    leave = stop


def sweep(folder, text, runner=None, status=0, **options):
    """Returns the rows of results.tsv without its header."""
    folder.mkdir(exist_ok=True)
    (folder / "sweep.toml").write_text('base = "tiny"\ndata = "data"\n' + text)
    spec = read_spec(folder / "sweep.toml")
    record = open_record(spec, folder, **options)
    assert Sweep(spec, record, folder, runner or FormulaRunner(by_offset)).run() == status
    return [line.split("\t") for line in (folder / "results.tsv").read_text().splitlines()[1:]]


def statuses(rows):
    return [row[3] for row in rows]


OFFSETS = "[grid]\ntest.offset = [-0.015, -0.1, -0.11, 0.3, -0.2]\n"
OFFSET_STATUSES = ["keep", "discard", "keep", "discard", "discard", "keep"]


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_only_gains_beyond_the_band_are_kept_in_whatever_order_trials_end(tmp_path, slots):
    runner = FormulaRunner(by_offset, slots)
    rows = sweep(tmp_path, OFFSETS, runner)
    assert statuses(rows) == OFFSET_STATUSES
    assert rows[-1][1] == "0.800000"
    assert len(runner.started) == 3 + 5 + 2 * 2  # seeds, candidates, and the two keeps' repeats
    assert runner.most_at_once == slots
    best = tomllib.loads((tmp_path / "best.toml").read_text())
    assert best == {"preset": "tiny", "test": {"offset": -0.2}}


def test_a_very_lucky_seed_is_not_kept(tmp_path):
    rows = sweep(tmp_path, "[[candidate]]\ntrain.seed = 777")
    assert statuses(rows) == ["keep", "discard"]
    assert judge(load_record(tmp_path)).verdicts[1].reason == "its gain did not repeat"


def test_a_candidate_with_no_real_gain_is_seldom_kept():
    chance = random.Random(0)
    kept = 0
    for _ in range(2000):
        record = Record({}, "data", Noise(), [BASELINE, Candidate("same", {"test.offset": 0})])
        for candidate in record.candidates:
            for repeat in range(3):
                name, score = record.trial_name(candidate, repeat), chance.gauss(1, 0.01)
                record.trials[name] = Trial(name, State.DONE, summary={"val_bpb": score})
        kept += judge(record).verdicts[1].status == "keep"
    assert kept / 2000 < 0.05


@pytest.mark.parametrize("failing_seed", [0, 2])
def test_a_clean_exit_without_a_score_is_a_crash_even_in_a_repeat(tmp_path, failing_seed):
    def score(settings):
        fails = "test.offset" in settings and settings["train.seed"] == failing_seed
        return math.nan if fails else by_offset(settings)

    text = "[[candidate]]\ntest.offset = -0.5"
    rows = sweep(tmp_path, text, FormulaRunner(score))
    assert rows[1][1:4] == ["0.000000", "0.0", "crash"]
    assert "without a finite validation loss" in rows[1][4]
    assert statuses(sweep(tmp_path, text)) == ["keep", "crash"]
    assert statuses(sweep(tmp_path, text, retry_crashes=True)) == ["keep", "keep"]


def test_a_failed_baseline_ends_the_sweep_and_is_tried_again(tmp_path):
    runner = FormulaRunner(lambda _: None)
    with pytest.raises(RunError, match="the baseline failed"):
        sweep(tmp_path, OFFSETS, runner)
    assert len(runner.started) == 1
    assert statuses(sweep(tmp_path, OFFSETS)) == OFFSET_STATUSES


def test_a_rejected_baseline_can_be_mended_in_the_same_folder(tmp_path):
    with pytest.raises(InputError, match="too big"):
        sweep(tmp_path, "[config]\ntest.size = 11")
    assert statuses(sweep(tmp_path, "[config]\ntest.size = 9")) == ["keep"]


@pytest.mark.parametrize("limit", ["trials = 5", "dollars = 11.5"])
def test_a_limit_holds_and_can_be_raised(tmp_path, limit, capsys):
    text = "[config]\ntrain.dollars_per_hour = 2\n" + OFFSETS
    runner = FormulaRunner(by_offset)
    rows = sweep(tmp_path, f"{text}[limits]\n{limit}", runner)
    assert len(runner.started) == 5
    assert "cost_usd: 10.000000" in capsys.readouterr().out
    assert statuses(rows) == ["keep", "discard"]  # the gain of -0.1 has had no repeat
    assert "offset" not in (tmp_path / "best.toml").read_text()
    assert statuses(sweep(tmp_path, text, runner)) == OFFSET_STATUSES
    assert len(runner.started) == 12


def test_no_trial_starts_that_would_overrun_the_hours(tmp_path):
    runner = FormulaRunner(by_offset)
    sweep(tmp_path, OFFSETS + "[limits]\nhours = 0.5", runner)
    assert len(runner.started) == 1


def test_a_rejected_candidate_is_free(tmp_path):
    rows = sweep(tmp_path, "[grid]\ntest.size = [11, 12, 1]\n[limits]\ntrials = 4")
    assert statuses(rows) == ["keep", "crash", "crash", "discard"]
    assert rows[1][4] == "test.size=11 (rejected by plan: too big)"


def test_another_baseline_or_other_data_is_refused(tmp_path):
    sweep(tmp_path, "[config]\ntrain.steps = 5")
    with pytest.raises(InputError, match=r"another train\.steps"):
        sweep(tmp_path, "[config]\ntrain.steps = 6")
    runner = FormulaRunner(by_offset)
    runner.data_hash = "second"
    with pytest.raises(InputError, match="has changed since the sweep began"):
        sweep(tmp_path, "[config]\ntrain.steps = 5\n[[candidate]]\ntest.offset = -1", runner)
    assert judge(load_record(tmp_path)).verdicts[1].status == "crash"


@pytest.mark.parametrize("name", ["results.tsv", "best.toml", "metrics.jsonl"])
def test_a_new_sweep_replaces_nothing(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not from a sweep"):
        sweep(tmp_path, "")
    assert (tmp_path / name).read_text() == "mine"


def test_a_folder_takes_one_sweep_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="another sweep"), locked(tmp_path):
        pass


def test_a_search_finds_the_minimum_and_resumes_on_the_same_path(tmp_path):
    def bowl(settings):
        return by_offset(settings) + (math.log10(settings.get("test.rate", 1)) + 2) ** 2

    text = """
        [search]
        test.rate = {low = 1e-5, high = 1.0, log = true}
        test.size = {low = 1, high = 12}
        [limits]
        trials = 40
    """
    whole = sweep(tmp_path / "whole", text, FormulaRunner(bowl))
    best = tomllib.loads((tmp_path / "whole" / "best.toml").read_text())
    assert 0.005 < best["test"]["rate"] < 0.02
    sweep(tmp_path / "cut", text, FormulaRunner(bowl, interrupt_after=25), status=130)
    assert sweep(tmp_path / "cut", text, FormulaRunner(bowl)) == whole


def test_a_search_ends_when_its_space_is_used_up(tmp_path):
    text = "[search]\ntest.a = [true, false]\ntest.b = {low = 0.1, high = 0.3, step = 0.1}\n"
    rows = sweep(tmp_path, text + "[limits]\ntrials = 99")
    assert sorted(row[4] for row in rows[1:]) == [
        f"test.a={a} test.b={b}" for a in ("false", "true") for b in (0.1, 0.2, 0.3)
    ]


def test_a_sweep_in_format_1_goes_on_in_the_precision_that_it_began_in(tmp_path):
    runner = FormulaRunner(by_offset)
    before = sweep(tmp_path, "[grid]\ntest.offset = [-0.1]\n", runner)
    assert all("train.precision" not in settings for settings in runner.started)
    contents = json.loads((tmp_path / "sweep.json").read_text())
    del contents["kept_defaults"]
    (tmp_path / "sweep.json").write_text(json.dumps(contents | {"format": 1}))

    for offsets in ("-0.1, 0.3", "-0.1, 0.3, 0.4"):
        runner = FormulaRunner(by_offset)
        rows = sweep(tmp_path, f"[grid]\ntest.offset = [{offsets}]\n", runner)
        assert rows[:2] == before
        (settings,) = runner.started
        assert (settings["train.precision"], settings["train.fp8_head"]) == ("auto", False)
    assert tomllib.loads((tmp_path / "best.toml").read_text())["train"]["precision"] == "auto"


class CloseCallRunner(FormulaRunner):
    """On its card, a timing finds FP8 faster every other time."""

    def poll(self):
        (trial,) = super().poll()
        timed = "fp8" if len(self.running) % 2 else "bf16"
        trial.summary["fastest"] = self.settings[trial.name].get("train.fastest", timed)
        return [trial]


@pytest.mark.parametrize("slots", [1, 4])
def test_trials_share_the_precision_that_the_first_one_chose(tmp_path, slots):
    runner = CloseCallRunner(by_offset, slots)
    assert statuses(sweep(tmp_path, OFFSETS, runner)) == OFFSET_STATUSES
    record = load_record(tmp_path)
    assert {trial.summary["fastest"] for trial in record.finished} == {record.fastest}
    assert [each.get("train.fastest") for each in runner.started[slots:]] == [record.fastest] * (
        len(runner.started) - slots
    )
    assert any(trial.restarts for trial in record.finished) == (slots > 1)


def test_a_candidate_may_name_its_own_choice_of_precision(tmp_path):
    sweep(tmp_path, '[grid]\ntrain.fastest = ["fp8"]\n', CloseCallRunner(by_offset))
    record = load_record(tmp_path)
    assert record.fastest == "bf16"
    assert record.trials_of(record.candidates[1])[0].summary["fastest"] == "fp8"


@pytest.mark.parametrize(("device", "kept"), [("NVIDIA L40S", "bf16"), ("NVIDIA H100 NVL", None)])
def test_a_sweep_from_before_any_timing_keeps_its_cards_rule(tmp_path, device, kept):
    sweep(tmp_path, OFFSETS)
    contents = json.loads((tmp_path / "sweep.json").read_text())
    del contents["fastest"]
    for trial in contents["trials"].values():
        trial["summary"] |= {"precision": "bf16", "device": device}
    (tmp_path / "sweep.json").write_text(json.dumps(contents))
    record = load_record(tmp_path)
    assert record.trial_settings(record.candidates[0], 0).get("train.fastest") == kept
