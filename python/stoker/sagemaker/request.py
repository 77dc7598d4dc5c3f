"""Builds the CreateTrainingJob request. Nothing here talks to AWS."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from stoker.errors import InputError
from stoker.runs import figure
from stoker.settings import Settings, value_text
from stoker.terminal import note

if TYPE_CHECKING:
    from mypy_boto3_sagemaker.literals import TrainingInstanceTypeType
    from mypy_boto3_sagemaker.type_defs import (
        CreateTrainingJobRequestTypeDef,
        ResourceConfigTypeDef,
    )

_METRICS = ("val_bpb", "val_loss", "tokens_per_second", "mfu_percent", "peak_vram_mb")
_MOST_HYPERPARAMETERS = 100
_GPU_OF_FAMILY = {
    "g5": "a10g",
    "g6": "l4",
    "g6e": "l40s",
    "g7e": "RTX PRO 6000 Server",
    "p4d": "a100-40gb",
    "p4de": "a100",
    "p5": "h100",
    "p5e": "h200",
    "p5en": "h200",
    "p6-b200": "b200",
}
_SIZES_WITH_ONE_GPU = ("xlarge", "2xlarge", "4xlarge", "8xlarge", "16xlarge")  # in those above
_FAMILIES_WITHOUT_BF16 = ("g4dn", "p2", "p3", "p3dn")
_FAMILY_WITH_DISKS = re.compile(r"(g|p(?![23]$)|trn|[a-z]\d+[a-z]*d).*")


@dataclass(frozen=True)
class Target:
    """Where and on what the jobs run."""

    image: str
    role: str
    bucket: str
    prefix: str
    instance: str
    volume_gb: int
    run_seconds: int
    wait_seconds: int  # on top of run_seconds, for Spot capacity
    gpus: int = 1

    def key(self, *parts: str) -> str:
        return "/".join(part for part in (self.prefix.strip("/"), *parts) if part)

    def uri(self, *parts: str) -> str:
        return f"s3://{self.bucket}/{self.key(*parts)}"

    @property
    def gpu(self) -> str | None:
        """The instance's card under the name that `plan --gpu` takes, if we know it."""
        return _GPU_OF_FAMILY.get(self.instance.split(".")[1])

    @property
    def has_gpus(self) -> bool:
        return self.instance.startswith(("ml.g", "ml.p"))

    @property
    def has_own_disks(self) -> bool:
        """Whether it has NVMe disks, which SageMaker then uses whole in place of a volume."""
        return _FAMILY_WITH_DISKS.fullmatch(self.instance.split(".")[1]) is not None


def check_target(target: Target, settings: Settings) -> None:
    """Refuses a job that would fail only after its instance had started."""
    if "module.file" in settings:
        raise InputError("a job cannot reach a model file on this machine; train it here")
    _, family, size = target.instance.split(".")
    if family in _FAMILIES_WITHOUT_BF16 and settings.get("train.device") != "cpu":
        raise InputError(
            f"--instance {target.instance} has a GPU without bf16; use one such as ml.g6e.xlarge"
        )
    if target.gpu and size in _SIZES_WITH_ONE_GPU and target.gpus > 1:
        raise InputError(f"--gpus {target.gpus}: {target.instance} has one GPU; use a larger size")
    _check_device(target, str(settings.get("train.device", "auto")))
    if (figure(settings, "train.seconds") or 0) >= target.run_seconds:
        note(
            f"warning: train.seconds is more than a job's limit of {target.run_seconds} s, "
            "so the job will be stopped early; raise --max-hours"
        )


def _check_device(target: Target, device: str) -> None:
    size = target.instance.split(".")[2]
    if not target.has_gpus:
        if device.startswith("cuda"):
            raise InputError(
                f"train.device={device}: {target.instance} has no GPU; try ml.g6e.xlarge"
            )
    elif device == "cpu":
        note(f"warning: train.device is cpu, and you will pay for the GPU of {target.instance}")
    elif target.gpu and size not in _SIZES_WITH_ONE_GPU and target.gpus == 1:
        note(f"warning: you will pay for all GPUs of {target.instance} and use one; see --gpus")


def job_name(run: str, attempt: int) -> str:
    return f"{run}-a{attempt}"


def training_request(
    target: Target, run: str, attempt: int, settings: Settings, data_uri: str
) -> CreateTrainingJobRequestTypeDef:
    """Every attempt at `run` shares one checkpoint folder, and so resumes from the last."""
    if target.gpus > 1:
        settings = settings | {"gpus": target.gpus}
    if len(settings) > _MOST_HYPERPARAMETERS:
        raise InputError(
            f"the config sets {len(settings)} keys and SageMaker takes {_MOST_HYPERPARAMETERS}; "
            "start from a preset and set only what differs"
        )
    resources: ResourceConfigTypeDef = {
        "InstanceType": cast("TrainingInstanceTypeType", target.instance),
        "InstanceCount": 1,
    }
    if not target.has_own_disks:
        resources["VolumeSizeInGB"] = target.volume_gb
    return {
        "TrainingJobName": job_name(run, attempt),
        "RoleArn": target.role,
        "AlgorithmSpecification": {
            "TrainingImage": target.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": [
                {"Name": name, "Regex": rf"{name}:\s+([0-9.]+)"} for name in _METRICS
            ],
        },
        "HyperParameters": {key: value_text(value) for key, value in settings.items()},
        "InputDataConfig": [
            {
                "ChannelName": "train",
                "DataSource": {
                    "S3DataSource": {
                        "S3DataType": "S3Prefix",
                        "S3Uri": data_uri,
                        "S3DataDistributionType": "FullyReplicated",
                    }
                },
            }
        ],
        "OutputDataConfig": {"S3OutputPath": target.uri("jobs")},
        "CheckpointConfig": {
            "S3Uri": target.uri("checkpoints", run) + "/",
            "LocalPath": "/opt/ml/checkpoints",
        },
        "ResourceConfig": resources,
        "EnableManagedSpotTraining": True,
        "StoppingCondition": {
            "MaxRuntimeInSeconds": target.run_seconds,
            "MaxWaitTimeInSeconds": target.run_seconds + target.wait_seconds,
        },
        # Newer instance types refuse a job that has the profiler on, which is the default.
        "ProfilerConfig": {"DisableProfiler": True},
    }
