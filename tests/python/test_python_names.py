"""Users' names and paths in the Python commands and the API: any locale, any character, and `~`."""

import json
import os
import subprocess
import sys

import pytest

from experiments import SMALL, SMALL_TOML

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
ESCAPE = "\x1b]0;title\x07\r\x9b2J\nerror: forged"
WHERE = ["--image", "image", "--role", "arn:aws:iam::123456789012:role/r", "--bucket", "bucket"]
WHERE += ["--instance", "ml.c5.xlarge", "--dry-run"]


def write_sweep(folder, data, base="tiny", description="wider"):
    text = f"base = {json.dumps(base)}\ndata = {json.dumps(data)}\nnoise.seeds = 2\n"
    text += f"[config]\n{SMALL_TOML}train.steps = 1\n"
    text += f"[[candidate]]\ndescription = {json.dumps(description)}\nmodel.hidden = 16\n"
    (folder / "sweep.toml").write_text(text)
    return folder / "sweep.toml"


def assert_harmless(output):
    assert output
    assert all(line.isprintable() for line in output.split("\n"))
    assert "\nerror: forged" not in output


def test_a_sweep_and_its_report_take_home_and_any_name_under_an_ascii_locale(
    stoker, prose_shards, tmp_path
):
    (tmp_path / "données").symlink_to(prose_shards)
    (tmp_path / "基.toml").write_text('preset = "tiny"')
    (tmp_path / "work").mkdir()
    write_sweep(tmp_path / "work", "~/données", "~/基.toml", "größer")
    options = {"env": ASCII | {"HOME": str(tmp_path)}, "cwd": tmp_path / "work"}
    assert "größer" in stoker("sweep", "~/work/sweep.toml", "--out=~/é", **options).stderr
    printed = stoker("report", "~/é", "--out=~/é.html", **options).stdout
    assert printed == f"{tmp_path}/é.html\n"
    assert "Sweep é" in (tmp_path / "é.html").read_text()
    job = stoker(
        "sagemaker", "train", "~/基.toml", "--data=~/données", "--out=~/r", *WHERE, **options
    )
    assert json.loads(job.stdout)["HyperParameters"] == {"preset": '"tiny"'}
    assert not (tmp_path / "work" / "~").exists()


@pytest.mark.parametrize(
    ("env", "shown"), [(ASCII, "größer"), ({"PYTHONIOENCODING": "ascii"}, r"gr\xf6\xdfer")]
)
def test_the_installed_command_prints_any_description(stoker, prose_shards, tmp_path, env, shown):
    file = write_sweep(tmp_path, str(prose_shards), description="größer")
    command = [sys.executable, "-m", "stoker", "sweep", file, "--out", tmp_path, "--dry-run"]
    environment = os.environ | env | {"STOKER_BINARY": str(stoker.binary)}
    assert f"fits: {shown}\n" in subprocess.check_output(command, env=environment).decode()


def test_control_characters_are_spelled_out(stoker, tmp_path):
    for arguments in (
        ("sweep", ESCAPE, "--out", tmp_path),
        ("sweep", write_sweep(tmp_path, ESCAPE), "--out", tmp_path / "out"),
        ("sweep", "a.toml", "--out", tmp_path, ESCAPE),
        ("report", tmp_path, "--out", ESCAPE),
        ("sagemaker", "train", "--data", ESCAPE, "--out", tmp_path, *WHERE),
    ):
        assert_harmless(stoker.refuses(*arguments))


def test_a_name_that_is_not_utf8_ends_in_no_traceback(stoker, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / "config.toml").touch()
    env = {"PYTHONIOENCODING": "utf-8:strict"}
    assert_harmless(stoker("report", folder, "--out", folder / f"{ESCAPE}.html", env=env).stdout)
    message = stoker.refuses("sagemaker", "train", "--data", tmp_path, "--out", "run", *WHERE)
    assert "only names in UTF-8" in message


def test_a_zero_byte_in_a_sweep_files_path_is_refused(stoker, tmp_path):
    assert "zero byte" in stoker.refuses("sweep", write_sweep(tmp_path, "a\0"), "--out", tmp_path)


def test_a_sweep_outlives_the_reader_of_its_log(stoker, prose_shards, tmp_path):
    file = write_sweep(tmp_path, str(prose_shards))
    command = stoker.command("sweep", file, "--out", tmp_path / "out")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stderr.close()
        assert b"val_bpb: " in process.stdout.read()
    assert process.returncode == 0


def test_the_launchers_log_is_not_uploaded_as_data(stoker, prose, tmp_path):
    (tmp_path / "a.txt").write_text(prose[:5000])
    arguments = ("sagemaker", "train", "--data", tmp_path, "--out", tmp_path / "run", *WHERE)
    alone = json.loads(stoker(*arguments).stdout)["InputDataConfig"]
    with (tmp_path / "log").open("w") as log:
        beside = subprocess.check_output(stoker.command(*arguments), stderr=log)
    assert json.loads(beside)["InputDataConfig"] == alone


def test_the_api_takes_home_and_any_name_under_an_ascii_locale(stoker, prose, tmp_path):
    if not list(stoker.binary.parent.glob("_native*")):
        pytest.skip("this build has no Python module")
    (tmp_path / "é.txt").write_text(prose[:5000])
    (tmp_path / "é.toml").write_text('preset = "tiny"\ntrain.steps = 1')
    (tmp_path / "script.py").write_text(
        f"""
import sys, stoker
stoker.prepare("~/é*.txt", out="~/données", val="~/é.txt", tokenizer="bytes")
result = stoker.train(stoker.Config("~/é.toml", {SMALL!r}), data=sys.argv[1], out="~/rün")
assert result.finished and result.folder.is_dir()
assert stoker.evaluate("~/rün", "~/données")["val_loss"] > 0
assert result.model().export("~/modèle.safetensors", to="safetensors").is_file()
"""
    )
    environment = os.environ | ASCII | {"HOME": str(tmp_path), "STOKER_BINARY": str(stoker.binary)}
    command = [sys.executable, "script.py", "~/données"]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    assert (tmp_path / "modèle.safetensors").exists()
    assert not (tmp_path / "~").exists()
