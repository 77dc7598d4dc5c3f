"""The binary as a SageMaker container's entry point, under a root folder of the test's."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from experiments import SMALL, losses, wait_for
from ranks import finish, started
from stoker.sagemaker.request import Target, training_request

SETTINGS = {"preset": "tiny", **SMALL, "train.steps": 600, "checkpoint.every_steps": 20}
SDK_KEYS = {"sagemaker_program": '"train"', "_tuning_objective_metric": "val_bpb"}


def make_job(root, data, hyperparameters, hosts=("algo-1",), host=0):
    """Lays out the job as SageMaker does, and returns the environment that points at it."""
    config = root / "input" / "config"
    config.mkdir(parents=True)
    (config / "hyperparameters.json").write_text(json.dumps(hyperparameters))
    (config / "resourceconfig.json").write_text(
        json.dumps({"current_host": hosts[host], "hosts": hosts})
    )
    channel = shutil.copytree(data, root / "input" / "data" / "train")
    (channel.parent / "train-manifest").touch()
    for path in (*channel.iterdir(), channel):
        path.chmod(0o555)
    return {"STOKER_SAGEMAKER_ROOT": str(root), "OMP_NUM_THREADS": "1"}


def quoted(settings):
    return {key: json.dumps(value) for key, value in settings.items()} | SDK_KEYS


def input_times(root):
    """Permissions do not bind root, so the tests look for signs of writing too."""
    return {path: path.stat().st_mtime_ns for path in (root / "input").rglob("*")}


@pytest.fixture(scope="module")
def undisturbed(stoker, prose_shards, tmp_path_factory):
    """A job started from the launcher's own request."""
    target = Target("image", "role", "bucket", "", "ml.g6e.xlarge", 1, 1, 1)
    request = training_request(target, "run", 0, SETTINGS, "s3://bucket/data/")
    root = tmp_path_factory.mktemp("job")
    result = stoker("train", env=make_job(root, prose_shards, request["HyperParameters"]))
    return root, request, result.stdout


