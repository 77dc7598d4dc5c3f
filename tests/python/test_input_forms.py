"""Each form of text gives the documents that it holds, or is refused with the cause."""

import csv
import gzip
import io
import json
import pickle
import random
import subprocess

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pytest

from data_folders import documents_in, files_in, read_ids, write_records
from runs import SMALL

TEXTS = ['She said "hi", twice;\tthen\n\nleft.', "café 你好 😀", " NA ", "null", "007", "a\\nb"]
RECORDS = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
IDS = np.random.default_rng(0).zipf(1.3, 5000) % 8192
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 99\n"


@pytest.fixture
def read(stoker, tmp_path):
    """Prepares the inputs, and returns their documents and the log."""

    def run(*arguments, **options):
        command = ("prepare", *arguments, "--out", ".out", "--tokenizer", "bytes")
        log = stoker(*command, cwd=tmp_path, **options).stderr
        return documents_in(tmp_path / ".out"), log

    return run


@pytest.fixture
def refused(stoker, tmp_path):
    return lambda *arguments, **options: stoker.refuses(
        "prepare", *arguments, "--out", ".out", cwd=tmp_path, **options
    )


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def table(texts=TEXTS, column="text", **dialect):
    file = io.StringIO()
    rows = [["id", column, "year"], *([i, text, 1999] for i, text in enumerate(texts))]
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return file.getvalue()


def write_arrow(path, texts, new=pyarrow.ipc.new_stream):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = pyarrow.table({"id": range(len(texts)), "text": texts})
    with new(path, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=400)


def save_to_disk(folder, *parts):
    """The layout of the `datasets` library, with a cache such as its `map` leaves."""
    names = [f"data-{i:05}-of-{len(parts):05}.arrow" for i in range(len(parts))]
    for name, texts in zip([*names, "cache-0a.arrow"], [*parts, ["stale"]], strict=True):
        write_arrow(folder / name, texts)
    write(folder / "state.json", json.dumps({"_data_files": [{"filename": n} for n in names]}))
    write(folder / "dataset_info.json", "{}")


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("tokens.bin", IDS.astype("<u2").tobytes(), "--format uint16"),
        ("tokens", (IDS % 200).astype("<u2").tobytes(), "--format uint16"),
        ("tokens.dat", IDS[:5].astype("<u4").tobytes(), "is not text"),
        ("a.txt", POINTER, "git lfs pull"),
        ("a.parquet", POINTER, "git lfs pull"),
        ("a.jsonl", b"/annex/objects/SHA256E-s9--ab.jsonl\n", "git annex get"),
        ("a.txt", b"{\\rtf1\\ansi Hello}", "RTF"),
        ("a.txt", b"SQLite format 3\0" + b"words " * 900, "SQLite"),
        ("a.pkl", pickle.dumps(["words " * 900]), "a Python pickle"),
        ("a.pt", pickle.dumps({"text": "words " * 900}, protocol=2), "a Python pickle"),
        ("a.avro", b"Obj\1" + b"words " * 900, "Avro"),
        ("a.txt.gz", gzip.compress(gzip.compress(b"twice")), "packed with gzip"),
        ("a.txt", b"words " * 20_000 + bytes(9000), "broken copy"),
        ("a.arrow", b"ARROW1\0\0 cut", "cannot be read as Arrow"),
        ("a.jsonl", b'{"text": "a"\n{"text": "b"}\n', "line 1: the record is cut short"),
        ("a.jsonl", b'{"text": "a "b" c"}', "line 1: expected"),
        ("a.jsonl", b'{"text": "a", "te\\u0078t": "b"}', "twice"),
        ("a.json", b'[{"text": "a"},', "cut short"),
        ("a.csv", b"id,body\n1,text\n2,b\n", 'no column named "text" (it starts with: id,body)'),
        ("a.csv", b'id,text\n1,"a\nb"\n2,"never closed\n3,c\n', "line 4: unexpected end"),
        ("a.csv", b"id,text\n1,a, and b\n", "line 2: the row has 3 cells"),
        ("a.csv", b"text,text\na,b\n", "more than one column"),
        ("a.tsv", b'id\ttext\n1\t"Hi," she said\n', "--format raw-tsv"),
    ],
    ids=range(23),
)
def test_what_is_not_text_is_refused_with_the_cause(refused, tmp_path, name, contents, cause):
    write(tmp_path / name, contents)
    message = refused(name).split("error: ")[1]
    assert name in message
    assert cause in message


