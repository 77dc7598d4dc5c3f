import gzip
import json
import random
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from data_folders import documents_in, files_in, read_ids, write_records

BOS = 256
DOCUMENTS = ["First line\nsecond, café 😀\n", '你好 "quoted" \\ <|bos|>\n', "third\n"]
LINES = "".join(
    json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out put é"


@pytest.fixture
def as_bytes(stoker, out):
    def run(*arguments, **options):
        return stoker("prepare", *arguments, "--out", out, "--tokenizer", "bytes", **options)

    return run


def zstd(data):
    return subprocess.run(["zstd", "-c"], input=data, capture_output=True, check=True).stdout


SAVED_FORMS = {
    "plain": ("", str.encode),
    "bom": ("", lambda text: text.encode("utf-8-sig")),
    "crlf": ("", lambda text: text.replace("\n", "\r\n").encode()),
    "utf-16": ("", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "utf-16 without a mark": ("", lambda text: text.encode("utf-16-be")),
    "gzip": (".GZ", lambda text: gzip.compress(text.encode())),
    "gzip members": (".gz", lambda text: b"".join(gzip.compress(c.encode()) for c in text)),
    "zstd frames": (".zst", lambda text: zstd(text[:9].encode()) + zstd(text[9:].encode())),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize("name", ["my données.TXT", "a.JSONL"])
def test_every_way_of_saving_gives_the_same_documents(as_bytes, tmp_path, out, form, name):
    suffix, save = SAVED_FORMS[form]
    path = tmp_path / (name + suffix)
    path.write_bytes(save(LINES))
    assert "warning" not in as_bytes(path).stderr
    assert documents_in(out) == ([LINES] if name.endswith("TXT") else DOCUMENTS)


@pytest.mark.parametrize(
    "text",
    [
        LINES.rstrip(),
        "\n \n" + LINES.replace("\n", "\n\n\ufeff"),
        json.dumps([{"text": text} for text in DOCUMENTS], indent=2),
        LINES.replace('"id": 1', '"a": {"text": [NaN, -1e+3, null, "}"], "b": {}}'),
    ],
    ids=["no last newline", "blank lines and joined files", "array", "nested fields"],
)
def test_json_layouts(as_bytes, out, text):
    as_bytes("-", "--format", "JSONL", input=text)
    assert documents_in(out) == DOCUMENTS


def test_random_strings_read_as_python_reads_them(as_bytes, tmp_path, out):
    chance = random.Random(1)
    alphabet = 'ab "\\/\n\r\t\b\f\0\x7fé你😀\u2028'
    texts = ["".join(chance.choices(alphabet, k=chance.randrange(400))) for _ in range(1500)]
    texts.append("".join(texts))
    lines = [json.dumps({"bödy": text}, ensure_ascii=chance.random() < 0.5) for text in texts]
    (tmp_path / "a.ndjson").write_text("\n".join(lines), encoding="utf-8")
    as_bytes(tmp_path / "a.ndjson", "--column", "bödy")
    assert documents_in(out) == texts


def test_invalid_text_is_replaced_and_reported(as_bytes, tmp_path, out):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "caf\xe9 \\ud83d!"}\n{"text": null}\n')
    message = as_bytes(tmp_path / "a.jsonl").stderr
    assert "a.jsonl: 2 invalid" in message
    assert "skipped 1 record" in message
    assert documents_in(out) == ["caf\ufffd \ufffd!"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"body": "b"}',
            'line 3: the record has no "text" (it has: bo',
        ),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2: the record is cut short"),
        ("a.jsonl", b'{"text": "a\n{"text": "b"}', "line 1: the record is cut short"),
        ("a.jsonl", b'{"text": 3}', "is not a string"),
        ("a.jsonl", b"{'text': 'a'}", "double quotes"),
        ("a.jsonl", b'{"text": "C:\\data"}', "an escape"),
        ("a.jsonl", b'{"a":' + b"[" * 99, "limit of 64"),
        ("a.txt.gz", gzip.compress(b"text")[:-3], "is cut short"),
        ("a.txt.gz", gzip.compress(b"text")[:-8] + bytes(8), "cannot unpack"),
        ("a.txt.zst", b"\x28\xb5\x2f\xfd\x04", "is cut short"),
        ("a.txt", "这不是统一码的文本。".encode("gbk") * 9, "convert it to UTF-8"),
        ("a.txt", b"", "holds no text"),
    ],
    ids=range(12),
)
def test_bad_input_is_named_and_loses_nothing(as_bytes, tmp_path, out, name, contents, message):
    as_bytes("-", input="earlier data")
    before = files_in(out)
    (tmp_path / name).write_bytes(contents)
    error = as_bytes(tmp_path / name, status=2).stderr
    assert name in error
    assert message in error
    assert files_in(out) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vocab", 256], "at least 257"),
        (["--vocab", 300, "--tokenizer", "bytes"], "leave out"),
        (["--vocab", "300.5"], "whole number"),
        (["--special", "x"], "a token already"),
        (["--val", "absent.txt"], "absent.txt does not exist"),
        (["--val", "-"], "only once"),
        (["--pack", 64], "too little for one packed row"),
        (["--recipe", "other"], "autoresearch"),
    ],
)
def test_bad_options(stoker, out, arguments, message):
    assert message in stoker.refuses("prepare", "-", "--out", out, *arguments, input="some text")


