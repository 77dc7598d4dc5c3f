"""A run's folder never passes off one run's result as another's."""

import json
import shutil
import signal
import struct

import pytest
import xxhash
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from conftest import Stoker
from runs import (
    SMALL,
    checkpoints,
    outcome,
    read_header,
    read_steps,
    read_summary,
    start,
    wait_for_step,
)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(byte_shards, run):
    return ("train", *SMALL, "--data", byte_shards, "--out", run, "train.steps=6")


def files_under(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def as_if_of_other_model_code(run):
    """Rewrites the checkpoints as a build with another model would have sealed them."""
    own = read_summary(run)["model_hash"].encode()
    for path in checkpoints(run):
        body = path.read_bytes()[:-8].replace(own, b"0123456789abcdef")
        path.write_bytes(body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body)))


def test_json_says_whether_the_result_is_this_launchs(stoker, command, run):
    first, again = (json.loads(stoker(*command, "--json").stdout) for _ in range(2))
    assert first == read_summary(run) | {"earlier_result": False}
    assert again == first | {"earlier_result": True}
    exploding = ("optim.kind=adamw", "optim.lr=100", "model.logit_cap=0", "--force", "--json")
    failed = json.loads(stoker(*command, *exploding, status=1).stdout)
    assert failed["status"] == "failed" and "diverged" in failed["error"]


def test_an_earlier_result_names_what_it_does_not_show(stoker, command, run, tmp_path):
    stoker(*command)
    log = stoker(*command).stderr
    assert "Nothing was trained" in log and "--force" in log and "warning" not in log
    log = stoker(*command, "train.precision=fp8", "eval.tokens=64").stderr
    assert 'train.precision = "auto", not "fp8"' in log and "eval.tokens = 131072, not 64" in log

    build, program = bytes.fromhex(read_summary(run)["build"]), stoker.binary.read_bytes()
    assert len(build) >= 8 and program.count(build) == 1
    shutil.copy(stoker.binary, tmp_path / "rebuilt")
    (tmp_path / "rebuilt").write_bytes(program.replace(build, build[::-1]))
    assert "another build" in Stoker(tmp_path / "rebuilt")(*command).stderr


def test_the_models_hash_follows_the_model_and_not_the_recipe(stoker, command, run):
    def hash_with(*settings):
        return json.loads(stoker(*command, *settings, "--force", "--json").stdout)["model_hash"]

    assert hash_with() == hash_with("optim.lr=0.01", "train.fuse=off", "train.micro_batch=2")
    assert (
        len(
            {
                hash_with(),
                hash_with("model.qk_norm=off", "model.positions=learned"),
                hash_with("model.embed_norm=off"),
            }
        )
        == 3
    )


@pytest.mark.parametrize("stop_at", [3, 6])
def test_changed_model_code_is_refused(stoker, command, run, byte_shards, stop_at):
    stoker(*command, "--stop-at", stop_at)
    as_if_of_other_model_code(run)
    before = files_under(run)
    assert "the model's code has changed" in stoker.refuses(*command)
    assert (
        "model code differs" in stoker("eval", checkpoints(run)[-1], "--data", byte_shards).stderr
    )
    assert files_under(run) == before
    stoker(*command, "--force")


def test_force_gives_a_fresh_run_and_keeps_the_old_records(
    stoker, command, run, prose_shards, byte_shards, tmp_path
):
    stoker("train", *SMALL, "--data", prose_shards, "--out", run, "train.steps=9", "model.layers=1")
    (run / "notes.txt").write_text("mine")
    before = files_under(run)
    stoker.refuses(*command, "--force", "train.memory_gib=1e-6")
    assert "would delete" in stoker.refuses(*command, "--force", "--init", checkpoints(run)[0])
    assert "would delete" in stoker.refuses(*command, "--force", "--from", f"{run}/.")
    assert files_under(run) == before

    assert "earlier_runs/1" in stoker(*command, "--force").stderr
    stoker("train", *SMALL, "--data", byte_shards, "--out", tmp_path / "fresh", "train.steps=6")
    assert outcome(run) == outcome(tmp_path / "fresh")
    assert [path.stem for path in checkpoints(run)] == ["step_00000006"]
    assert (run / "notes.txt").exists() and not (run / "tokenizer.json").exists()
    records = {
        path: text for path, text in before.items() if path.suffix not in (".safetensors", ".txt")
    }
    assert files_under(run / "earlier_runs" / "1") == records


@pytest.mark.parametrize("name", ["model.safetensors", "metrics.jsonl", "summary.json"])
def test_force_replaces_only_a_run(stoker, command, run, name):
    run.mkdir()
    (run / name).write_text("precious")
    stoker.refuses(*command, "--force")
    assert (run / name).read_text() == "precious"


def test_a_run_without_checkpoints_keeps_its_old_record(stoker, command, run):
    for number in "12":
        stoker(*command, "--stop-at", 4)
        old = (run / "metrics.jsonl").read_text()
        shutil.rmtree(run / "checkpoints")
        log = stoker(*command, "--stop-at", 2).stderr
        assert "starts again" in log and f"earlier_runs/{number}" in log
        assert (run / "earlier_runs" / number / "metrics.jsonl").read_text() == old
        assert [line["step"] for line in read_steps(run)] == [1, 2]


