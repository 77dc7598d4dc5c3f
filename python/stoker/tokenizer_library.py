"""What Hugging Face's libraries do for the engine; src/data/tokenizer/library.h is the other end.

This runs in a process of its own.
"""

import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stoker.errors import InputError, missing_library

# Text that continues a document is encoded after this, as at the start it would gain a space.
_LEAD_IN = "a"
# A noncharacter. Inside a special token's spelling, it keeps that from being found.
_BREAK = "\ufdd0"


def convert(source: str) -> str:
    """The tokenizer.json of what transformers makes of a folder or a SentencePiece file."""
    path = Path(source)
    with _explained(source, "get a whole copy, or name a tokenizer.json"):
        transformers = _import_transformers()
        if path.is_file():
            with TemporaryDirectory() as folder:
                shutil.copyfile(path, Path(folder, "tokenizer.model"))
                return _convert_sentencepiece(transformers, folder)
        if (path / "config.json").exists() or _names_a_class(path / "tokenizer_config.json"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        elif (path / "merges.txt").exists():
            tokenizer = transformers.GPT2Tokenizer.from_pretrained(path)
        else:
            return _convert_sentencepiece(transformers, source)
        return str(tokenizer.backend_tokenizer.to_str())


def _convert_sentencepiece(transformers: Any, folder: str) -> str:
    return str(transformers.TokenizersBackend.from_pretrained(folder).backend_tokenizer.to_str())


def serve(subject: str) -> Iterator[str]:
    """Reads a tokenizer.json and then requests, a line each, and answers each with ids."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the engine decides what Ctrl-C ends
    requests = map(json.loads, sys.stdin.buffer)
    with _explained(subject, "get a whole copy of it"):
        encoder = _Encoder(next(requests))
    yield "[]"
    for request in requests:
        if "messages" in request:
            with _explained(f"the chat template of {subject}", "check it and the messages"):
                ids = encoder.chat(**request)
        else:
            with _explained(subject, "give another tokenizer"):
                ids = encoder.text(**request)
        yield json.dumps(ids, separators=(",", ":"))


class _Encoder:
    def __init__(self, description: str) -> None:
        self._description = description
        self._tokenizer = _build(description)

    def text(self, text: str, special_tokens: bool, continues: bool) -> list[int]:
        self._tokenizer.encode_special_tokens = not special_tokens
        if continues:
            lead = _ids(self._tokenizer, _LEAD_IN)
            ids = _ids(self._tokenizer, _LEAD_IN + text)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return _ids(self._tokenizer, text)

    def chat(
        self, messages: list[dict[str, str]], files: dict[str, str], special_tokens: bool
    ) -> list[int]:
        if not special_tokens:
            messages = [{key: self._broken(text) for key, text in m.items()} for m in messages]
        rendered = self._render(messages, files)
        if _BREAK in rendered:
            return _ids(self._mender, rendered)
        return self.text(rendered, special_tokens=True, continues=False)

    def _broken(self, text: str) -> str:
        for token in self._tokenizer.get_added_tokens_decoder().values():
            if token.special:
                text = text.replace(token.content, _BREAK.join(token.content))
        return text

    @cached_property
    def _mender(self) -> Any:
        """Finds special tokens first, and takes the breaks out of the text only after that."""
        spec = json.loads(self._description)
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        steps += [spec["normalizer"]] if spec.get("normalizer") else []
        return _build(json.dumps(spec | {"normalizer": {"type": "Sequence", "normalizers": steps}}))

    def _render(self, messages: list[dict[str, str]], files: dict[str, str]) -> str:
        """A template is a stranger's program, so it runs in transformers' own sandbox."""
        with TemporaryDirectory() as folder:
            for name, text in (files | {"tokenizer.json": self._description}).items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(text, encoding="utf-8")
            tokenizer = _import_transformers().TokenizersBackend.from_pretrained(folder)
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )


def _build(description: str) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(description)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def _names_a_class(config: Path) -> bool:
    return config.exists() and "tokenizer_class" in json.loads(config.read_bytes())


def _import_transformers() -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Tokenizers need no PyTorch, which takes seconds to import.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    return __import__("transformers")


@contextmanager
def _explained(subject: str, advice: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            yield
    except ModuleNotFoundError as error:
        raise missing_library(subject, error, "tokenizers") from error
    except Exception as error:  # `tokenizers` raises the base class
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{subject} cannot be used: {reason}; {advice}") from error
