from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

class StoredModel:
    def config(self) -> str: ...
    def names(self) -> list[str]: ...
    def read(self, name: str) -> NDArray[np.float32]: ...
    def encode(self, text: str, special_tokens: bool) -> list[int]: ...
    def decode(self, tokens: Sequence[int]) -> str: ...
    def export(self, to: str, out: str, dtype: str | None, no_bos: bool) -> str: ...
    def score(
        self, path: str, settings: Sequence[str], data: str, hellaswag: str
    ) -> dict[str, float]: ...
    def token_losses(self, settings: Sequence[str], tokens: Sequence[int]) -> list[float]: ...

class SampleOptions:
    def __init__(
        self,
        tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int,
        stop: bool,
        ignore_end: bool,
        special_tokens: bool,
    ) -> None: ...

class Sampler:
    def __init__(self, model: StoredModel) -> None: ...
    def continue_text(self, prompt: str, options: SampleOptions) -> str: ...
    def answer(
        self, roles: Sequence[str], contents: Sequence[str], options: SampleOptions
    ) -> str: ...

def use_python(interpreter: str, binary: str) -> None: ...
def check_settings(settings: Sequence[str]) -> None: ...
def resolve(settings: Sequence[str], data: str, init: str) -> str: ...
def load_model(path: str) -> StoredModel: ...
def prepare(
    inputs: Sequence[bytes],
    val: Sequence[bytes],
    out: bytes,
    tokenizer: bytes | None,
    vocab: str | None,
    column: str | None,
    separator: str | None,
    format: str,
    shards: str | None,
    recipe: str,
) -> dict[str, int]: ...
def train(
    settings: Sequence[str],
    data: str,
    out: str,
    init: str,
    hellaswag: str,
    on_step: Callable[[dict[str, float], StoredModel], None] | None,
    on_validation: Callable[[dict[str, float], StoredModel], None] | None,
    progress: bool,
    branch_from: str,
    keep_recipe: bool,
    force: bool,
) -> bool: ...
