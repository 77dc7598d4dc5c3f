"""The frontier preset sizes itself, keeps that size, and works with every command."""

import json
import tomllib

import numpy as np
import pytest

from runs import read_steps, read_summary, write_shard

QUICK = ("model.context=32", "train.batch_tokens=256", "eval.tokens=512", "train.device=cpu")


@pytest.fixture(scope="module")
def sized(stoker):
    def sizes(*settings, gpu="h100"):
        text = stoker("plan", "frontier", "--config", "--gpu", gpu, *settings).stdout
        config = tomllib.loads(text)
        model = config["model"]
        weights = 12 * model["layers"] * model["width"] ** 2
        return {"weights": weights, "batch": config["train"]["batch_tokens"]} | model

    return sizes


@pytest.mark.parametrize(
    "budgets",
    [
        [f"train.seconds={seconds}" for seconds in (0.1, 3, 40, 300, 7200)],
        [f"train.tokens={tokens}" for tokens in ("10k", "10M", "100M", "300M", "10B")],
    ],
)
def test_a_larger_budget_gets_a_larger_model_and_batch(sized, budgets):
    sizes = [sized(budget) for budget in budgets]
    for name in ("weights", "batch"):
        values = [size[name] for size in sizes]
        assert values == sorted(set(values)), name
    assert sizes[1]["ngram_rows"] < sizes[2]["ngram_rows"]
    assert sizes[-1]["ngram_rows"] >= 2**17


def test_a_slower_or_smaller_card_gets_less(sized):
    whole = sized()
    assert sized("--gpus", 8)["weights"] > whole["weights"]
    assert sized(gpu="l4")["weights"] < whole["weights"]
    capped = sized("train.memory_gib=16")
    assert capped["weights"] == whole["weights"]
    assert 0 < capped["ngram_rows"] < whole["ngram_rows"]
    assert sized("train.memory_gib=1")["weights"] < whole["weights"]


@pytest.mark.parametrize(("gpu", "budget"), [("h100", "1d"), ("l4", "1h"), ("rtx 3090", "5m")])
def test_the_choice_fits_the_card_without_recomputing(stoker, gpu, budget):
    result = stoker(
        "plan", "frontier", "--gpu", gpu, "--json", f"train.seconds={budget}", status=None
    )
    if "a build with CUDA" in result.stderr or "this build" in result.stderr:
        pytest.skip("this build cannot plan for that card")
    plan = json.loads(result.stdout)
    assert (plan["fits"], plan["recompute"]) == (True, "none")


def test_data_that_is_read_many_times_gets_a_small_model_and_no_tables(stoker, sized, byte_shards):
    on_little = sized("--data", byte_shards)
    assert on_little["weights"] < sized()["weights"] / 50
    assert on_little["ngram_rows"] == 0
    assert (
        "repeats its data" in stoker("plan", "frontier", "--config", "--data", byte_shards).stderr
    )
    assert sized("--data", byte_shards, "train.tokens=90k")["ngram_rows"] > 0


def test_what_the_user_sets_is_kept(sized):
    size = sized("model.layers=3", "model.ngram_rows=1000", "train.batch_tokens=32k")
    assert (size["layers"], size["ngram_rows"], size["batch"]) == (3, 1000, 32768)
    assert size["width"] == sized()["width"]


def test_a_resume_keeps_sizes_that_would_now_be_chosen_otherwise(stoker, tmp_path):
    write_shard(tmp_path / "data" / "text_train.bin", np.arange(2_000_000) % 251)
    settings = ("frontier", "--data", tmp_path / "data", *QUICK, "train.tokens=2M")
    settings, run, cap = (*settings, "model.vocab=256"), tmp_path / "run", "train.memory_gib=0.13"
    stoker("train", *settings, "--out", run, "--stop-at", 1)
    begun = tomllib.loads((run / "config.toml").read_text())["model"]
    now = tomllib.loads(stoker("plan", *settings, cap, "--config").stdout)["model"]
    assert now["width"] < begun["width"]
    stoker("train", *settings, cap, "--out", run, "--stop-at", 2)
    assert tomllib.loads((run / "config.toml").read_text())["model"] == begun
    assert len(read_steps(run)) == 2


def test_its_runs_evaluate_sample_and_show_their_tables(stoker, prose_shards, tmp_path):
    settings = (*QUICK, "train.steps=60", "model.ngram_rows=512")
    log = stoker("train", "frontier", "--data", prose_shards, "--out", tmp_path, *settings).stderr
    assert "of up to 512 rows" in log
    steps = read_steps(tmp_path)
    assert steps[-1]["loss"] < steps[0]["loss"] - 2
    scored = stoker("eval", tmp_path, "--data", prose_shards, "--json", "eval.tokens=512")
    assert json.loads(scored.stdout)["val_loss"] == pytest.approx(
        read_summary(tmp_path)["val_loss"], abs=1e-4
    )
    text = stoker("sample", tmp_path, "--prompt", "Ba ", "--tokens", 20).stdout
    assert len(text) > 10
    assert "--to safetensors" in stoker.refuses(
        "export", tmp_path, "--to", "hf", "--out", tmp_path / "hf"
    )


def test_its_parts_are_refused_for_other_models_and_when_misspelt(stoker):
    assert "model.family=frontier" in stoker.refuses("plan", "tiny", "model.match=8")
    assert "model.value_ngrams" in stoker.refuses("plan", "frontier", "model.value_ngrams=two")
