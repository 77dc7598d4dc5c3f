"""Runs clang-tidy on every C++ and CUDA file of a configured build folder, or on those named."""

import functools
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE_FOLDERS = [Path(__file__).resolve().parents[1] / name for name in ("src", "tests", "bench")]


@functools.cache
def builtin_headers(compiler: str) -> str:
    return subprocess.check_output([compiler, "-print-file-name=include"], text=True).strip()


def flags_for(command: str, source: Path) -> list[str]:
    """Keeps what decides how the file parses; clang knows few of nvcc's other flags."""
    words = shlex.split(command)
    flags = ["-std=c++20", "-w"]
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "-isystem":
            flags += [word, following]
        elif word.startswith(("-I", "-D", "-isystem", "-idirafter")):
            flags.append(word.replace("-isystem=", "-isystem"))
    if "-fopenmp" in words:  # clang-tidy's wheel has no omp.h
        flags += ["-idirafter", builtin_headers(words[0]), "-D__malloc__(...)="]
    if source.suffix == ".cu":
        toolkit = Path(words[0]).parents[1]
        flags += ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-nocudalib"]
        flags += ["-isystem", str(toolkit / "include" / "cccl")]
    return flags


def is_clean(entry: dict[str, str]) -> bool:
    source = Path(entry["file"])
    command = ["clang-tidy", "--quiet", str(source), "--", *flags_for(entry["command"], source)]
    result = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def is_ours(source: Path) -> bool:
    """In a unity build, CMake's files stand for whole folders of ours."""
    return source.parent.name == "Unity" or any(map(source.is_relative_to, SOURCE_FOLDERS))


def main() -> int:
    build, *named = (Path(argument).resolve() for argument in sys.argv[1:])
    entries = json.loads((build / "compile_commands.json").read_text())
    by_file = {Path(entry["file"]): entry for entry in entries}
    sources = named or [*filter(is_ours, by_file)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(is_clean, [by_file[source] for source in sources]))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
