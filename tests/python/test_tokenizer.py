# ruff: noqa: RUF001 (the samples hold look-alike characters on purpose)
import json
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from data_folders import read_ids, write_records
from runs import SMALL

SAMPLES = [
    "It's 1984, isn't it?  WE'LL pay $12,345.678\u00a0— naïve ſ'ſ.\n\n\tDone.  ",
    Path(__file__).read_text(encoding="utf-8"),
    "👩‍👩‍👧‍👦 🇯🇵🎉🎉 ❤️ ok👍🏽!",
    "你好，世界。这是一段中文，没有空格。１２３ 한국어 Привет مرحبا हिन्दी ½ Ⅷ",
    "a<|endoftext|> <|bos|><|im_start|>b <tool_call> e\u0301 \u212b",
    "",
]


def awkward_texts():
    chance = random.Random(2)
    parts = [
        *" \t\n\r\v\f\0\x1c\x85\xa0\u180e\u2003\u2028\u200b\u3000\ufeff'sdT.,!_-19٣é你😀\u0301"
    ]
    parts += ["  ", "ll", " the", "ing", "<tool_call>", "<|bos|>"]
    texts = ["".join(chance.choices(parts, k=chance.randrange(60))) for _ in range(500)]
    # The last is long enough to be tokenized in several passages.
    return [*texts, "".join(chance.choices(texts + SAMPLES[:1] + SAMPLES[2:], k=6000))]


def assert_same_ids(stoker, folder, path, bos):
    texts = SAMPLES + awkward_texts()
    reference = Tokenizer.from_file(str(path))
    reference.encode_special_tokens = True
    reference.no_truncation()
    records = write_records(folder / "texts.jsonl", texts)
    stoker("prepare", records, "--val", records, "--tokenizer", path, "--out", folder / "ids")
    ours = iter(read_ids(folder / "ids", "train").tolist())
    for text, encoding in zip(
        texts, reference.encode_batch(texts, add_special_tokens=False), strict=True
    ):
        expected = [reference.token_to_id(bos), *encoding.ids]
        same = [next(ours) for _ in expected] == expected
        assert same, repr(text[:200])
    assert next(ours, None) is None


@pytest.fixture(scope="module")
def trained(stoker, tmp_path_factory, prose):
    folder = tmp_path_factory.mktemp("trained")
    records = write_records(folder / "a.jsonl", [prose, *SAMPLES, *awkward_texts()[:-1]])
    stoker("prepare", records, "--vocab", 2000, "--out", folder / "out")
    return folder / "out" / "tokenizer.json"


@pytest.fixture
def edited(trained, tmp_path):
    def edit(change):
        spec = json.loads(trained.read_text(encoding="utf-8"))
        change(spec)
        (tmp_path / "edited.json").write_text(json.dumps(spec))
        return tmp_path / "edited.json"

    return edit


def test_the_library_reads_what_we_train(stoker, tmp_path, trained):
    assert_same_ids(stoker, tmp_path, trained, "<|bos|>")
    reference = Tokenizer.from_file(str(trained))
    assert reference.get_vocab_size() == 2000
    assert reference.decode(reference.encode(SAMPLES[3]).ids) == SAMPLES[3]


def test_the_reference_tokenizer(stoker, tmp_path, shared):
    assert_same_ids(stoker, tmp_path, shared / "data" / "gcide_tokenizer.json", "<|bos|>")


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_hub_tokenizers(stoker, tmp_path, model):
    try:
        path = hf_hub_download(model, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"cannot fetch {model}: {error}")
    assert_same_ids(stoker, tmp_path, path, "<|endoftext|>")


def added_token(spec, content, **fields):
    token = {**spec["added_tokens"][0], "id": 1999 + len(spec["added_tokens"]), "content": content}
    spec["added_tokens"].append({**token, **fields})


def set_pattern(spec, pattern):
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern


def like_llama3(spec):
    spec["model"]["ignore_merges"] = True
    del spec["model"]["merges"][::3]
    spec["model"]["merges"] = [merge.split(" ") for merge in spec["model"]["merges"]]
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    set_pattern(spec, words + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    added_token(spec, "<start>")
    text = {"Sequence": {"id": "A", "type_id": 0}}
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<start>", "type_id": 0}}, text],
        "pair": [text],
        "special_tokens": {"<start>": {"id": "<start>", "ids": [2000], "tokens": ["<start>"]}},
    }


def with_nfc_and_added_words(spec):
    spec["normalizer"] = {"type": "NFC"}
    added_token(spec, "<tool_call>", special=False)
    added_token(spec, "   ", special=False, normalized=True)
    added_token(spec, "    ", special=False, normalized=True)


def with_words_across_spaces(spec):
    set_pattern(spec, r"\p{N}*")


