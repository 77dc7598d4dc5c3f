"""The launcher against moto's S3 and IAM, and a scripted SageMaker. Nothing leaves the process."""

import io
import json
import socket
import tarfile
from dataclasses import replace

import botocore.session
import pytest
from botocore.exceptions import ClientError
from botocore.stub import Stubber
from botocore.validate import validate_parameters
from moto import mock_aws

from stoker.errors import InputError, RunError
from stoker.sagemaker import account, command, request, spot
from stoker.settings import plan_refusal

ROLE = "arn:aws:iam::123456789012:role/trainer"
FLAGS = ["--image", "registry.example/stoker", "--role", ROLE, "--bucket", "experiments"]
FLAGS += ["--instance", "ml.g6e.xlarge"]


def check_against_the_api(job):
    model = botocore.session.get_session().get_service_model("sagemaker")
    validate_parameters(job, model.operation_model("CreateTrainingJob").input_shape)


class ScriptedSageMaker:
    """A job runs for two looks, then ends as `outcome` says and leaves its archives on S3."""

    def __init__(self, s3):
        self.s3, self.requests, self.jobs, self.looks = s3, [], {}, {}
        self.outcome = lambda hyperparameters: ("Completed", 1.5)
        self.on_look = lambda: None
        self.most_at_once = 0
        self.build = "first"

    def create_training_job(self, **job):
        check_against_the_api(job)
        name = job["TrainingJobName"]
        assert name not in self.jobs
        self.requests.append(job)
        self.looks[name] = 0
        self.jobs[name] = job | {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Training"}
        running = [each for each in self.jobs.values() if "BillableTimeInSeconds" not in each]
        self.most_at_once = max(self.most_at_once, len(running))

    def describe_training_job(self, TrainingJobName):
        if TrainingJobName not in self.jobs:
            raise ClientError({"Error": {"Code": "ValidationException"}}, "DescribeTrainingJob")
        self.on_look()
        job = self.jobs[TrainingJobName]
        self.looks[TrainingJobName] += 1
        if job["TrainingJobStatus"] == "InProgress":
            job["TrainingTimeInSeconds"] = 60 * self.looks[TrainingJobName]
            if self.looks[TrainingJobName] > 2:
                self._end(job, *self.outcome(job["HyperParameters"]))
        return job

    def stop_training_job(self, TrainingJobName):
        self._end(self.jobs[TrainingJobName], "Stopped", None)

    def _end(self, job, status, score):
        job |= {"TrainingJobStatus": status, "SecondaryStatus": status}
        job["BillableTimeInSeconds"] = 36
        if status == "Failed":
            job["FailureReason"] = "AlgorithmError: the loss is NaN"
        if status == "Completed":
            figures = {"format": 1, "val_bpb": score, "val_loss": score, "build": self.build}
            summary = json.dumps(figures)
            self._upload(job, "output", {"./summary.json": summary, "../outside": "no"})
            self._upload(job, "model", {"model.safetensors": "weights"})

    def _upload(self, job, name, files):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for path, text in files.items():
                member = tarfile.TarInfo(path)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        key = f"stoker/jobs/{job['TrainingJobName']}/output/{name}.tar.gz"
        self.s3.put_object(Bucket="experiments", Key=key, Body=packed.getvalue())


def create_role(iam, name, service):
    statement = {"Effect": "Allow", "Principal": {"Service": service}, "Action": "sts:AssumeRole"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    iam.create_role(RoleName=name, AssumeRolePolicyDocument=policy)


class Cloud:
    def __init__(self):
        real = account.connect(None)
        real.s3.create_bucket(Bucket="experiments")
        create_role(real.iam, "trainer", "sagemaker.amazonaws.com")
        self.sagemaker = ScriptedSageMaker(real.s3)
        self.account = replace(real, sagemaker=self.sagemaker)
        self.quotas = Stubber(real.quotas)
        self.quotas.activate()
        self.quota = 4

    def connect(self, region):
        if self.quota is None:
            self.quotas.add_client_error("list_service_quotas", "AccessDeniedException")
        else:
            quota = {"QuotaName": "ml.g6e.xlarge for spot training job usage", "Value": self.quota}
            self.quotas.add_response("list_service_quotas", {"Quotas": [], "NextToken": "more"})
            self.quotas.add_response("list_service_quotas", {"Quotas": [quota]})
        return self.account

    def keys(self, prefix):
        listing = self.account.s3.list_objects_v2(Bucket="experiments", Prefix=prefix)
        return [entry["Key"] for entry in listing.get("Contents", [])]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, stoker, prose):
    def no_network(*_):
        raise AssertionError("a test tried to open a connection")

    monkeypatch.setattr(socket.socket, "connect", no_network)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": tmp_path / "none",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "none",
        "STOKER_BINARY": stoker.binary,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prose.txt").write_text(prose[:20000])


@pytest.fixture
def cloud(monkeypatch):
    with mock_aws():
        made = Cloud()
        monkeypatch.setattr(command, "connect", made.connect)
        monkeypatch.setattr(spot, "POLL_SECONDS", 0)
        yield made


def train(*extra):
    return command.main(["train", "tiny", "--data", "prose.txt", "--out", "run", *FLAGS, *extra])


def sweep(tmp_path, text, *extra):
    head = 'base = "tiny"\ndata = "prose.txt"\n[config]\ntrain.dollars_per_hour = 10\n'
    (tmp_path / "sweep.toml").write_text(head + text)
    return command.main(["sweep", "sweep.toml", "--out", "out", *FLAGS, *extra])


def test_a_dry_run_prints_a_valid_spot_request_and_touches_nothing(tmp_path, capsys):
    assert train("--dry-run", "optim.schedule=wsd", "model.layers=2", "--max-hours", "2") == 0
    job = json.loads(capsys.readouterr().out)
    check_against_the_api(job)
    expected = {"preset": '"tiny"', "optim.schedule": '"wsd"', "model.layers": "2"}
    assert job["HyperParameters"] == expected
    assert job["EnableManagedSpotTraining"] is True
    assert job["ProfilerConfig"] == {"DisableProfiler": True}
    assert job["StoppingCondition"] == {"MaxRuntimeInSeconds": 7200, "MaxWaitTimeInSeconds": 28800}
    assert job["CheckpointConfig"]["S3Uri"].startswith("s3://experiments/stoker/checkpoints/")
    assert not (tmp_path / "run").exists()


def test_a_job_may_use_several_gpus(capsys):
    assert train("--dry-run", "--gpus", "4", "--instance", "ml.g6e.12xlarge") == 0
    assert json.loads(capsys.readouterr().out)["HyperParameters"]["gpus"] == "4"


@pytest.mark.parametrize(("budget", "warns"), [("3h", True), ("1h", False)])
def test_a_budget_past_the_jobs_limit_is_pointed_out(capsys, budget, warns):
    assert train("--dry-run", f"train.seconds={budget}", "--max-hours", "2") == 0
    assert ("raise --max-hours" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("instance", "has_disks"),
    [(name, True) for name in ("g5.xlarge", "g7e.2xlarge", "p4d.24xlarge", "r5d.large")]
    + [(name, False) for name in ("c5.xlarge", "m7i-flex.large", "p3.2xlarge")],
)
def test_only_an_instance_without_disks_gets_a_volume(capsys, instance, has_disks):
    flags = ("--instance", f"ml.{instance}", "--volume-gb", "900", "train.device=cpu")
    assert train("--dry-run", *flags) == 0
    printed = capsys.readouterr()
    job = json.loads(printed.out)
    check_against_the_api(job)
    assert job["ResourceConfig"].get("VolumeSizeInGB") == (None if has_disks else 900)
    assert ("--volume-gb is not used" in printed.err) == has_disks


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ([], False),
        (["train.device=cpu"], True),
        (["--instance", "ml.g6e.12xlarge"], True),
        (["--instance", "ml.g6e.12xlarge", "--gpus", "4"], False),
    ],
)
def test_paying_for_an_idle_gpu_is_pointed_out(capsys, flags, warns):
    assert train("--dry-run", *flags) == 0
    assert ("you will pay for" in capsys.readouterr().err) == warns


