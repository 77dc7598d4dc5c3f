"""Paths as users write them."""

import os
from pathlib import Path

from stoker.errors import InputError

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> str:
    """A leading `~` is the home folder. Shells leave it alone in quotes and after `--out=`."""
    text = os.fspath(path)
    if "\0" in text:
        raise InputError(f"the path {text!r} holds a zero byte, as no file's name can")
    return os.path.expanduser(text)  # noqa: PTH111 (pathlib's refuses a file named ~notes)


def local_path(path: StrPath) -> Path:
    """For Python's own file functions, which under an ASCII locale take only escaped bytes."""
    return Path(system_text(expanded(path)))


def system_text(text: str) -> str:
    """The spelling that reaches the system as UTF-8, whatever the locale."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def engine_path(path: StrPath) -> str:
    """For the compiled module, which takes text and opens the file named by its UTF-8."""
    try:
        return expanded(path).encode(errors="surrogateescape").decode()
    except UnicodeError as error:
        raise InputError(f"the name {os.fspath(path)!r} is not in UTF-8; rename it") from error