def with_wide_ids(spec):
    spec["model"]["vocab"].update({f"unused{i}": i for i in range(1999, 70_000)})
    spec["model"]["vocab"]["<|bos|>"] = spec["added_tokens"][0]["id"] = 70_000


def with_a_prefix_space(spec):
    spec["pre_tokenizer"] = spec["decoder"] | {"add_prefix_space": True, "use_regex": True}


def with_another_split(spec):
    split = {"pattern": {"String": " "}, "behavior": "MergedWithNext"}
    spec["pre_tokenizer"]["pretokenizers"][0].update(split)
    spec["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}


def with_onigurumas_own_syntax(spec):
    set_pattern(spec, r"\p{N}{1,3}+|\s*\S+")


def with_a_token_that_takes_spaces(spec):
    added_token(spec, "<tool_call>", special=False, lstrip=True)


@pytest.mark.parametrize(
    "change",
    [
        like_llama3,
        with_nfc_and_added_words,
        with_words_across_spaces,
        with_wide_ids,
        with_a_prefix_space,
        with_another_split,
        with_onigurumas_own_syntax,
        with_a_token_that_takes_spaces,
    ],
)
def test_other_families(stoker, tmp_path, edited, change):
    bos = "<start>" if change is like_llama3 else "<|bos|>"
    assert_same_ids(stoker, tmp_path, edited(change), bos)


def like_llama2():
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    return tokenizer, trainers.BpeTrainer


def like_t5():
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer, lambda **options: trainers.UnigramTrainer(unk_token="[UNK]", **options)


def like_bert():
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer, trainers.WordPieceTrainer


@pytest.mark.parametrize("build", [like_llama2, like_t5, like_bert])
def test_tokenizers_that_are_not_byte_level(stoker, tmp_path, prose, build):
    tokenizer, trainer = build()
    options = {"vocab_size": 400, "special_tokens": ["[UNK]", "<s>"], "show_progress": False}
    tokenizer.train_from_iterator([prose[:5000], *SAMPLES], trainer(**options))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(stoker, tmp_path, tmp_path / "tokenizer.json", "<s>")


def test_only_encoding_needs_the_library(stoker, tmp_path, edited, prose):
    path = edited(lambda spec: spec.update(normalizer={"type": "Lowercase"}))
    prepare = ("prepare", "-", "--tokenizer", path, "--out", tmp_path / "data")
    no_python = {"STOKER_PYTHON": str(tmp_path / "missing")}
    error = stoker.refuses(*prepare, input=prose[:3000], env=no_python)
    assert "Lowercase" in error and "Python" in error
    stoker(*prepare, input=prose[:3000])
    train = ("train", *SMALL, "model.vocab=2000", "train.steps=1", "--out", tmp_path / "run")
    assert "val_bpb" in stoker(*train, "--data", tmp_path / "data", env=no_python).stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec["model"].update(type="Unigram"), "Unigram"),
        (lambda spec: spec["model"].update(dropout=0.1), "dropout"),
        (lambda spec: spec.update(pre_tokenizer={"type": "Metaspace"}), "Metaspace"),
        (lambda spec: set_pattern(spec, "("), "bad split pattern"),
        (lambda spec: spec["model"]["vocab"].update(x=2**31), "token id 2147483648"),
        (lambda spec: spec["model"]["merges"].insert(0, "no such"), "merge 1"),
        (lambda spec: spec.pop("model"), "not a Hugging Face tokenizer.json"),
        (lambda spec: spec.update(added_tokens=[]), "no special token"),
        (lambda spec: spec.update(x=json.loads("[" * 99 + "]" * 99)), "limit of 64"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(stoker, tmp_path, edited, change, message):
    path = edited(change)
    error = stoker.refuses("prepare", "-", "--tokenizer", path, "--out", tmp_path / "o", input="a")
    assert "edited.json" in error
    assert message in error


def plain_bpe(words, merges):
    """Recounts every pair for each merge. Returns the words as ids."""
    words = [list(word.encode()) for word in words]
    for new in range(256, 256 + merges):
        counts = Counter(pair for word in words for pair in pairwise(word))
        best = min(counts, key=lambda pair: (-counts[pair], pair))
        for word in words:
            for i in range(len(word)):
                if tuple(word[i : i + 2]) == best:
                    word[i : i + 2] = [new]
    return words


def test_training_is_plain_bpe(stoker, tmp_path):
    chance = random.Random(3)
    words = ["".join(chance.choices("aaabbé", k=chance.randint(1, 12))) for _ in range(400)]
    records = write_records(tmp_path / "a.jsonl", words)
    stoker("prepare", records, "--val", records, "--vocab", 407, "--out", tmp_path / "out")
    expected = [id for word in plain_bpe(words, 150) for id in (406, *word)]
    assert read_ids(tmp_path / "out", "train").tolist() == expected
