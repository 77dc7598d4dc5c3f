"""New runs that go on from another: --from, and --init with or without its recipe."""

import shutil
import tomllib

import numpy as np
import pytest

from runs import (
    SMALL,
    checkpoints,
    outcome,
    read_steps,
    read_summary,
    read_tensors,
    write_byte_shards,
)

ADAMW = ("optim.kind=adamw", "optim.lr=0.01")


@pytest.fixture
def train(stoker, byte_shards, tmp_path):
    def train(name, *more, data=byte_shards, status=0):
        return stoker(
            "train", "--data", data, "--out", tmp_path / name, *more, status=status
        ).stderr

    return train


def steps_of(run):
    return [
        [line[name] for name in ("step", "loss", "grad_norm", "lr")] for line in read_steps(run)
    ]


def config_of(run):
    return tomllib.loads((run / "config.toml").read_text())


def assert_same_ending(branch, planned, after):
    assert steps_of(branch) == steps_of(planned)[after:] != []
    assert read_summary(branch)["val_loss"] == read_summary(planned)["val_loss"]
    np.testing.assert_equal(*(read_tensors(checkpoints(run)[-1]) for run in (branch, planned)))


@pytest.mark.parametrize("recipe", [(), ADAMW], ids=["muon", "adamw"])
@pytest.mark.parametrize("schedule", ["wsd", "trapezoid"])
def test_an_annealed_branch_is_the_run_that_was_planned_so(train, tmp_path, recipe, schedule):
    common = (*SMALL, *recipe, "train.steps=20", "train.warmup=0.1")
    anneal = (f"optim.schedule={schedule}", "optim.warmdown=0.25")
    train("planned", *common, *anneal)
    train("trunk", *common, "optim.schedule=constant", "--stop-at", 15)
    train("branch", "--from", tmp_path / "trunk", *anneal)
    assert_same_ending(tmp_path / "branch", tmp_path / "planned", after=15)
    assert read_summary(tmp_path / "branch")["branch_step"] == 15


@pytest.mark.parametrize(("schedule", "held"), [("wsd", 9), ("trapezoid", 6)])
def test_a_finished_run_is_extended_from_before_its_warm_down(train, tmp_path, schedule, held):
    common = (*SMALL, *ADAMW, f"optim.schedule={schedule}")
    train("long", *common, "train.steps=40", "train.warmup=0.05")
    train("short", *common, "train.steps=10", "train.warmup=0.2", "checkpoint.before_warmdown=on")
    rates = [line["lr"] for line in read_steps(tmp_path / "short")]
    assert rates[held] < rates[held - 1] == 0.01
    kept = tmp_path / "short" / "before_warmdown.safetensors"
    train("extended", "--from", kept, "train.steps=40")
    assert_same_ending(tmp_path / "extended", tmp_path / "long", after=held)


def test_a_branch_on_other_data_is_the_mixture_that_was_planned_so(train, stoker, prose, tmp_path):
    for name, text in [("web", prose), ("books", prose.upper())]:
        stoker("prepare", "-", "--out", tmp_path / name, "--tokenizer", "bytes", input=text)
    (tmp_path / "plan.toml").write_text(
        'sources = { web = "web", books = "books" }\n'
        "[[stages]]\nweights = { web = 1 }\n"
        f"[[stages]]\nfrom_tokens = {15 * 96}\nweights = {{ books = 1 }}\n"
    )
    common, anneal = (*SMALL, "train.steps=20"), ("optim.schedule=wsd", "optim.warmdown=0.25")
    train("planned", *common, *anneal, data=tmp_path / "plan.toml")
    train("trunk", *common, "optim.schedule=constant", "--stop-at", 15, data=tmp_path / "web")
    log = train(
        "branch", "--from", tmp_path / "trunk", *anneal, "eval.at_start=on", data=tmp_path / "books"
    )
    assert "step 15  validation loss" in log
    assert_same_ending(tmp_path / "branch", tmp_path / "planned", after=15)


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_a_run_that_lost_its_checkpoints_does_not_forget_its_start(train, tmp_path, loss):
    train("first", *SMALL, "train.steps=1")
    recipe, start = (*SMALL, "train.steps=4"), ("--init", tmp_path / "first")
    train("run", *recipe, *start, "--stop-at", 2)
    before = steps_of(tmp_path / "run")
    (checkpoint,) = checkpoints(tmp_path / "run")
    if loss == "deleted":
        checkpoint.unlink()
    else:
        checkpoint.write_bytes(checkpoint.read_bytes()[:-8] + bytes(8))
        (tmp_path / "run" / "summary.json").unlink()  # as after a kill
    assert f"began from {tmp_path / 'first'}" in train("run", *recipe, status=2)
    train("run", *recipe, *start)
    assert steps_of(tmp_path / "run")[:2] == before


def test_a_finished_run_is_extended_from_its_end(train, tmp_path):
    train("a", *SMALL, "train.steps=4")
    assert f"--from {tmp_path / 'a'}" in train("a", *SMALL, "train.steps=9", status=2)
    assert "train.steps=8" in train("b", "--from", tmp_path / "a", status=2)
    log = train("b", *SMALL, "--from", tmp_path / "a", "train.steps=9")
    assert "train.steps: was 4, is now 9" in log
    assert [line["step"] for line in read_steps(tmp_path / "b")] == [5, 6, 7, 8, 9]


