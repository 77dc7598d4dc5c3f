"""Turns a user's `nn.Module` into a model that stoker's own loop trains."""

import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stoker.api.engine import native
from stoker.capture.whole import Source, lower_whole
from stoker.errors import InputError
from stoker.region import TOKENS, Expr, Graph

Groups = Iterable[Mapping[str, Any]]
_Group = tuple[str, list[str], dict[str, float]]

_SEQUENCES = 2
_MOST_FIXED_VALUES = 2**22  # every checkpoint's header holds them
_LARGEST_EXACT_FLOAT = 2**24
_GROUP_KEYS = {"adamw": ("lr", "betas", "eps", "weight_decay"), "muon": ("lr",)}


@dataclass(frozen=True)
class _Piece:
    """What the graph reads as one matrix: a parameter, or neighbouring elements of one."""

    parameter: str
    offset: int
    rows: int
    cols: int
    transposed: bool

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.cols

    def within(self, flat: Tensor) -> Tensor:
        part = flat[self.offset : self.end]
        return part.view(self.cols, self.rows).t() if self.transposed else part.view(self.rows, -1)


class OwnModule:
    """A module's forward pass in training and in evaluation, as one graph."""

    def __init__(self, module: nn.Module, config_toml: str) -> None:
        self._config_toml = config_toml
        self._length = tomllib.loads(config_toml)["model"]["context"]
        self._parameters = dict(module.named_parameters())
        if not self._parameters:
            raise InputError("the model has no parameters")
        self._graph = Graph()
        names = ("tokens", "targets")
        self._ids = {name: self._graph.input(TOKENS, 1, "int64", name=name) for name in names}
        self._pieces: dict[_Piece, Expr] = {}
        self._tables: dict[tuple[int, bytes], Expr] = {}

        device = next(module.parameters()).device
        batch = torch.zeros(2, _SEQUENCES, self._length, dtype=torch.int64, device=device)
        modes = [(one, one.training) for one in module.modules()]
        try:
            self._losses = [self._lowered(module.train(mode), *batch) for mode in (True, False)]
        finally:
            for one, training in modes:
                one.training = training

    def stored(self, groups: Groups, settings: Mapping[str, str]) -> "native.StoredModel":
        """The model with its present weights. `settings` are the module.* keys that built it."""
        weights = {}
        for piece in self._pieces:
            flat = self._parameters[piece.parameter].detach().flatten()
            weights[self._name(piece)] = piece.within(flat).float().cpu().contiguous().numpy()
        return native.captured_model(
            self._graph,
            self._losses,
            _SEQUENCES * self._length,
            self._config_toml,
            settings,
            self._groups(groups),
            weights,
        )

    @torch.no_grad()
    def take_weights(self, trained: "native.StoredModel") -> None:
        for piece in self._pieces:
            if self._name(piece) not in trained.names():
                continue
            parameter = self._parameters[piece.parameter]
            flat = parameter.contiguous().view(-1)
            values = torch.from_numpy(trained.read(self._name(piece)))
            piece.within(flat).copy_(values.view(piece.rows, piece.cols))
            parameter.copy_(flat.view_as(parameter))

    def _lowered(self, module: nn.Module, tokens: Tensor, targets: Tensor) -> Expr:
        graph, loss, sources = lower_whole(module, tokens, targets)
        shapes = [one[:2] for number, one in enumerate(graph.inputs()) if number != graph.seeds]
        inputs = [
            self._input(*shape, source) for shape, source in zip(shapes, sources, strict=True)
        ]
        return self._graph.inline(loss, inputs)

    def _input(self, rows: int, cols: int, source: Source) -> Expr:
        if source.tensor is not None:
            return self._fixed(rows, cols, source.tensor.detach().cpu())
        if source.kind != "parameter":
            return self._ids[source.kind]
        piece = _Piece(source.name, source.offset, rows, cols, source.transposed)
        if piece not in self._pieces:
            for other in self._pieces:
                if other.parameter == source.name and (
                    other.offset < piece.end and piece.offset < other.end
                ):
                    raise InputError(
                        f"the model reads {source.name} as ({other.rows}, {other.cols}) and as "
                        f"({rows}, {cols}); give each use a parameter of its own, or use "
                        "stoker.compile in a loop of your own"
                    )
            learns = self._parameters[source.name].requires_grad
            self._pieces[piece] = self._graph.input(rows, cols, "f32", learns, self._name(piece))
        return self._pieces[piece]

    def _fixed(self, rows: int, cols: int, tensor: Tensor) -> Expr:
        if rows == TOKENS:
            first, *others = tensor.reshape(_SEQUENCES, self._length, cols)
            if not all(torch.equal(first, other) for other in others):
                raise InputError("the model uses a fixed tensor that differs between sequences")
            table = self._table(self._length, first)
            return self._typed(table.gather(self._graph.position()), tensor)
        if tensor.numel() == 1 and not tensor.is_floating_point():
            return self._graph.integer(int(tensor))
        return self._typed(self._table(rows, tensor), tensor)

    def _typed(self, values: Expr, tensor: Tensor) -> Expr:
        if tensor.is_floating_point():
            return values
        least, most = int(tensor.min()), int(tensor.max())
        if max(-least, most, most - least) >= _LARGEST_EXACT_FLOAT:
            raise InputError("the model has a buffer of integers over 2**24; write them as numbers")
        return (values - float(least)).as_index(most - least + 1) + least

    def _table(self, rows: int, tensor: Tensor) -> Expr:
        values = tensor.float().flatten().numpy()
        key = (rows, values.tobytes())
        if key not in self._tables:
            if values.size + sum(len(data) // 4 for _, data in self._tables) > _MOST_FIXED_VALUES:
                raise InputError(
                    f"the model's buffers hold over {_MOST_FIXED_VALUES} numbers; make the large "
                    "ones parameters with requires_grad=False"
                )
            self._tables[key] = self._graph.table(values.tolist(), rows)
        return self._tables[key]

    def _name(self, piece: _Piece) -> str:
        is_whole = piece.end - piece.offset == self._parameters[piece.parameter].numel()
        return piece.parameter + ("" if is_whole else f"[{piece.offset}:{piece.end}]")

    def _groups(self, groups: Groups) -> list[_Group]:
        frozen = [name for name, one in self._parameters.items() if not one.requires_grad]
        found = [("frozen", frozen, {}), *map(self._group, groups)]
        named = [name for _, names, _ in found[1:] for name in names]
        if twice := next((name for name in named if named.count(name) > 1), None):
            raise InputError(f"{twice} is in two parameter groups; keep it in one")
        return [
            (optimizer, [self._name(x) for x in self._pieces if x.parameter in names], numbers)
            for optimizer, names, numbers in found
        ]

    def _group(self, group: Mapping[str, Any]) -> _Group:
        optimizer = group.get("optimizer", "adamw") if isinstance(group, Mapping) else None
        if optimizer not in _GROUP_KEYS or not {"params", "lr"} <= group.keys():
            raise InputError(
                'a parameter group must be a dict with "params" and "lr", and its "optimizer", if '
                'it has one, must be "adamw" or "muon"'
            )
        numbers = {key: value for key, value in group.items() if key not in ("params", "optimizer")}
        for key in numbers.keys() - _GROUP_KEYS[optimizer]:
            known = ", ".join(_GROUP_KEYS[optimizer])
            raise InputError(f"a parameter group for {optimizer} has no {key!r}; it takes {known}")
        if isinstance(betas := numbers.get("betas"), Sequence) and len(betas) == 2:
            numbers["beta1"], numbers["beta2"] = numbers.pop("betas")
        for key, value in numbers.items():
            limit = {"beta1": 1, "beta2": 1, "betas": 0}.get(key, math.inf)
            if not isinstance(value, int | float) or not 0 <= value < limit:
                raise InputError(f"a parameter group's {key} cannot be {value!r}")
        members = group["params"]
        members = [members] if isinstance(members, Tensor | str) else members
        return optimizer, [*map(self._name_of_member, members)], numbers

    def _name_of_member(self, member: Tensor | str) -> str:
        for name, parameter in self._parameters.items():
            if member is parameter or (isinstance(member, str) and member == name):
                return name
        shown = repr(member) if isinstance(member, str) else f"a {type(member).__name__}"
        raise InputError(f"a parameter group holds {shown}, which is no parameter of the model")
