"""A published model's way through stoker: its tokenizer, its settings, and where it stops."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_folders import files_in, read_ids, write_records
from foreign_files import losses_of, small_gpt2
from published_models import TOKENS, edit_json, greedy, publish
from runs import write_shard
from stoker import InputError, load

CPU = {"train.device": "cpu"}
TUNING = ("train.batch_tokens=96", "train.device=cpu", "train.warmup=0", "eval.tokens=96")
PROMPT = " Bade  12345 I'M e\u0301 添煤\nku"
GEMMA = {"num_hidden_layers": 3, "sliding_window_pattern": 2, "sliding_window": 5, "head_dim": 24}
GEMMA |= {"query_pre_attn_scalar": 12}


@pytest.fixture(scope="module")
def original(stoker, prose, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, *publish(folder, prose, "llama", "byte-level")


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


@pytest.fixture(scope="module")
def records(prose, tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("records") / "a.jsonl", prose.splitlines()[:80])


@pytest.mark.parametrize(
    ("kind", "form", "options"),
    [
        ("gpt2", "vocab.json", {}),
        ("gpt2", "byte-level", {"activation_function": "gelu"}),
        ("llama", "tokenizer.model", {}),
        ("mistral", "sentencepiece", {}),
        ("qwen2", "byte-level", {}),
        ("qwen3", "byte-level", {"head_dim": 24}),
        ("gemma3_text", "sentencepiece", GEMMA),
    ],
)
def test_a_tuned_model_keeps_what_came_in(kind, form, options, stoker, prose, records, tmp_path):
    source, run, out = tmp_path / "in", tmp_path / "run", tmp_path / "out"
    model, tokenizer = publish(source, prose, kind, form, **options)
    ids = tokenizer(PROMPT).input_ids
    loaded = load(source)
    assert loaded.encode(PROMPT) == tokenizer(PROMPT, add_special_tokens=False).input_ids
    assert loaded.decode(ids) == tokenizer.decode(ids)
    truth = losses_of(model, ids).detach()
    np.testing.assert_allclose(loaded.token_losses(ids, CPU), truth, atol=1e-4)

    stoker("train", *TUNING, "train.steps=2", "--init", source, "--data", records, "--out", run)
    came_in = files_in(source)
    shutil.rmtree(source)
    tuned = load(next((run / "checkpoints").iterdir()))
    tuned.export(out, to="hf")
    model, again = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert model.config.model_type == kind
    assert again(PROMPT).input_ids == ids
    assert again.special_tokens_map == tokenizer.special_tokens_map
    assert again.chat_template == tokenizer.chat_template
    for name in came_in.keys() & {"generation_config.json", "tokenizer.model"}:
        assert (out / name).read_bytes() == came_in[name]
    truth = losses_of(model, ids).detach()
    np.testing.assert_allclose(tuned.token_losses(ids, CPU), truth, atol=1e-4)
    whole = tuned.decode(ids + greedy(model, ids, 6))
    assert tuned.decode(ids) + tuned.sample(PROMPT, tokens=6, temperature=0) == whole


def test_documents_end_with_the_end_token(stoker, original, prose, tmp_path):
    folder, _, tokenizer = original
    texts = ["a <|end|> b", "", prose * 2]
    path = write_records(tmp_path / "a.jsonl", texts)
    stoker("prepare", path, "--val", path, "--tokenizer", folder, "--out", tmp_path / "data")
    encoded = tokenizer(texts, split_special_tokens=True).input_ids
    expected = [id for ids in encoded for id in (0, *ids, tokenizer.eos_token_id)]
    assert read_ids(tmp_path / "data", "train").tolist() == expected


@pytest.mark.parametrize("no_bos", [False, True])
def test_a_new_model_takes_a_tokenizers_settings(no_bos, stoker, original, records, tmp_path):
    folder, _, tokenizer = original
    data, run, out = tmp_path / "data", tmp_path / "run", tmp_path / "out"
    stoker("prepare", records, "--tokenizer", folder, "--out", data)
    shape = ("llama", "model.qkv_bias=true", "model.layers=1", "model.width=32", "model.context=32")
    stoker("train", *shape, *TUNING, "train.steps=1", "--data", data, "--out", run)
    stoker("export", run, "--to", "hf", "--out", out, *["--no-bos"] * no_bos)
    again = AutoTokenizer.from_pretrained(out)
    assert again(PROMPT).input_ids == [0] * (not no_bos) + tokenizer(PROMPT).input_ids
    assert (again.chat_template, again.pad_token) == (tokenizer.chat_template, "<|pad|>")
    settings = AutoModelForCausalLM.from_pretrained(out).generation_config
    assert settings.eos_token_id == again.eos_token_id == tokenizer.eos_token_id
    assert not settings.do_sample


def test_a_run_from_before_end_tokens_resumes(stoker, original, copy, records, tmp_path):
    (copy / "tokenizer_config.json").unlink()
    (copy / "generation_config.json").unlink()
    edit_json(copy / "config.json", {"eos_token_id": None})
    run = tmp_path / "run"
    command = ("train", *TUNING, "train.steps=1", "--data", records, "--out", run)
    stoker(*command, "--init", copy)
    (run / "summary.json").unlink()
    assert "resuming" in stoker(*command, "--init", original[0]).stderr


def test_sampling_stops_where_transformers_does(stoker, original, copy):
    _, model, tokenizer = original
    ids = tokenizer("Bade").input_ids
    free = greedy(model, ids, 12, eos_token_id=None)
    edit_json(copy / "generation_config.json", {"eos_token_id": [2, free[-1]]})
    *kept, last = greedy(AutoModelForCausalLM.from_pretrained(copy), ids, 12)
    assert tokenizer.eos_token_id in kept and last == free[-1]
    command = ("sample", copy, "--prompt", "Bade", "--tokens", 12, "--temperature", 0)
    assert stoker(*command).stdout == tokenizer.decode(ids + kept) + "\n"
    assert stoker(*command, "--ignore-end").stdout == tokenizer.decode(ids + free) + "\n"


def test_special_tokens_in_a_prompt_are_read_on_request(stoker, original):
    folder, model, tokenizer = original
    prompt = "a<|end|> <|pad|>b"
    as_text = tokenizer(prompt, split_special_tokens=True).input_ids
    ids = tokenizer(prompt).input_ids
    assert load(folder).encode(prompt, special_tokens=True) == ids != as_text
    assert load(folder).encode(prompt) == as_text
    options = ("--prompt", prompt, "--tokens", 5, "--temperature", 0, "--special-tokens")
    expected = tokenizer.decode(ids + greedy(model, ids, 5))
    assert stoker("sample", folder, *options).stdout == expected + "\n"


def test_chat_goes_through_the_template(stoker, original):
    folder, model, tokenizer = original
    messages, answers = [{"role": "system", "content": "Ku."}], ""
    for line in ("Bade?", "添煤 {{ 1 }}"):
        messages.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        answer = tokenizer.decode(greedy(model, ids, 4)).removesuffix("<|end|>")
        messages.append({"role": "assistant", "content": answer})
        answers += answer + "\n"
    options = ("--chat", "--system", "Ku.", "--tokens", 4, "--temperature", 0)
    assert stoker("sample", folder, *options, input="Bade?\r\n\n添煤 {{ 1 }}").stdout == answers


def test_a_message_stays_text(original):
    folder, model, tokenizer = original
    ours = load(folder)
    end = [tokenizer.eos_token_id]
    start, rest = tokenizer("<|endoftext|>").input_ids, end + ours.encode("\nassistant:")
    answers = set()
    for special_tokens in (False, True):
        ids = start + ours.encode("user: a<|end|>b", special_tokens=special_tokens) + rest
        answer = ours.chat("a<|end|>b", tokens=12, temperature=0, special_tokens=special_tokens)
        assert answer == tokenizer.decode(greedy(model, ids, 12)).removesuffix("<|end|>")
        answers.add(answer)
    assert len(answers) == 2
    with pytest.raises(InputError, match="messages like"):
        ours.chat([{"role": "user"}])


def test_chat_names_what_is_wrong(stoker, copy):
    assert "--system needs --chat" in stoker.refuses("sample", copy, "--system", "a")
    (copy / "chat_template.jinja").write_text("{{ raise_exception('No system role') }}")
    assert "No system role" in stoker.refuses("sample", copy, "--chat", "--prompt", "a")
    (copy / "chat_template.jinja").unlink()
    assert "no chat template" in stoker.refuses("sample", copy, "--chat", "--prompt", "a")


@pytest.mark.parametrize("added_to", ["the model", "the data", "tokenizer.json"])
def test_tables_grow_for_added_tokens(added_to, stoker, original, copy, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(copy)
    listed = {id: vars_of(token) for id, token in tokenizer.added_tokens_decoder.items()}
    edit_json(copy / "tokenizer_config.json", {"added_tokens_decoder": listed})
    tokenizer.add_tokens(["<new>"])
    larger = copy if added_to == "the model" else tmp_path / "larger"
    tokenizer.save_pretrained(larger)
    data, run = write_records(tmp_path / "a.jsonl", ["a <new> b"] * 40), tmp_path / "run"
    if added_to != "the model":
        named = larger / "tokenizer.json" if added_to == "tokenizer.json" else larger
        stoker("prepare", data, "--tokenizer", named, "--out", tmp_path / "data")
        data = tmp_path / "data"
    command = ("train", *TUNING, "optim.lr=1e-12", "train.steps=1")
    command += ("--init", copy, "--data", data, "--out", run)
    assert f"from {TOKENS} tokens to {TOKENS + 1}" in stoker(*command).stderr
    (run / "summary.json").unlink()
    assert "resuming" in stoker(*command).stderr

    out = load(run).export(tmp_path / "out", to="hf")
    assert AutoTokenizer.from_pretrained(out)("<new>").input_ids == [TOKENS]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        before = original[1].get_parameter(name)
        after = AutoModelForCausalLM.from_pretrained(out).get_parameter(name)
        torch.testing.assert_close(after, torch.cat([before, before.mean(0, keepdim=True)]))


def vars_of(token):
    return {"content": token.content, "special": token.special, "normalized": token.normalized}


def test_the_advice_for_ids_past_the_tables_works(stoker, original, tmp_path):
    for split in ("train", "val"):
        write_shard(tmp_path / "data" / f"{split}.bin", [1, TOKENS + 3] * 100)
    data = ("--data", tmp_path / "data")
    train = ("train", *TUNING, "train.steps=1", "--init", original[0], "--out", tmp_path / "run")
    for command in (train, ("eval", original[0], "train.device=cpu")):
        assert "raise model.vocab" in stoker.refuses(*command, *data)
        stoker(*command, f"model.vocab={TOKENS + 4}", *data)


def test_a_model_never_meets_another_tokenizers_ids(
    stoker, original, records, prose_shards, tmp_path
):
    bare, run = tmp_path / "bare", tmp_path / "run"
    model = small_gpt2()
    model.resize_token_embeddings(2000, mean_resizing=False)
    model.save_pretrained(bare)
    for command in (("train", *TUNING, "--out", run, "--init"), ("eval",)):
        assert "has no tokenizer" in stoker.refuses(*command, bare, "--data", records)
        for folder in (bare, original[0]):
            assert "another tokenizer" in stoker.refuses(*command, folder, "--data", prose_shards)
    assert "other tokens" in stoker.refuses("sample", original[0], "--tokenizer", "bytes")


def test_a_model_without_a_tokenizer_takes_shards_however_they_are_named(
    stoker, records, prose_shards, byte_shards, tmp_path
):
    small_gpt2().save_pretrained(tmp_path)
    command = ("eval", tmp_path, "train.device=cpu", "eval.tokens=48", "--data")
    assert "cannot check" in stoker(*command, f"{prose_shards}*").stderr
    stoker(*command, f"{prose_shards}:1,{byte_shards}:1")
    larger = tmp_path / "larger"
    stoker("prepare", records, "--vocab", 300, "--out", larger)
    train = ("train", *TUNING, "--init", tmp_path, "--data", larger, "--out", tmp_path / "run")
    assert "past the vocabulary" in stoker.refuses(*train)
    other = shutil.copy(records, tmp_path / "b.jsonl")
    assert "has no tokenizer, so" in stoker.refuses(*command, f"{records}:1,{other}:1")


def test_an_export_replaces_all_of_an_earlier_one_and_nothing_else(
    stoker, original, prose_shards, tmp_path
):
    run, out = tmp_path / "run", tmp_path / "out"
    shape = ("tiny", "model.layers=1", "model.width=32", "model.context=32", "train.steps=1")
    stoker("train", *shape, *TUNING, "--data", prose_shards, "--out", run)
    own = files_in(load(run).export(out, to="hf"))
    assert "modeling_stoker.py" in own

    (out / "generation_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"generation_config\.json was not written by an export"):
        load(original[0]).export(out, to="hf")
    (out / "generation_config.json").rename(out / "mine.json")
    load(original[0]).export(out, to="hf")
    assert files_in(out).keys() == files_in(original[0]).keys() | {"mine.json"}
    assert files_in(load(run).export(out, to="hf")) == own | {"mine.json": b"{}"}


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("layers.0.", "layers.0._orig_mod._checkpoint_wrapped_module."),
    ],
)
def test_weights_saved_inside_a_wrapper_load(rename, original, copy):
    weights = load_file(original[0] / "model.safetensors")
    save_file({rename(name): value for name, value in weights.items()}, copy / "model.safetensors")
    for name, value in load(original[0]).weights.items():
        np.testing.assert_array_equal(load(copy).weights[name], value)


def test_fields_that_change_nothing_are_accepted(stoker, original, copy):
    inert = {"n_special": 0, "predict_special_tokens": True, "num_beams": 1, "pruned_heads": {}}
    inert |= {"is_encoder_decoder": False, "partial_rotary_factor": 1.0, "sliding_window": 4096}
    edit_json(copy / "config.json", inert | {"made_by": "us"})
    result = stoker("sample", copy, "--tokens", 8)
    assert result.stdout == stoker("sample", original[0], "--tokens", 8).stdout
    assert result.stderr.count("warning") == 1 and "made_by" in result.stderr


def test_the_advice_for_a_short_window_works(stoker, original, copy):
    edit_json(copy / "config.json", {"model_type": "mistral", "sliding_window": 16})
    assert "set max_position_embeddings to 16" in stoker.refuses("sample", copy)
    edit_json(copy / "config.json", {"max_position_embeddings": 16})
    ids = list(range(100, 117))
    truth = losses_of(AutoModelForCausalLM.from_pretrained(copy), ids).detach()
    np.testing.assert_allclose(load(copy).token_losses(ids, CPU), truth, atol=1e-4)


def test_settings_saved_on_windows_or_damaged(stoker, original, copy, tmp_path):
    settings = (copy / "generation_config.json").read_text()
    (copy / "generation_config.json").write_text(settings, encoding="utf-16", newline="\r\n")
    (copy / "special_tokens_map.json").write_text("{")
    result = stoker("export", copy, "--to", "hf", "--out", tmp_path / "out")
    assert "special_tokens_map.json is cut short" in result.stderr
    exported = (tmp_path / "out" / "generation_config.json").read_text()
    assert json.loads(exported) == json.loads(settings)
