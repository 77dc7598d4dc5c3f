"""`stoker.explain`."""

import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from stoker.capture.backend import Listener, listening
from stoker.capture.compiled import compile, is_compiled
from stoker.capture.fallbacks import Fallback, distinct, listed
from stoker.region import Kernel, Region


@dataclass(frozen=True)
class Explanation:
    """Prints as a table of kernels, a table of source lines, and what stays with PyTorch."""

    kernels: list[Kernel]  # each launch; its labels are "file:line"
    fallbacks: list[Fallback]
    regions: int

    @property
    def ms(self) -> float:
        return _ms(self.kernels)

    def ms_by_line(self) -> dict[str, float]:
        """Slowest first. The lines that share a kernel share its time evenly."""
        times: dict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            for line in _lines(kernel):
                times[line] += _ms([kernel]) / len(_lines(kernel))
        return dict(sorted(times.items(), key=lambda pair: -pair[1]))

    def __str__(self) -> str:
        alike: dict[tuple[str, str, str], list[Kernel]] = defaultdict(list)
        for kernel in self.kernels:
            alike[kernel.phase, _kind(kernel), " ".join(map(_short, _lines(kernel)))].append(kernel)
        regions = f"{self.regions} region{'s' * (self.regions != 1)}"
        rows = [f"{len(self.kernels)} launches in {regions}, {self.ms:.3f} ms", ""]
        rows.append(f"{'phase':9}{'ms':>9}{'launches':>10}  {'kernel':32}lines")
        for (phase, kind, lines), kernels in alike.items():
            rows.append(f"{phase:9}{_ms(kernels):9.3f}{len(kernels):10}  {kind:32}{lines}")
        rows += ["", f"{'ms':>9}  line"]
        for line, ms in self.ms_by_line().items():
            file, _, number = line.rpartition(":")
            rows.append(
                f"{ms:9.3f}  {_short(line):24}{linecache.getline(file, int(number)).strip()}"
            )
        rows += ["", f"In PyTorch:{listed(self.fallbacks) or ' nothing'}"]
        return "\n".join(rows)

    __repr__ = __str__


def _ms(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.ms or 0 for kernel in kernels)


def _lines(kernel: Kernel) -> list[str]:
    return [label for label in kernel.labels if re.search(r":\d+$", label)]


def _short(line: str) -> str:
    return Path(line).name


def _kind(kernel: Kernel) -> str:
    """Its name without the source lines."""
    name = kernel.name
    for line in sorted(_lines(kernel), key=len, reverse=True):
        name = re.sub(re.escape(line) + r"(_backward)?[:.]? ?", "", name)
    return "+".join(filter(None, name.split("+"))) or "elementwise"


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls a model once, and times each kernel of its forward and backward passes.

    A model that is not compiled yet gets the default precision. No `.grad` changes.
    """
    timed: list[list[Kernel]] = []

    def observe(region: Region, tensors: list[Tensor]) -> None:
        timed.append(region.kernels(*tensors, timed=True))

    listener = Listener(observe=observe)
    with listening(listener):
        (model if is_compiled(model) else compile(model))(*args, **kwargs)
    kernels = sorted((x for region in timed for x in region), key=lambda x: x.phase != "forward")
    return Explanation(kernels, distinct(listener.fallbacks), len(timed))
