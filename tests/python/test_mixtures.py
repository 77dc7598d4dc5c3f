"""Training on several sources. tests/data/mixture_test.cpp has the shares and the rows."""

import json

import pytest

from data_folders import read_ids
from ranks import as_hosts, finish, started
from runs import SMALL, outcome, read_metrics, read_steps, write_shard

RECIPE = (*SMALL, "train.steps=8", "train.micro_batch=1", "eval.every_steps=4")
STAGES = """
[sources]
prose = "prose"
digits = "digits"

[[stages]]
weights = { prose = 1 }

[[stages]]
from_tokens = 384
weights = { prose = "25%", digits = 0.75 }
"""


@pytest.fixture
def mixed(stoker, prose_shards, tmp_path):
    folder = tmp_path / "mixed"
    folder.mkdir()
    (folder / "prose").symlink_to(prose_shards)
    digits = " ".join(str(n * n) for n in range(2000))
    stoker("prepare", "-", "--tokenizer", "bytes", "--out", folder / "digits", input=digits)
    (folder / "mixture.toml").write_text(STAGES)
    return folder


@pytest.fixture
def train(tmp_path):
    return lambda data, out="run": ("train", *RECIPE, "--data", data, "--out", tmp_path / out)


def losses(run):
    return [step["loss"] for step in read_steps(run)]


def test_weights_change_at_their_token_and_each_source_is_validated(stoker, train, mixed, tmp_path):
    log = stoker(*train(mixed / "mixture.toml")).stderr
    assert "digits 37.5%" in log
    stoker(*train(mixed / "digits", "digits"))
    stoker(*train(f"{mixed}/digits:1,{mixed}/prose:0", "listed"))
    assert losses(tmp_path / "listed") == losses(tmp_path / "digits")
    stoker(*train(mixed / "prose", "prose"))
    ours, alone = losses(tmp_path / "run"), losses(tmp_path / "prose")
    assert ours[:4] == alone[:4]
    assert ours[4] != alone[4]

    def score(data):
        return json.loads(stoker("eval", tmp_path / "run", "--data", data, "--json").stdout)

    last, whole = read_metrics(tmp_path / "run")[-1], score(mixed)
    for figure in ("val_loss", "val_bpb"):
        prose, digits = (score(mixed / name)[figure] for name in ("prose", "digits"))
        for scores in (last, whole):
            assert scores[f"{figure}_prose"] == pytest.approx(prose, abs=1e-5)
            assert scores[f"{figure}_digits"] == pytest.approx(digits, abs=1e-5)
            assert scores[figure] == pytest.approx(0.25 * prose + 0.75 * digits, abs=1e-5)


def test_ranks_and_a_resume_change_no_batch(stoker, train, mixed, tmp_path):
    stoker(*train(mixed))
    stoker(*train(mixed, "resumed"), "--stop-at", 5)
    stoker(*train(mixed, "resumed"))
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")
    with started(stoker, as_hosts(3, train(mixed, "ranks"), {"OMP_NUM_THREADS": 1})) as ranks:
        finish(ranks)
    assert losses(tmp_path / "ranks") == pytest.approx(losses(tmp_path / "run"), abs=1e-4)
    three, one = (read_metrics(tmp_path / name)[-1] for name in ("ranks", "run"))
    assert three["val_loss_digits"] == pytest.approx(one["val_loss_digits"], abs=1e-4)
    (mixed / "mixture.toml").write_text(STAGES.replace("384", "400"))
    assert "other data" in stoker.refuses(*train(mixed))


def test_texts_share_a_tokenizer_that_knows_them_all(stoker, train, tmp_path):
    (tmp_path / "a.txt").write_text("abc " * 500)
    (tmp_path / "b.txt").write_text("xyz " * 500)
    stoker(*train("a.txt:1,b.txt:1"), "model.vocab=300", cwd=tmp_path)
    tokenizer = json.loads((tmp_path / "run/tokenizer.json").read_text(encoding="utf-8"))
    assert {"Ġabc", "Ġxyz"} <= tokenizer["model"]["vocab"].keys()
    assert "val_loss_b" in read_metrics(tmp_path / "run")[-1]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("{ prose = 1 }", "{ prosa = 1 }", "line 6: prosa is not among the sources"),
        ("{ prose = 1 }", "{ prose = 0 }", "no source has a weight"),
        ("0.75", "-1", "the weight of digits"),
        ("0.75", "true", "the weight of digits"),
        ("384", "0.5", "from_tokens must be"),
        ("from_tokens", "from", "no key from here"),
        ("[sources]", "[sources", "line 2"),
        ('"digits"', '"absent"', "absent does not exist"),
        ('"digits"', '"."', "is a mixture itself"),
    ],
)
def test_a_mistake_in_the_file_is_named(stoker, train, mixed, right, wrong, message):
    (mixed / "mixture.toml").write_text(STAGES.replace(right, wrong))
    assert message in stoker.refuses(*train(mixed))


def test_sources_that_do_not_fit_together_are_refused(stoker, train, mixed, prose, tmp_path):
    def refusal(data):
        return stoker.refuses(*train(data), cwd=mixed)

    stoker("prepare", "-", "--vocab", 300, "--out", mixed / "a", input=prose)
    stoker("prepare", "-", "--vocab", 300, "--out", mixed / "b", input=prose.upper())
    assert "their tokenizers differ" in refusal("a:1,b:1")
    assert "b in a:1,b has no weight" in refusal("a:1,b")
    write_shard(mixed / "scores/val.bin", read_ids(mixed / "digits", "val"))
    assert "scores has no tokens to train on" in refusal("prose:1,scores:1")
    stoker(*train("prose:1,scores:0"), cwd=mixed)
    last = read_metrics(tmp_path / "run")[-1]
    assert last["val_loss"] == last["val_loss_prose"] != last["val_loss_scores"]
