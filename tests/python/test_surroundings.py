"""Closed streams, limits, signals and odd words, as shells and schedulers hand them over."""

import os
import resource
import signal
import subprocess

import numpy as np
import pytest

from runs import (
    SMALL,
    checkpoints,
    read_metrics,
    read_steps,
    read_summary,
    start,
    wait_for_step,
    write_shard,
)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(byte_shards, run):
    return ("train", *SMALL, "--data", byte_shards, "--out", run, "train.steps=3")


@pytest.mark.parametrize("closed", [(1, 2), (0, 1, 2), (0, 2)])
def test_closed_streams_take_no_file_with_them(stoker, command, run, closed):
    stoker(*command, preexec_fn=lambda: [os.close(stream) for stream in closed])
    assert [line["step"] for line in read_metrics(run)] == [1, 2, 3, 3]


def test_a_result_that_could_not_be_written_is_a_failure(stoker):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = subprocess.run(
            stoker.command("plan", "--config"), stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert result.returncode == 1 and b"cannot write standard output" in result.stderr


def test_a_limit_on_file_size_is_named(stoker, command, run, prose, tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    stoker(*command)
    (tmp_path / "a.txt").write_text(prose)
    for arguments in [
        ("prepare", tmp_path / "a.txt", "--tokenizer", "bytes", "--out", tmp_path / "data"),
        ("export", run, "--to", "safetensors", "--out", tmp_path / "model"),
        ("export", run, "--to", "hf", "--out", tmp_path / "hf"),
    ]:
        assert "ulimit -f" in stoker(*arguments, status=1, preexec_fn=limited).stderr
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGXCPU])
def test_a_schedulers_notice_saves_the_run(stoker, command, run, number):
    process = start(stoker, *command, "train.steps=1B")
    wait_for_step(process, run, 2)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert [path.stem for path in checkpoints(run)] == [f"step_{len(read_steps(run)):08}"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_data_that_fails_in_mid_run_saves_it_first(stoker, run, tmp_path, ranks):
    shard, ids = tmp_path / "data" / "train.bin", np.arange(1_000_000) % 100
    write_shard(shard, ids)
    command = ("train", *SMALL, "--data", shard.parent, "--out", run, "data.order=sequential")
    process = start(stoker, *command, "train.steps=1B", "--gpus", ranks)
    wait_for_step(process, run, 1)
    process.send_signal(signal.SIGSTOP)
    bad_step = len(read_steps(run)) + 30
    with shard.open("r+b") as file:
        file.seek(1024 + 2 * (bad_step * 96 - 5))  # in the last rank's rows
        file.write(b"\xff\xff")
    process.send_signal(signal.SIGCONT)
    _, log = process.communicate(timeout=120)
    steps = len(read_steps(run))
    assert process.returncode in (1, 2) and steps < bad_step
    assert "train.bin" in read_summary(run)["error"] and f"saved after step {steps}" in log
    assert [path.stem for path in checkpoints(run)] == [f"step_{steps:08}"]
    write_shard(shard, ids)
    log = stoker(*command, "train.steps=1B", "--stop-at", steps + 1).stderr
    assert f"resuming after step {steps}" in log


@pytest.mark.parametrize(
    "arguments",
    [
        ("eval", "{}", "--data", "a"),
        ("plan", "{}.toml"),
        ("plan", "--{}"),
        ("{}",),
        ("llmc", "-{}"),
    ],
)
def test_control_characters_are_spelled_out(stoker, arguments):
    log = stoker.refuses(*(word.format("./é\x1b[2J\r\x9b\x07") for word in arguments))
    assert r"é\x1b[2J\x0d\x9b\x07" in log and log.replace("\n", "").isprintable()


def test_a_tilde_is_the_home_folder_in_every_path(stoker, prose, tmp_path):
    home, here = tmp_path / "home", tmp_path / "here"
    (home / "texts").mkdir(parents=True)
    here.mkdir()
    (home / "texts" / "a.txt").write_text(prose[:5000])
    (home / "a.toml").write_text("train.steps = 4\n")
    (here / "~notes.txt").write_text(prose[:5000])

    def run(*arguments):
        return stoker(*arguments, cwd=here, env={"HOME": str(home), "STOKER_CACHE": "~/cache"})

    run("prepare", "~/texts/*.txt", "--val=~/texts/a.txt", "--out=~/data", "--tokenizer=bytes")
    run("prepare", "~notes.txt", "--out=~/again", "--tokenizer=~/data/tokenizer.json")
    run("train", "~/a.toml", *SMALL[1:], "--data=~/data", "--out=~/run", "--trace=~/trace.json")
    run("train", "--from=~/run", "train.steps=5", "--data=~/texts", "--out=~/branch")
    run("plan", "--init=~/run", "--data=~/data")
    run("eval", "~/run", "--data=~/data")
    assert run("sample", "~/run", "--prompt=~/a", "--tokens=1").stdout.startswith("~/a")
    run("export", "~/run", "--to=safetensors", "--out=~")
    log = stoker.refuses("llmc", "-i", "~/none", "-o", "~/log", cwd=here, env={"HOME": str(home)})
    assert f"{home}/none" in log
    assert [path.name for path in here.iterdir()] == ["~notes.txt"]
    assert {"cache", "trace.json", "model.safetensors", "log"} <= {
        each.name for each in home.iterdir()
    }


def test_a_number_with_commas_says_how_it_was_read(stoker, command, tmp_path):
    (tmp_path / "a.toml").write_text("[model]\nhidden = 256,512\n")
    for argument in ("model.hidden=256,512", tmp_path / "a.toml"):
        result = stoker("plan", "--given", argument)
        assert result.stdout == "model.hidden = 256512\n"
        assert "model.hidden: 256,512 is read as the one number 256512" in result.stderr
    assert "--stop-at: 100,200 is read as" in stoker(*command, "--stop-at=100,200").stderr


def test_a_file_takes_tomls_own_spellings_and_ours(stoker, tmp_path):
    lines = ["# a = b", "train.seed = 0x10", '"optim.lr"=6E-4#x', "eval = { tokens = 1_000 }"]
    lines += ["train.steps = +2**3 # it's 8", "[model]  # k=v", "bias = yes", "width\t=\t1k"]
    (tmp_path / "a.toml").write_text("\n".join(lines))
    typed = ("train.seed=16", "optim.lr=0.0006", "eval.tokens=1000", "train.steps=8")
    expected = stoker("plan", "--given", *typed, "model.bias=true", "model.width=1024").stdout
    assert stoker("plan", "--given", tmp_path / "a.toml").stdout == expected
