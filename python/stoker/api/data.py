"""Turns text into a data folder."""

import os
from collections.abc import Iterable

from stoker.api.engine import StrPath, native
from stoker.errors import InputError
from stoker.paths import expanded, system_text


def prepare(
    *inputs: StrPath,
    out: StrPath,
    vocab: int | None = None,
    tokenizer: StrPath | None = None,
    val: StrPath | Iterable[StrPath] | None = None,
    column: str | None = None,
    shards: int | None = None,
    recipe: str | None = None,
    separator: str | None = None,
    format: str = "auto",
) -> dict[str, int]:
    """Does what `stoker prepare` does, and returns its counts of documents, bytes and tokens."""
    if not inputs:
        raise InputError("prepare needs at least one input")
    held_out = [val] if isinstance(val, str | os.PathLike) else val or []
    return native.prepare(
        inputs=[_encoded(path) for path in inputs],
        val=[_encoded(path) for path in held_out],
        out=_encoded(out),
        tokenizer=None if tokenizer is None else _encoded(tokenizer),
        vocab=None if vocab is None else str(vocab),
        column=column,
        separator=None if separator is None else separator.replace("\\", "\\\\"),
        format=format,
        shards=None if shards is None else str(shards),
        recipe=recipe or "",
    )


def _encoded(path: StrPath) -> bytes:
    return os.fsencode(system_text(expanded(path)))
