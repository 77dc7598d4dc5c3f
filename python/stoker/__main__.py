"""The `stoker` command: runs the commands written in Python, and execs the binary for the rest."""

import importlib
import io
import os
import signal
import sys

from stoker.binary import find_binary, share_nvidia_packages
from stoker.errors import StokerError, missing_library
from stoker.terminal import note

# Command: (the module whose `main(arguments)` runs it, the extra that installs its libraries).
PYTHON_COMMANDS = {
    "helper": ("stoker.helper", "all"),
    "report": ("stoker.report.command", "report"),
    "run": ("stoker.launcher.command", "all"),
    "sagemaker": ("stoker.sagemaker.command", "sagemaker"),
    "sweep": ("stoker.sweep.command", "search"),
}
_EXTRA_OF_LIBRARY = {"optuna": "search"}


def main() -> int:
    return _run(sys.argv[1:])


def train_gpt2cu() -> int:
    return _run(["llmc", *sys.argv[1:]])


def _run(arguments: list[str]) -> int:
    share_nvidia_packages()
    try:
        if arguments and arguments[0] in PYTHON_COMMANDS:
            return _run_python_command(arguments[0], arguments[1:])
        binary = find_binary()
        # The binary may hand work back, and this interpreter is known to have the package.
        os.environ.setdefault("STOKER_PYTHON", sys.executable)
        # Python ignores these two signals, and the binary would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execv(binary, [str(binary), *arguments])
    except (StokerError, OSError) as error:
        note(f"error: {error}")
        return error.exit_status if isinstance(error, StokerError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run_python_command(name: str, arguments: list[str]) -> int:
    module, extra = PYTHON_COMMANDS[name]
    _use_utf8()
    try:
        return int(importlib.import_module(module).main(arguments))
    except ModuleNotFoundError as error:
        extra = _EXTRA_OF_LIBRARY.get(error.name or "", extra)
        raise missing_library(f"`stoker {name}`", error, extra) from error


def _use_utf8() -> None:
    """Names and text are UTF-8 under any locale, as they are for the binary."""
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):  # PYTHONIOENCODING may still say ASCII
        sys.stdout.reconfigure(errors="backslashreplace")


if __name__ == "__main__":
    sys.exit(main())
