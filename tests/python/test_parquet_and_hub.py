"""Inputs that the binary has Python read: Parquet, and the hub, here a local server."""

import json
import threading

import pyarrow
import pyarrow.parquet
import pytest

from data_folders import documents_in, files_in, write_records
from local_hub import LocalHub

AWKWARD = ["", None, "a\r\nb\rc", "\ufeff\0 é 你好 😀 \u2028", '"\\n"', "<|bos|>"]
DATA = "hf://datasets/acme/things"


def parquet_bytes(texts, column="text", kind="string"):
    sink = pyarrow.BufferOutputStream()
    table = pyarrow.table({"id": range(len(texts)), column: pyarrow.array(texts, kind)})
    pyarrow.parquet.write_table(table, sink, row_group_size=300)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "kind", [pyarrow.string(), pyarrow.dictionary(pyarrow.int32(), pyarrow.string())], ids=str
)
def test_parquet_gives_the_shards_of_json_lines(kind, stoker, prose, tmp_path):
    texts = AWKWARD + prose.splitlines()
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.parquet").write_bytes(parquet_bytes(texts[:900], "body", kind))
    rest = "".join(json.dumps({"body": text}) + "\n" for text in texts[900:])
    (tmp_path / "in" / "b.jsonl").write_text(rest)
    write_records(tmp_path / "all.jsonl", texts)
    stoker("prepare", tmp_path / "in", "--column", "body", "--vocab", 400, "--out", tmp_path / "a")
    stoker("prepare", tmp_path / "all.jsonl", "--vocab", 400, "--out", tmp_path / "b")
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


def test_bad_parquet_is_refused_and_nothing_is_written(stoker, prose, tmp_path):
    path, whole = tmp_path / "a.parquet", parquet_bytes(prose.splitlines())
    command = ("prepare", path, "--tokenizer", "bytes", "--out", tmp_path / "out")
    late = len(whole) * 3 // 4
    for damaged in (whole[:-9], whole[:late] + b"\xff" * 5000 + whole[late + 5000 :]):
        path.write_bytes(damaged)
        assert "cannot be read as Parquet" in stoker.refuses(*command)
    path.write_bytes(whole)
    assert "choose one of text with --column" in stoker.refuses(*command, "--column", "id")
    assert "pip install" in stoker.refuses(*command, env={"STOKER_PYTHON": str(tmp_path / "none")})
    assert "status 1" in stoker(*command, env={"STOKER_PYTHON": "false"}, status=1).stderr
    assert not list(tmp_path.glob("out/*.bin"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LocalHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def test_chosen_shards_are_downloaded_verified_and_not_fetched_twice(hub, stoker, tmp_path):
    hub.files = {f"shard_{i}.parquet": parquet_bytes([f"text {i}"]) for i in (3, 2, 1, 0)}
    hub.files["README.md"] = b"about"
    hub.faults = {"shard_1.parquet": ["flip"], "shard_2.parquet": ["deny"]}
    options = ("--val", f"{DATA}/shard_0.*", "--tokenizer", "bytes", "--out", "out")
    assert "goes on from" in stoker("prepare", DATA, "--shards", 2, *options, status=1).stderr
    stoker("prepare", DATA, "--shards", 2, *options)
    assert documents_in(tmp_path / "out") == ["text 1", "text 2", "text 0"]
    assert [name[6] for name, _ in hub.downloads] == list("11220")
    assert "has 3 data files" in stoker.refuses("prepare", DATA, "--shards", 4, *options)


def test_a_broken_connection_resumes_and_lasting_damage_fails(hub, stoker, tmp_path):
    padded = b'{"text": "large"}' + b" " * (11 << 20)  # the client writes 10 MiB at a time
    hub.files = {"a/1.jsonl": padded, "b/1.jsonl": b'{"text": "small"} '}
    hub.faults = {"a/1.jsonl": ["cut"], "b/1.jsonl": ["flip", "flip"]}
    result = stoker("prepare", f"{DATA}/a", f"{DATA}/b/", "--out", "out", status=1)
    assert "b/1.jsonl of acme/things arrived damaged" in result.stderr
    assert [first > 0 for name, first in hub.downloads if name == "a/1.jsonl"] == [False, True]


@pytest.mark.parametrize(
    ("ending", "found"),
    [("/*.jsonl", "a"), ("/**/*.jsonl", "a x/b x/y/c"), ("@refs/convert/parquet/x/*", "x/b x/y/c")],
)
def test_patterns_and_revisions_are_the_hub_librarys(hub, stoker, tmp_path, ending, found):
    hub.files = {f"{n}.jsonl": json.dumps({"text": n}).encode() for n in ("a", "x/b", "x/y/c")}
    stoker("prepare", DATA + ending, "--tokenizer", "bytes", "--out", "out")
    assert documents_in(tmp_path / "out") == found.split()
    assert any(path.endswith("/refs/convert/parquet") for path in hub.paths) == ("@" in ending)


def test_a_star_that_once_spanned_folders_drops_no_file_in_silence(hub, stoker, tmp_path):
    hub.files = {f"{n}.jsonl": json.dumps({"text": n}).encode() for n in ("a", "x/b", "x/y/c")}
    options = ("--tokenizer", "bytes", "--out", "out")
    assert "leaves out 2 file(s)" in stoker("prepare", f"{DATA}/*.jsonl", *options).stderr
    log = stoker("prepare", f"{DATA}/**.jsonl", "--val", f"{DATA}/*b.jsonl", *options).stderr
    assert documents_in(tmp_path / "out") == ["a", "x/y/c", "x/b"]
    assert "* spans folders, so it takes x/b.jsonl" in log


def test_a_hub_id_names_a_model_or_a_tokenizer(hub, stoker, prose_shards, tmp_path):
    settings = ("model.layers=1", "model.width=16", "model.context=8", "train.batch_tokens=8")
    settings += ("train.steps=1", "eval.tokens=8", "train.device=cpu")
    stoker("train", "llama", *settings, "--data", prose_shards, "--out", "runs/a")
    stoker("export", "runs/a", "--to", "hf", "--out", "hf")
    hub.files = files_in(tmp_path / "hf") | {"pytorch_model.bin": b"unwanted"}

    (tmp_path / "a.txt").write_text("some text")
    stoker("prepare", "a.txt", "--val", "a.txt", "--tokenizer", "acme/things", "--out", "out")
    assert documents_in(tmp_path / "out") == ["some text"] * 2
    assert {name for name, _ in hub.downloads} == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert stoker("sample", "acme/things").stdout == stoker("sample", "runs/a").stdout
    assert len(hub.downloads) == 4
    assert "acme/other is no file or folder here" in stoker.refuses("sample", "acme/other")
    assert "hub" not in stoker.refuses("sample", "runs/b")
