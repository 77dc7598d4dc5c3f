"""Small model folders in the forms that the hub has, written with none of stoker's code."""

import io
import json

import sentencepiece
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from foreign_files import roughened

TOKENS, CONTEXT = 320, 96
TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, changes):
    write_json(path, json.loads(path.read_text()) | changes)


def write_vocab_and_merges(folder, text, kind):
    trained = ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<|end|>", "<|pad|>"]
    trained.train_from_iterator([text], TOKENS, special_tokens=specials, show_progress=False)
    trained.save_model(str(folder))
    settings = {"tokenizer_class": "Qwen2Tokenizer" if "qwen" in kind else "GPT2Tokenizer"}
    settings |= {"eos_token": "<|end|>", "pad_token": "<|pad|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)


def write_sentencepiece(folder, text, kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=TOKENS,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "pad_token": "<unk>"}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    if kind == "gemma3_text":
        settings |= {"tokenizer_class": "GemmaTokenizer", "mask_token": "<unk>"}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": TEMPLATE})


def publish(folder, text, kind, form, **options):
    """`form` is vocab.json or tokenizer.model for those files alone, or else byte-level or
    sentencepiece for what transformers saves of them."""
    torch.manual_seed(0)
    sizes = {"vocab_size": TOKENS, "max_position_embeddings": CONTEXT, "hidden_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 40, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, **sizes | options)
    config.save_pretrained(folder)
    if form in ("tokenizer.model", "sentencepiece"):
        write_sentencepiece(folder, text, kind)
    else:
        write_vocab_and_merges(folder, text, kind)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if "." not in form:
        tokenizer.save_pretrained(folder)
        for name in ("vocab.json", "merges.txt", "tokenizer.model"):
            (folder / name).unlink(missing_ok=True)

    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config.update(ids)
    model = roughened(AutoModelForCausalLM.from_config(config))
    model.generation_config = GenerationConfig(do_sample=True, temperature=0.3, top_k=7, **ids)
    model.save_pretrained(folder)
    return model, AutoTokenizer.from_pretrained(folder)


def labelled(tokenizer, messages, template):
    """Ids and labels, by a template that has generation tags."""
    encoded = tokenizer.apply_chat_template(
        messages, chat_template=template, return_assistant_tokens_mask=True
    )
    pairs = zip(encoded.input_ids, encoded.assistant_masks, strict=True)
    return encoded.input_ids, [token if is_answer else -100 for token, is_answer in pairs]


def loss_on_answers(model, examples):
    """transformers' own loss, for one example in each row of a padded batch."""

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)

    ids, labels = zip(*examples, strict=True)
    return model(padded(ids, 0), labels=padded(labels, -100)).loss


def greedy(model, ids, count, **options):
    """The ids that follow, with the one at which transformers stops."""
    prompt = torch.tensor([ids])
    options |= {"max_new_tokens": count, "do_sample": False, "attention_mask": prompt >= 0}
    return model.generate(prompt, **options)[0, len(ids) :].tolist()
