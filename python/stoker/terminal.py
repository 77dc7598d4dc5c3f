"""What commands show. Names and descriptions are the user's, and must not steer the terminal."""

import argparse
import sys
from contextlib import suppress
from typing import NoReturn


def one_line(text: str) -> str:
    """Spells out tabs, newlines and other control characters, as in a Python string."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def note(message: str) -> None:
    """Logs one line. A log that nobody reads any more is no reason to end a night's work."""
    with suppress(OSError):
        if sys.stderr is not None:
            print(one_line(message), file=sys.stderr, flush=True)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))
