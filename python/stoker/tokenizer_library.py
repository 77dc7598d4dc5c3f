"""What Hugging Face's libraries do for the engine; src/data/tokenizer/library.h is the other end.

This runs in a process of its own.
"""

import json
import os
import re
import shutil
import signal
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property, partial
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stoker.conversations import Conversation, Message, Span, answer_span, parse_record
from stoker.errors import InputError, missing_library

# Text that continues a document is encoded after this, as at the start it would gain a space.
_LEAD_IN = "a"
# A noncharacter. Inside a special token's spelling, it keeps that from being found.
_BREAK = "\ufdd0"
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_UNSCORED, _STARTS_EXAMPLE = 1 << 30, 1 << 29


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
        if "records" in request:
            ids = _encode_conversations(encoder, **request)
        elif "messages" in request:
            with _explained(f"the chat template of {subject}", "check it and the messages"):
                ids = encoder.chat(**request)
        else:
            with _explained(subject, "give another tokenizer"):
                ids = encoder.text(**request)
        yield json.dumps(ids, separators=(",", ":"))


def _encode_conversations(
    encoder: "_Encoder", records: list[str], column: str, **how: Any
) -> list[int]:
    """The marked tokens of src/core/token_marks.h. A record with no answer gives none."""
    tokens = []
    for record in records:
        name, _, text = record.partition("\0")
        with _explained(name, "see Conversations in docs/data.md"):
            conversation = parse_record(text, column)
            if not conversation.answers:
                continue
            encode = encoder.templated if "files" in how else encoder.plain
            ids, scored = encode(conversation, **how)
        if any(scored[1:]):
            tokens.append(ids[0] | _STARTS_EXAMPLE | _UNSCORED)
            pairs = zip(ids[1:], scored[1:], strict=True)
            tokens += [token if is_scored else token | _UNSCORED for token, is_scored in pairs]
    return tokens


class _Encoder:
    def __init__(self, description: str) -> None:
        self._description = description
        self._tokenizer = _build(description)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._specials = [token.content for token in self._added.values() if token.special]
        self._templates: tuple[dict[str, str], Any] | None = None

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
            messages = self._broken(messages)
        rendered = self._templater(files).apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        return list(self._encode_rendered(rendered).ids)

    def templated(
        self, conversation: Conversation, files: dict[str, str]
    ) -> tuple[list[int], list[bool]]:
        """The ids, and which of them belong to an answer."""
        templater, tools = self._templater(files), self._broken(conversation.tools)
        template = templater.get_chat_template(None, tools)
        write = partial(
            import_module("transformers.utils.chat_template_utils").render_jinja_template,
            chat_template=template,
            tools=tools,
            **templater.special_tokens_map,
        )

        def render(messages: list[Message], prompts: bool) -> str:
            return str(write([messages], add_generation_prompt=prompts)[0][0])

        messages = self._broken(conversation.messages)
        turns = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        if _GENERATION_TAG.search(template):
            [whole], [spans] = write([messages], return_assistant_tokens_mask=True)
            if len(spans) == len(turns):
                spans = [spans[turns.index(index)] for index in conversation.answers]
            if len(spans) == len(conversation.answers) or turns == conversation.answers:
                encoding = self._encode_rendered(whole)
                return encoding.ids, _within(encoding.offsets, spans)
        whole = render(messages, False)
        encoding = self._encode_rendered(whole)
        ids, offsets = encoding.ids, encoding.offsets
        spans = []
        for index in conversation.answers:
            start, end = answer_span(whole, messages, index, render)
            spans.append((start, self._end_of_turn(whole, end, ids, offsets)))
        return ids, _within(offsets, spans)

    def plain(
        self, conversation: Conversation, before: list[int], end: int
    ) -> tuple[list[int], list[bool]]:
        """Without a template, a completion simply continues its prompt."""
        if conversation.plain is None:
            raise ValueError(
                "the tokenizer has no chat template, so put a chat_template.jinja in its folder"
            )
        prompt, whole = conversation.plain[0], "".join(conversation.plain)
        self._tokenizer.encode_special_tokens = True
        encoding = self._tokenizer.encode(whole, add_special_tokens=False)
        scored = _within(encoding.offsets, [(len(prompt), len(whole))])
        return [*before, *encoding.ids, end], [*(False for _ in before), *scored, True]

    def _end_of_turn(self, whole: str, end: int, ids: list[int], offsets: list[Span]) -> int:
        """An answer includes the token that closes it, so that the model learns to stop."""
        for at in range(bisect_right(offsets, end, key=itemgetter(1)), len(ids)):
            if whole[max(offsets[at][0], end) : offsets[at][1]].strip():
                return offsets[at][1] if ids[at] in self._added else end
        return end

    def _encode_rendered(self, text: str) -> Any:
        tokenizer = self._mender if _BREAK in text else self._tokenizer
        tokenizer.encode_special_tokens = False
        return tokenizer.encode(text, add_special_tokens=False)

    def _broken(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._broken(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(self._broken, value))
        for special in self._specials if isinstance(value, str) else ():
            if special in value:
                value = value.replace(special, _BREAK.join(special))
        return value

    @cached_property
    def _mender(self) -> Any:
        """Finds special tokens first, and takes the breaks out of the text only after that."""
        spec = json.loads(self._description)
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        steps += [spec["normalizer"]] if spec.get("normalizer") else []
        return _build(json.dumps(spec | {"normalizer": {"type": "Sequence", "normalizers": steps}}))

    def _templater(self, files: dict[str, str]) -> Any:
        """A template is a stranger's program, so it runs in transformers' own sandbox."""
        if self._templates and self._templates[0] == files:
            return self._templates[1]
        with TemporaryDirectory() as folder:
            for name, text in (files | {"tokenizer.json": self._description}).items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(text, encoding="utf-8")
            tokenizer = _import_transformers().TokenizersBackend.from_pretrained(folder)
        self._templates = files, tokenizer
        return tokenizer


def _within(offsets: list[Span], spans: list[Span]) -> list[bool]:
    return [any(first < end and last > start for start, end in spans) for first, last in offsets]


def _build(description: str) -> Any:
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_str(description)
    tokenizer.post_processor = processors.Sequence([])  # one may trim the offsets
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
