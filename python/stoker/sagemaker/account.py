"""The AWS clients, and the checks that come before anything is uploaded or billed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from stoker.errors import InputError
from stoker.sagemaker.request import Target
from stoker.terminal import note

if TYPE_CHECKING:
    from mypy_boto3_iam import IAMClient
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_sagemaker import SageMakerClient
    from mypy_boto3_service_quotas import ServiceQuotasClient

_DENIED = {"AccessDenied", "AccessDeniedException"}


@dataclass(frozen=True)
class Account:
    region: str
    iam: IAMClient
    quotas: ServiceQuotasClient
    s3: S3Client
    sagemaker: SageMakerClient


def connect(region: str | None) -> Account:
    session = boto3.Session(region_name=region)
    if not session.region_name:
        raise InputError("no AWS region is set; pass --region or set AWS_DEFAULT_REGION")
    config = Config(retries={"mode": "standard", "max_attempts": 10})
    return Account(
        region=session.region_name,
        iam=session.client("iam", config=config),
        quotas=session.client("service-quotas", config=config),
        s3=session.client("s3", config=config),
        sagemaker=session.client("sagemaker", config=config),
    )


def error_code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def check_account(account: Account, target: Target, jobs_at_once: int) -> None:
    _check_role(account, target.role)
    _check_bucket(account, target.bucket)
    _check_quota(account, target.instance, jobs_at_once)


def _check_role(account: Account, role: str) -> None:
    try:
        found = account.iam.get_role(RoleName=role.rpartition("/")[2])["Role"]
    except ClientError as error:
        if error_code(error) == "NoSuchEntity":
            raise InputError(f"the role {role} does not exist; correct --role") from error
        _skip_if_denied(error, "the role")
        return
    if found["Arn"] != role:
        raise InputError(f"this account's role of that name is {found['Arn']}; correct --role")
    if not _trusts_sagemaker(found.get("AssumeRolePolicyDocument")):
        raise InputError(
            f"SageMaker cannot assume {role}; allow sagemaker.amazonaws.com in its trust policy"
        )


def _trusts_sagemaker(policy: Any) -> bool:
    statements = policy.get("Statement", [])
    return any(
        statement.get("Effect") == "Allow"
        and "sagemaker.amazonaws.com" in str(statement.get("Principal"))
        for statement in (statements if isinstance(statements, list) else [statements])
    )


def _check_bucket(account: Account, bucket: str) -> None:
    try:
        headers = account.s3.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
    except ClientError as error:
        cause = "does not exist" if error_code(error) == "404" else "cannot be read by you"
        raise InputError(f"the bucket {bucket} {cause}; correct --bucket") from error
    region = headers.get("x-amz-bucket-region", account.region)
    if region != account.region:
        raise InputError(
            f"the bucket {bucket} is in {region}, and the jobs would run in {account.region}; "
            f"pass --region {region} or use another bucket"
        )


def _check_quota(account: Account, instance: str, jobs_at_once: int) -> None:
    name = f"{instance} for spot training job usage"
    pages = account.quotas.get_paginator("list_service_quotas").paginate(
        ServiceCode="sagemaker", PaginationConfig={"PageSize": 100}
    )
    quotas = (quota for page in pages for quota in page["Quotas"])
    try:
        allowed = next((quota["Value"] for quota in quotas if quota["QuotaName"] == name), None)
    except ClientError as error:
        _skip_if_denied(error, "the Spot quota")
        return
    if allowed is None:
        note(f"warning: {account.region} lists no quota {name!r}")
    elif allowed < jobs_at_once:
        raise InputError(
            f"the quota {name!r} in {account.region} is {allowed:g}, and this needs "
            f"{jobs_at_once}; ask for more in the Service Quotas console"
        )


def _skip_if_denied(error: ClientError, what: str) -> None:
    """Many users may start jobs but not read IAM or quotas, and that should not stop them."""
    if error_code(error) not in _DENIED:
        raise error
    note(f"warning: your credentials may not read {what}, so it is unchecked")
