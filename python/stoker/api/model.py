"""A model's weights, scores and samples."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stoker.api.config import Overrides, as_arguments
from stoker.api.engine import StrPath, native
from stoker.errors import InputError
from stoker.paths import engine_path, local_path
from stoker.settings import Settings, flatten


class Weights(Mapping[str, NDArray[np.float32]]):
    """Each look-up reads a fresh copy of one tensor. Matrices are (outputs, inputs)."""

    def __init__(self, stored: native.StoredModel) -> None:
        self._stored = stored
        self._names = stored.names()

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        if name not in self._names:
            raise KeyError(name)
        return self._stored.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Model:
    """What `load` returns, and what a callback gets during training."""

    def __init__(self, stored: native.StoredModel, path: str = "") -> None:
        self._stored = stored
        self._path = path

    @cached_property
    def config(self) -> Settings:
        """The model.* settings."""
        return flatten(tomllib.loads(self._stored.config()))

    @cached_property
    def weights(self) -> Weights:
        return Weights(self._stored)

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        """Adds no BOS. A special token's spelling stays text unless `special_tokens` is set."""
        return self._stored.encode(text, special_tokens)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._stored.decode(list(map(int, tokens)))

    def evaluate(
        self,
        data: StrPath = "",
        *,
        hellaswag: StrPath = "",
        core: StrPath = "",
        settings: Overrides | None = None,
    ) -> dict[str, float]:
        """The figures of `stoker eval`."""
        if not data and not hellaswag and not core:
            raise InputError(
                "say what to score the model on, with data= or hellaswag=, or with core="
            )
        paths = engine_path(data), engine_path(hellaswag), engine_path(core)
        return self._stored.score(self._path, as_arguments(settings), *paths)

    def token_losses(
        self, tokens: Iterable[int], settings: Overrides | None = None
    ) -> NDArray[np.float32]:
        """The loss in nats of each token but the first, given those before it."""
        losses = self._stored.token_losses(as_arguments(settings), list(map(int, tokens)))
        return np.array(losses, np.float32)

    def sample(
        self,
        prompt: str = "",
        *,
        tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        stop: bool = False,
        ignore_end: bool = False,
        special_tokens: bool = False,
    ) -> str:
        """The text that follows the prompt, with the options of `stoker sample`."""
        options = native.SampleOptions(
            tokens, temperature, top_k, top_p, seed, stop, ignore_end, special_tokens
        )
        return self._sampler.continue_text(prompt, options)

    def chat(
        self,
        messages: str | Iterable[Mapping[str, str]],
        *,
        tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        special_tokens: bool = False,
    ) -> str:
        """The assistant's answer to one message, or to messages with a `role` and a `content`."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        turns = list(messages)
        if not turns or not all(map(_is_message, turns)):
            raise InputError('chat needs messages like {"role": "user", "content": "Hello"}')
        options = native.SampleOptions(
            tokens, temperature, top_k, top_p, seed, False, False, special_tokens
        )
        roles, contents = ([turn[key] for turn in turns] for key in ("role", "content"))
        return self._sampler.answer(roles, contents, options)

    def export(
        self,
        out: StrPath,
        *,
        to: Literal["safetensors", "hf", "llmc", "nanochat"],
        dtype: Literal["fp32", "bf16"] | None = None,
        no_bos: bool = False,
    ) -> Path:
        return local_path(self._stored.export(to, engine_path(out), dtype, no_bos))

    @cached_property
    def _sampler(self) -> native.Sampler:
        return native.Sampler(self._stored)


def _is_message(turn: object) -> bool:
    return (
        isinstance(turn, Mapping)
        and set(turn) == {"role", "content"}
        and all(isinstance(value, str) for value in turn.values())
    )


def load(model: StrPath) -> Model:
    """A run, a safetensors file, a Hugging Face folder or hub id, or llm.c's or nanochat's."""
    path = engine_path(model)
    return Model(native.load_model(path), path)


def evaluate(
    model: StrPath,
    data: StrPath = "",
    *,
    hellaswag: StrPath = "",
    core: StrPath = "",
    settings: Overrides | None = None,
) -> dict[str, float]:
    return load(model).evaluate(data, hellaswag=hellaswag, core=core, settings=settings)


def sample(
    model: StrPath, prompt: str = "", *, tokens: int = 200, temperature: float = 0.8, seed: int = 0
) -> str:
    """For more options, or many samples from one model, use Model.sample."""
    return load(model).sample(prompt, tokens=tokens, temperature=temperature, seed=seed)