def test_the_launchers_patterns_find_the_metrics(undisturbed):
    root, request, log = undisturbed
    summary = json.loads((root / "output/data/summary.json").read_text())
    patterns = {
        m["Name"]: m["Regex"] for m in request["AlgorithmSpecification"]["MetricDefinitions"]
    }
    for name in ("val_bpb", "val_loss"):
        assert float(re.findall(patterns[name], log)[-1]) == pytest.approx(summary[name], abs=1e-5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_job_ends_the_same_on_another_machine(
    stoker, prose_shards, undisturbed, tmp_path, number
):
    first, second = tmp_path / "first", tmp_path / "second"
    environment = os.environ | make_job(first, prose_shards, quoted(SETTINGS))
    process = subprocess.Popen(stoker.command("train"), env=environment)
    wait_for(lambda: len(losses(first / "checkpoints")) > 70, process)
    process.send_signal(number)
    assert process.wait() in (-signal.SIGKILL, 128 + signal.SIGTERM)
    assert not (first / "output" / "failure").exists()
    assert not (first / "model").exists()

    environment = make_job(second, prose_shards, quoted(SETTINGS))
    synced = shutil.copytree(first / "checkpoints", second / "checkpoints")
    newest = max((synced / "checkpoints").glob("*.safetensors"))
    os.truncate(newest, newest.stat().st_size // 2)  # the sync was cut short too
    before = input_times(second)
    assert "resum" in stoker("train", env=environment).stderr.lower()

    assert input_times(second) == before
    assert losses(second / "output/data") == losses(undisturbed[0] / "output/data")
    scores = [
        json.loads(stoker("eval", root / "model", "--data", prose_shards, "--json").stdout)
        for root in (second, undisturbed[0])
    ]
    assert scores[0]["val_bpb"] == scores[1]["val_bpb"]


def test_a_summary_that_arrived_before_its_model_is_not_trusted(
    stoker, prose_shards, undisturbed, tmp_path
):
    environment = make_job(tmp_path, prose_shards, quoted(SETTINGS))
    synced = shutil.copytree(undisturbed[0] / "checkpoints", tmp_path / "checkpoints")
    os.truncate(synced / "model.safetensors", 100)
    stoker("train", env=environment)
    model = "model/model.safetensors"
    assert (tmp_path / model).read_bytes() == (undisturbed[0] / model).read_bytes()


def test_text_a_config_file_and_a_starting_model_come_from_channels(
    stoker, prose_shards, undisturbed, tmp_path
):
    (tmp_path / "text").mkdir()
    shutil.copy(prose_shards.parent / "prose.txt", tmp_path / "text")
    plain = {key: str(value) for key, value in SMALL.items()}
    environment = make_job(tmp_path, tmp_path / "text", plain)
    shutil.copytree(undisturbed[0] / "model", tmp_path / "input/data/init")
    (tmp_path / "input/data/config").mkdir()
    (tmp_path / "input/data/config/mine.toml").write_text('preset = "tiny"\ntrain.steps = 2')
    before = input_times(tmp_path)
    stoker("train", env=environment)
    assert input_times(tmp_path) == before
    (_, first_loss), _ = losses(tmp_path / "output/data")
    assert first_loss < 0.7 * losses(undisturbed[0] / "output/data")[0][1]


@pytest.mark.parametrize(
    ("change", "status", "reason"),
    [
        ({"model.layer": 2}, 2, "model.layer"),
        ({"--init": "model"}, 2, "'--init' is not 'preset', 'gpus' or a config key"),
        ({"train.max_loss": 1}, 1, "loss"),
    ],
)
def test_a_bad_job_says_why(stoker, prose_shards, tmp_path, change, status, reason):
    stoker("train", env=make_job(tmp_path, prose_shards, quoted(SETTINGS | change)), status=status)
    assert reason in (tmp_path / "output" / "failure").read_text()[:1024]
    assert (tmp_path / "output/data/summary.json").exists() == (status == 1)
    assert not (tmp_path / "model").exists()


def test_instances_train_together(stoker, prose_shards, tmp_path):
    settings = quoted(SETTINGS | {"train.steps": 4, "gpus": 2})
    roots, hosts = [tmp_path / "a", tmp_path / "b"], ["127.0.0.1", "127.0.0.2"]
    jobs = [make_job(root, prose_shards, settings, hosts, i) for i, root in enumerate(roots)]
    with started(stoker, [(["train"], env) for env in jobs]) as processes:
        finish(processes)
    assert json.loads((roots[0] / "output/data/summary.json").read_text())["ranks"] == 4
    assert (roots[0] / "model/model.safetensors").exists()
    assert [path.name for path in roots[1].iterdir()] == ["input"]


@pytest.mark.parametrize(
    ("instance", "device", "trains"),
    [
        ("ml.g6e.xlarge", None, False),
        ("ml.p5.48xlarge", "auto", False),
        ("ml.g6e.xlarge", "cpu", True),
        ("ml.c5.xlarge", None, True),
    ],
)
def test_a_gpu_instance_never_falls_back_on_the_cpu(
    stoker, prose_shards, tmp_path, instance, device, trains
):
    settings = SETTINGS | {"train.steps": 1, "train.device": device}
    given = {key: value for key, value in settings.items() if value is not None}
    environment = make_job(tmp_path, prose_shards, quoted(given)) | {"CUDA_VISIBLE_DEVICES": ""}
    resources = {"current_host": "algo-1", "hosts": ["algo-1"], "current_instance_type": instance}
    (tmp_path / "input/config/resourceconfig.json").write_text(json.dumps(resources))
    stoker("train", env=environment, status=0 if trains else 2)
    assert bool(losses(tmp_path / "checkpoints")) == trains
    assert trains or "train.device=cuda" in (tmp_path / "output/failure").read_text()


@pytest.mark.parametrize(
    ("markers", "kept"),
    [
        ({}, [4]),
        ({1: ["uploading"], 3: ["uploading", "uploaded"]}, [1, 3, 4]),
        ({1: ["uploaded"], 2: ["uploaded"], 4: ["uploading"]}, [2, 4]),
        ({3: ["uploading"]}, [2, 3, 4]),  # 2 came from S3
        ({3: ["uploaded"], 4: ["uploading", "uploaded"]}, [4]),
    ],
)
def test_a_checkpoint_stays_until_a_newer_one_is_on_s3(
    stoker, prose_shards, tmp_path, markers, kept
):
    settings = SETTINGS | {"train.steps": 4, "checkpoint.every_steps": 1}
    arguments = [f"{key}={value}" for key, value in settings.items()]
    run = tmp_path / "checkpoints"
    where = ("--data", prose_shards, "--out", run, "--stop-at", 3)
    stoker("train", *arguments, *where, "checkpoint.keep=9")
    for step, states in markers.items():
        for state in states:
            (run / f"checkpoints/step_{step:08}.safetensors.sagemaker-{state}").touch()
    stoker("train", env=make_job(tmp_path, prose_shards, quoted(settings | {"checkpoint.keep": 1})))
    assert sorted(int(path.stem[5:]) for path in run.glob("checkpoints/*.safetensors")) == kept


def test_markers_in_a_channel_are_not_input(stoker, prose_shards, tmp_path):
    environment = make_job(tmp_path, prose_shards, {key: str(SMALL[key]) for key in SMALL})
    (tmp_path / "input/data/config").mkdir()
    (tmp_path / "input/data/config/config.toml").write_text("train.steps = 2")
    (tmp_path / "input/data/config/config.toml.sagemaker-uploaded").touch()
    stoker("train", env=environment)
    assert len(losses(tmp_path / "output/data")) == 2


def test_what_would_be_wasted_is_refused(stoker, prose_shards, tmp_path):
    unused = make_job(tmp_path / "b", prose_shards, {})
    (tmp_path / "b/input/data/validation").mkdir()
    assert "'validation' would go unused" in stoker.refuses("train", env=unused)