def test_a_folder_skips_token_ids_aloud_but_not_missing_data(read, refused, tmp_path):
    write(tmp_path / "in/a.txt", "text")
    write(tmp_path / "in/b.bin", (IDS % 200).astype("<u2").tobytes())
    np.save(tmp_path / "in/c.npy", IDS)
    documents, log = read("in")
    assert documents == ["text"]
    assert "b.bin: it is not text" in log
    assert "c.npy: it is a NumPy array" in log
    write(tmp_path / "in/d.txt", POINTER)
    assert "d.txt is a Git LFS pointer" in refused("in")


@pytest.mark.parametrize(
    "name", ["a.jsonl.1", "a.jsonl.bak", "a.json-00001-of-00002", "a.jl", "a.dat", "part-00000"]
)
def test_records_are_known_under_other_names(read, tmp_path, name):
    write(tmp_path / "in" / name, RECORDS)
    assert read("in")[0] == TEXTS


def test_a_pipe_may_hold_an_array_or_a_table(read):
    array = json.dumps([{"text": text} for text in TEXTS], indent=1)
    assert read("-", input=array)[0] == TEXTS
    assert read("-", input=table())[0] == TEXTS
    assert read("-", input=table(column="Text", delimiter="|"))[0] == TEXTS
    assert read("-", input="[1] A footnote, text")[0] == ["[1] A footnote, text"]


def test_text_that_only_looks_like_records_stays_text_and_says_so(read, tmp_path):
    notebook = json.dumps({"cells": [{"text": ["a"]}]}, indent=1)
    write(tmp_path / "in/a.ipynb", notebook)
    write(tmp_path / "in/b.txt", RECORDS)
    documents, log = read("in", "--column", "text")
    assert documents == [notebook, RECORDS]
    assert "b.txt is read as one document" in log
    assert "--column had no effect" in log


def test_long_strings_and_faults_in_them_read_as_python_reads_them(read, tmp_path):
    chance = random.Random(2)
    texts = ["".join(chance.choices('\\"é😀a\n', k=300_000)), "\\" * 400_001, "😀" * 90_000]
    records = [{"a": [text], "b": text, "text": text, "c": text} for text in texts]
    lines = [json.dumps(r, ensure_ascii=escape) for r in records for escape in (False, True)]
    lines.append('{"text": "a\tb\x01 \\ude00 \\ud83d\\u0041 \\ud83d\\ud83d\\ude00 \\\\ud83d"}')
    write(tmp_path / "a.jsonl", "\n".join(lines))
    mended = "a\tb\x01 \ufffd \ufffdA \ufffd😀 \\ud83d"
    assert read("a.jsonl")[0] == [*(text for text in texts for _ in range(2)), mended]


TABLES = {
    "a.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.CSV": b"\xef\xbb\xbfsep=;\r\n"
    + table(delimiter=";").replace("\n", "\r\n").encode(),
    "titled.csv": "Our texts,,\n\n" + table(column=" Text") + ",,\n  \n",
    "spaced.csv": "id, text\n"
    + "".join(f'1, "{t.replace(chr(34), chr(34) * 2)}"\n' for t in TEXTS),
    "commas.tsv": table(),
    "joined.csv": table(TEXTS[:2]) + "\ufeff" + table(TEXTS[2:]),
    "wide.tsv": table(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode()),
}


def test_tables_as_people_save_them(read, tmp_path):
    for name, contents in TABLES.items():
        write(tmp_path / "in" / name, contents)
    documents, log = read("in")
    assert documents == TEXTS * len(TABLES)
    assert "warning" not in log


def test_a_table_with_no_text_column_is_one_document_and_says_so(read, refused, tmp_path):
    files = {"a.csv": table(column="body"), "b.tsv": "context\ttext_id\n1\t2\n"}
    for name, contents in files.items():
        write(tmp_path / "in" / name, contents)
    documents, log = read("in", env={"STOKER_PYTHON": "false"})
    assert documents == list(files.values())
    assert all(f'{name} has no column named "text"' in log for name in files)
    assert read("in/a.csv")[0] == [files["a.csv"]]
    assert read("in/a.csv", "--column", "body")[0] == TEXTS
    assert 'no column named "text"' in refused("in/a.csv", "--format", "csv")
    assert 'b.tsv has no column named "body"' in refused("in", "--column", "body")


def test_a_table_without_quoting(read):
    text = 'id\ttext\n1\t"Hi," she said\n2\t\n3\t"open\n'
    documents, log = read("-", "--format", "raw-tsv", input=text)
    assert documents == ['"Hi," she said', '"open']
    assert "skipped 1 record" in log


