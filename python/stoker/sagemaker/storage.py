"""Moves data to S3, and results back."""

import hashlib
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from botocore.exceptions import ClientError

from stoker.errors import InputError, RunError
from stoker.sagemaker.account import Account, error_code
from stoker.sagemaker.request import Target
from stoker.terminal import note


@dataclass(frozen=True)
class Data:
    uri: str
    uploads: dict[str, Path]  # by object key; empty for data that is on S3 already


def locate_data(data: str, target: Target, out: Path | None = None) -> Data:
    """Local data goes under a digest of its contents, so new files never mix with old ones."""
    if data.startswith("s3://"):
        # Without the slash, the prefix data/v1 would take in data/v10 too.
        return Data(data.rstrip("/") + "/", {})
    path = Path(data)
    if path.is_file() and path.suffix.lower() == ".toml":
        raise InputError(
            f"{data} would go to S3 without its sources; name it mixture.toml, put the sources in "
            "its folder, and give that folder"
        )
    files = {path.name: path} if path.is_file() else _files_under(path, out)
    if not files:
        raise InputError(f"there is no data at {data}; name a folder, a file or an s3:// folder")
    digest = hashlib.sha256()
    for name, file in files.items():
        if name != name.encode(errors="replace").decode():
            raise InputError(f"S3 takes only names in UTF-8, and {file} is not one; rename it")
        with file.open("rb") as contents:
            digest.update(name.encode() + hashlib.file_digest(contents, "sha256").digest())
    folder = ("data", digest.hexdigest()[:16])
    uploads = {target.key(*folder, name): file for name, file in files.items()}
    return Data(target.uri(*folder) + "/", uploads)


def _files_under(folder: Path, out: Path | None) -> dict[str, Path]:
    """Results and this command's log are no data, even if they lie in the data's folder."""
    logs = {Path(f"/proc/self/fd/{number}").resolve() for number in (1, 2)}
    files = [file for file in folder.rglob("*") if file.is_file() and file.resolve() not in logs]
    if out is not None and folder.resolve() in out.resolve().parents:
        files = [file for file in files if out.resolve() not in file.resolve().parents]
    names = sorted(file.relative_to(folder) for file in files)
    visible = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return {name.as_posix(): folder / name for name in visible}


def upload_data(account: Account, data: Data) -> None:
    """Sends what S3 lacks. An object appears whole or not at all, so its presence is enough."""
    bucket, prefix = _split(data.uri)
    pages = account.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    present = {entry["Key"] for page in pages for entry in page.get("Contents", [])}
    if not present and not data.uploads:
        raise InputError(f"there is nothing under {data.uri}; name a folder of data")
    for key, file in data.uploads.items():
        if key not in present:
            note(f"uploading {file}")
            account.s3.upload_file(str(file), bucket, key)


def fetch_archive(account: Account, uri: str, folder: Path) -> bool:
    """Unpacks the top-level files of a job's archive. Returns False if the job left none."""
    with tempfile.TemporaryFile(dir=folder) as download:
        try:
            account.s3.download_fileobj(*_split(uri), download)
        except ClientError as error:
            if error_code(error) == "404":
                return False
            raise
        download.seek(0)
        try:
            with tarfile.open(fileobj=download) as archive:
                for member in archive:
                    name = Path(member.name)
                    # Taking plain files by their bare names means that none lands outside `folder`.
                    if member.isfile() and len(name.parts) == 1:
                        source = archive.extractfile(member)
                        assert source is not None
                        with source, (folder / name.name).open("wb") as copy:
                            shutil.copyfileobj(source, copy)
        except (tarfile.TarError, EOFError) as error:
            raise RunError(f"{uri} is not a whole archive: {error}") from error
    return True


def _split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key
