"""nanochat's checkpoints, read and written."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import runs
from conftest import ROOT

torch = pytest.importorskip("torch")

CONFIG = {"sequence_len": 32, "vocab_size": 257, "n_layer": 2, "n_head": 2, "n_kv_head": 1}
CONFIG |= {"n_embd": 32, "window_pattern": "SL"}
SHAPES = {
    "transformer.wte.weight": ("embed", 320, 32),
    "lm_head.weight": ("head", 320, 32),
    "resid_lambdas": ("residual_scale", 2),
    "x0_lambdas": ("embed_scale", 2),
    "smear_gate.weight": ("smear_gate", 1, 24),
    "smear_lambda": ("smear_scale", 1),
    "backout_lambda": ("backout_scale", 1),
    "value_embeds.1.weight": ("layers.1.value_embed", 320, 16),
    "transformer.h.1.attn.ve_gate.weight": ("layers.1.value_gate", 1, 12),
} | {
    f"transformer.h.{layer}.{theirs}.weight": (f"layers.{layer}.{ours}", rows, cols)
    for layer in range(2)
    for theirs, ours, rows, cols in [
        ("attn.c_q", "q", 32, 32),
        ("attn.c_k", "k", 16, 32),
        ("attn.c_v", "v", 16, 32),
        ("attn.c_proj", "out", 32, 32),
        ("mlp.c_fc", "up", 128, 32),
        ("mlp.c_proj", "down", 32, 128),
    ]
}


class Marks:
    """Loading its pickle makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def state():
    torch.manual_seed(0)
    tensors = {name: 0.2 * torch.randn(shape) for name, (_, *shape) in SHAPES.items()}
    return tensors | {"transformer.wte.weight": tensors["transformer.wte.weight"].bfloat16()}


def write(base, state, step=100):
    folder = base / "base_checkpoints" / "d2"
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"model_{step:06}.pt")
    (folder / f"meta_{step:06}.json").write_text(json.dumps({"model_config": CONFIG}))
    return folder


def test_the_latest_step_is_read_and_written_back(stoker, state, prose_shards, tmp_path):
    write(tmp_path, {}, step=999_999)
    folder = write(tmp_path, {f"_orig_mod.{name}": w for name, w in state.items()}, step=1_000_000)
    (tmp_path / "tokenizer").mkdir()
    tokenizer = (prose_shards / "tokenizer.json").read_text()
    (tmp_path / "tokenizer" / "tokenizer.json").write_text(tokenizer)

    ours, out = tmp_path / "ours.safetensors", tmp_path / "out"
    stoker("export", folder, "--to", "safetensors", "--out", ours)
    tensors = load_file(ours)
    assert len(tensors) == len(SHAPES)
    for name, (own_name, *_) in SHAPES.items():
        np.testing.assert_array_equal(tensors[own_name], state[name][:257].float())

    out.mkdir()
    (out / "model_000000.pt").write_text("theirs")
    assert "another --out" in stoker.refuses("export", ours, "--to", "nanochat", "--out", out)
    (out / "model_000000.pt").unlink()
    stoker("export", ours, "--to", "nanochat", "--out", out)
    names = {path.name for path in out.iterdir()}
    assert names == {"meta_000000.json", "model_000000.pt", "tokenizer.json"}
    assert json.loads((out / "meta_000000.json").read_text())["model_config"] == CONFIG
    assert (out / "tokenizer.json").read_text() == tokenizer
    written = torch.load(out / "model_000000.pt", weights_only=True)
    for tensor in state.values():
        tensor[257:] = 0
    torch.testing.assert_close(written, state, rtol=0, atol=0, check_dtype=False)


def test_a_run_starts_from_one_and_no_pickle_runs(stoker, state, byte_shards, tmp_path):
    folder, run = write(tmp_path, state), tmp_path / "run"
    (folder / "tokenizer.pkl").write_bytes(pickle.dumps(Marks(tmp_path / "mark")))
    settings = ("train.steps=1", "train.batch_tokens=64", "train.device=cpu")
    init = ("--init", folder / "model_000100.pt")
    result = stoker("train", *settings, *init, "--data", byte_shards, "--out", run)
    assert "tokenizer.pkl is not read" in result.stderr
    assert runs.read_summary(run)["preset"] == "nanochat"

    write(tmp_path, state | {"smear_lambda": Marks(tmp_path / "mark")})
    assert "could run code" in stoker.refuses("eval", folder, "--data", byte_shards)
    assert not (tmp_path / "mark").exists()


def test_faults_are_named(state, tmp_path):
    from stoker.errors import InputError
    from stoker.nanochat_files import read_checkpoint

    def fault_of(folder):
        with pytest.raises(InputError) as error:
            read_checkpoint(str(folder / "model_000100.pt"), str(tmp_path / "converted"))
        return str(error.value)

    assert "unknown tensor 'x'" in fault_of(write(tmp_path, state | {"x": torch.ones(1)}))
    assert "not a model's state_dict" in fault_of(write(tmp_path, {"state": {}}))
    del state["smear_lambda"]
    folder = write(tmp_path, state)
    assert "no tensor 'smear_lambda'" in fault_of(folder)
    (folder / "model_000100.pt").write_bytes((folder / "model_000100.pt").read_bytes()[:9000])
    assert "damaged" in fault_of(folder)
    (folder / "meta_000100.json").write_text("{}")
    assert "lacks model_config.n_layer" in fault_of(folder)
    (folder / "meta_000100.json").unlink()
    assert "meta_000100.json" in fault_of(folder)


@pytest.mark.parametrize("change", ["model.family=decoder", "model.rotary_base=500"])
def test_another_model_is_not_written_as_nanochats(stoker, byte_shards, tmp_path, change):
    small = ("nanochat", *runs.SMALL[1:], "train.steps=1", change)
    stoker("train", *small, "--data", byte_shards, "--out", tmp_path / "run")
    refusal = stoker.refuses(
        "export", tmp_path / "run", "--to", "nanochat", "--out", tmp_path / "x"
    )
    assert "is another" in refusal
    assert not (tmp_path / "x").exists()


def test_the_docs_convert_a_tokenizer(stoker, prose, tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    pieces = [bytes([byte]) for byte in range(256)] + [b" b", b"ba", b" ba", b"12", b"23", b".\n"]
    encoding = tiktoken.Encoding(
        "made up",
        pat_str=r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s+",
        mergeable_ranks={piece: rank for rank, piece in enumerate(pieces)},
        special_tokens={"<|bos|>": len(pieces), "<|a|>": len(pieces) + 1},
    )
    (tmp_path / "tokenizer.pkl").write_bytes(pickle.dumps(encoding))
    page = (ROOT / "docs" / "nanochat.md").read_text()
    (script,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

    text, out = prose[:3000] + " 1 2312 é <|a|>", tmp_path / "data"
    (tmp_path / "text.txt").write_text(text)
    inputs = (tmp_path / "text.txt", "--val", tmp_path / "text.txt")
    stoker("prepare", *inputs, "--tokenizer", tmp_path / "tokenizer.json", "--out", out)
    ids = np.fromfile(next(out.glob("*val*.bin")), "<u2", offset=1024)
    assert ids.tolist() == [len(pieces), *encoding.encode_ordinary(text)]