def test_other_data_is_read_from_its_start_with_the_moments_kept(train, tmp_path, prose):
    other = write_byte_shards(tmp_path / "other", prose.upper())
    train("trunk", *SMALL, *ADAMW, "train.steps=5")
    # At a rate of 0 the weights stand still, so equal losses mean equal rows.
    still = ("optim.lr=0", "optim.beta1=0.9")
    train("branch", "--from", tmp_path / "trunk", *still, "train.steps=7", data=other)
    train(
        "fresh", "--init", tmp_path / "trunk", "--keep-recipe", *still, "train.steps=2", data=other
    )
    ours, theirs = ([step[1] for step in steps_of(tmp_path / run)] for run in ("branch", "fresh"))
    assert ours == theirs
    trunk, branch, fresh = (
        read_tensors(checkpoints(tmp_path / run)[-1])["adam_m.head"]
        for run in ("trunk", "branch", "fresh")
    )
    np.testing.assert_allclose(branch, 0.81 * trunk + fresh, atol=1e-7)
    assert np.abs(trunk).max() > 1e-3


def test_a_branch_resumes_whatever_becomes_of_its_parent(train, tmp_path, prose):
    other = write_byte_shards(tmp_path / "other", prose.upper())
    trunk = (*SMALL, "train.steps=30", "train.warmup=0.1")
    branch = ("--from", tmp_path / "trunk", "train.steps=13")
    train("trunk", *trunk, "--stop-at", 5)
    train("whole", *branch, data=other)
    train("parts", *branch, "--stop-at", 7, data=other)
    train("trunk", *trunk, "--stop-at", 9)
    train("parts", *branch, "--stop-at", 9, data=other)
    newer = checkpoints(tmp_path / "trunk")[-1]
    assert "began from" in train("parts", "--from", newer, data=other, status=2)
    shutil.rmtree(tmp_path / "trunk")
    train("parts", *branch, "--stop-at", 11, data=other)
    train("parts", data=other)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_three_ranks_branch_as_one_does(train, tmp_path, prose):
    other = write_byte_shards(tmp_path / "other", prose.upper())
    train("trunk", *SMALL, *ADAMW, "train.steps=9", "--stop-at", 4)
    train("one", "--from", tmp_path / "trunk", data=other)
    train("three", "--from", tmp_path / "trunk", "--gpus", 3, data=other)
    np.testing.assert_allclose(steps_of(tmp_path / "three"), steps_of(tmp_path / "one"), rtol=1e-4)


@pytest.mark.parametrize("start", [("--from",), ("--keep-recipe", "--init")], ids=["from", "init"])
@pytest.mark.parametrize(
    ("first", "context", "length"), [("auto", 32, 32), ("auto", 8, 8), (8, 32, 8)]
)
def test_sequences_follow_a_new_context(train, tmp_path, start, first, context, length):
    train("trunk", *SMALL, "train.steps=2", f"train.sequence_length={first}")
    command = ("next", *start, tmp_path / "trunk", "train.steps=4", f"model.context={context}")
    train(*command, "--stop-at", 3)
    train(*command)
    assert config_of(tmp_path / "next")["train"]["sequence_length"] == length


def test_what_a_branch_cannot_do_is_named(train, tmp_path):
    trunk = tmp_path / "trunk"
    train("trunk", *SMALL, "train.steps=9", "--stop-at", 2)
    train("bare", *SMALL, "train.steps=1", "checkpoint.keep=0")
    for more, expected in [
        (("--from", trunk, "train.batch_tokens=192"), "train.batch_tokens: was 96, is now 192"),
        (("--from", trunk, "optim.kind=adamw"), "optim.kind"),
        (("--from", trunk, "model.layers=1"), "model.layers"),
        (("--from", trunk, "gpt2"), "the preset gpt2"),
        (("--from", trunk, "--init", trunk), "keep one"),
        (("--from", tmp_path / "bare"), "use --init"),
        (("--from", tmp_path / "bare" / "model.safetensors"), "use --init"),
        (("--keep-recipe",), "needs --init"),
    ]:
        assert expected in train("branch", *more, status=2)
    assert not (tmp_path / "branch").exists()


@pytest.mark.parametrize("part", ["", "model.safetensors", "checkpoints/step_00000002.safetensors"])
def test_init_warns_of_each_setting_that_it_leaves_behind(train, tmp_path, part):
    train("first", *SMALL, "train.steps=2", "optim.lr=0.011", "train.seed=5")
    start = ("--init", tmp_path / "first" / part, "train.steps=3", "train.device=cpu")
    log = train("swapped", *start, "train.seed=6", "--stop-at", 0)
    assert "train.batch_tokens: was 96, is now 524288" in log and "--keep-recipe" in log
    assert "optim.lr: was 0.011, is now 0.04" in log and "train.seed" not in log

    assert "warning" not in train("kept", *start, "--keep-recipe", "--stop-at", 1)
    expected = config_of(tmp_path / "first")
    expected["train"]["steps"] = 3
    shutil.rmtree(tmp_path / "first")
    train("kept", *start, "--keep-recipe")
    assert config_of(tmp_path / "kept") == expected
    assert [line["step"] for line in read_steps(tmp_path / "kept")] == [1, 2, 3]
