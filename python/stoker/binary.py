"""Finds the native `stoker` program, and tells it where NVIDIA's libraries are."""

import os
import sys
from pathlib import Path

from stoker.errors import InputError
from stoker.paths import local_path


def find_binary() -> Path:
    """Returns $STOKER_BINARY, else the wheel's own copy, else the build of this checkout."""
    if chosen := os.environ.get("STOKER_BINARY"):
        if not _is_program(local_path(chosen)):
            raise InputError(f"STOKER_BINARY is {chosen}, which is not a program; fix or unset it")
        return local_path(chosen).absolute()
    package = Path(__file__).resolve().parent
    for path in (package / "bin" / "stoker", package.parents[1] / "build" / "stoker"):
        if _is_program(path):
            return path
    raise InputError(
        "the native stoker program was not found; run `pip install .` in the source folder, "
        "or set STOKER_BINARY to a build of it"
    )


def share_nvidia_packages() -> None:
    """Lets the engine, here or in a child, use the libraries that this Python's PyTorch would."""
    folders = (Path(entry, "nvidia") for entry in sys.path if Path(entry).is_absolute())
    if found := os.pathsep.join(map(str, filter(os.path.isdir, folders))):
        os.environ.setdefault("STOKER_NVIDIA_PACKAGES", found)


def _is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK)
