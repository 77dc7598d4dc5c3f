"""The two ways in which a command fails, as in the native binary."""


class StokerError(Exception):
    """Carries a message for the user and the status that the command exits with."""

    exit_status = 1


class InputError(StokerError):
    """A file, key or flag is wrong. The message names it, the cause and the fix."""

    exit_status = 2


class RunError(StokerError):
    """The input was fine and the work failed."""


def missing_library(subject: str, error: ModuleNotFoundError, extra: str) -> InputError:
    return InputError(
        f"{subject} needs the Python library {error.name}; "
        f"run `pip install '.[{extra}]'` in stoker's source folder"
        f" (or, for a wheel, `pip install 'FILE.whl[{extra}]'`)"
    )
