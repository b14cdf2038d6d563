"""Check rows of data, and bring conversations, prompts with completions, and texts into one form."""

import contextlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from moe_gg.cli.finetune.sources import rows_of

Message = dict[str, object]
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}  # ShareGPT's names


class Example(NamedTuple):
    """One row. It is a text, or else a conversation in which `answers` index the messages to learn."""

    name: str
    text: str | None
    messages: list[Message]
    answers: list[int]
    template_options: dict[str, object]
    plain: bool = False  # whether the row was a prompt and a completion as strings, which need no template


def _entries(value: object, what: str) -> dict[str, object]:
    """Returns an object's entries that are not null, with their keys in lower case."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object with keys, got {value!r:.60}")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} must be a string, got {value!r:.60}")
    value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return value


def _parsed(value: object) -> object:
    """Parses a string that holds JSON, such as a table's cell. Any other value is returned as it is."""
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _list(value: object, what: str) -> list[object]:
    if not isinstance(value := _parsed(value), list):
        raise ValueError(f"{what} must be a JSON list, got {value!r:.60}")
    return value


def _tool_call(value: object, what: str) -> dict[str, object]:
    """Parses a call's arguments. OpenAI's format has a string, and chat templates expect an object."""
    call = _entries(value, what)
    if "function" in call:
        return call | {"function": _tool_call(call["function"], what)}
    if not isinstance(arguments := _parsed(call.get("arguments") or {}), dict):
        raise ValueError(f"the arguments of {what} must be a JSON object, got {arguments!r:.60}")
    return call | {"arguments": arguments}


def _message(value: object, what: str) -> Message:
    message = _entries(value, what)
    role = message.pop("role", None) or message.pop("from", None)
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise ValueError(f"the role of {what} must be one of {', '.join(_ROLES)}; got {role!r}")
    if calls := _list(message.pop("tool_calls", None) or [], f"the tool calls of {what}"):
        message["tool_calls"] = [_tool_call(call, f"a tool call in {what}") for call in calls]
    content = message.pop("content", message.pop("value", "" if calls else None))
    if isinstance(content, list):
        parts = [_entries(part, f"a part of {what}").get("text") for part in content]
        if None in parts:
            raise ValueError(f"{what} has a part that is not text, and only text can be trained on")
        content = "".join(_string(part, f"a part of {what}") for part in parts)
    return message | {"role": known, "content": _string(content, f"the content of {what}")}


def _messages(row: dict[str, object], key: str) -> list[Message]:
    return [_message(each, f"entry {n} of {key}") for n, each in enumerate(_list(row[key], key), 1)]


def _is_answer(message: Message) -> bool:
    said = str(message["content"]).strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(said) and message.get("weight") != 0


def _example(name: str, value: object) -> Example:
    row, first, plain = _entries(value, "a row"), 0, False
    if key := next((key for key in ("messages", "conversations") if key in row), None):
        messages = _messages(row, key)
    elif isinstance(row.get("prompt"), list) and "completion" in row:
        prompt = _messages(row, "prompt")
        messages, first = prompt + _messages(row, "completion"), len(prompt)
    elif "prompt" in row and "completion" in row:
        turns, plain = {"user": "prompt", "assistant": "completion"}, True
        messages = [{"role": role, "content": _string(row[key], key)} for role, key in turns.items()]
    elif "text" in row:
        return Example(name, _string(row["text"], "text"), [], [], {})
    else:
        raise ValueError(f"a row needs messages, or prompt and completion, or text; this one has {[*row]}")
    if row.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _string(row["system"], "system")})
        first, plain = first + 1, False
    options = _entries(_parsed(row.get("chat_template_kwargs") or {}), "chat_template_kwargs")
    if row.get("tools") and (tools := _list(row["tools"], "tools")):
        options["tools"] = tools
    answers = [index for index in range(max(first, 1), len(messages)) if _is_answer(messages[index])]
    return Example(name, None, messages, answers, options, plain)


def read_examples(sources: Iterable[str], subset: str | None, split: str) -> list[Example]:
    """Reads every row, and names the first bad one."""
    examples: list[Example] = []
    for source in sources:
        before = len(examples)
        for name, row in rows_of(source, subset, split):
            try:
                examples.append(_example(name, row))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if len(examples) == before:
            raise ValueError(f"{source} has no rows")
    return examples
