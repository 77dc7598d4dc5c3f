"""Downloads from the Hugging Face hub, into huggingface_hub's own cache."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.utils import glob_translate
from huggingface_hub import (
    HfApi,
    HfFileSystem,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
)

from stoker.errors import InputError, RunError, StokerError
from stoker.terminal import note

_WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "merges.txt"]
_SETTINGS_FILES = ["config.json", "generation_config.json", "tokenizer_config.json"]
_SETTINGS_FILES += ["special_tokens_map.json", "added_tokens.json", "*chat_template*.jinja"]
_DATA_FILE = re.compile(r"\.(parquet|(jsonl|ndjson|txt)(\.gz|\.zst)?|json\.(gz|zst))$")
_TABLE_FILE = re.compile(r"\.(arrow|feather|(csv|tsv)(\.gz|\.zst)?)$")
_ATTEMPTS = 2


@dataclass(frozen=True)
class _Selection:
    repository: str
    revision: str | None
    pattern: str

    @staticmethod
    def parse(address: str) -> "_Selection":
        if not re.match("hf://datasets/[^/@]+/[^/@]+", address):
            raise InputError(f"write {address} as hf://datasets/OWNER/NAME[@REVISION][/PATTERN]")
        try:
            # Its class differs between versions of the client.
            place: Any = HfFileSystem().resolve_path(address.rstrip("/"))
            return _Selection(place.repo_id, place.revision, place.path_in_repo)
        except FileNotFoundError as error:
            raise error.__cause__ or error from None
        except ValueError as error:
            raise InputError(f"the hub takes no such name as {address}: {error}") from error

    def among(self, names: Sequence[str]) -> set[str]:
        return self.matched(names) or self.matched_across_folders(names)

    def matched_across_folders(self, names: Sequence[str]) -> set[str]:
        """How the first release read a pattern, and how the hub library reads `allow_patterns`."""
        return {name for name in names if fnmatchcase(name, self.pattern)}

    def matched(self, names: Sequence[str]) -> set[str]:
        """The files that the pattern matches, and the data files in the folders that it matches."""
        try:
            matches = re.compile(glob_translate(self.pattern)).match
        except ValueError as error:
            if self.matched_across_folders(names):
                return set()
            raise InputError(f"{self.pattern}: {error}; write it as in **/*.parquet") from error
        within = [
            name
            for name in names
            if not self.pattern or any(matches(str(up)) for up in PurePosixPath(name).parents[:-1])
        ]
        # Beside other data, a table is more often a list of the files than text.
        data = set(filter(_DATA_FILE.search, within)) or set(filter(_TABLE_FILE.search, within))
        return data | {name for name in names if name == self.pattern or matches(name)}


def download_model(hub_id: str, *, weights: bool = True) -> Path:
    """The folder with the tokenizer and the config of OWNER/NAME[@REVISION]."""
    repository, _, revision = hub_id.partition("@")
    wanted = [*_SETTINGS_FILES, *_TOKENIZER_FILES, *(_WEIGHT_FILES if weights else [])]
    with _explained(f"{hub_id} is no file or folder here, and the hub"):
        folder = Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=wanted)
        )
    needed = ["config.json"] if weights else _TOKENIZER_FILES
    if not any((folder / name).exists() for name in needed):
        raise InputError(f"{hub_id} on the hub has no {needed[0]}; name another model")
    return folder


def download_data(address: str, most_files: int = 0, excluded: Sequence[str] = ()) -> list[Path]:
    """The data files that `address` names, in bytewise order: all, or the first `most_files`."""
    with _explained(f"cannot download {address}: the hub"):
        selection = _Selection.parse(address)
        commit, listed = _list_files(selection)
        others = [
            s for s in map(_Selection.parse, excluded) if s.repository == selection.repository
        ]
        names = sorted(selection.among(listed).difference(*(s.among(listed) for s in others)))
        if len(names) < max(most_files, 1):
            raise InputError(
                f"{address} has {len(names)} data files to use; check --shards and the pattern, in "
                "which * stays within one folder and **/ stands for any number of them"
            )
        _note_deeper_files(address, selection, listed)
        names = names[: most_files or None]
        paths = []
        for number, name in enumerate(names, 1):
            note(f"fetching {name} ({number} of {len(names)})")
            paths.append(_download_verified(selection.repository, commit, name))
        return paths


def _note_deeper_files(address: str, selection: _Selection, names: Sequence[str]) -> None:
    matched = selection.matched(names)
    deeper = sorted(selection.matched_across_folders(names) - matched)
    if not matched:
        note(f"{address} matches only where * spans folders, so it takes {deeper[0]} and the like")
    elif deeper:
        note(
            f"warning: {address} leaves out {len(deeper)} file(s) in deeper folders, such as "
            f"{deeper[0]}; **/ stands for any number of folders"
        )


def _list_files(selection: _Selection) -> tuple[str, list[str]]:
    """Pins one commit, so that a data set that changes meanwhile is not mixed with itself."""
    api = HfApi()
    commit = api.dataset_info(selection.repository, revision=selection.revision).sha or "main"
    return commit, api.list_repo_files(selection.repository, repo_type="dataset", revision=commit)


def _download_verified(repository: str, commit: str, name: str) -> Path:
    for attempt in range(_ATTEMPTS):
        path = Path(
            hf_hub_download(
                repository, name, repo_type="dataset", revision=commit, force_download=attempt > 0
            )
        )
        if _matches_its_hash(path):
            return path
        note(f"warning: {name} does not match its checksum")
    raise RunError(f"{name} of {repository} arrived damaged {_ATTEMPTS} times; try again later")


def _matches_its_hash(path: Path) -> bool:
    """The cache names each blob by the hub's hash: SHA-256 for a large file, else Git's."""
    expected = path.readlink().name if path.is_symlink() else ""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", expected):
        note(f"warning: the cache has no checksum of {path.name}")
        return True
    git_header = b"blob %d\0" % path.stat().st_size
    digest = hashlib.sha256() if len(expected) == 64 else hashlib.sha1(git_header)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == expected


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except StokerError:
        raise
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise InputError(
            f"{subject} does not have it, or wants a login for it; check the name, or set HF_TOKEN"
        ) from error
    except errors.HFValidationError as error:
        raise InputError(f"{subject} takes no such name: {error}") from error
    except Exception as error:  # the HTTP library's classes differ between versions of the client
        reason = " ".join(str(error).split())[:300]
        raise RunError(
            f"{subject} at {constants.ENDPOINT} failed ({reason}); the same command goes on from "
            "what has arrived"
        ) from error
