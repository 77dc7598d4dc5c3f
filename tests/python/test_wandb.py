"""train.wandb, with the real library in its offline mode."""

import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from conftest import ROOT
from runs import SMALL, read_metrics, read_summary

# Nothing leaves the machine: no upload, no error report and no probe of the host.
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}


@pytest.fixture
def train(stoker, byte_shards, tmp_path):
    def train(*more, env=None, **options):
        command = ("train", *SMALL, "--data", byte_shards, "--out", tmp_path / "my run")
        command += ("train.steps=6", "eval.every_steps=3", "train.wandb=true")
        return stoker(
            *command, *more, env={**OFFLINE, "HOME": str(tmp_path), **(env or {})}, **options
        )

    return train


def records_in(path):
    """A .wandb file of under 32 KiB has 7 bytes of header, and 7 before each record."""
    data, at = path.read_bytes(), 7
    while at < len(data):
        _, size, _ = struct.unpack_from("<IHB", data, at)
        yield Record.FromString(data[at + 7 : at + 7 + size])
        at += 7 + size


def values_of(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_resumed_run_is_one_run_with_each_step_once(train, tmp_path):
    run = tmp_path / "my run"
    train("--stop-at", 3)
    result = train()
    assert result.stdout.startswith("---\n") and "offline, in" in result.stderr
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2
    records = [record for path in files for record in records_in(path)]

    starts = [record.run for record in records if record.HasField("run")]
    assert {(each.run_id, each.project, each.display_name) for each in starts} == {
        ((run / "wandb" / "id").read_text().strip(), "stoker", "my run")
    }
    assert values_of(starts[0].config.update)["model"]["layers"] == 2
    rows = [values_of(record.history.item) for record in records if record.HasField("history")]
    for name in ("loss", "val_loss"):
        logged = [(row["_step"], row[name]) for row in rows if name in row]
        assert logged == [(line["step"], line[name]) for line in read_metrics(run) if name in line]
    summary = values_of(item for record in records for item in record.summary.update)
    assert (summary["status"], summary["val_loss"]) == ("done", read_summary(run)["val_loss"])


def test_a_missing_library_is_named_before_the_first_step(train, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['wandb'] = None")
    log = train(env={"PYTHONPATH": f"{tmp_path}:{ROOT / 'python'}"}, status=2).stderr
    assert "pip install '.[wandb]'" in log and not read_metrics(tmp_path / "my run")
    train("train.wandb=false")
