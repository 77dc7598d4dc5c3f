"""Real models from the hub, against transformers and llama.cpp. Each check has a switch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_folders import read_conversations, write_conversations
from published_models import greedy, labelled, loss_on_answers
from runs import read_metrics
from stoker import load

pytestmark = pytest.mark.skipif(
    not os.environ.get("STOKER_TEST_HUB"), reason="set STOKER_TEST_HUB: 600 MB"
)

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
CHATS = [
    [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    for texts in (
        (QUESTION, "Paris, said the stoker."),
        ("Hi", "Hello!", "Who feeds a furnace?", "A stoker."),
        ("What burns there?", "Coal."),
    )
]


@pytest.fixture(scope="module")
def tuned(stoker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    records, data = write_conversations(folder / "a.jsonl", CHATS), folder / "data"
    stoker("prepare", records, "--tokenizer", CHAT_MODEL, "--out", data)
    settings = ("train.steps=3", "train.sequence_length=160", "train.batch_tokens=160")
    settings += ("optim.lr=2e-4", "train.warmup=0", "train.device=cpu", "checkpoint.keep=0")
    stoker("train", *settings, "--init", CHAT_MODEL, "--data", data, "--out", folder / "run")
    stoker("export", folder / "run", "--to", "hf", "--out", folder / "hf")
    return folder


@pytest.fixture(scope="module")
def answer(stoker, tuned):
    options = ("--chat", "--prompt", QUESTION, "--temperature", 0, "--tokens", 60)
    return stoker("sample", tuned / "run", *options).stdout.removesuffix("\n")


def test_it_is_tuned_on_the_answers_of_its_own_template(tuned):
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    tagged = (
        "{% if message.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}{% generation %}"
        "{{ message.content + '<|im_end|>' }}{% endgeneration %}{{ '\n' }}"
        "{% else %}" + turn + "{% endif %}"
    )
    examples = [
        labelled(tokenizer, chat, tokenizer.chat_template.replace(turn, tagged)) for chat in CHATS
    ]
    assert [ids for ids, _ in examples] == tokenizer.apply_chat_template(CHATS).input_ids
    assert read_conversations(tuned / "data", "train") == examples
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    expected = loss_on_answers(model, examples).item()
    assert read_metrics(tuned / "run")[0]["loss"] == pytest.approx(expected, abs=1e-4)


def test_a_tuned_chat_model_is_handed_on_intact(tuned, answer):
    before, after = map(AutoTokenizer.from_pretrained, (CHAT_MODEL, tuned / "hf"))
    assert after(QUESTION).input_ids == before(QUESTION).input_ids
    assert after.special_tokens_map == before.special_tokens_map
    assert after.chat_template == before.chat_template
    model = AutoModelForCausalLM.from_pretrained(tuned / "hf", dtype=torch.float32)
    assert model.generation_config == type(model.generation_config).from_pretrained(CHAT_MODEL)

    messages = [{"role": "user", "content": QUESTION}]
    ids = after.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert after.decode(greedy(model, ids, 60)) == answer + "<|im_end|>"


@pytest.mark.skipif(
    not os.environ.get("STOKER_TEST_LLAMA_CPP"),
    reason="set STOKER_TEST_LLAMA_CPP to llama.cpp's source, with llama-completion on the PATH",
)
def test_llama_cpp_gives_the_same_answer(tuned, answer):
    converter = Path(os.environ["STOKER_TEST_LLAMA_CPP"], "convert_hf_to_gguf.py")
    file = tuned / "model.gguf"
    convert = [sys.executable, converter, tuned / "hf", "--outfile", file, "--outtype", "f32"]
    subprocess.run(convert, check=True)
    command = ["llama-completion", "-m", file, "--jinja", "--single-turn", "-p", QUESTION]
    command += ["--temp", "0", "-n", "60", "-c", "256", "-t", "1", "--no-display-prompt"]
    result = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True
    )
    assert result.stdout.strip() == answer + " [end of text]"


def test_vocab_json_and_merges_give_tokenizer_jsons_loss(stoker, shared, tmp_path):
    name = "distilbert/distilgpt2"
    wanted = ["config.json", "model.safetensors", "vocab.json", "merges.txt"]
    source = Path(snapshot_download(name, allow_patterns=wanted))
    for file in wanted:
        shutil.copyfile(source / file, tmp_path / file)
    text = tmp_path / "text.txt"
    text.write_text((shared / "data" / "tiny_shakespeare.txt").read_text()[:20_000])
    tokens = AutoTokenizer.from_pretrained(name)(text.read_text()).input_ids
    assert load(tmp_path).encode(text.read_text()) == tokens
    options = ("--data", text, "--json", "train.device=cpu", "train.sequence_length=128")
    scores = [json.loads(stoker("eval", model, *options).stdout) for model in (name, tmp_path)]
    assert scores[0] == scores[1]
