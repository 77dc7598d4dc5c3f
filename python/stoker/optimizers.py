"""stoker's fused updates as PyTorch optimizers."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stoker.api.engine import native
from stoker.region import DTYPES, addressable, selecting, stream_of

Group = dict[str, Any]

_DTYPE_NAMES = {DTYPES[name]: name for name in ("f32", "bf16")}
_MOST_ITERATIONS = 5


def _require(holds: bool, name: str, value: object, need: str) -> None:
    if not holds:
        raise ValueError(f"{name} is {value}; it must be {need}")


class _Fused(torch.optim.Optimizer):
    """Updates a group's weights a shape at a time. Each has two states, which are always fp32."""

    _STATES: ClassVar[tuple[str, str]]

    def _check(self, group: Group) -> None:
        for name in ("lr", "weight_decay"):
            _require(group[name] >= 0, name, group[name], "at least 0")

    def _new_states(self, weight: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _constants(self, group: Group) -> tuple[Any, ...]:
        """The numbers that an update is made for."""
        raise NotImplementedError

    def _make(self, batch: "native.Batch", *constants: Any) -> "native.Update":
        raise NotImplementedError

    def _numbers(self, group: Group, step: float) -> dict[str, float]:
        """The numbers that each run of it takes."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._check(self.param_groups[-1])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As PyTorch's, which would round a bf16 weight's states to bf16."""
        super().load_state_dict({**state_dict, "state": {}})
        numbers = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        weights = chain.from_iterable(group["params"] for group in self.param_groups)
        for number, weight in zip(numbers, weights, strict=True):
            stored = state_dict["state"].get(number)
            for name, fresh in self._new_states(weight).items() if stored else ():
                if name not in stored or stored[name].shape != fresh.shape:
                    raise ValueError(
                        f"the state of parameter {number} has no {name} of shape "
                        f"{tuple(fresh.shape)}; load one of the same optimizer and model"
                    )
                self.state[weight][name] = fresh.copy_(stored[name])

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        earlier: dict[Hashable, native.Update] = getattr(self, "_updates", {})
        self._updates: dict[Hashable, native.Update] = {}
        for group in self.param_groups:
            self._check(group)
            for (shape, dtype, device, step), weights in self._batches(group).items():
                constants = self._constants(group)
                key = (shape, dtype, device, len(weights), constants)
                with selecting(device):
                    update = self._updates.get(key) or earlier.get(key)
                    if update is None:
                        size = (shape[0] if shape else 1, shape[1:].numel())
                        batch = native.Batch(str(device), *size, _DTYPE_NAMES[dtype], len(weights))
                        update = self._make(batch, *constants)
                    self._updates[key] = update
                    self._run(update, weights, self._numbers(group, step))
        return loss

    def _batches(self, group: Group) -> dict[tuple[Any, ...], list[Tensor]]:
        batches = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is None or weight.numel() == 0:
                continue
            if weight.dtype not in _DTYPE_NAMES or weight.grad.is_sparse:
                raise ValueError(
                    f"{type(self).__name__} updates float32 and bfloat16 weights from dense "
                    f"gradients; one is {weight.dtype}, with a {weight.grad.layout} gradient"
                )
            state = self.state[weight]
            if not state:
                state.update(self._new_states(weight))
            state["step"] += 1
            batches[weight.shape, weight.dtype, weight.device, float(state["step"])].append(weight)
        return batches

    def _run(
        self, update: "native.Update", weights: list[Tensor], numbers: dict[str, float]
    ) -> None:
        device = weights[0].device
        places = [addressable(weight) for weight in weights]
        tensors = []
        for weight, place in zip(weights, places, strict=True):
            gradient: Any = weight.grad
            tensors += [place, addressable(gradient.to(weight.dtype))]
            tensors += [self.state[weight][name] for name in self._STATES]
        scratch = torch.empty(update.scratch_bytes(), dtype=torch.uint8, device=device)
        update.run(
            [t.data_ptr() for t in tensors], scratch.data_ptr(), stream_of(device), **numbers
        )
        for weight, place in zip(weights, places, strict=True):
            if place is not weight:
                weight.copy_(place)
        torch.autograd.graph.increment_version(weights)


def _zeros(weight: Tensor, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=weight.device)


class AdamW(_Fused):
    """`torch.optim.AdamW` in one kernel for each weight. It loads that optimizer's state."""

    _STATES = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _check(self, group: Group) -> None:
        super()._check(group)
        betas = group["betas"]
        _require(all(0 <= beta < 1 for beta in betas), "betas", betas, "from 0 to below 1")
        _require(group["eps"] >= 0, "eps", group["eps"], "at least 0")
        for name in ("amsgrad", "maximize"):
            _require(not group.get(name), name, True, "False here; use torch.optim.AdamW for it")

    def _new_states(self, weight: Tensor) -> dict[str, Tensor]:
        moments = {name: _zeros(weight, *weight.shape) for name in self._STATES}
        return {"step": torch.zeros((), dtype=torch.float32, device="cpu"), **moments}

    def _constants(self, group: Group) -> tuple[Any, ...]:
        return tuple(map(float, (*group["betas"], group["eps"], group["weight_decay"])))

    def _make(self, batch: "native.Batch", *constants: Any) -> "native.Update":
        return native.adamw_update(batch, *constants)

    def _numbers(self, group: Group, step: float) -> dict[str, float]:
        return {"rate": float(group["lr"]), "step": step}


class Muon(_Fused):
    """The presets' Muon, for matrices: Nesterov momentum, Polar Express, NorMuon's variances and
    cautious weight decay. A tall matrix's rate is multiplied by sqrt(rows / columns)."""

    _STATES = ("momentum_buffer", "variance")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        momentum: float = 0.95,
        beta2: float = 0.95,
        weight_decay: float = 0.0,
        ns_steps: int = _MOST_ITERATIONS,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "beta2": beta2, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "ns_steps": ns_steps})

    def _check(self, group: Group) -> None:
        super()._check(group)
        for name in ("momentum", "beta2"):
            _require(0 <= group[name] < 1, name, group[name], "from 0 to below 1")
        steps = group["ns_steps"]
        _require(steps in range(1, _MOST_ITERATIONS + 1), "ns_steps", steps, "from 1 to 5")
        for weight in group["params"]:
            if weight.ndim != 2:
                raise ValueError(
                    f"Muon updates matrices, and one parameter is {tuple(weight.shape)}; "
                    "give that one to AdamW"
                )

    def _new_states(self, weight: Tensor) -> dict[str, Tensor]:
        return {
            "step": torch.zeros((), dtype=torch.float32, device="cpu"),
            "momentum_buffer": _zeros(weight, *weight.shape),
            "variance": _zeros(weight, max(weight.shape)),
        }

    def _constants(self, group: Group) -> tuple[Any, ...]:
        return float(group["beta2"]), int(group["ns_steps"])

    def _make(self, batch: "native.Batch", *constants: Any) -> "native.Update":
        return native.muon_update(batch, *constants)

    def _numbers(self, group: Group, step: float) -> dict[str, float]:
        names = {"rate": "lr", "momentum": "momentum", "decay": "weight_decay"}
        return {ours: float(group[theirs]) for ours, theirs in names.items()}
