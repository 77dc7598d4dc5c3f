"""Loads the compiled module, which lies beside the binary."""

import sys

import stoker
from stoker.binary import find_binary, share_nvidia_packages
from stoker.paths import StrPath, engine_path

__all__ = ["StrPath", "native"]

stoker.__path__.append(str(find_binary().parent))
try:
    import stoker._native as native
except ModuleNotFoundError as error:
    raise stoker.InputError(
        f"{find_binary().parent} has no module for this Python; run `pip install .` in stoker's "
        "source folder"
    ) from error

share_nvidia_packages()
native.use_python(engine_path(sys.executable), engine_path(find_binary()))