def test_a_config_is_read_as_train_reads_it(tmp_path, capsys):
    (tmp_path / "SMALL.TOML").write_text("[train]\ntokens = 2.5B\n", "utf-8-sig")
    arguments = ["SMALL.TOML", "Model.Width=0.25k", "--data", "prose.txt", "--out", "run", *FLAGS]
    assert command.main(["train", *arguments, "--dry-run"]) == 0
    given = json.loads(capsys.readouterr().out)["HyperParameters"]
    assert (given["train.tokens"], given["model.width"]) == ("2500000000", "256")


def test_a_run_is_submitted_once_and_collected(cloud, tmp_path, capsys):
    for _ in range(2):
        assert train("train.dollars_per_hour=10") == 0
        assert capsys.readouterr().out.endswith("billed_seconds: 36\ncost_usd: 0.100000\n")
    (job,) = cloud.sagemaker.requests
    (key,) = cloud.keys("stoker/data")
    source = job["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"]
    assert f"{source}prose.txt" == f"s3://experiments/{key}"
    assert (tmp_path / "run" / "model.safetensors").read_text() == "weights"
    assert not list(tmp_path.rglob("outside"))
    with pytest.raises(InputError, match="another config or data"):
        train("model.layers=1")


def test_an_earlier_job_is_not_taken_for_a_new_one(cloud, capsys):
    assert train() == 0
    assert "ended earlier" not in capsys.readouterr().err
    assert train() == 0
    assert "ended earlier" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"has --image registry\.example/stoker and"):
        train("--image", "registry.example/stoker:new")


