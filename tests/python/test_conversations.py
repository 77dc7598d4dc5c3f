"""Conversations: their tokens, and the loss on their answers, against transformers."""

import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from data_folders import files_in, read_conversations, write_conversations
from published_models import CONTEXT, TEMPLATE, labelled, loss_on_answers, publish
from ranks import as_hosts, finish, started
from runs import outcome, read_metrics, relative_error

# TEMPLATE, with transformers' tags around what the assistant writes.
TAGGED = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:"
    "{% if message.role == 'assistant' %}"
    "{% generation %} {{ message.content }}{{ eos_token }}{% endgeneration %}"
    "{% else %} {{ message.content }}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
)
# With this epsilon, AdamW's first step is close to the gradient itself.
RECIPE = ("train.device=cpu", f"train.sequence_length={CONTEXT}", "train.warmup=0", "optim.lr=1")
RECIPE += ("optim.kind=adamw", "optim.epsilon=1", "optim.weight_decay=0", "optim.clip=0")
RECIPE += ("optim.schedule=constant", "eval.at_start=true")


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


CHATS = [
    turns("Ba?", "Ko li."),
    turns("Mi ra", "Zu"),
    [{"role": "system", "content": "Be"}, *turns("Né?", "Sí", "Do", "Fa ü")],
    turns("Tu vo ke?", "Pa pa pa"),
    turns("Lo", "Lo"),
    turns("Ga", "Ri su te mo ne ka."),
]


def make(stoker, prose, folder, kind, form):
    model, tokenizer = publish(folder / "model", prose, kind, form)
    records = write_conversations(folder / "chats.jsonl", CHATS)
    options = ("--tokenizer", folder / "model", "--out", folder / "data")
    stoker("prepare", records, "--val", records, *options)
    return folder, model.eval(), [labelled(tokenizer, chat, TAGGED) for chat in CHATS]


@pytest.fixture(scope="module")
def llama(stoker, prose, tmp_path_factory):
    return make(stoker, prose, tmp_path_factory.mktemp("llama"), "llama", "sentencepiece")


@pytest.fixture(scope="module")
def gpt2(stoker, prose, tmp_path_factory):
    return make(stoker, prose, tmp_path_factory.mktemp("gpt2"), "gpt2", "byte-level")


def rows_of(examples):
    rows, room = 0, 0
    for ids, _ in examples:
        if len(ids) > room:
            rows, room = rows + 1, CONTEXT + 1
        room -= len(ids)
    assert 2 < rows < len(examples)
    return rows


def tune(folder, out, rows, *more, data=None):
    paths = ("--init", folder / "model", "--data", data or folder / "data", "--out", out)
    return ("train", *RECIPE, f"train.batch_tokens={rows * CONTEXT}", *more, *paths)


@pytest.mark.parametrize(("kind", "micro_batch"), [("llama", 0), ("llama", 1), ("gpt2", 1)])
def test_loss_and_gradients_are_those_of_transformers(stoker, request, tmp_path, kind, micro_batch):
    folder, model, examples = request.getfixturevalue(kind)
    assert read_conversations(folder / "data", "train") == examples
    settings = ("train.steps=1", f"train.micro_batch={micro_batch}")
    stoker(*tune(folder, tmp_path / "run", rows_of(examples), *settings))
    stoker("export", tmp_path / "run", "--to", "hf", "--out", tmp_path / "hf")
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", dtype=torch.float32)

    model.zero_grad()
    loss = loss_on_answers(model, examples)
    loss.backward()
    first, step, last = read_metrics(tmp_path / "run")
    assert [first["val_loss"], step["loss"]] == pytest.approx([loss.item()] * 2, abs=1e-5)
    for (name, before), after in zip(model.named_parameters(), tuned.parameters(), strict=True):
        ours, theirs = (before - after).detach(), before.grad / (before.grad.abs() + 1)
        assert relative_error(ours.numpy(), theirs.numpy()) < 1e-3, name

    scores = json.loads(
        stoker("eval", tmp_path / "run", "--data", folder / "data", "--json").stdout
    )
    expected = loss_on_answers(tuned, examples).item()
    assert [scores["val_loss"], last["val_loss"]] == pytest.approx([expected] * 2, abs=1e-5)
    assert scores["tokens"] == sum(label >= 0 for _, labels in examples for label in labels)


def test_a_mixture_with_text_on_ranks_and_across_a_resume(stoker, llama, prose, tmp_path):
    folder, model, examples = llama
    (tmp_path / "text.txt").write_text(prose[:5000])
    data = f"{folder / 'data'}:2,{tmp_path / 'text.txt'}:1"

    def train(name):
        settings = ("train.steps=4", "train.micro_batch=1", "optim.lr=0.1")
        return tune(folder, tmp_path / name, 4, *settings, data=data)

    stoker(*train("run"))
    start = read_metrics(tmp_path / "run")[0]
    assert start["val_loss_data"] == pytest.approx(
        loss_on_answers(model, examples).item(), abs=1e-5
    )
    alone = ("--data", tmp_path / "text.txt", "--json", *RECIPE[:2])
    text_loss = json.loads(stoker("eval", folder / "model", *alone).stdout)["val_loss"]
    assert start["val_loss_text"] == pytest.approx(text_loss, abs=1e-5)

    stoker(*train("resumed"), "--stop-at", 2)
    stoker(*train("resumed"))
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")
    with started(stoker, as_hosts(3, train("ranks"), {"OMP_NUM_THREADS": 1})) as ranks:
        finish(ranks)
    for three, one in zip(*(read_metrics(tmp_path / n) for n in ("ranks", "run")), strict=True):
        for figure in one.keys() & {"loss", "grad_norm", "val_loss"}:
            assert three[figure] == pytest.approx(one[figure], rel=1e-4)