@pytest.mark.parametrize("change", ["swapped", "missing", "reformatted"])
def test_a_resume_keeps_its_tokenizer(stoker, prose_shards, run, tmp_path, change):
    data = shutil.copytree(prose_shards, tmp_path / "data")
    (data / "prepared.json").unlink()
    command = ("train", *(word for word in SMALL if "vocab" not in word), "train.steps=6")
    stoker(*command, "--data", data, "--out", tmp_path / "whole")
    command += ("--data", data, "--out", run)
    stoker(*command, "--stop-at", 3)

    tokenizer = json.loads((data / "tokenizer.json").read_text())
    (data / "tokenizer.json").unlink()
    if change == "swapped":
        ids = tokenizer["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]
    if change != "missing":
        (data / "tokenizer.json").write_text(json.dumps(tokenizer, indent=5))
    if change == "swapped":
        assert "has changed since this run began" in stoker.refuses(*command)
        shutil.copy(run / "tokenizer.json", data)
    assert ("lost its tokenizer" in stoker(*command).stderr) == (change == "missing")
    assert outcome(run) == outcome(tmp_path / "whole")
    assert read_summary(run)["val_bpb"] == read_summary(tmp_path / "whole")["val_bpb"]


def test_a_run_leaves_a_new_folder_of_its_name_alone(stoker, command, run):
    old = start(stoker, *command, "train.steps=1B", "checkpoint.every_steps=0")
    try:
        wait_for_step(old, run, 2)
        old.send_signal(signal.SIGSTOP)
        shutil.rmtree(run)
        stoker(*command, "--stop-at", 2)
        (run / "summary.json").unlink()  # as while the new run trains
        before = files_under(run)
        old.terminate()
        old.send_signal(signal.SIGCONT)
        assert "was deleted or moved" in old.communicate(timeout=60)[1] and old.returncode == 1
    finally:
        old.kill()
    assert files_under(run) == before


def test_an_llmc_run_stops_when_its_folder_is_moved(stoker, byte_shards, run, tmp_path):
    stoker(
        "train",
        "gpt2",
        *SMALL[1:],
        "model.heads=2",
        "train.steps=1",
        "--data",
        byte_shards,
        "--out",
        tmp_path / "model",
    )
    shards = ("-i", byte_shards / "text_train.bin", "-j", byte_shards / "text_val.bin")
    flags = ("-e", tmp_path / "model", "-o", run, "-b", 2, "-t", 16, "-x", 100_000, "-s", 0)
    process = start(stoker, "llmc", *shards, *flags, "train.device=cpu")
    try:
        next(line for line in process.stdout if line.startswith("step"))
        run.rename(tmp_path / "moved")
        assert "was deleted or moved" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 1 and not run.exists()


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (("train.warmup=0.6",), "train.warmup"),
        (("optim.warmup_steps=5", "optim.schedule=wsd"), "optim.warmup_steps"),
        (
            ("optim.warmup_steps=2", "optim.warmdown=1", "train.seconds=60", "--stop-at", 3),
            "optim.warmup_steps",
        ),
        (("train.warmup=0.3", "optim.warmdown=0.7"), None),
        (("train.warmup=0.9", "optim.schedule=cosine"), None),
    ],
)
def test_a_warm_up_that_overlaps_the_warm_down_is_pointed_out(stoker, command, settings, key):
    lines = [line for line in stoker(*command, *settings).stderr.splitlines() if "jumps" in line]
    assert [key in line and "optim.warmdown" in line for line in lines] == ([True] if key else [])


def test_a_clock_that_ends_inside_the_warm_up_is_pointed_out(stoker, byte_shards, run):
    command = ("train", *SMALL, "--data", byte_shards, "--out", run, "train.seconds=0.01")
    assert "never reached optim.lr" in stoker(*command, "optim.warmup_steps=1M").stderr


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("where", ["first weight", "last weight", "settings"])
def test_a_damaged_model_is_refused_and_then_written_again(stoker, command, run, tmp_path, where):
    stoker(*command)
    model = run / "model.safetensors"
    sound = model.read_bytes()
    positions = {"first weight": read_header(model)[1], "last weight": -4}
    flip_byte(model, positions.get(where, sound.index(b"logit_cap = 15") + 13))
    export = ("export", run, "--to", "hf", "--out", tmp_path / "hf")
    assert "model.safetensors is damaged" in stoker.refuses(*export)
    stoker(*command)
    assert model.read_bytes() == sound


@pytest.mark.parametrize("kind", ["safetensors", "hf"])
def test_a_damaged_export_is_refused(stoker, byte_shards, run, tmp_path, kind):
    stoker(
        "train",
        "llama",
        *SMALL[1:],
        "model.heads=2",
        "train.steps=1",
        "--data",
        byte_shards,
        "--out",
        run,
    )
    stoker("export", run, "--to", kind, "--out", f"{tmp_path}/out/")
    flip_byte(tmp_path / "out" / "model.safetensors", -4)
    assert "is damaged" in stoker.refuses("eval", tmp_path / "out", "--data", byte_shards)


@pytest.mark.parametrize("checksum", ["kept", "absent"])
def test_a_model_that_another_program_saved_again_opens(stoker, command, run, tmp_path, checksum):
    stoker(*command)
    with safe_open(run / "model.safetensors", "np") as file:
        metadata = file.metadata()
    if checksum == "absent":
        del metadata["stoker.checksum"], metadata["stoker.model_hash"]
    weights = load_file(run / "model.safetensors")
    weights["embed"] /= 2
    save_file(weights, tmp_path / "edited", metadata)
    stoker("export", tmp_path / "edited", "--to", "safetensors", "--out", tmp_path / "out")
    assert (load_file(tmp_path / "out")["embed"] == weights["embed"]).all()
