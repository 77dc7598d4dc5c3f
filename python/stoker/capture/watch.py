"""Notices when a buffer that was folded into a plan has changed, however that was done."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class BuffersChanged(Exception):
    def __init__(self, numbers: set[int]) -> None:
        super().__init__()
        self.numbers = numbers


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


class Watch:
    """Compares contents, since writes through `.data` leave no other trace."""

    def __init__(self, args: Sequence[Any], numbers: set[int]) -> None:
        self._on_gpu = sorted(number for number in numbers if args[number].is_cuda)
        self._gpu_copy = self._joined(args) if self._on_gpu else None
        self._cpu_copies = {x: _bytes_of(args[x]).clone() for x in numbers if not args[x].is_cuda}

    def _joined(self, args: Sequence[Any]) -> Tensor:
        return torch.cat([_bytes_of(args[number]) for number in self._on_gpu])

    def start(self, args: Sequence[Any]) -> Callable[[], None]:
        """Gives a function that raises BuffersChanged.

        A GPU has its next work queued by the time that the host waits for this answer.
        """
        copies = self._cpu_copies.items()
        if changed := {x for x, copy in copies if not torch.equal(_bytes_of(args[x]), copy)}:
            raise BuffersChanged(changed)
        if self._gpu_copy is None:
            return lambda: None
        differences = self._joined(args) != self._gpu_copy
        answer = differences.any().to("cpu", non_blocking=True)
        answered = torch.cuda.current_stream(differences.device).record_event()

        def check() -> None:
            answered.synchronize()
            if answer:
                parts = torch.split(differences, [args[number].nbytes for number in self._on_gpu])
                raise BuffersChanged(
                    {x for x, part in zip(self._on_gpu, parts, strict=True) if part.any()}
                )

        return check
