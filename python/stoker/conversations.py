"""Records of conversations: their forms, and where the answers lie in what a template writes."""

import json
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]

_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
# A noncharacter, which stands in for an answer.
_STAND_IN = "\ufdd1"


class HoldsConversationsError(Exception):
    """A table has no text, and has the columns of conversations."""


@dataclass
class Conversation:
    messages: list[Message]
    answers: list[int]  # the messages to learn from
    tools: Any = None
    plain: tuple[str, str] | None = None  # a prompt and a completion that were both strings


def are_conversation_fields(names: list[str]) -> bool:
    return any(name in names for name in _MESSAGE_FIELDS) or {"prompt", "completion"} <= set(names)


def parse_record(text: str, column: str) -> Conversation:
    """Raises ValueError with what is wrong."""
    record = json.loads(text)
    tools = record.get("tools") or None
    tools = json.loads(tools) if isinstance(tools, str) else tools
    names = [name for name in ([column] if column else _MESSAGE_FIELDS) if name in record]
    given = next((name for name in names if record[name] is not None), None)
    if given is not None:
        messages = _messages(record[given], given)
        return Conversation(messages, _answers(messages, 0), tools)
    if column or not {"prompt", "completion"} <= record.keys():
        if names:
            return Conversation([], [])
        wanted = f'"{column}"' if column else '"messages", nor "prompt" and "completion"'
        raise ValueError(f"it has no {wanted} (it has: {', '.join(record)})")
    prompt, completion = record["prompt"], record["completion"]
    if prompt is None or not completion:
        return Conversation([], [])
    before = _turns(prompt, "prompt", "user")
    messages = before + _turns(completion, "completion", "assistant")
    is_plain = isinstance(prompt, str) and isinstance(completion, str)
    plain = (prompt, completion) if is_plain else None
    return Conversation(messages, _answers(messages, len(before)), tools, plain)


def _turns(value: Any, field: str, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else _messages(value, field)


def _messages(value: Any, field: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise ValueError(f'"{field}" is not a list of messages')
    return [_message(turn) for turn in value]


def _message(turn: Message) -> Message:
    # In a table, a field that any message has is null in all the others.
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if isinstance(content, list):
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise ValueError("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError('a message lacks a "role" or a "content" that is a string')
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": content} | message


def _answers(messages: list[Message], first: int) -> list[int]:
    return [
        index
        for index, message in enumerate(messages)
        if index >= first and message["role"] == "assistant" and message.get("weight") != 0
    ]


def answer_span(
    whole: str, messages: list[Message], index: int, render: Callable[[list[Message], bool], str]
) -> Span:
    """Where one answer lies in `whole`, from the end of the prompt that the model would be given.

    Some templates write a turn differently once another follows, so the conversation up to an
    answer need not start the whole. In any template, it is what changes when it is replaced.
    """
    replaced = {"role": "assistant", "content": _STAND_IN}
    other = render([*messages[:index], replaced, *messages[index + 1 :]], False)
    if _STAND_IN not in other:
        raise ValueError("the template does not write the assistant's turns")
    start = _shared_start(whole, other)
    end = len(whole) - _shared_start(whole[start:][::-1], other[::-1])
    prompt = render(messages[:index], True) if index > 0 else whole
    return (min(start, len(prompt)) if whole.startswith(prompt) else start), end


def _shared_start(one: str, other: str) -> int:
    return bisect_left(
        range(len(one)), True, key=lambda last: not other.startswith(one[: last + 1])
    )
