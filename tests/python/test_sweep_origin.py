"""A sweep goes on only with the data and the model that it began with, wherever they now are."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from experiments import wait_for
from stoker.errors import InputError
from test_sweep import rows_of, start, training_trials, trials_of, write_sweep
from test_sweep_rules import FormulaRunner, by_offset, statuses, sweep

BASELINE = "train.steps = 12\noptim.kind = 'adamw'\noptim.lr = 0.001\n[noise]\nseeds = 2\n"
WINNER = "[[candidate]]\noptim.lr = 0.01\n"
LOSER = "[[candidate]]\noptim.lr = 1e-5\n"


@pytest.fixture(scope="module")
def begun(stoker, prose_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    shutil.copytree(prose_shards, folder / "data")
    stoker("sweep", write_sweep(folder, "data", BASELINE + WINNER), "--out", folder / "out")
    return folder


@pytest.fixture(params=[3, 2], ids=["format 3", "format 2"])
def moved(request, begun, tmp_path):
    """A finished sweep and its data in another place, with one more candidate to try."""
    shutil.copytree(begun, tmp_path, dirs_exist_ok=True)
    write_sweep(tmp_path, "data", BASELINE + WINNER + LOSER)
    if request.param == 2:
        record = json.loads((tmp_path / "out/sweep.json").read_text())
        del record["origin"], record["mode"]
        (tmp_path / "out/sweep.json").write_text(json.dumps(record | {"format": 2}))
    return tmp_path


def go_on(folder):
    return "sweep", folder / "sweep.toml", "--out", folder / "out"


def prepare_other(stoker, folder, prose, *options):
    (folder / "other.txt").write_text(prose[:50_000])
    shutil.rmtree(folder / "data")
    stoker("prepare", folder / "other.txt", "--out", folder / "data", *options)


def with_other_build(stoker, folder, script):
    """Goes on with a shell script in place of the binary, which it knows as $real."""
    binary = folder / "rebuilt"
    binary.write_text(f'#!/bin/sh\nreal="{stoker.binary}"\n{script}\nexec "$real" "$@"\n')
    binary.chmod(0o755)
    command = [sys.executable, "-m", "stoker", *go_on(folder)]
    environment = os.environ | {"STOKER_BINARY": str(binary)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_sweep_moved_with_its_data_goes_on(stoker, moved):
    assert "no trial ran" not in stoker(*go_on(moved)).stderr
    assert [row["status"] for row in rows_of(moved / "out")] == ["keep", "keep", "discard"]
    assert "no trial ran: these are earlier results" in stoker(*go_on(moved)).stderr


def test_a_sweep_and_its_logs_may_lie_among_its_texts(stoker, prose, tmp_path):
    texts = tmp_path / "texts"
    texts.mkdir()
    (texts / "a.txt").write_text(prose[:10_000])
    for number, candidates in enumerate(("", LOSER)):
        file = write_sweep(tmp_path, "texts", "model.vocab = 300\n" + BASELINE + candidates)
        with (texts / f"{number}.log").open("w") as log, (texts / f"{number}.txt").open("w") as end:
            command = stoker.command("sweep", file, "--out", texts / "out")
            assert subprocess.call(command, stdout=end, stderr=log) == 0
    assert [row["status"] for row in rows_of(texts / "out")] == ["keep", "discard"]


@pytest.mark.parametrize("change", ["tokens", "vocabulary", "no tokenizer"])
def test_other_data_is_refused_before_any_trial(stoker, moved, prose, change):
    if change == "no tokenizer":
        (moved / "data/tokenizer.json").unlink()
        (moved / "data/prepared.json").unlink()
    else:
        options = ("--tokenizer", "bytes") if change == "tokens" else ("--vocab", 300)
        prepare_other(stoker, moved, prose, *options)
    before = (moved / "out/sweep.json").read_text()
    assert "has changed since the sweep began" in stoker.refuses(*go_on(moved))
    assert (moved / "out/sweep.json").read_text() == before


def test_a_finished_sweep_is_no_result_for_another_tokenizer(stoker, begun, tmp_path):
    shutil.copytree(begun, tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tmp_path / "data/tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "data/tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "data/prepared.json").unlink()
    assert "has changed since the sweep began" in stoker.refuses(*go_on(tmp_path))


@pytest.mark.parametrize("given", ["data", "mix.toml"])
def test_data_that_changes_during_a_sweep_stops_it_and_costs_no_candidate(
    stoker, prose_shards, tmp_path, given
):
    data = shutil.copytree(prose_shards, tmp_path / "data")
    text = BASELINE.replace("steps = 12", "steps = 300") + LOSER
    out = tmp_path / "out"
    (tmp_path / "mix.toml").write_text('sources.a = "data"\n[[stages]]\nweights.a = 1')
    process = start(stoker, write_sweep(tmp_path, given, text), out, stderr=subprocess.PIPE)
    wait_for(lambda: len(training_trials(out)) >= 2, process)
    if given == "data":
        (data / "prepared.json").unlink()
        (data / "tokenizer.json").unlink()
    else:
        data.rename(tmp_path / "elsewhere")
    reason = b"has changed since the sweep began" if given == "data" else b"cannot check"
    assert reason in process.communicate()[1]
    assert process.returncode == 2
    shutil.copytree(prose_shards, data, dirs_exist_ok=True)
    stoker(*go_on(tmp_path))
    assert [row["status"] for row in rows_of(out)] == ["keep", "discard"]
    assert sum(trial["restarts"] for trial in trials_of(out)) == 1


def test_a_sweep_with_no_result_yet_starts_afresh_on_other_data(stoker, begun, prose, tmp_path):
    shutil.copytree(begun, tmp_path, dirs_exist_ok=True)
    record = json.loads((tmp_path / "out/sweep.json").read_text())
    earlier = trials_of(tmp_path / "out")[0]["summary"]
    for trial in record["trials"].values():  # as if killed just before it saw them end
        trial |= {"state": "unfinished", "summary": {}}
    (tmp_path / "out/sweep.json").write_text(json.dumps(record))
    prepare_other(stoker, tmp_path, prose, "--tokenizer", "bytes")
    stoker(*go_on(tmp_path))
    hashes = {trial["summary"]["data_hash"] for trial in trials_of(tmp_path / "out")}
    assert len(hashes) == 1
    assert earlier["data_hash"] not in hashes


@pytest.mark.parametrize("whose", ["lr = 0.001", "lr = 0.01"], ids=["baseline", "best"])
@pytest.mark.parametrize("moved", [3], indirect=True)  # earlier formats have no hash of the model
def test_a_build_with_another_model_is_refused(stoker, moved, whose):
    script = f"""[ "$1" = identify ] && grep -qx 'optim.{whose}' "$2" && {{
        "$real" "$@" | sed 's/"model_hash": *"/&x/'; exit; }}"""
    result = with_other_build(stoker, moved, script)
    assert "rebuilt with another model" in result.stderr
    assert (result.returncode, len(trials_of(moved / "out"))) == (2, 4)


def test_a_presets_new_default_does_not_reach_a_sweep_that_has_begun(stoker, moved):
    # The warm-down follows from this schedule, so it changes too, and needs no pin of its own.
    script = '[ "$1" = plan ] || grep -q ^optim.schedule "$2" || set -- "$@" optim.schedule=wsd'
    result = with_other_build(stoker, moved, script)
    assert "the default of optim.schedule has changed" in result.stderr
    configs = [tomllib.loads(each.read_text()) for each in moved.glob("out/trials/*/config.toml")]
    assert len(configs) == 5
    (schedule,) = {config["optim"]["schedule"] for config in configs}
    best = tomllib.loads((moved / "out/best.toml").read_text())
    assert best["optim"] == {"kind": "adamw", "lr": 0.01, "schedule": schedule}


class RunnerOn(FormulaRunner):
    def __init__(self, **facts):
        super().__init__(by_offset, slots=2)
        self.facts = facts

    def poll(self):
        (trial,) = super().poll()
        trial.summary |= self.facts
        return [trial]


def test_equal_seconds_need_the_same_kind_of_device(tmp_path):
    more = "[grid]\ntest.offset = [-0.1, 0.1]"
    timed, counted = "[config]\ntrain.seconds = 5\n", "[config]\ntrain.steps = 5\n"
    sweep(tmp_path / "timed", timed, RunnerOn(device="H100"))
    with pytest.raises(InputError, match="ran on a CPU and earlier ones on H100"):
        sweep(tmp_path / "timed", timed + more, RunnerOn(device="a CPU"))
    rows = sweep(tmp_path / "timed", timed + more, RunnerOn(device="H100"))
    assert statuses(rows) == ["keep", "keep", "discard"]
    sweep(tmp_path / "counted", counted, RunnerOn(device="H100"))
    rows = sweep(tmp_path / "counted", counted + more, RunnerOn(device="a CPU"))
    assert statuses(rows) == ["keep", "keep", "discard"]


def test_another_build_with_the_same_model_is_pointed_out_once(tmp_path, capsys):
    sweep(tmp_path, "", RunnerOn(build="first"))
    assert "rebuilt" not in capsys.readouterr().err
    sweep(tmp_path, "[grid]\ntest.offset = [-0.1]", RunnerOn(build="second"))
    assert capsys.readouterr().err.count("warning: stoker was rebuilt") == 1


def test_a_sweep_is_held_to_its_mixtures_weights(stoker, prose_shards, tmp_path):
    mixture = f'[sources]\na = "{prose_shards}"\nb = "{prose_shards}"\n[[stages]]\n'
    write_sweep(tmp_path, "a:3,b:1", BASELINE + WINNER)
    assert "a mixture's .toml file" in stoker.refuses(*go_on(tmp_path))
    write_sweep(tmp_path, "mix.toml", BASELINE + WINNER)
    (tmp_path / "mix.toml").write_text(mixture + "weights = { a = 3, b = 1 }")
    stoker(*go_on(tmp_path))
    assert [row["status"] for row in rows_of(tmp_path / "out")] == ["keep", "keep"]
    (tmp_path / "mix.toml").write_text(mixture + "weights = { a = 1, b = 1 }")
    assert "has changed since the sweep began" in stoker.refuses(*go_on(tmp_path))
