"""The nanochat preset: its dial, its mathematics, and the commands that take its runs."""

import json
import tomllib

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import runs

SMALL = (
    *("nanochat", "model.layers=3", "model.width=32", "model.head_size=16", "model.context=24"),
    *("model.window=5", "train.batch_tokens=48", "train.device=cpu"),
)


def config_of(stoker, *settings):
    return tomllib.loads(stoker("plan", "nanochat", *settings, "--config").stdout)


@pytest.mark.parametrize(
    ("layers", "width", "batch", "steps", "rate", "decay"),
    [
        (12, 768, 2**19, 2520, 0.02, 0.28),
        (13, 896, 2**19, 3538, 0.02, 0.199407),
        (24, 1536, 2**20, 8352, 0.0282843, 0.0597384),
    ],
)
def test_the_depth_sets_the_rest(stoker, layers, width, batch, steps, rate, decay):
    config = config_of(stoker, f"model.layers={layers}")
    model, optim, train = config["model"], config["optim"], config["train"]
    assert (model["width"], model["heads"], model["window"]) == (width, width // 128, 512)
    assert (train["batch_tokens"], train["steps"]) == (batch, steps)
    assert (optim["lr"], optim["weight_decay"]) == pytest.approx((rate, decay), rel=1e-5)


def test_what_is_set_stays_and_the_rest_follows_it(stoker, tmp_path):
    settings = ("model.layers=12", "train.batch_tokens=128k", "optim.lr=0.03", "train.seconds=9")
    config = config_of(stoker, *settings)
    assert (config["optim"]["lr"], config["optim"]["embed_lr"]) == (0.03, 0.15)
    assert (config["train"]["steps"], config["train"]["seconds"]) == (0, 9)
    written = tmp_path / "config.toml"
    written.write_text(stoker("plan", "nanochat", *settings, "--config").stdout)
    assert tomllib.loads(stoker("plan", written, "--config").stdout) == config


@pytest.fixture(scope="module")
def start(stoker, prose_shards, tmp_path_factory):
    """The starting weights: a warm-up as a share of the budget begins at a rate of zero."""
    run = tmp_path_factory.mktemp("start")
    stoker("train", *SMALL, "train.steps=1", "train.warmup=1", "--data", prose_shards, "--out", run)
    return load_file(run / "model.safetensors")


def test_starting_values(start):
    assert start["residual_scale"] == pytest.approx([1.15, 1.1, 1.05])
    assert start["embed_scale"] == pytest.approx([0.2, 0.125, 0.05])
    assert (start["smear_scale"][0], start["backout_scale"][0]) == pytest.approx((0, 0.2))
    for gate in ("smear_gate", "layers.2.value_gate"):
        assert 0 <= start[gate].min() < 0.005 < 0.015 < start[gate].max() <= 0.02
    deviations = {"embed": 0.8, "head": 0.001, "layers.0.q": 32**-0.5, "layers.0.out": 0}
    deviations |= {"layers.1.up": 0.4 * 32**-0.5, "layers.2.value_embed": 32**-0.5}
    assert {name: start[name].std() for name in deviations} == pytest.approx(deviations, rel=0.05)


@pytest.mark.parametrize("fuse", ["true", "false"])
def test_six_steps_follow_the_reference(stoker, start, prose, tmp_path, fuse):
    reference = pytest.importorskip("nanochat_reference")
    noise = np.random.default_rng(0)
    weights = {name: w + 0.1 * noise.standard_normal(w.shape, "f4") for name, w in start.items()}
    save_file(weights, tmp_path / "init.safetensors")
    data, run = runs.write_byte_shards(tmp_path / "data", prose), tmp_path / "run"
    rates = ("optim.lr=0.02", "optim.embed_lr=0.05", "optim.head_lr=0.008")
    rates += ("optim.residual_scale_lr=0.005", "optim.embed_scale_lr=0.05")
    stoker(
        *("train", *SMALL, *rates, "model.vocab=257", "train.steps=6", f"train.fuse={fuse}"),
        *("optim.warmup_steps=2", "optim.muon_momentum_steps=2", "optim.weight_decay=0.5"),
        *("optim.epsilon=1e-5", "data.order=sequential", "--init", tmp_path / "init.safetensors"),
        *("--data", data, "--out", run),
    )
    config = tomllib.loads((run / "config.toml").read_text())
    losses, truth = reference.train(weights, list(prose.encode()[2000:]), config)
    assert [line["loss"] for line in runs.read_steps(run)] == pytest.approx(losses, abs=2e-5)
    ours = load_file(run / "model.safetensors")
    assert max(runs.relative_error(ours[name], truth[name]) for name in truth) < 1e-4


def test_a_run_resumes_and_every_command_knows_its_model(stoker, prose_shards, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train = ("train", *SMALL, "train.steps=6", "--data", prose_shards, "--out")
    stoker(*train, whole)
    stoker(*train, parts, "--stop-at", 3)
    stoker(*train, parts)
    assert runs.outcome(parts) == runs.outcome(whole)

    alone = tmp_path / "alone.safetensors"
    stoker("export", whole, "--to", "safetensors", "--out", alone)
    scores = json.loads(stoker("eval", alone, "--data", prose_shards, "--json").stdout)
    assert scores["val_loss"] == pytest.approx(runs.read_summary(whole)["val_loss"], abs=1e-5)
    assert stoker("sample", alone, "--prompt", "Ba", "--tokens", 5).stdout.startswith("Ba")
    for other in ("hf", "llmc"):
        assert "hold" in stoker.refuses("export", alone, "--to", other, "--out", tmp_path / other)


def test_a_sweep_must_set_the_budget_that_its_candidates_share(stoker, prose_shards, tmp_path):
    file = tmp_path / "sweep.toml"
    file.write_text(f'base = "nanochat"\ndata = "{prose_shards}"\n[grid]\nmodel.layers = [1, 2]\n')
    assert "set train.tokens" in stoker.refuses("sweep", file, "--out", tmp_path / "out")
