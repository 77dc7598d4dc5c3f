"""Loading and exporting Hugging Face models, against transformers itself."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from foreign_files import CONTEXT, VOCAB, losses_of, roughened, small_gpt2
from runs import write_shard
from stoker import InputError, load

CPU = {"train.device": "cpu"}
TOKENS = np.random.default_rng(0).integers(VOCAB, size=CONTEXT + 1).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_theta": 500.0, "original_max_position_embeddings": 32}


def small_llama(kind="llama", **options):
    torch.manual_seed(0)
    options |= {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "hidden_size": 32}
    options |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, intermediate_size=40, **options)
    return roughened(AutoModelForCausalLM.from_config(config))


def small_gemma(**options):
    """Its last layer is windowed, as that of Gemma 3 1B is."""
    usual = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 7}
    usual |= {"head_dim": 16, "query_pre_attn_scalar": 5}
    return small_llama("gemma3_text", **usual | options)


def assert_same_losses(folder, model, tokens=TOKENS):
    truth = losses_of(model, tokens).detach()
    np.testing.assert_allclose(load(folder).token_losses(tokens, CPU), truth, atol=1e-4)


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "build",
    [
        small_gpt2,
        lambda: small_gpt2(n_inner=24, tie_word_embeddings=False),
        lambda: small_llama(head_dim=16, attention_bias=True, mlp_bias=True),
        lambda: small_llama(tie_word_embeddings=True, rope_parameters=dict(LLAMA3)),
        lambda: small_llama(rope_parameters={"rope_type": "linear", "factor": 3.0}),
        lambda: small_llama("mistral"),
        lambda: small_llama("qwen2"),
        lambda: small_gpt2(activation_function="gelu"),
        lambda: small_llama("qwen3", head_dim=16),
        small_gemma,
        lambda: small_gemma(
            rope_scaling={"rope_type": "linear", "factor": 8.0},
            sliding_window=4096,
            final_logit_softcapping=3.0,
            tie_word_embeddings=False,
        ),
    ],
    ids=[
        *("gpt2", "untied-gpt2", "biased", "tied-llama3", "linear", "mistral", "qwen2"),
        *("exact-gelu", "qwen3", "gemma3", "scaled-gemma3"),
    ],
)
def test_a_sharded_model_loads_and_exports_unchanged(build, tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    assert (tmp_path / "in" / "model.safetensors.index.json").exists()
    assert_same_losses(tmp_path / "in", model)

    again = AutoModelForCausalLM.from_pretrained(load(tmp_path / "in").export(tmp_path, to="hf"))
    torch.testing.assert_close(losses_of(again, TOKENS), losses_of(model, TOKENS))


def test_a_gemma_config_of_transformers_4_loads(stoker, tmp_path):
    small_gemma().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"sliding_window_pattern": 2, "rope_theta": 300.0, "rope_local_base_freq": 20.0}
    config |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"cache_implementation": "hybrid"}))
    assert_same_losses(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert "warning" not in stoker("plan", "--init", tmp_path, "--config").stderr


def test_a_stored_model_lists_a_later_key_only_if_it_uses_it(tmp_path):
    """The first release refuses a key that it does not know."""
    for kind in ("llama", "qwen3"):
        small_llama(kind, head_dim=8).save_pretrained(tmp_path / kind)
        stored = load(tmp_path / kind).export(tmp_path / f"{kind}.safetensors", to="safetensors")
        with safe_open(stored, "np") as file:
            config = file.metadata()["stoker.model"]
        assert ("qk_gain" in config) == (kind == "qwen3")
        assert "full_last_layer" not in config


def test_half_precision_and_a_file_without_the_head_load(tmp_path):
    model = small_gpt2().half()
    model.transformer.save_pretrained(tmp_path)
    assert_same_losses(tmp_path / "model.safetensors", model.float())


@pytest.mark.parametrize(
    ("build", "changes", "named"),
    [
        (small_gpt2, {"activation_function": "quick_gelu"}, "activation_function"),
        (small_gpt2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (small_gpt2, {"model_type": "gemma"}, "model_type"),
        (small_gpt2, {"n_head": 0}, "n_head"),
        (small_gpt2, {"n_embd": "wide"}, "n_embd"),
        (small_gpt2, {"n_layer": 3}, "h.2"),
        (small_gpt2, {"n_layer": 1}, "h.1"),
        (small_gpt2, {"n_inner": 8}, "c_fc"),
        (small_llama, {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_scaling"),
        (small_llama, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (small_llama, {"sliding_window": 8}, "sliding_window"),
        (small_llama, {"mlp_bias": True}, "mlp_bias"),
        (small_llama, {"auto_map": {"AutoConfig": "theirs.Config"}}, "auto_map"),
        (small_llama, {"is_causal": False}, "is_causal"),
        (small_llama, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (small_llama, {"quantization_config": {"bits": 4}}, "quantization_config"),
        (lambda: small_llama("qwen3"), {"attention_bias": True}, "attention_bias"),
        (small_gemma, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (small_gemma, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (small_gemma, {"layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_what_would_change_the_logits_is_refused_by_name(build, changes, named, tmp_path):
    build().save_pretrained(tmp_path)
    edit_config(tmp_path, changes)
    with pytest.raises(InputError, match=named):
        load(tmp_path)


def test_an_index_names_only_files_beside_it(stoker, tmp_path):
    small_gpt2().config.save_pretrained(tmp_path)
    assert "save_pretrained" in stoker.refuses("sample", tmp_path)
    index = {"weight_map": {"wte.weight": "../model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "in the same folder" in stoker.refuses("sample", tmp_path)


MIXED = "model.norm=layer model.qk_norm=true model.tied_head=true model.document_separator=101"
MIXED += " model.rotary_scaling=llama3 model.rotary_factor=4 model.rotary_original_context=16"
QWEN3 = "llama model.qk_norm=true model.qk_gain=true"
GEMMA = f"{QWEN3} model.norm=rms_plus_one model.mlp=geglu model.branch_norm=true model.window=5"
GEMMA += " model.scaled_embed=true model.window_pattern=SL model.full_last_layer=false"
GEMMA += " model.window_rotary_base=50"


@pytest.mark.parametrize(
    ("settings", "model_type"),
    [
        ("gpt2", "gpt2"),
        ("llama", "llama"),
        ("llama model.qkv_bias=true", "qwen2"),
        ("autoresearch model.kv_heads=1 model.window=5", "stoker"),
        (f"llama {MIXED}", "stoker"),
        (QWEN3, "qwen3"),
        (GEMMA, "gemma3_text"),
        (f"{GEMMA} model.attention_scale=0.6", "stoker"),
        (f"{QWEN3} model.norm=layer model.mlp=gelu_exact", "stoker"),
    ],
    ids=[
        "gpt2",
        "llama",
        "qkv-bias",
        "autoresearch",
        "mixed",
        "qwen3",
        "gemma3",
        "near-gemma3",
        "near-qwen3",
    ],
)
def test_a_trained_model_exports(settings, model_type, stoker, prose, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    text, run, folder = tmp_path / "text.txt", tmp_path / "run", tmp_path / "hf"
    text.write_text(prose[:20_000])
    settings += " model.layers=3 model.width=32 model.heads=2 model.context=64 model.vocab=300"
    settings += " train.steps=12 train.batch_tokens=256 train.warmup=0 optim.lr=0.02"
    stoker("train", *settings.split(), "train.device=cpu", "--data", text, "--out", run)
    stoker("export", run, "--to", "hf", "--out", folder)

    options = {"trust_remote_code": model_type == "stoker"}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    assert model.config.model_type == model_type
    assert model_type != "gpt2" or model.config.n_ctx == 64
    prompt = prose[:40] + " 12345 I'M é"
    encoded = tokenizer(prompt, return_tensors="pt")
    tokens = encoded.input_ids[0].tolist()
    assert tokens == [299, *load(run).encode(prompt)]
    for source in (run, folder):
        assert_same_losses(source, model, [*tokens[:20], 101, *tokens[20:]])

    greedy = model.generate(**encoded, max_new_tokens=8, do_sample=False)[0, len(tokens) :]
    assert load(folder).sample(prompt, tokens=8, temperature=0) == tokenizer.decode(greedy)
    assert "pick another --out" in stoker.refuses("export", run, "--to", "hf", "--out", run)


def test_fine_tuning_starts_from_the_models_loss(stoker, tmp_path):
    model = small_gpt2()
    model.save_pretrained(tmp_path / "in")
    data = tmp_path / "data"
    write_shard(data / "train.bin", TOKENS)
    settings = ("train.steps=1", f"train.batch_tokens={CONTEXT}", "train.device=cpu")
    paths = ("--init", tmp_path / "in", "--data", data, "--out", tmp_path / "run")
    assert "without dropout" in stoker("train", *settings, *paths).stderr
    line = json.loads((tmp_path / "run" / "metrics.jsonl").read_text())
    assert line["loss"] == pytest.approx(losses_of(model, TOKENS).mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: small_gpt2(activation_function="gelu"),
        lambda: small_llama("qwen3", head_dim=16),
        lambda: small_gemma(pad_token_id=None),
    ],
    ids=["exact-gelu", "qwen3", "gemma3"],
)
def test_fine_tuning_takes_the_step_that_torch_takes(build, stoker, tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "in")
    write_shard(tmp_path / "data" / "train.bin", TOKENS)
    # So large an epsilon makes a step follow the gradient's size, and not only its sign.
    settings = f"train.steps=1 train.batch_tokens={CONTEXT} train.device=cpu train.warmup=0"
    settings += " optim.schedule=constant optim.lr=0.1 optim.epsilon=1 optim.clip=0"
    settings += " optim.weight_decay=0"
    paths = ("--init", tmp_path / "in", "--data", tmp_path / "data", "--out", tmp_path / "run")
    stoker("train", *settings.split(), *paths)
    losses_of(model, TOKENS).mean().backward()
    torch.optim.Adam(model.parameters(), lr=0.1, eps=1).step()
    assert_same_losses(tmp_path / "run", model)


@pytest.mark.skipif(not os.environ.get("STOKER_TEST_HUB"), reason="set STOKER_TEST_HUB: 800 MB")
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_hub_model_behaves_as_in_transformers(name, stoker, shared, tmp_path):
    text = (shared / "data" / "tiny_shakespeare.txt").read_text()[:20_000]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text).input_ids
    assert load(name).encode(text) == tokens

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    length = min(model.config.max_position_embeddings, 2048)
    with torch.no_grad():
        rows = [losses_of(model, tokens[at : at + length + 1]) for at in range(0, 2048, length)]
    write_shard(tmp_path / "val.bin", tokens[:2049])
    settings = (f"train.sequence_length={length}", "train.device=cpu")
    loss = json.loads(stoker("eval", name, *settings, "--data", tmp_path, "--json").stdout)[
        "val_loss"
    ]
    print(name, "loss", loss, "against", torch.cat(rows).mean().item())
    assert loss == pytest.approx(torch.cat(rows).mean().item(), abs=1e-3)

    encoded = tokenizer(text[:60], return_tensors="pt")
    greedy = tokenizer.decode(model.generate(**encoded, max_new_tokens=24, do_sample=False)[0])
    ours = stoker("sample", name, "--prompt", text[:60], "--tokens", 24, "--temperature", 0)
    assert ours.stdout == greedy + "\n"
