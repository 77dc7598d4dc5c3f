"""The Python interface, used from a checkout's build."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stoker as api
from runs import SMALL, checkpoints, read_steps, read_tensors

SETTINGS = dict(setting.split("=") for setting in SMALL[1:]) | {"train.steps": 6}


@pytest.fixture
def train(prose_shards, tmp_path):
    def train(name="run", settings=None, **options):
        config = api.Config("tiny", SETTINGS | (settings or {}))
        return api.train(config, data=prose_shards, out=tmp_path / name, **options)

    return train


def test_a_config_resolves_and_refuses_at_once(tmp_path):
    (tmp_path / "a.toml").write_text('preset = "gpt2"\nmodel.layers = 3\n')
    values = api.Config(tmp_path / "a.toml", {"optim.lr": 1e-5, "train.fuse": False}).resolve()
    wanted = {"model.layers": 3, "model.width": 768, "optim.lr": 1e-5, "train.fuse": False}
    assert wanted.items() <= values.items()
    with pytest.raises(api.InputError, match=r"the nearest is model\.layers"):
        api.Config("tiny", {"model.layer": 2})


def test_it_tells_an_earlier_result_forces_and_branches(train, tmp_path):
    assert [train(**options).earlier for options in ({}, {}, {"force": True})] == [
        False,
        True,
        False,
    ]
    branch = train("branch", {"train.steps": 8}, branch_from=tmp_path / "run")
    assert [line["step"] for line in read_steps(branch.folder)] == [7, 8]


def test_it_trains_evaluates_and_samples_as_the_command_does(train, stoker, prose_shards, tmp_path):
    steps, validations, heads = [], [], []

    def on_step(step):
        steps.append(step)
        heads.append(step.model.weights["head"])

    result = train(on_step=on_step, on_validation=validations.append)
    other = tmp_path / "other"
    stoker("train", *SMALL, "train.steps=6", "--data", prose_shards, "--out", other)
    assert result.finished
    assert [(s.step, s.loss) for s in steps] == [(s["step"], s["loss"]) for s in read_steps(other)]
    assert [v.val_bpb for v in validations] == [result.summary["val_bpb"]]

    model, saved = result.model(), read_tensors(other / "model.safetensors")
    assert model.config["model.width"] == 32
    assert model.weights.keys() == saved.keys()
    assert all(np.array_equal(model.weights[name], saved[name]) for name in saved)
    assert np.array_equal(heads[-1], saved["head"])
    assert not np.array_equal(heads[0], heads[-1])
    with pytest.raises(api.InputError, match="only inside that call"):
        steps[0].model.weights["head"]

    scores = stoker("eval", other, "train.device=cpu", "--data", prose_shards, "--json").stdout
    assert model.evaluate(prose_shards, settings={"train.device": "cpu"}) == json.loads(scores)
    text = stoker("sample", other, "--prompt", "Ba", "--tokens", 5, "--seed", 3).stdout.encode()
    assert f"Ba{api.sample(other, 'Ba', tokens=5, seed=3)}\n".encode() == text
    assert model.decode(model.encode("né")) == "né"
    with pytest.raises(api.InputError, match="token 99999 is outside"):
        model.decode([99999])


def raise_at_step_3(error):
    def on_step(step):
        if step.step == 3:
            raise error

    return on_step


def test_a_callback_stops_the_run_and_the_same_call_resumes_it(train):
    stopped = train(on_step=raise_at_step_3(api.StopTraining))
    assert (stopped.finished, stopped.summary["num_steps"]) == (False, 3)
    assert train().summary["val_loss"] == train("whole").summary["val_loss"]


def test_a_callbacks_exception_arrives_after_a_checkpoint(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(on_step=raise_at_step_3(ZeroDivisionError))
    assert [path.name for path in checkpoints(tmp_path / "run")] == ["step_00000003.safetensors"]


def test_failures_are_exceptions(train, tmp_path):
    with pytest.raises(api.RunError, match="diverged"):
        train(settings={"train.max_loss": 1})
    with pytest.raises(api.InputError, match="absent"):
        api.load(tmp_path / "absent")
    with pytest.raises(api.InputError, match="does not exist"):
        api.prepare(tmp_path / "absent", out=tmp_path / "data")
    with pytest.raises(api.InputError, match="no token of this model"):
        train("sound").model().token_losses([1, 257])


def test_prepare_returns_its_counts(stoker, prose, tmp_path):
    (tmp_path / "a.txt").write_text(prose)
    counts = api.prepare(tmp_path / "a.txt", out=tmp_path / "data", tokenizer="bytes")
    assert (counts["text_bytes"], counts["vocab"]) == (len(prose), 257)


def test_sigterm_saves_and_exits(train, tmp_path):
    def terminate(step):
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL  # or it would end pytest
        if step.step == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        train(on_step=terminate)
    assert checkpoints(tmp_path / "run")[-1].stem == "step_00000003"
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_sigterm_is_left_to_a_handler_of_the_callers_and_on_other_threads(train):
    caught = []
    earlier = signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
    try:
        assert train(on_validation=lambda _: signal.raise_signal(signal.SIGTERM)).finished
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert caught == [signal.SIGTERM]
    with ThreadPoolExecutor() as pool:
        assert pool.submit(train, "threaded").result().finished


CHILD = """
import signal, stoker
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    result = stoker.train(stoker.Config("tiny", {!r}), data={!r}, out={!r})
    result.model().sample(tokens=10**8)
except KeyboardInterrupt:
    raise SystemExit(7)
"""


@pytest.mark.parametrize(
    ("steps", "awaited"), [(10**8, "step 1 "), (1, "validation loss")], ids=["training", "sampling"]
)
def test_ctrl_c_raises_keyboard_interrupt(steps, awaited, prose_shards, tmp_path):
    script = CHILD.format(SETTINGS | {"train.steps": steps}, str(prose_shards), str(tmp_path))
    with subprocess.Popen(
        [sys.executable, "-c", script], stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            next(line for line in child.stderr if awaited in line)
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.5)
            os.kill(child.pid, signal.SIGINT)
            assert child.wait(60) == 7
        finally:
            child.kill()
    assert checkpoints(tmp_path)


def test_prepare_takes_several_validation_files(stoker, prose, tmp_path):
    for name, text in {"a.txt": prose, "b.txt": "one", "c.txt": "three"}.items():
        (tmp_path / name).write_text(text)
    val = [tmp_path / "b.txt", tmp_path / "c.txt"]
    counts = api.prepare(tmp_path / "a.txt", out=tmp_path / "data", tokenizer="bytes", val=val)
    assert counts["val_tokens"] == 4 + 6