@pytest.mark.parametrize("typed", ["1_024", "2**10", "1K", "1.024e3"])
def test_numbers_as_people_type_them(stoker, out, prose, typed):
    assert (
        "vocab: 1024\n"
        in stoker("prepare", "-", "--out", out, "--vocab", typed, input=prose).stdout
    )


def test_a_folder_is_read_in_order_without_what_is_not_text(stoker, tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "b" / "logo.png").write_bytes(random.Random(0).randbytes(500))
    for name in ["c.md", "a.txt", "b/x.py", ".hidden", "held.txt"]:
        (tmp_path / name).write_text(name)
    for _ in range(2):
        arguments = ["--out", tmp_path / "out", "--val", tmp_path / "held.txt", "--vocab", 257]
        assert stoker("prepare", tmp_path, *arguments).stderr.count("logo.png: it is not") == 1
        assert documents_in(tmp_path / "out") == ["a.txt", "b/x.py", "c.md", "held.txt"]


@pytest.mark.parametrize(
    ("arguments", "train", "val", "said"),
    [
        ("a b c --val ./b", "ac", "b", "skipping 1 file(s) for training"),
        ("a held/d --val held", "a", "d", "skipping 1 file(s) for training"),
        ("a --val a", "a", "a", "warning: --val names all the input"),
        ("a --val b c", "ac", "b", "training text:   a, c\nvalidation text: b\n"),
        ("--val b --val c a", "a", "bc", "training text:   a\nvalidation text: b, c\n"),
    ],
)
def test_each_file_goes_to_one_split(as_bytes, tmp_path, out, arguments, train, val, said):
    (tmp_path / "held").mkdir()
    for name in ("a", "b", "c", "held/d"):
        (tmp_path / name).write_text(name[-1])
    assert said in as_bytes(*arguments.split(), cwd=tmp_path).stderr
    for split, letters in (("train", train), ("val", val)):
        assert "".join(map(chr, read_ids(out, split)[1::2])) == letters


def test_preparing_again_replaces_only_its_own_files(as_bytes, out):
    as_bytes("-", "--shard-tokens", 3, input="a longer first text")
    as_bytes("-", input="second")
    assert documents_in(out) == ["second"]
    (out / "fineweb_train_1.bin").write_bytes(b"theirs")
    assert "fineweb_train_1.bin" in as_bytes("-", input="third", status=2).stderr


def test_a_failed_write_keeps_the_old_folder(as_bytes, out, prose):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    as_bytes("-", input="earlier data")
    before = files_in(out)
    assert "cannot write" in as_bytes("-", input=prose, status=1, preexec_fn=limit_files).stderr
    assert files_in(out) == before


def test_a_twentieth_is_held_out_in_whole_documents_if_it_can_be(as_bytes, out, prose):
    as_bytes("-", input=prose)
    assert len(read_ids(out, "val")) == pytest.approx(len(prose) / 20, abs=20)
    assert documents_in(out) == [prose]
    as_bytes("-", input=(json.dumps({"text": prose[:100]}) + "\n") * 110)
    assert read_ids(out, "val").tolist() == [BOS, *prose[:100].encode()] * 5


def test_the_tokenizer_does_not_see_held_out_text(stoker, out, prose):
    stoker("prepare", "-", "--out", out, "--vocab", 400, input=prose + " QQQQ" * 500)
    assert "QQ" not in (out / "tokenizer.json").read_text(encoding="utf-8")


def test_threads_and_pipes_change_nothing(stoker, tmp_path, prose):
    path = write_records(tmp_path / "a.jsonl", [prose[i:] for i in range(120)])
    options = ["--vocab", 500, "--tokenizer-chars", 2_500_000]
    stoker("prepare", path, "--out", tmp_path / "a", "--threads", 1, *options)
    stoker(
        "prepare", "-", "--out", tmp_path / "b", "--threads", 8, *options, input=path.read_text()
    )
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


