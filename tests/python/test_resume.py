"""However a run is interrupted, it ends as if it had not been."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
import tomllib

import numpy as np
import pytest

from runs import (
    SMALL,
    checkpoints,
    outcome,
    read_header,
    read_steps,
    read_summary,
    read_tensors,
    start,
    wait_for_step,
    write_byte_shards,
)

RECIPE = ("train.steps=20", "eval.every_steps=5", "eval.at_start=true", "checkpoint.every_steps=5")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "my run é"


@pytest.fixture
def command(byte_shards, run):
    return ("train", *SMALL, "--data", byte_shards, "--out", run, *RECIPE)


@pytest.fixture(scope="module")
def undisturbed(stoker, byte_shards, tmp_path_factory):
    def train(*settings):
        out = tmp_path_factory.mktemp("undisturbed")
        stoker("train", *SMALL, "--data", byte_shards, "--out", out, *RECIPE, *settings)
        return outcome(out)

    return train


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_byte(path, share):
    data = bytearray(path.read_bytes())
    data[int(share * (len(data) - 1))] ^= 0x10
    path.write_bytes(data)


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("optim.kind=adamw", "optim.lr=0.01", "optim.clip=0.5", "model.norm=layer"),
        ("train.precision=fp8", "model.width=128", "model.vocab=256"),
        ("train.skip_loss_z=0.1", "train.skip_gradient_z=0.1", "train.spike_window=3"),
    ],
)
def test_stopping_and_resuming_keeps_every_bit(stoker, command, run, undisturbed, settings):
    for step in (7, 10):
        stoker(*command, *settings, "--stop-at", step)
        assert (read_summary(run)["status"], len(read_steps(run))) == ("stopped", step)
    assert "resuming after step 10" in stoker(*command, *settings).stderr
    assert outcome(run) == undisturbed(*settings)
    assert [path.stem for path in checkpoints(run)] == ["step_00000015", "step_00000020"]


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        ([], [], ("fastest", True)),
        (["train.precision=auto", "train.fp8_head=false"], [], ("auto", False)),
        (["train.precision=fp32"], [], ("auto", True)),
        (["train.precision=fp8", "train.fp8_head=false"], ["train.precision=fp8"], ("fp8", False)),
        (["train.precision=auto"], ["train.precision=fastest"], ("fastest", True)),
        (["train.fp8_head=false"], ["train.fp8_head=true"], ("fastest", True)),
    ],
)
def test_only_a_setting_moves_a_begun_run_to_fp8(stoker, byte_shards, run, first, later, expected):
    command = ("train", "autoresearch", "--data", byte_shards, "--out", run, "train.device=cpu")
    command += ("model.layers=1", "model.width=128", "model.vocab=256", "model.context=32")
    command += ("train.batch_tokens=64", "train.steps=9", "eval.tokens=64")
    stoker(*command, *first, "--stop-at", 1)
    for step in (2, 3):
        stoker(*command, *later, "--stop-at", step)
        train = tomllib.loads((run / "config.toml").read_text())["train"]
        assert (train["precision"], train["fp8_head"]) == expected


def test_fifty_kills_at_random_moments(stoker, command, run, undisturbed):
    settings = ("train.steps=400", "checkpoint.every_steps=2", "eval.tokens=64")
    began = time.monotonic()
    stoker("plan", *SMALL)
    start_up = time.monotonic() - began
    chance = random.Random(5)
    for kill in range(50):
        process = start(stoker, *command, *settings)
        # Half die while they start, which includes reading a checkpoint, and half as they train.
        if kill % 2:
            time.sleep(chance.uniform(0, 3 * start_up))
        else:
            wait_for_step(process, run, 6 * kill + chance.randint(1, 6))
            time.sleep(chance.uniform(0, 0.002))
        process.kill()
        _, log = process.communicate()
        assert process.returncode in (0, -signal.SIGKILL) and "damaged" not in log, log
    stoker(*command, *settings)
    assert outcome(run) == undisturbed(*settings)
    assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_the_step_it_came_in(stoker, command, run, number):
    settings = ("train.steps=1B", "checkpoint.every_steps=0")
    process = subprocess.Popen(
        stoker.command(*command, *settings),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    wait_for_step(process, run, 3)
    process.send_signal(number)
    process.send_signal(number)  # as `timeout` does
    process.communicate(timeout=30)
    assert process.returncode == 128 + number
    steps = len(read_steps(run))
    assert [path.stem for path in checkpoints(run)] == [f"step_{steps:08}"]
    assert (read_summary(run)["status"], read_summary(run)["num_steps"]) == ("stopped", steps)
    stoker(*command, *settings, "--stop-at", steps + 2)
    assert [line["step"] for line in read_steps(run)] == list(range(1, steps + 3))


@pytest.mark.parametrize("where", ["checkpoint", "model"])
def test_a_full_disk(stoker, command, run, undisturbed, where):
    stoker(*command, "--stop-at", 12)
    if where == "model":
        (run / "model.safetensors.partial").symlink_to("/dev/full")
        assert "the disk is full" in stoker(*command, status=1).stderr
    else:
        limits = (checkpoints(run)[0].stat().st_size // 2,) * 2
        result = stoker(
            *command, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        )
        assert "cannot write" in result.stderr and "step_00000015" in result.stderr
    assert read_summary(run)["status"] == "failed"
    assert not list(run.rglob("*.partial"))
    stoker(*command)
    assert outcome(run) == undisturbed()


@pytest.mark.parametrize("share", [0, 0.001, 0.6, 1])
def test_a_flipped_byte_is_reported_and_passed_over(stoker, command, run, undisturbed, share):
    stoker(*command, "--stop-at", 12)
    flip_byte(checkpoints(run)[-1], share)
    log = stoker(*command).stderr
    assert "step_00000012.safetensors is damaged" in log and "resuming after step 10" in log
    assert outcome(run) == undisturbed()


def test_with_every_checkpoint_cut_the_run_starts_again(stoker, command, run, undisturbed):
    stoker(*command, "--stop-at", 12)
    for size, path in zip((0, 5000), checkpoints(run), strict=True):
        os.truncate(path, size)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "lo')
    assert stoker(*command).stderr.count("is damaged") == 2
    assert outcome(run) == undisturbed()


@pytest.mark.parametrize("stop_at", [10, 20])
def test_other_settings_or_data_are_refused(stoker, command, run, prose, tmp_path, stop_at):
    stoker(*command, "--stop-at", stop_at)
    before = files_under(run)
    message = stoker.refuses(*command, "optim.lr=0.5", "model.layers=3", "train.steps=30")
    assert "is now 0.5" in message and "model.layers: was 2, is now 3" in message
    assert "train.steps: was 20, is now 30" in message
    other = write_byte_shards(tmp_path / "other", prose[1:])
    assert "other data" in stoker.refuses("train", *SMALL, "--data", other, "--out", run, *RECIPE)
    assert files_under(run) == before


def test_a_finished_run_is_left_alone(stoker, command, run):
    first = stoker(*command)
    before = files_under(run)
    again = stoker(*command)
    assert again.stdout == first.stdout and "finished already" in again.stderr
    assert files_under(run) == before


def test_a_constant_rate_may_be_given_more_steps(stoker, command, run, undisturbed):
    recipe = ("optim.kind=adamw", "optim.lr=0.01", "optim.schedule=constant")
    stoker(*command, *recipe, "train.steps=10")
    stoker(*command, *recipe)
    assert outcome(run) == undisturbed(*recipe)


def test_what_is_not_this_runs_is_not_overwritten(stoker, command, run):
    run.mkdir()
    (run / "model.safetensors").write_text("precious")
    assert "not this run's" in stoker.refuses(*command)
    (run / "model.safetensors").unlink()
    (run / "config.toml").write_text("# mine\n")
    stoker(*command)
    assert (run / "config.original.toml").read_text() == "# mine\n"


def test_a_users_config_is_kept_after_a_refused_launch(stoker, command, run):
    run.mkdir()
    (run / "config.toml").write_text("# mine\n")
    stoker.refuses(*command, "train.memory_gib=1e-6")
    stoker(*command)
    assert (run / "config.original.toml").read_text() == "# mine\n"


@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.json"])
@pytest.mark.parametrize("text", ['{"step": 1, "loss": 2}\n', '{"best": 1}', "notes"])
def test_another_programs_results_are_not_overwritten(stoker, command, run, name, text):
    run.mkdir()
    (run / name).write_text(text)
    (run / "config.toml").write_text("[database]\n")
    before = files_under(run)
    assert f"{name} exists and is not a run's" in stoker.refuses(*command)
    assert files_under(run) == before


def test_a_finished_runs_damaged_model_is_written_again(stoker, command, run):
    stoker(*command)
    model = (run / "model.safetensors").read_bytes()
    (run / "model.safetensors").write_bytes(model[:100])
    stoker(*command)
    assert (run / "model.safetensors").read_bytes() == model


@pytest.mark.parametrize("kept", ["*", "*.bin", "tokenizer.json"])
def test_another_data_folder_keeps_its_tokenizer(stoker, prose, prose_shards, run, kept):
    stoker("prepare", "-", "--out", run, "--vocab", 260, input=prose[:2000])
    for path in set(run.iterdir()) - set(run.glob(kept)):
        path.unlink()
    before = files_under(run)
    message = stoker.refuses("train", *SMALL, "--data", prose_shards, "--out", run)
    assert "another tokenizer" in message and files_under(run) == before


def test_a_model_alone_knows_its_data(stoker, command, run, prose, tmp_path):
    stoker(*command, "checkpoint.keep=0")
    (run / "summary.json").unlink()
    before = files_under(run)
    other = write_byte_shards(tmp_path / "other", prose[1:])
    assert "other data" in stoker.refuses("train", *SMALL, "--data", other, "--out", run, *RECIPE)
    assert files_under(run) == before


def test_a_run_remembers_the_weights_it_began_from(stoker, prose, prose_shards, run, tmp_path):
    first, second, text = tmp_path / "first", tmp_path / "second", tmp_path / "a.txt"
    for steps, out in enumerate((first, second), 1):
        stoker("train", *SMALL, "--data", prose_shards, "--out", out, f"train.steps={steps}")
    text.write_text(prose[:5000])
    # The shape and the tokenizer come from --init alone.
    bare = ("train", "--data", text, "train.steps=5", "train.batch_tokens=96", "train.device=cpu")
    stoker(*bare, "--out", tmp_path / "whole", "--init", first)
    command = (*bare, "--out", run)
    stoker(*command, "--init", first, "--stop-at", 1)
    origin = read_summary(run)["init"], read_summary(run)["init_hash"]
    assert origin[0] == str(first)

    assert f"began from {first} " in stoker.refuses(*command, "--init", second)
    assert "absent" in stoker.refuses(*command, "--init", tmp_path / "absent")
    stoker(*command, "--init", checkpoints(first)[-1], "--stop-at", 2)  # the same weights
    stoker(*command, "--stop-at", 3)
    shutil.rmtree(first)
    stoker(*command, "--init", first)
    assert outcome(run) == outcome(tmp_path / "whole")
    assert (read_summary(run)["init"], read_summary(run)["init_hash"]) == origin

    shutil.rmtree(run / "checkpoints")
    (run / "summary.json").unlink()
    assert f"needs --init {first}" in stoker.refuses(*command)


@pytest.mark.parametrize("inside", ["run", "."])
def test_a_run_among_its_text_is_not_read_as_text(stoker, prose, tmp_path, inside):
    (tmp_path / "a.txt").write_text(prose[:5000])
    command = ("train", *SMALL, "--data", tmp_path, "--out", tmp_path / inside, "train.steps=3")
    stoker.refuses(*command, "train.memory_gib=1e-6")  # which leaves only a summary
    stoker(*command, "--stop-at", 1)
    assert "resuming after step 1" in stoker(*command).stderr


def test_two_runs_cannot_share_a_folder(stoker, command, run):
    process = start(stoker, *command, "train.steps=1B", "checkpoint.every_steps=0")
    try:
        wait_for_step(process, run, 1)
        assert "another process" in stoker.refuses(*command)
    finally:
        process.kill()
        process.communicate()


def test_another_micro_batch_sees_the_same_batches(stoker, command, run, undisturbed):
    # The scales' first gradients are rounding noise, which the preset's epsilon makes a full step.
    steady = "optim.epsilon=1e-5"
    stoker(*command, steady, "--stop-at", 4, "train.micro_batch=2")
    stoker(*command, steady, "--stop-at", 8, "train.micro_batch=3", "train.recompute=layers")
    expected = [line[1] for line in undisturbed(steady)[0] if line[1]][:8]
    assert [line["loss"] for line in read_steps(run)] == pytest.approx(expected, rel=1e-4)


def test_deterministic_mode_pins_the_micro_batch(stoker, command, run, undisturbed):
    chosen = ("train.micro_batch=2", "train.recompute=activations")
    stoker(*command, "train.deterministic=true", "--stop-at", 10, *chosen)
    stoker(*command, "train.deterministic=true")
    assert (read_summary(run)["micro_batch"], read_summary(run)["recompute"]) == (2, "activations")
    assert outcome(run) == undisturbed(*chosen)


def test_a_budget_in_seconds_carries_over(stoker, byte_shards, run):
    command = ("train", *SMALL, "--data", byte_shards, "--out", run, "train.seconds=1")
    stoker(*command, "--stop-at", 20)
    first_total = read_summary(run)["total_seconds"]
    stoker(*command, "checkpoint.every_seconds=0.2", "checkpoint.keep=9")
    steps = read_steps(run)
    assert steps[-2]["seconds"] < 1 <= steps[-1]["seconds"]
    assert sum(line["step_ms"] for line in steps) == pytest.approx(1000 * steps[-1]["seconds"])
    assert read_summary(run)["total_seconds"] > max(first_total, 1)
    assert len(checkpoints(run)) >= 3


def test_a_run_that_diverges_leaves_a_clean_checkpoint(stoker, command, run):
    recipe = ("optim.kind=adamw", "optim.lr=1e6", "optim.weight_decay=1", "train.max_loss=1e30")
    result = stoker(*command, *recipe, "checkpoint.every_steps=1", status=1)
    assert "diverged" in result.stderr and result.stdout == "FAIL\n"
    assert checkpoints(run) and not (run / "model.safetensors").exists()
    for path in checkpoints(run):
        assert all(np.isfinite(tensor).all() for tensor in read_tensors(path).values())


def test_a_checkpoint_names_its_version_and_tensors(stoker, command, run):
    stoker(*command, "--stop-at", 3)
    header, _ = read_header(checkpoints(run)[0])
    state = json.loads(header["__metadata__"]["stoker.checkpoint"])
    assert (state["version"], state["step"]) == (1, 3)
    assert {"embed", "adam_m.embed", "layers.0.q", "muon_momentum.layers.0.q"} <= header.keys()
