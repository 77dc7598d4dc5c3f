"""Finds the shapes, strides and types of an operator's results without running it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode


def shares_memory(x: Tensor, y: Tensor) -> bool:
    return bool(x.untyped_storage()._cdata == y.untyped_storage()._cdata)


def _has_kernel(func: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func._name, key)


def is_autocast(func: OpOverload, device_type: str) -> bool:
    """Whether autocast has a rule for the operator as a whole."""
    return _has_kernel(func, f"Autocast{device_type.upper()}")


@dataclass(frozen=True)
class Form:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
        offset = int(tensor.storage_offset())
        return Form(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, device)


@dataclass(frozen=True)
class _Result:
    form: Form
    base: int | None  # the operand whose memory it shares
    is_base: bool


class AutocastOfParts(TorchDispatchMode):
    """Lets autocast reach the parts of a composite operator, as it does in eager PyTorch.

    Fake tensors take those apart with autocast off, and so would give cross_entropy a bf16 result.
    """

    def __init__(self, device_type: str, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type, self._dtype = device_type, dtype

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_composite = func.namespace == "aten" and _has_kernel(func, "CompositeImplicitAutograd")
        if not is_composite or func.is_view or is_autocast(func, self._device_type):
            return func(*args, **kwargs or {})
        with self, torch.autocast(self._device_type, self._dtype, cache_enabled=False):
            return func.decompose(*args, **kwargs or {})


class Shapes:
    """PyTorch's fake tensors are slow, and a model's layers are alike, so answers are kept."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._answers: dict[Hashable, tuple[type, list[_Result]]] = {}

    def fake(self, form: Form, base: Tensor | None = None) -> Tensor:
        plain = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta")
        if base is not None:
            plain.set_(base.untyped_storage(), form.offset, form.shape, form.strides)
        return FakeTensor(self._mode, plain, form.device)

    def results(self, call: Callable[[], Any], operands: Sequence[Tensor], key: Hashable) -> Any:
        """Calls with one key give results of one form. None is a key of its own each time."""
        if key in self._answers:
            kind, results = self._answers[key]
            made = [self._again(result, operands) for result in results]
            return made[0] if kind is FakeTensor else kind(made)
        with self._mode:
            given = call()
        tensors = given if type(given) in (tuple, list) else [given]
        if key is not None and all(type(tensor) is FakeTensor for tensor in tensors):
            self._answers[key] = type(given), [_described(x, operands) for x in tensors]
        return given

    def _again(self, result: _Result, operands: Sequence[Tensor]) -> Tensor:
        if result.base is None:
            return self.fake(result.form)
        base = operands[result.base]
        return base if result.is_base else self.fake(result.form, base)


def _described(tensor: Tensor, operands: Sequence[Tensor]) -> _Result:
    base = next((at for at, x in enumerate(operands) if shares_memory(tensor, x)), None)
    return _Result(Form.of(tensor), base, base is not None and tensor is operands[base])
