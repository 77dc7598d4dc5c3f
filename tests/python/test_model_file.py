"""`stoker train model.py` and `stoker.train(module)`."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import runs
import stoker as package
from conftest import ROOT

EXAMPLE = ROOT / "examples" / "model.py"
BUDGET = ("train.steps=400", "train.deterministic=true", "checkpoint.every_steps=10")
OWN = ("module.leak=0.1", "module.dropout=0.1")
SHAPE = {"layers": 2, "width": 32, "heads": 2, "head_size": 16, "hidden": 128, "context": 16}


def example(file=EXAMPLE, **own):
    torch.manual_seed(0)
    return runpy.run_path(str(file))["build"](SimpleNamespace(**SHAPE, vocab=257), **own)


def small(*changes):
    return package.Config("tiny", dict(one.split("=") for one in (*runs.SMALL[1:], *changes)))


@pytest.fixture(scope="module")
def finished(stoker, prose_shards, tmp_path_factory):
    """A run that was killed, and resumed from a moved file, which has since been deleted."""
    folder = tmp_path_factory.mktemp("model_file")
    rest = (*runs.SMALL, *BUDGET, *OWN, "--data", prose_shards, "--out", folder / "run")
    process = runs.start(stoker, "train", EXAMPLE, *rest)
    runs.wait_for_step(process, folder / "run", 35, timeout=300)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    file = shutil.copy(EXAMPLE, folder / "it's a #model.py")
    assert "resuming after step" in stoker("train", file, *rest).stderr
    file.unlink()
    return folder / "run"


def train_example(module, data, out):
    groups = runpy.run_path(str(EXAMPLE))["groups"](module)
    package.train(module, settings=small(*BUDGET), groups=groups, data=data, out=out)


def test_a_killed_run_ends_with_the_same_bits(prose_shards, finished, tmp_path):
    train_example(example(leak=0.1, dropout=0.1), prose_shards, tmp_path)
    assert runs.outcome(tmp_path)[0] == runs.outcome(finished)[0]
    undisturbed, resumed = (load_file(run / "model.safetensors") for run in (tmp_path, finished))
    assert resumed.keys() == undisturbed.keys()
    assert all(resumed[name].tobytes() == undisturbed[name].tobytes() for name in resumed)


def test_the_folder_works_without_the_file_or_python(stoker, prose_shards, finished, tmp_path):
    alone = {"STOKER_PYTHON": "/bin/false"}
    scored = json.loads(
        stoker("eval", finished, "--data", prose_shards, "--json", env=alone).stdout
    )
    assert scored["val_loss"] == pytest.approx(runs.read_summary(finished)["val_loss"], rel=1e-4)
    assert scored["val_loss"] < 3
    assert stoker("sample", finished, "--tokens", 40, "--ignore-end", env=alone).stdout.strip()
    further = ("--from", finished, "--data", prose_shards, "--out", tmp_path, "train.steps=410")
    stoker("train", *further, env=alone)
    assert runs.read_summary(tmp_path)["model_hash"] == runs.read_summary(finished)["model_hash"]


def test_the_stored_model_is_the_module_in_evaluation_mode(finished):
    stored, module = package.load(finished), example(leak=0.1, dropout=0.1).eval()
    module.load_state_dict({name: torch.from_numpy(x) for name, x in stored.weights.items()})
    ids = torch.tensor([[*b"Zabu temo kiva ru"]])
    want = module(ids[:, :-1], ids[:, 1:]).item()
    assert np.mean(stored.token_losses(ids[0].tolist())) == pytest.approx(want, rel=1e-5)

    logits = []
    module.head.register_forward_hook(lambda _, __, result: logits.append(result))
    prompt = torch.tensor([[256, *b"Zabu temo"]])
    module(prompt, prompt)
    assert stored.sample("Zabu temo", tokens=1, temperature=0) == chr(logits[0][0, -1].argmax())


def test_a_changed_model_is_refused_with_the_difference(stoker, prose_shards, finished, tmp_path):
    lines = EXAMPLE.read_text().split("\n")
    number = next(i for i, line in enumerate(lines) if "hidden.square()" in line)
    lines[number] = lines[number].replace("hidden.square()", "(hidden - 0.5).square()")
    (tmp_path / "edited.py").write_text("\n".join(lines))
    with pytest.raises(package.InputError, match="holds a run of another model") as refusal:
        train_example(
            example(tmp_path / "edited.py", leak=0.1, dropout=0.1), prose_shards, finished
        )
    assert "\n  it computed square(" in str(refusal.value)
    assert f", 0.5) at {tmp_path / 'edited.py'}:{number + 1}" in str(refusal.value)

    rest = (*runs.SMALL, *BUDGET, *OWN, "--data", prose_shards, "--out", finished)
    message = stoker.refuses("train", EXAMPLE, *rest, "module.recall_lr=0.2")
    assert "module.recall_lr: was 0.1, is now 0.2" in message


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (('"version": 1', '"version": 2'), "graph of version 2"),
        (('"op": "tanh"', '"op": "system"'), "a known op is missing"),
        (('"op": "parameter", "shape": [257,', '"op": "parameter", "shape": [9999999,'), "place"),
        (('"op": "matmul", "shape": [-1, 128]', '"op": "matmul", "shape": [-1, 256]'), "a shape"),
    ],
)
def test_a_wrong_stored_graph_is_refused(stoker, finished, tmp_path, change, said):
    model = finished / "model.safetensors"
    metadata = runs.read_header(model)[0]["__metadata__"]
    kept = {key: text for key, text in metadata.items() if "checksum" not in key}
    kept["stoker.graph"] = kept["stoker.graph"].replace('"op": "rsqrt"', '"op": "tanh"', 1)
    assert change[0] in kept["stoker.graph"]
    kept["stoker.graph"] = kept["stoker.graph"].replace(*change)
    save_file(load_file(model), tmp_path / "wrong.safetensors", kept)
    assert said in stoker.refuses("sample", tmp_path / "wrong.safetensors")


def test_settings_are_config_keys(stoker, finished, tmp_path):
    assert "[module]\ndropout = 0.1\nfile = " in (finished / "config.toml").read_text()
    (tmp_path / "c.toml").write_text('[module]\nfile = "m.py"\nname = "a \\"b\\""\nrate = 1e-3\n')
    given = package.settings.load_settings([str(tmp_path / "c.toml"), "module.on=true"], ROOT)
    own = {"file": str(tmp_path / "m.py"), "name": 'a "b"', "rate": 0.001, "on": True}
    assert given == {f"module.{key}": value for key, value in own.items()}
    assert "name that too" in stoker.refuses("plan", "module.leak=1")
    assert "m.py is not a file" in stoker.refuses("plan", tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("source", "settings", "said"),
    [
        ("print('hello')\nx = 1 / 0", {}, r"(?s)model\.py\", line 2.*ZeroDivisionError"),
        ("", {}, r"needs a function build\(config\)"),
        ("def build(config, gate=True): pass", {"gat": 1}, "its settings are module.gate"),
        ("def build(config, depth=2): pass", {"depth": 2.5}, "it must be a whole number"),
        ("def build(config): pass", {}, "must return an nn.Module"),
    ],
)
def test_mistakes_in_the_file_are_named(tmp_path, monkeypatch, source, settings, said):
    from stoker.module_file import save_module

    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    (tmp_path / "model.py").write_text(source)
    config = "train.seed = 0\nmodel.vocab = 9\nmodule.file = ''\n"
    config += "".join(f"module.{key} = {value}\n" for key, value in settings.items())
    with pytest.raises(package.InputError, match=said):
        save_module(str(tmp_path / "model.py"), config, str(tmp_path / "out"))


class Bigram(torch.nn.Module):
    def __init__(self, ending=lambda loss, logits: loss, vocab=257):
        super().__init__()
        self.table, self.ending = torch.nn.Embedding(vocab, 32), ending
        self.frozen = torch.nn.Embedding(vocab, 32).requires_grad_(False)
        self.turn = torch.nn.Parameter(torch.randn(32, 48) / 6)
        self.back = torch.nn.Linear(48, 32)

    def forward(self, tokens, targets):
        x = self.back((self.table(tokens) + self.frozen(tokens)).tanh() @ self.turn)
        logits = torch.nn.functional.linear(x, self.table.weight).flatten(0, 1)
        return self.ending(torch.nn.functional.cross_entropy(logits, targets.flatten()), logits)


def test_a_module_trains_as_in_pytorch_and_gets_its_weights(stoker, byte_shards, tmp_path):
    def ending(loss, logits):
        return loss + 0.01 * logits.logsumexp(-1).square().mean()

    def groups(one):
        first = {"params": [one.table.weight, one.turn], "lr": 0.02, "betas": (0.7, 0.9)}
        return [first, {"params": [*one.back.parameters()], "lr": 0.005, "weight_decay": 0.5}]

    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(Bigram(ending))
    ours, theirs = modules
    recipe = ("optim.schedule=constant", "optim.beta1=0.9", "optim.epsilon=1e-6")
    settings = small("train.steps=3", "train.micro_batch=2", "data.order=sequential", *recipe)
    package.train(ours, settings=settings, groups=groups(ours), data=byte_shards, out=tmp_path)

    optimizer = torch.optim.AdamW(groups(theirs), betas=(0.9, 0.95), eps=1e-6, weight_decay=0)
    ids = torch.tensor(np.fromfile(byte_shards / "text_train.bin", "<u2", offset=1024).tolist())
    for step, line in enumerate(runs.read_steps(tmp_path)):
        rows = ids[96 * step : 96 * step + 97]
        loss = theirs(rows[:-1].view(6, 16), rows[1:].view(6, 16))
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("module", "groups", "said"),
    [
        (
            Bigram(lambda loss, x: loss + x.sort().values.mean()),
            [],
            r"(?s)sort.*test_model_file\.py",
        ),
        (Bigram(lambda loss, _: loss.square()), [], "a sum over the whole batch"),
        (Bigram(vocab=200), [], "room for 200 token ids.*model.vocab is 257"),
        (Bigram(), [{"params": ["trun"], "lr": 1}], "'trun', which is no parameter"),
        (Bigram(), [{"params": ["turn"], "lr": 1, "beta": 1}], "has no 'beta'"),
    ],
    ids=["op", "loss", "vocab", "name", "key"],
)
def test_what_cannot_be_trained_is_named(stoker, byte_shards, tmp_path, module, groups, said):
    with pytest.raises(package.InputError, match=said):
        package.train(module, settings=small(), groups=groups, data=byte_shards, out=tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_the_example_loop_learns(stoker, prose, tmp_path):
    (tmp_path / "prose.txt").write_text(prose)
    sizes = ("--steps=20", "--layers=1", "--heads=1", "--context=32", "--batch=8")
    command = [sys.executable, "-B", EXAMPLE.with_name("train.py"), tmp_path / "prose.txt", *sizes]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    first, last = (json.loads(line)["loss"] for line in lines)
    assert last < 0.7 * first