def test_every_form_gives_the_shards_of_json_lines(stoker, prose, tmp_path):
    texts = [*TEXTS, prose * 3, *prose.splitlines()]
    write_records(tmp_path / "a.jsonl", texts)
    write(tmp_path / "tables/a.csv", table(texts[:900], "body"))
    write(tmp_path / "tables/b.tsv", table(texts[900:], "body", delimiter="\t"))
    write_arrow(tmp_path / "arrow/a.arrow", texts[:700])
    write_arrow(tmp_path / "arrow/b", texts[700:1400], pyarrow.ipc.new_file)
    pyarrow.feather.write_feather(
        pyarrow.table({"text": texts[1400:]}), tmp_path / "arrow/c.feather"
    )
    save_to_disk(tmp_path / "saved", texts[:1000], texts[1000:])
    write(tmp_path / "a.txt", "<|endoftext|>".join(texts))
    results = []
    for form in (
        "a.jsonl",
        "tables --column body",
        "arrow",
        "saved",
        "a.txt --separator <|endoftext|>",
    ):
        stoker("prepare", *form.split(), "--tokenizer", "bytes", "--out", "out", cwd=tmp_path)
        results.append(files_in(tmp_path / "out"))
        assert results[-1] == results[0], form


def test_a_saved_data_set_keeps_its_splits_apart(read, refused, tmp_path):
    for split in ("test", "train", "validation"):
        save_to_disk(tmp_path / "saved" / split, [split])
    write(tmp_path / "saved/dataset_dict.json", '{"splits": ["test", "train", "validation"]}')
    assert read("saved")[0] == ["train", "validation"]
    assert bytes(read_ids(tmp_path / ".out", "val")[1:].tolist()) == b"validation"
    (tmp_path / "saved/train/data-00000-of-00001.arrow").unlink()
    assert "00001.arrow is missing" in refused("saved")


def test_a_separator_is_hinted_at_and_found_wherever_it_falls(read, tmp_path):
    stories = "One.\n<|endoftext|>\nTwo.<|endoftext|><|endoftext|>\n"
    documents, log = read("-", input=stories)
    assert documents == [stories]
    assert "--separator '<|endoftext|>'" in log
    assert read("-", "--separator", "<|endoftext|>", input=stories)[0] == ["One.\n", "Two."]
    assert read("-", "--separator", r"\n\n", input="a\r\n\r\nb")[0] == ["a", "b"]
    assert "no text file holds the --separator" in read("-", "--separator", "==", input="a=b")[1]
    # With an odd length, the ends of the blocks that are read fall at every place in turn.
    write(tmp_path / "a.txt", "éa\n<😀>\n" * 80_000)
    assert read("a.txt", "--separator", "<😀>")[0] == ["éa\n"] * 80_000


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("c/**/*.txt", "1 2 3"),
        ("**/x*/**/*.txt", "2 3"),
        ("c/**", "1 4 2 3"),
        ("c/*.{txt,md}", "1 4"),
        ("~/c/**/?.md", "4"),
        ("~/c/x[1]/y", "3"),
    ],
)
def test_patterns_find_each_file_once(read, tmp_path, pattern, found):
    for name in ("1.txt", "x[1]/2.txt", "x[1]/y/3.txt", "4.md", ".git/5.txt"):
        write(tmp_path / "c" / name, name.split("/")[-1][0])
    (tmp_path / "c/z").symlink_to(tmp_path / "c")
    assert read(pattern, env={"HOME": str(tmp_path)})[0] == found.split()


def test_a_pattern_that_would_drop_files_is_refused(refused):
    assert "texts/**/*.txt" in refused("c/**.txt")


def test_what_stoker_writes_among_the_text_does_not_block_a_resume(stoker, prose, tmp_path):
    texts, run = tmp_path / "texts", tmp_path / "run"
    write(texts / "a.txt", prose[:9000])
    command = ("train", *SMALL, "train.steps=2", "--data", texts, "--out", run)
    for output, errors in [("a.log", "a.log"), ("out.txt", "nohup.out")]:
        with (texts / output).open("a") as out, (texts / errors).open("a") as err:
            done = subprocess.run(stoker.command(*command), stdout=out, stderr=err, check=False)
        assert done.returncode == 0, (texts / errors).read_text()
        (run / "summary.json").unlink()  # as if it was stopped at the last moment
    stoker("export", run, "--to", "hf", "--out", texts / "exported")
    assert "resuming after step 2" in stoker(*command).stderr
