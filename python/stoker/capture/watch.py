"""Notices when a buffer that was folded into a plan has changed, however that was done."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class BuffersChanged(Exception):
    def __init__(self, numbers: set[int]) -> None:
        super().__init__()
        self.numbers = numbers


def _bytes_of(args: Sequence[Any], numbers: Sequence[int]) -> Tensor:
    joined: Tensor = torch._C._nn.flatten_dense_tensors([args[number] for number in numbers])
    is_dense = joined.stride() == (1,)
    return (joined if is_dense else joined.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )


class Watch:
    """Compares contents, since writes through `.data` leave no other trace."""

    def __init__(self, args: Sequence[Any], numbers: set[int]) -> None:
        alike: dict[object, list[int]] = defaultdict(list)
        for number in sorted(numbers):
            alike[args[number].device, args[number].dtype].append(number)
        self._copies = [(group, _bytes_of(args, group).clone()) for group in alike.values()]

    def start(self, args: Sequence[Any]) -> Callable[[], None]:
        """Gives a function that raises BuffersChanged.

        A GPU has its next work queued by the time that the host waits for this answer.
        """
        differences = [_bytes_of(args, group) != copy for group, copy in self._copies]
        answers = [x.any().to("cpu", non_blocking=True) for x in differences]
        devices = {x.device for x in differences if x.is_cuda}
        events = [torch.cuda.current_stream(device).record_event() for device in devices]

        def check() -> None:
            for event in events:
                event.synchronize()
            if not any(answers):
                return
            changed = set()
            for (group, _), different in zip(self._copies, differences, strict=True):
                parts = torch.split(different, [args[number].nbytes for number in group])
                changed |= {x for x, part in zip(group, parts, strict=True) if part.any()}
            raise BuffersChanged(changed)

        return check
