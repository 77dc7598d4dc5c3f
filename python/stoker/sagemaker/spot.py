"""Runs trials as managed Spot jobs.

A job's name follows from the trial, so a launcher that was killed finds its jobs again and pays
for none twice.
"""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from stoker.errors import InputError
from stoker.runs import read_summary
from stoker.sagemaker.account import Account, error_code
from stoker.sagemaker.request import Target, job_name, training_request
from stoker.sagemaker.storage import fetch_archive
from stoker.settings import Settings, plan_refusal
from stoker.sweep.record import Trial
from stoker.terminal import note

if TYPE_CHECKING:
    from mypy_boto3_sagemaker.type_defs import DescribeTrainingJobResponseTypeDef as Description

POLL_SECONDS = 15.0
_NAP_SECONDS = 0.2  # short, so that Ctrl-C is answered at once
_ENDED = ("Completed", "Failed", "Stopped")


@dataclass
class _Job:
    trial: Trial
    name: str
    folder: Path
    earlier_seconds: float
    phase: str = ""


def run_name(token: str, trial_name: str) -> str:
    return f"stoker-{token}-{trial_name}"


def instance_refusal(target: Target, settings: Settings, data: str) -> str | None:
    """Asks `plan` about the instance's card. This machine's own memory says nothing about it."""
    local_data = [] if data.startswith("s3://") else ["--data", data]
    card = ["--gpu", target.gpu] if target.gpu and _can_plan_for(target.gpu) else ["--config"]
    return plan_refusal(settings, [*card, f"--gpus={target.gpus}", *local_data])


@functools.cache
def _can_plan_for(gpu: str) -> bool:
    """A CUDA build for other cards can check a config but not whether it fits."""
    obstacle = plan_refusal({"preset": "tiny"}, ["--gpu", gpu])
    if obstacle is not None:
        note(f"warning: whether configs fit is unchecked ({obstacle})")
    return obstacle is None


@dataclass
class SpotRunner:
    account: Account
    target: Target
    token: str
    data: str  # as the user named it
    data_uri: str
    slots: int
    fetches_models: bool

    def __post_init__(self) -> None:
        self._jobs: list[_Job] = []
        self._polled = time.monotonic()

    @property
    def running(self) -> list[Trial]:
        return [job.trial for job in self._jobs]

    def refusal(self, settings: Settings) -> str | None:
        return instance_refusal(self.target, settings, self.data)

    def start(self, trial: Trial, settings: Settings, folder: Path) -> None:
        run = run_name(self.token, trial.name + (f"-r{trial.restarts}" if trial.restarts else ""))
        earlier = (self._describe(job_name(run, attempt)) for attempt in range(trial.attempt))
        earlier_seconds = sum(_billed_seconds(found) for found in earlier if found)
        while (found := self._describe(job_name(run, trial.attempt))) is not None:
            if found["TrainingJobStatus"] == "Stopping":  # it is still writing its checkpoint
                time.sleep(POLL_SECONDS)
            elif found["TrainingJobStatus"] == "Stopped":
                earlier_seconds += _billed_seconds(found)
                trial.attempt += 1
            else:
                break
        if found is not None and found["TrainingJobStatus"] != "Failed":
            self._refuse_other_target(found)
        if found is not None and found["TrainingJobStatus"] in _ENDED:
            note(
                f"  {found['TrainingJobName']} ended earlier; collecting it, and submitting no job"
            )
        if found is None:
            request = training_request(self.target, run, trial.attempt, settings, self.data_uri)
            self.account.sagemaker.create_training_job(**request)
        self._jobs.append(_Job(trial, job_name(run, trial.attempt), folder, earlier_seconds))

    def poll(self) -> list[Trial]:
        time.sleep(min(_NAP_SECONDS, POLL_SECONDS))
        if time.monotonic() - self._polled < POLL_SECONDS:
            return []
        self._polled = time.monotonic()
        ended = []
        for job in list(self._jobs):
            found = self._update(job)
            if found["TrainingJobStatus"] in _ENDED:
                self._collect(job, found)
                self._jobs.remove(job)
                ended.append(job.trial)
        return ended

    def stop(self) -> None:
        for job in self._jobs:
            if self._update(job)["TrainingJobStatus"] == "InProgress":
                self.account.sagemaker.stop_training_job(TrainingJobName=job.name)
        for job in self._jobs:  # the bill is known only at the end
            while self._update(job)["TrainingJobStatus"] not in _ENDED:
                time.sleep(POLL_SECONDS)
        self._jobs.clear()

    def leave(self) -> None:
        for job in self._jobs:
            note(
                f"{job.name} goes on running; the same command collects it, and "
                f"`aws sagemaker stop-training-job --training-job-name {job.name}` ends it"
            )

    def _refuse_other_target(self, found: Description) -> None:
        """Its result would be taken for that of the image or the instance that is asked for now."""
        image = found["AlgorithmSpecification"]["TrainingImage"]
        instance = found["ResourceConfig"]["InstanceType"]
        if (image, instance) != (self.target.image, self.target.instance):
            raise InputError(
                f"the job {found['TrainingJobName']} of this --out has --image {image} and "
                f"--instance {instance}; give those to collect it, or use a new --out"
            )

    def _describe(self, name: str) -> Description | None:
        try:
            return self.account.sagemaker.describe_training_job(TrainingJobName=name)
        except ClientError as error:
            # SageMaker reports an unknown job as a validation error.
            if error_code(error) in ("ValidationException", "ResourceNotFound"):
                return None
            raise

    def _update(self, job: _Job) -> Description:
        found = self.account.sagemaker.describe_training_job(TrainingJobName=job.name)
        job.trial.seconds = job.earlier_seconds + _billed_seconds(found)
        if found["SecondaryStatus"] != job.phase:
            job.phase = found["SecondaryStatus"]
            note(f"  {job.name}: {job.phase}")
        return found

    def _collect(self, job: _Job, found: Description) -> None:
        job.folder.mkdir(parents=True, exist_ok=True)
        output = f"{found['OutputDataConfig']['S3OutputPath'].rstrip('/')}/{job.name}/output"
        fetched = fetch_archive(self.account, f"{output}/output.tar.gz", job.folder)
        failure = None
        if found["TrainingJobStatus"] == "Failed":
            failure = " ".join(found.get("FailureReason", "SageMaker gave no reason").split())
        elif found["TrainingJobStatus"] == "Stopped":
            failure = f"SageMaker stopped the job ({found['SecondaryStatus']})"
        elif self.fetches_models:
            fetch_archive(self.account, f"{output}/model.tar.gz", job.folder)
        job.trial.finish(read_summary(job.folder) if fetched else {}, failure)


def _billed_seconds(found: Description) -> float:
    """Until there is a bill, the time run so far, which the Spot discount can only lower."""
    if found["TrainingJobStatus"] in _ENDED and "BillableTimeInSeconds" in found:
        return found["BillableTimeInSeconds"]
    return found.get("TrainingTimeInSeconds", 0)
