"""Sparse tables, growing steps and averaged weights, across resumes, branches and ranks."""

import numpy as np
import pytest

from runs import SMALL, checkpoints, outcome, read_metrics, read_steps, read_summary, read_tensors

# Steps of 3, 6 and 12 sequences.
GROWING = (
    "train.batch_tokens=192",
    "train.tokens=1920",
    "train.batch_doublings=2",
    "train.window_doublings=1",
    "train.growth=0.5",
)
EVERYTHING = (
    *GROWING,
    "model.family=frontier",
    "model.ngram_rows=101",
    "model.input_ngrams=2",
    "model.value_ngrams=30",
    "model.match=4",
    "optim.average=0.4",
    "optim.muon_warmdown=0.9",
    "optim.table_lr=0.02",
    "optim.epsilon=1e-5",
    "train.warmup=0.3",  # or a spike in the gradient magnifies the order of sums
    "train.micro_batch=1",
)


@pytest.fixture(scope="module")
def train(stoker, byte_shards):
    def run(folder, *settings):
        stoker("train", "--data", byte_shards, "--out", folder, *SMALL, *settings)
        return folder

    return run


@pytest.fixture(scope="module")
def whole(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), *EVERYTHING, "train.deterministic=true")


def test_a_growing_batch_reads_the_rows_of_a_fixed_one(train, tmp_path):
    frozen = ("optim.kind=adamw", "optim.lr=0", "model.head_std=1", "train.window_doublings=0")
    growing = read_steps(train(tmp_path / "a", *GROWING, *frozen))
    fixed = read_steps(train(tmp_path / "b", *GROWING, *frozen, "train.batch_doublings=0"))
    sizes = np.diff([0] + [step["tokens"] for step in growing])
    assert list(sizes) == [48] * 10 + [96] * 5 + [192] * 5
    each_quarter = np.repeat([step["loss"] for step in growing], sizes // 48)
    by_batch = each_quarter.reshape(-1, 4).mean(axis=1)
    assert by_batch == pytest.approx([step["loss"] for step in fixed], abs=1e-5)
    assert read_summary(tmp_path / "a")["total_tokens_M"] == pytest.approx(1920e-6)


def test_the_model_is_the_mean_of_the_last_steps_weights(train, tmp_path):
    settings = ("train.steps=10", "checkpoint.every_steps=1", "checkpoint.keep=3")
    last = [read_tensors(path) for path in checkpoints(train(tmp_path / "a", *settings))]
    averaged = train(tmp_path / "b", *settings, "optim.average=0.25")
    for name, tensor in read_tensors(averaged / "model.safetensors").items():
        assert not np.allclose(tensor, last[-1][name], atol=1e-6), name
        assert np.allclose(tensor, np.mean([step[name] for step in last], axis=0), atol=1e-6), name


def test_a_resume_keeps_every_bit(train, whole, tmp_path):
    # Inside a batch, where a stage begins, and inside the mean.
    for step in (3, 10, 13, 18):
        train(tmp_path, *EVERYTHING, "train.deterministic=true", "--stop-at", step)
    assert outcome(train(tmp_path, *EVERYTHING, "train.deterministic=true")) == outcome(whole)


@pytest.mark.parametrize("zero", [0, 1])
def test_ranks_train_as_one_and_resume_on_another_number(train, whole, tmp_path, zero):
    train(tmp_path, *EVERYTHING, f"train.zero={zero}", "--gpus", 2, "--stop-at", 18)
    train(tmp_path, *EVERYTHING, f"train.zero={zero}", "--gpus", 3)
    for name in ("loss", "grad_norm", "val_loss"):
        ours, theirs = ([x[name] for x in read_metrics(r) if name in x] for r in (tmp_path, whole))
        assert ours == pytest.approx(theirs, abs=1e-4), name
    ours, theirs = (read_tensors(checkpoints(run)[-1]) for run in (tmp_path, whole))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert np.linalg.norm(ours[name] - tensor) <= 1e-3 * np.linalg.norm(tensor), name
    assert read_summary(tmp_path)["weights_agree"]


def test_a_longer_branch_stays_grown_and_may_begin_to_average(stoker, train, byte_shards, tmp_path):
    parent = train(tmp_path / "a", *GROWING)
    branch = ("--from", parent, "--data", byte_shards, "--out", tmp_path / "b", "--gpus", 2)
    stoker("train", *branch, "train.tokens=7680", "optim.average=0.9")
    tokens = [step["tokens"] for step in read_steps(tmp_path / "b")]
    assert tokens == list(range(1920 + 192, 7681, 192))
    assert read_summary(tmp_path / "b")["val_loss"] < read_summary(parent)["val_loss"]


def test_a_batch_that_cannot_be_halved_is_refused(stoker):
    message = stoker.refuses("plan", *SMALL, "train.batch_doublings=2")
    assert "train.batch_doublings" in message
    assert "train.batch_tokens=128" in message