@pytest.mark.parametrize(("name", "ends"), [("a.txt", ("", "")), ("a.jsonl", ('{"text":"', '"}'))])
def test_one_huge_word_streams_through_bounded_memory(stoker, tmp_path, name, ends):
    (tmp_path / name).write_text(ends[0] + "abcdefghij" * 5_000_000 + ends[1])
    (tmp_path / "val.txt").write_text("short")
    arguments = ["--val", tmp_path / "val.txt", "--tokenizer", "bytes", "--threads", 1]
    command = stoker.command("prepare", tmp_path / name, "--out", tmp_path / "out", *arguments)
    # getrusage would count the memory of this process, from which the child is forked.
    peaks_kib = []
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks_kib += re.findall(r"VmHWM:\s+(\d+)", status)
            time.sleep(0.01)
    assert len(read_ids(tmp_path / "out", "train")) == 50_000_001
    if b"__asan_init" not in stoker.binary.read_bytes():  # which holds on to freed memory
        assert int(peaks_kib[-1]) < 45_000


def best_fit_rows(documents, size):
    waiting, buffer, rows, row = list(documents), [], [], []
    while waiting or buffer:
        while waiting and len(buffer) < 1000:
            buffer, waiting = buffer + waiting[:128], waiting[128:]
        room = size - len(row)
        fitting = [document for document in buffer if len(document) <= room]
        chosen = max(fitting, key=len) if fitting else min(buffer, key=len)
        buffer.remove(chosen)
        row += chosen[:room]
        if len(row) == size:
            rows, row = [*rows, row], []
    return rows


def test_packing_is_best_fit_from_a_buffer(as_bytes, tmp_path, out, prose):
    path = write_records(tmp_path / "a.jsonl", prose.splitlines())
    as_bytes(path, "--val", path, "--pack", 80, "--val-tokens", 250)
    rows = best_fit_rows([[BOS, *line.encode()] for line in prose.splitlines()], 81)
    assert np.array_equal(read_ids(out, "train").reshape(-1, 81), rows)
    assert np.array_equal(read_ids(out, "val").reshape(-1, 81), rows[:3])


def test_the_autoresearch_recipe(stoker, tmp_path, out, prose):
    path = write_records(tmp_path / "a.jsonl", ["é" * 9_999 + "<<" + "Q" * 9_000, prose])
    stoker("prepare", path, "--val", path, "--out", out, "--recipe", "autoresearch", "--vocab", 300)
    tokenizer = json.loads((out / "tokenizer.json").read_text(encoding="utf-8"))
    assert [token["id"] for token in tokenizer["added_tokens"]] == [296, 297, 298, 299]
    assert "QQ" not in tokenizer["model"]["vocab"]
    assert read_ids(out, "train").reshape(-1, 2049)[:, 0].tolist() == [296, 296]
    manifest = json.loads((out / "prepared.json").read_text())
    assert (manifest["packed_context"], manifest["lossy_bytes"]) == (2048, True)


@pytest.mark.parametrize("lossy", [[], ["--lossy-bytes"]], ids=["exact", "lossy"])
def test_training_follows_the_folder(stoker, as_bytes, tmp_path, out, lossy):
    path = write_records(tmp_path / "a.jsonl", ["é" * 20] * 3)
    as_bytes(path, "--val", path, "--pack", 16, *lossy)
    train = ["train", "tiny", "--data", out, "--out", tmp_path / "run", "train.device=cpu"]
    train += ["model.layers=1", "train.steps=3", "train.batch_tokens=64"]
    assert "model.context=16" in stoker.refuses(*train, "model.context=32")
    stoker(*train, "model.context=16")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    bits_per_token = summary["val_loss"] / np.log(2)
    assert summary["val_bpb"] == pytest.approx(bits_per_token / (3 if lossy else 1), rel=1e-4)


@pytest.mark.parametrize(
    ("form", "packer"),
    [("tar", "tar"), ("gztar", "tar"), ("xztar", "xz"), ("bztar", "bzip2"), ("zip", "zip")],
)
def test_an_archive_is_refused_by_name(as_bytes, tmp_path, prose, form, packer):
    (tmp_path / "a.txt").write_text(prose)
    archive = shutil.make_archive(tmp_path / "packed", form, tmp_path, "a.txt")
    assert f"packed with {packer}; unpack it" in as_bytes(archive, status=2).stderr


def test_a_bare_hub_name_gets_its_own_advice(stoker, out):
    assert "OWNER/NAME" in stoker.refuses("prepare", "-", "--out", out, "--tokenizer", "gpt2")
