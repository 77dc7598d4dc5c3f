"""`stoker sagemaker train` and `stoker sagemaker sweep`."""

import argparse
import json
import re
from pathlib import Path

from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from stoker.errors import InputError, RunError
from stoker.paths import expanded, local_path
from stoker.sagemaker.account import Account, check_account, connect
from stoker.sagemaker.request import Target, check_target, training_request
from stoker.sagemaker.single_run import follow_run, open_receipt
from stoker.sagemaker.spot import SpotRunner, instance_refusal, run_name
from stoker.sagemaker.storage import Data, locate_data, upload_data
from stoker.settings import load_settings
from stoker.sweep.command import add_sweep_arguments, load_spec
from stoker.sweep.driver import Sweep
from stoker.sweep.folder import BASELINE, locked, open_record
from stoker.sweep.origin import OriginWatch, other_remote_build
from stoker.terminal import Parser, note

_VOLUME_GB = 100


def main(arguments: list[str]) -> int:
    parser = _parser()
    # Overrides may stand anywhere among the flags, as they may for `stoker train`.
    options, rest = parser.parse_known_args(arguments)
    if any(word.startswith("-") or options.command != "train" for word in rest):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return _train(options, rest) if options.command == "train" else _sweep(options)
    except NoCredentialsError as error:
        raise InputError("no AWS credentials were found; run `aws configure`") from error
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise RunError(f"{error}. The same command goes on from here") from error


def _train(options: argparse.Namespace, later_words: list[str]) -> int:
    settings = load_settings([*map(expanded, options.config + later_words)], Path())
    target = _target(options, options.max_hours * 60)
    check_target(target, settings)
    data = locate_data(options.data, target, options.out)
    if refusal := instance_refusal(target, settings, options.data):
        raise InputError(f"plan rejects this config for {target.instance}: {refusal}")
    if options.dry_run:
        receipt = open_receipt(options.out, settings, data.uri)
        run = run_name(receipt.token, receipt.config)
        _print_json(training_request(target, run, receipt.attempt, settings, data.uri))
        return 0
    with locked(options.out):
        receipt = open_receipt(options.out, settings, data.uri)
        account = _ready_account(options.region, target, data, jobs_at_once=1)
        runner = SpotRunner(
            account, target, receipt.token, options.data, data.uri, slots=1, fetches_models=True
        )
        follow_run(runner, receipt, settings, options.out)
    return 0


def _sweep(options: argparse.Namespace) -> int:
    spec = load_spec(options.file)
    target = _target(options, min(options.max_hours * 60, spec.limits.trial_minutes))
    check_target(target, spec.base)
    data = locate_data(spec.data, target, options.out)
    if options.dry_run:
        record = open_record(spec, options.out)
        for candidate in (BASELINE, *spec.fixed_candidates()):
            run = run_name(record.token, record.trial_name(candidate, 0))
            settings = record.trial_settings(candidate, 0)
            _print_json(training_request(target, run, 0, settings, data.uri))
        return 0
    with locked(options.out):
        record = open_record(spec, options.out, options.retry_crashes)
        if data.uploads:
            OriginWatch(record, options.out, trains_here=False).begin()
        slots = options.parallel
        account = _ready_account(options.region, target, data, slots)
        runner = SpotRunner(
            account, target, record.token, spec.data, data.uri, slots, fetches_models=False
        )
        return Sweep(spec, record, options.out, runner, lambda: other_remote_build(record)).run()


def _ready_account(region: str | None, target: Target, data: Data, jobs_at_once: int) -> Account:
    account = connect(region)
    check_account(account, target, jobs_at_once)
    upload_data(account, data)
    return account


def _print_json(request: object) -> None:
    print(json.dumps(request, indent=2))


def _target(options: argparse.Namespace, run_minutes: float) -> Target:
    if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/\S+", options.role):
        raise InputError(f"--role {options.role} should look like arn:aws:iam::ACCOUNT:role/NAME")
    if not re.fullmatch(r"ml\.[a-z0-9-]+\.[a-z0-9]+", options.instance):
        raise InputError(f"--instance {options.instance} should look like ml.g6e.xlarge")
    bucket, _, prefix = options.bucket.removeprefix("s3://").partition("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]+[a-z0-9]", bucket):
        raise InputError(f"--bucket {options.bucket} should look like NAME or s3://NAME/PREFIX")
    target = Target(
        image=options.image,
        role=options.role,
        bucket=bucket,
        prefix=prefix or "stoker",
        instance=options.instance,
        volume_gb=options.volume_gb or _VOLUME_GB,
        run_seconds=max(round(run_minutes * 60), 1),
        wait_seconds=round(options.wait_hours * 3600),
        gpus=options.gpus,
    )
    if options.volume_gb and target.has_own_disks:
        note(f"warning: --volume-gb is not used, since {target.instance} has disks of its own")
    return target


def _hours(text: str) -> float:
    if not 0 < float(text) <= 28 * 24:
        raise argparse.ArgumentTypeError("must be over 0, and at most 28 days")
    return float(text)


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="stoker sagemaker", description="Submit a run or a sweep to SageMaker as Spot jobs."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="one run, whose model and metrics come back")
    train.add_argument("config", nargs="*", help="[PRESET|FILE.toml] [section.key=value ...]")
    train.add_argument(
        "--data", type=expanded, required=True, help="a local folder or file, or an s3:// folder"
    )
    train.add_argument(
        "--out", type=local_path, required=True, metavar="RUN", help="results go here"
    )
    sweep = commands.add_parser("sweep", help="a sweep, with one job for each trial")
    add_sweep_arguments(sweep)
    sweep.add_argument("--parallel", type=_count, default=1, help="jobs at once (default 1)")
    for command in (train, sweep):
        add = command.add_argument
        add("--image", required=True, help="the ECR address of the image built from the Dockerfile")
        add("--role", required=True, help="the ARN of the role that SageMaker runs the job as")
        add("--bucket", required=True, help="NAME or s3://NAME/PREFIX, for data and results")
        add("--instance", required=True, help="such as ml.g6e.xlarge")
        add("--gpus", type=_count, default=1, help="of the instance's, for each job (default 1)")
        add("--region", help="default: that of your AWS profile")
        add("--volume-gb", type=_count, help=f"for an instance with no disk (default {_VOLUME_GB})")
        add("--max-hours", type=_hours, default=24, help="a job's running time (default 24)")
        add("--wait-hours", type=_hours, default=6, help="waiting for capacity (default 6)")
        add("--dry-run", action="store_true", help="print the requests, and contact nobody")
    return parser
