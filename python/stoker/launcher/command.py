"""`stoker run`."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path

from stoker.errors import InputError
from stoker.launcher.stand_ins import install
from stoker.precisions import PRECISIONS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker run",
        usage="%(prog)s [--precision P] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Runs a PyTorch script as Python would, with stoker's compiler behind its "
        "torch.compile of the model, and stoker's attention behind flash_attn and kernels.",
        epilog="On several GPUs: torchrun --nproc-per-node 8 -m -- stoker run train.py",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="auto", help="auto is bf16 on a GPU"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module by its name"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    sys.argv = options.command[options.command[:1] == ["--"] :]
    if not sys.argv:
        parser.error("name a script, or a module after -m")
    target = sys.argv[0]
    if not options.is_module and not Path(target).is_file():
        raise InputError(
            f"{target} is not a file; give a Python script's path, or -m and a module's name"
        )
    sys.path.insert(0, str(Path.cwd() if options.is_module else Path(target).resolve().parent))
    install(options.precision)
    try:
        if options.is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception as error:  # the script's own errors look as they do under Python
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
