"""`stoker report RUN_OR_SWEEP... --out FILE.html`."""

from pathlib import Path

from stoker.errors import InputError
from stoker.files import write_atomically
from stoker.paths import local_path
from stoker.terminal import Parser, one_line

_MARK = b'content="stoker report"'


def main(arguments: list[str]) -> int:
    parser = Parser(prog="stoker report", description="Draw runs and sweeps as one HTML page.")
    parser.add_argument("folders", type=local_path, nargs="+", metavar="RUN_OR_SWEEP")
    parser.add_argument("--out", type=local_path, required=True, metavar="FILE.html")
    options = parser.parse_args(arguments)
    out: Path = options.out
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} should end in .html")
    if _holds_another_page(out):
        raise InputError(f"{out} exists and is not a report; move it, or pick another --out")

    from stoker.report.page import render_page  # matplotlib is too slow to import for --help

    page = render_page(options.folders)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, page)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    print(one_line(str(out)))
    return 0


def _holds_another_page(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return False  # it is absent, or writing it will say what is wrong
    return bool(start) and _MARK not in start