def test_long_conversations_are_cut_with_a_warning(stoker, llama):
    folder, model, examples = llama
    length = 30
    cut = [(ids[: length + 1], labels[: length + 1]) for ids, labels in examples]
    command = ("eval", folder / "model", "--data", folder / "data", "--json", "train.device=cpu")
    result = stoker(*command, f"train.sequence_length={length}")
    assert "lose their end" in result.stderr
    expected = loss_on_answers(model, cut).item()
    assert json.loads(result.stdout)["val_loss"] == pytest.approx(expected, abs=1e-5)
    assert "raise train.sequence_length" in stoker.refuses(*command, "train.sequence_length=4")


def test_every_form_gives_the_same_shards(stoker, llama, tmp_path):
    folder, _, examples = llama
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    shared_gpt = [{"from": names[turn["role"]], "value": turn["content"]} for turn in CHATS[2]]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHATS[3]]
    records = [
        {"prompt": "Ba?", "completion": "Ko li."},
        {"prompt": CHATS[1][:1], "completion": CHATS[1][1:]},
        {"conversations": shared_gpt},
        {"messages": parts},
        {"messages": turns("No answer")},
        *({"messages": chat} for chat in CHATS[4:]),
    ]
    table = pyarrow.Table.from_pylist([{"id": 1, "messages": chat} for chat in CHATS])
    pyarrow.parquet.write_table(table, tmp_path / "val.parquet")
    options = ("--tokenizer", folder / "model", "--out", tmp_path / "data")
    log = stoker(
        *("prepare", "-", "--format", "chat", "--val", tmp_path / "val.parquet", *options),
        input=json.dumps(records, indent=2),
    ).stderr
    assert "skipped 1 conversation(s) with no answer" in log
    assert files_in(tmp_path / "data") == files_in(folder / "data")

    pyarrow.parquet.write_table(pyarrow.concat_tables([table] * 7), tmp_path / "many.parquet")
    stoker("prepare", tmp_path / "many.parquet", *options)
    assert read_conversations(tmp_path / "data", "train") == (examples * 7)[:-2]
    assert read_conversations(tmp_path / "data", "val") == examples[-2:]


# As Qwen3's does, this one writes the last answer differently from the earlier ones.
THINKING = (
    "{% for m in messages %}{{ m.role }}:{% if loop.last and m.role == 'assistant' %}[]{% endif %}"
    "{{ m.content | trim }} {{ eos_token }};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "record", "answers"),
    [
        (TAGGED, {"messages": turns("a", "b", "c", "d")}, " b<|end|> d<|end|>"),
        (THINKING, {"messages": turns("a", " b ", "c", "d")}, "b <|end|>[]d <|end|>"),
        (TEMPLATE, {"prompt": turns("a", "b", "c"), "completion": "<|pad|>"}, " <|pad|><|end|>"),
        (None, {"prompt": "a:", "completion": " b"}, " b<|end|>"),
    ],
    ids=["tags", "thinking", "special", "none"],
)
def test_which_tokens_are_answers(stoker, gpt2, tmp_path, template, record, answers):
    model = shutil.copytree(gpt2[0] / "model", tmp_path / "model")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "chat_template.jinja").unlink()
    if template:
        (model / "chat_template.jinja").write_text(template)
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    stoker("prepare", tmp_path / "a.jsonl", "--tokenizer", model, "--out", tmp_path / "data")
    [(ids, labels)] = read_conversations(tmp_path / "data", "train")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    scored = [label for label in labels if label >= 0]
    assert tokenizer.decode(scored, skip_special_tokens=False) == answers
    assert tokenizer.token_to_id("<|pad|>") not in ids


def test_mistakes_are_named(stoker, llama, tmp_path):
    model = ("--tokenizer", llama[0] / "model")
    records = write_conversations(tmp_path / "a.jsonl", [CHATS[0], [{"role": "user"}]])
    command = ("prepare", records, "--out", tmp_path / "data")
    assert "with --tokenizer" in stoker.refuses(*command)
    assert "leave out --pack" in stoker.refuses(*command, *model, "--pack", 64)
    assert "no chat template" in stoker.refuses(*command, "--tokenizer", "bytes")
    assert "a.jsonl, record 2 cannot be used: a message lacks" in stoker.refuses(*command, *model)
    (tmp_path / "b.txt").write_text("Some text.")
    assert "--format chat" in stoker.refuses(*command[:2], tmp_path / "b.txt", *command[2:], *model)
    shard = llama[0] / "data" / "train_000000.bin"
    assert "prepared already" in stoker.refuses("prepare", shard, *command[2:])
