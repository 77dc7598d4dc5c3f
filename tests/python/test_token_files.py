"""Files of token ids: nanoGPT's, NumPy's, and shards that are damaged or do not belong."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest

from data_folders import files_in, read_ids
from runs import SMALL, outcome, read_steps, start, wait_for_step, write_shard


@pytest.fixture
def train(stoker, tmp_path):
    def run(data, out="run", **options):
        command = ("train", *SMALL, "train.steps=3", "--data", data, "--out", out)
        return stoker(*command, cwd=tmp_path, **options).stderr

    return run


@pytest.fixture
def prepared(prose_shards, tmp_path):
    return shutil.copytree(prose_shards, tmp_path / "prepared")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("form", ["nanoGPT", "uint16", "int32", "int64"])
def test_other_tools_tokens_give_the_same_run_and_shards(stoker, train, prepared, tmp_path, form):
    ids = {split: read_ids(prepared, split) for split in ("train", "val")}
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    if form == "nanoGPT":
        for split in ids:
            ids[split].tofile(theirs / f"{split}.bin")
        (theirs / "meta.pkl").write_bytes(pickle.dumps(MakesAFolder()))
        (theirs / "prepare.py").write_text("print('their script')")
    else:
        np.save(theirs / "web_val_000000.npy", ids["val"].astype(form))
        np.save(theirs / "web_train_000001.npy", ids["train"][:1000].astype(form).reshape(10, 100))
        np.save(theirs / "web_train_000002.npy", ids["train"][1000:].astype(form))
    train(prepared, "ours")
    train(theirs)
    assert outcome(tmp_path / "run")[0] == outcome(tmp_path / "ours")[0]
    stoker("prepare", theirs, "--tokenizer", "bytes", "--out", "out", cwd=tmp_path)
    assert files_in(tmp_path / "out") == files_in(prepared)
    assert not (tmp_path / "unpickled").exists()


def test_bare_ids_are_copied_when_their_size_is_named(stoker, train, tmp_path):
    ids = np.arange(70_000, 72_000, dtype="<u4")
    (tmp_path / "theirs").mkdir()
    ids.tofile(tmp_path / "theirs/train.bin")
    assert "--format uint32" in train("theirs", status=2)
    command = ("prepare", "theirs/train.bin", "--format", "uint32", "--out", "out")
    assert "vocab: 72000\n" in stoker(*command, cwd=tmp_path).stdout
    assert np.array_equal(read_ids(tmp_path / "out", "train"), ids[:1900])
    assert np.array_equal(read_ids(tmp_path / "out", "val"), ids[1900:])
    assert "--tokenizer" in stoker.refuses(*command, "--tokenizer", "bytes", cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("train.npy", np.ones(99, np.float32), "float32 values"),
        ("train.npy", np.array([MakesAFolder()]), "cannot be read as a NumPy array"),
        ("train.npy", np.array([5, 6, -100] * 30), "position 2 has id -100"),
        ("train.npy", np.array([5, 2**32 + 5] * 30), "position 1 has id 4294967301"),
        ("train.npy", np.ones(99, ">u2"), "unusual type or order"),
        ("tokens.npy", np.ones(99, "<u2"), "holds token ids"),
        ("train.bin", b"Plain words.\n" * 20, "holds text"),
        ("train.bin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("train.bin", b"a\0b", "cut short"),
        ("train.bin", bytes(1024) + b"a\0" * 99, "not a token shard"),
    ],
    ids=range(10),
)
def test_what_is_not_ids_is_refused(train, tmp_path, name, contents, cause):
    path = tmp_path / "data" / name
    path.parent.mkdir()
    path.write_bytes(contents) if isinstance(contents, bytes) else np.save(path, contents)
    assert cause in train("data", status=2)
    assert not (tmp_path / "unpickled").exists()


def test_whole_words_choose_the_split(train, tmp_path):
    for name, tokens in {"train_medieval": 100, "webtrain": 20, "webval": 30, "x_test": 7}.items():
        write_shard(tmp_path / "data" / f"{name}.bin", [1] * tokens)
    log = train("data")
    assert "120 tokens to train on and 30 to validate on" in log
    assert "x_test.bin" in log
    write_shard(tmp_path / "data/retrieval.bin", [1] * 9)
    assert "retrieval.bin does not say which split" in train("data", "other", status=2)


def test_a_shard_that_was_not_prepared_with_the_others_is_refused(train, prepared):
    write_shard(prepared / "train_000007.bin", [1] * 99)
    assert "train_000007.bin was not prepared with" in train(prepared, status=2)
    (prepared / "prepared.json").unlink()
    train(prepared)


def test_a_broken_copy_is_found_with_whatever_the_folder_records(train, prepared):
    shard, record = prepared / "train_000000.bin", prepared / "prepared.json"
    sound = shard.read_bytes()
    broken = sound[: len(sound) // 2].ljust(len(sound), b"\0")
    shard.write_bytes(broken)
    assert "train_000000.bin is damaged" in train(prepared, status=2)

    manifest = json.loads(record.read_text())
    del manifest["shard_checksums"]
    record.write_text(json.dumps(manifest))
    assert "is damaged" in train(prepared, status=2)
    shard.write_bytes(sound)
    assert "warning" not in train(prepared)

    record.unlink()
    shard.write_bytes(broken)
    assert "train_000000.bin ends in a long run of id 0" in train(prepared, "other")


def test_a_shard_named_by_itself_is_held_to_its_folders_checksums(stoker, prepared, tmp_path):
    sound = shutil.copytree(prepared, tmp_path / "sound") / "train_000000.bin"
    shard = prepared / "train_000000.bin"
    contents = bytearray(shard.read_bytes())
    contents[-2] ^= 1
    shard.write_bytes(contents)
    assert f"{shard} is damaged" in stoker.refuses("prepare", sound, shard, "--out", tmp_path / "a")
    flags = ("-i", shard, "-j", sound, "-e", "d6", "-t", 2, "-b", 1, "-x", 1, "train.device=cpu")
    assert f"{shard} is damaged" in stoker.refuses("llmc", *flags)
    stoker("prepare", sound, "--out", tmp_path / "a")


def test_a_shard_cut_short_under_a_run_ends_it_with_a_checkpoint(stoker, prepared, tmp_path):
    run, shard = tmp_path / "run", prepared / "train_000000.bin"
    command = ("train", *SMALL, "train.steps=1e6", "--data", prepared, "--out", run)
    sound = shard.read_bytes()
    with start(stoker, *command) as process:
        wait_for_step(process, run, 2)
        shard.write_bytes(b"")
        assert "train_000000.bin was changed" in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    shard.write_bytes(sound)
    done = len(read_steps(run))
    assert f"resuming after step {done}," in stoker(*command, "--stop-at", done + 1).stderr
