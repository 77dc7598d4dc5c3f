"""CORE on a made-up bundle, against the PyTorch reference of the model."""

import json
import random
import shutil
import tomllib

import pytest
from safetensors.numpy import load_file, save_file

import runs
from stoker.core_bundle import read_bundle
from stoker.errors import InputError

torch = pytest.importorskip("torch")
reference = pytest.importorskip("nanochat_reference")

RECIPE = (
    *("nanochat", "model.layers=2", "model.width=32", "model.head_size=16", "model.context=32"),
    *("model.window=8", "train.batch_tokens=384", "train.steps=60", "optim.warmup_steps=0"),
    *(
        "optim.head_lr=0.01",
        "optim.embed_lr=0.1",
        "optim.weight_decay=0",
        "train.device=cpu",
        "eval.tokens=64",
    ),
)
BOS, COUNT = 256, 24
TASKS = {  # type, examples, delimiter, chance in percent
    "pick": ("multiple_choice", 2, "\nA: ", 33.3),
    "fit": ("schema", 0, " ", 50),
    "finish": ("language_modeling", 1, "", 0),
}


def write_bundle(folder, prose):
    chance = random.Random(0)

    def text(most):
        start = chance.randrange(len(prose) - most)
        return prose[start : start + chance.randint(1, most)]

    def record(name):
        if name == "pick":
            choices = [letter + text(6) for letter in "bdé"]
            return {"query": text(20), "choices": choices, "gold": chance.randrange(3)}
        if name == "fit":
            contexts = [text(20) + letter for letter in chance.sample("ab", 2)]
            return {"context_options": contexts, "continuation": text(8), "gold": 1}
        return {"context": f" {text(20)}. ", "continuation": chance.choice(["\n", "\n", "\nx"])}

    (folder / "eval_data" / "made").mkdir(parents=True)
    listing, baselines, records = "icl_tasks:\n", "Eval Task,Other,Random baseline\n", {}
    for name, (kind, examples, delimiter, percent) in TASKS.items():
        listing += (
            f"- label: {name}\n  icl_task_type: {kind}\n  dataset_uri: made/{name}.jsonl\n"
            f"  num_fewshot: [{examples}]\n"
        )
        if delimiter != " ":
            listing += f"  continuation_delimiter: {json.dumps(delimiter)}\n"
        baselines += f'{name},"a, b",{percent}\n'
        records[name] = [record(name) for _ in range(COUNT)]
        lines = "".join(json.dumps(one) + "\n" for one in records[name])
        (folder / "eval_data" / "made" / f"{name}.jsonl").write_text(lines)
    (folder / "core.yaml").write_text(listing)
    (folder / "eval_meta_data.csv").write_text(baselines)
    return records


def pairs_of(record):
    if "query" in record:
        return [(record["query"], choice) for choice in record["choices"]]
    contexts = record.get("context_options") or [record["context"].strip()]
    return [(context, record["continuation"]) for context in contexts]


def shared_start(texts):
    return next(at for at in range(len(texts[0])) if len({text[at] for text in texts}) > 1)


def expected_scores(run, records, most=COUNT):
    weights = load_file(run / "model.safetensors")
    weights = {name: torch.tensor(tensor).double() for name, tensor in weights.items()}
    model = tomllib.loads((run / "config.toml").read_text())["model"]

    def answer(text, size):
        ids = torch.tensor([BOS, *text])
        return reference.logits(weights, ids[None, :-1], model)[0, -size:], ids[-size:]

    def is_right(kind, texts, record):
        if kind == "language_modeling":
            logits, ids = answer(texts[0], len(record["continuation"]))
            return torch.equal(logits.argmax(1), ids)
        sizes = [len(text) - shared_start(texts) for text in texts]
        if kind == "schema":
            sizes = [shared_start([text[::-1] for text in texts])] * len(texts)
        losses = [torch.nn.functional.cross_entropy(*one) for one in map(answer, texts, sizes)]
        return losses.index(min(losses)) == record["gold"]

    scores = {"core": 0}
    for name, (kind, examples, delimiter, percent) in TASKS.items():
        order = records[name].copy()
        random.Random(1337).shuffle(order)
        order, right = order[:most], 0
        for index, record in enumerate(order):
            shown = random.Random(1234 + index).sample(order[:index] + order[index + 1 :], examples)
            solved = [delimiter.join(pairs_of(one)[one.get("gold", 0)]) for one in shown]
            texts = ["\n\n".join([*solved, delimiter.join(p)]).encode() for p in pairs_of(record)]
            right += is_right(kind, texts, record)
        scores[f"core_{name}"] = right / most
        scores["core"] += (100 * right / most - percent) / (100 - percent) / len(TASKS)
    return scores