def test_results_in_the_datas_folder_are_not_data(cloud):
    for _ in range(2):
        assert train("--data", ".") == 0
    assert len(cloud.keys("stoker/data")) == len(cloud.sagemaker.requests) == 1


def test_a_sweep_stops_for_other_data_or_a_rebuilt_image(cloud, tmp_path, prose):
    assert sweep(tmp_path, "") == 0
    grid = "[grid]\noptim.lr = [0.1]"
    (tmp_path / "prose.txt").write_text(prose[20000:40000])
    with pytest.raises(InputError, match="has changed since the sweep began"):
        sweep(tmp_path, grid)
    assert (len(cloud.sagemaker.requests), len(cloud.keys("stoker/data"))) == (3, 1)
    (tmp_path / "prose.txt").write_text(prose[:20000])
    cloud.sagemaker.build = "rebuilt"
    with pytest.raises(InputError, match="another build of stoker"):
        sweep(tmp_path, grid)
    cloud.sagemaker.build = "first"
    assert sweep(tmp_path, grid) == 0
    set_aside, again = (job["CheckpointConfig"] for job in cloud.sagemaker.requests[3:])
    assert set_aside != again


def test_an_interrupted_launcher_finds_its_job_again(cloud, capsys):
    def interrupt():
        cloud.sagemaker.on_look = lambda: None
        raise KeyboardInterrupt

    cloud.sagemaker.on_look = interrupt
    with pytest.raises(KeyboardInterrupt):
        train()
    assert "goes on running" in capsys.readouterr().err
    assert train() == 0
    assert len(cloud.sagemaker.requests) == 1