@pytest.fixture(scope="module")
def bundle(prose, tmp_path_factory):
    folder = tmp_path_factory.mktemp("core") / "eval_bundle"
    return folder, write_bundle(folder, prose)


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def run(request, stoker, prose_shards, bundle, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    periods = ("eval.every_steps=50", "eval.core_every_steps=40", "eval.core_questions=15")
    files = ("--data", prose_shards, "--out", out, "--core", bundle[0])
    stoker("train", *RECIPE, *periods, *files, "--gpus", request.param)
    return out


def test_training_scores_it_when_due_and_at_the_end(run, bundle):
    lines = [line for line in runs.read_metrics(run) if "val_loss" in line]
    assert [(line["step"], "core" in line) for line in lines] == [(40, 1), (50, 0), (60, 1)]
    expected = expected_scores(run, bundle[1], most=15)
    assert {name: lines[-1][name] for name in expected} == pytest.approx(expected)
    assert runs.read_summary(run)["core"] == pytest.approx(expected["core"])


@pytest.mark.parametrize("run", [1], indirect=True)
def test_eval_reads_every_question_of_a_folder_or_a_zip(stoker, run, bundle, tmp_path):
    folder, records = bundle
    expected = expected_scores(run, records)
    assert all(0 < expected[f"core_{name}"] < 1 for name in TASKS), expected
    for source in (folder, shutil.make_archive(tmp_path / "b", "zip", folder.parent)):
        result = stoker("eval", run, "--core", source, "--json", "train.device=cpu")
        assert json.loads(result.stdout) == pytest.approx(expected)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("run", [1], indirect=True)
def test_a_gpu_differs_by_a_close_call_at_most(stoker, run, bundle):
    result = stoker("eval", run, "--core", bundle[0], "--json", "train.device=cuda")
    expected = expected_scores(run, bundle[1])
    assert json.loads(result.stdout) == pytest.approx(expected, abs=1.5 / COUNT)


@pytest.mark.parametrize("run", [1], indirect=True)
def test_a_tie_is_no_right_answer(stoker, run, bundle, tmp_path):
    weights = load_file(run / "model.safetensors")
    save_file(weights | {"head": 0 * weights["head"]}, tmp_path / "flat.safetensors")
    for name in ("config.toml", "tokenizer.json"):
        shutil.copy(run / name, tmp_path)
    result = stoker("eval", tmp_path / "flat.safetensors", "--core", bundle[0], "--json")
    assert json.loads(result.stdout)["core_finish"] == 0


def test_learned_positions_cut_long_prompts(stoker, prose_shards, bundle, tmp_path):
    recipe = ("gpt2", *RECIPE[1:5], "train.batch_tokens=64", "train.steps=1", "train.device=cpu")
    result = stoker(
        "train", *recipe, "--data", prose_shards, "--out", tmp_path, "--core", bundle[0]
    )
    assert "over 32 tokens, and lose their start" in result.stderr
    assert "core" in runs.closing_block(result.stdout)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("core.yaml", "icl_tasks:", "icl_tasks: [", "core.yaml is damaged"),
        ("core.yaml", "schema", "essay", "fit has the type 'essay'"),
        ("core.yaml", "made/fit", "made/gone", r"cannot read .*gone\.jsonl"),
        ("core.yaml", "[2]", "[24]", "needs 24 others"),
        ("eval_meta_data.csv", "fit,", "fat,", "'Eval Task' is fit"),
        ("eval_data/made/fit.jsonl", '"gold": 1', '"gold": 2', "fit.jsonl, line 1: 'gold' is 2"),
        ("eval_data/made/pick.jsonl", "query", "ask", "line 1: .* needs 'query'"),
        ("eval_data/made/pick.jsonl", "}", "", "pick.jsonl, line 1"),
    ],
)
def test_a_fault_is_named(bundle, tmp_path, file, old, new, message):
    copy = shutil.copytree(bundle[0], tmp_path / "copy")
    (copy / file).write_text((copy / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        list(read_bundle(str(copy), 0))


def test_a_bundle_saved_on_windows_gives_the_same_prompts(bundle, tmp_path):
    copy = shutil.copytree(bundle[0], tmp_path / "copy")
    for file in copy.rglob("*.*"):
        file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert list(read_bundle(str(copy), 0)) == list(read_bundle(str(bundle[0]), 0))