@pytest.mark.parametrize(("status", "reason"), [("Failed", "loss is NaN"), ("Stopped", "stopped")])
def test_a_failed_job_is_billed_and_its_successor_has_its_checkpoints(
    cloud, capsys, status, reason
):
    cloud.sagemaker.outcome = lambda _: (status, None)
    with pytest.raises(RunError, match=reason):
        train()
    assert "billed_seconds: 36" in capsys.readouterr().out
    cloud.sagemaker.outcome = lambda _: ("Completed", 1.5)
    assert train() == 0
    assert "billed_seconds: 72" in capsys.readouterr().out
    first, second = cloud.sagemaker.requests
    assert first["CheckpointConfig"] == second["CheckpointConfig"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--role", "trainer"], "should look like arn"),
        (["--role", ROLE + "s"], "does not exist; correct --role"),
        (["--role", ROLE.replace("trainer", "web")], "trust policy"),
        (["--bucket", "missing"], "does not exist; correct --bucket"),
        (["--bucket", "faraway"], "pass --region eu-west-1"),
        (["--data", "s3://experiments/none"], "there is nothing under"),
        (["--data", "none"], "there is no data at none"),
        (["--instance", "ml.g4dn.xlarge"], "without bf16"),
        (["--gpus", "2"], "has one GPU"),
        (["--instance", "ml.c5.xlarge", "train.device=cuda"], "has no GPU"),
        (["model.layer=2"], "model.layer"),
        (["model.kv_heads=3"], "plan rejects"),
    ],
)
def test_a_mistake_is_caught_before_any_upload_or_job(cloud, flags, message):
    create_role(cloud.account.iam, "web", "ec2.amazonaws.com")
    faraway = {"LocationConstraint": "eu-west-1"}
    cloud.account.s3.create_bucket(Bucket="faraway", CreateBucketConfiguration=faraway)
    with pytest.raises(InputError, match=message):
        train(*flags)
    assert not cloud.keys("") + cloud.sagemaker.requests


def test_a_mixtures_file_is_not_sent_without_its_sources(tmp_path):
    (tmp_path / "mix.toml").write_text('sources.a = "prose.txt"')
    with pytest.raises(InputError, match="without its sources"):
        train("--dry-run", "--data", "mix.toml")


def test_the_quota_must_cover_the_jobs_at_once(cloud, tmp_path):
    with pytest.raises(InputError, match="is 4, and this needs 5"):
        sweep(tmp_path, "", "--parallel", "5")


def test_a_quota_that_may_not_be_read_is_only_a_warning(cloud, capsys):
    cloud.quota = None
    assert train() == 0
    assert "may not read the Spot quota" in capsys.readouterr().err


def test_a_sweep_runs_its_trials_as_jobs(cloud, tmp_path, capsys):
    def outcome(hyperparameters):
        rate = float(hyperparameters.get("optim.lr", 0.5))
        return "Failed" if rate > 1 else "Completed", rate + int(
            hyperparameters["train.seed"]
        ) / 100

    cloud.sagemaker.outcome = outcome
    assert sweep(tmp_path, "[grid]\noptim.lr = [0.1, 9.0, 0.7]", "--parallel", "3") == 0
    rows = [line.split("\t") for line in (tmp_path / "out/results.tsv").read_text().splitlines()]
    assert [row[3] for row in rows[1:]] == ["keep", "keep", "crash", "discard"]
    assert "the loss is NaN" in rows[3][4]
    assert (len(cloud.sagemaker.requests), cloud.sagemaker.most_at_once) == (8, 3)
    assert "paid_seconds: 288.0\ncost_usd: 0.800000" in capsys.readouterr().out


def test_the_dollar_limit_stops_a_running_job_which_later_resumes(cloud, tmp_path):
    assert sweep(tmp_path, "[limits]\ndollars = 0.1") == 0
    assert [job["TrainingJobStatus"] for job in cloud.sagemaker.jobs.values()] == ["Stopped"]
    assert sweep(tmp_path, "") == 0
    stopped, resumed, other, _ = (job["CheckpointConfig"] for job in cloud.sagemaker.requests)
    assert stopped == resumed != other


@pytest.mark.parametrize("gpu", sorted(set(request._GPU_OF_FAMILY.values())))
def test_plan_knows_every_instances_card(gpu):
    refusal = plan_refusal({"preset": "tiny"}, ["--gpu", gpu])
    assert refusal is None or "this build" in refusal  # it may lack that card's kernels


def test_a_model_too_large_for_the_instances_card_is_refused():
    if obstacle := plan_refusal({"preset": "tiny"}, ["--gpu", "h100"]):
        pytest.skip(obstacle)
    with pytest.raises(InputError, match="GiB of memory"):
        train("--dry-run", "--instance", "ml.p5.4xlarge", "model.width=32768", "model.heads=256")
