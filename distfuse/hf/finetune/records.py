"""Recognises the form of a record, and checks it."""

import json
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from distfuse.hf.finetune.errors import BadRecord

Message = dict[str, Any]

# The first form that a record has is its own. Two of RIVALS in one record are too close to call.
FORMS = (
    ("messages",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("text",),
    ("conversations",),
    ("instruction", "output"),
    ("instruction", "response"),
)
RIVALS = {("messages",), ("prompt", "completion"), ("text",)}
DECIDING = {name for form in FORMS for name in form}
FIELDS = DECIDING | {"system", "input", "context", "tools"}
# Other trainers' names for a message's "weight".
SWITCHES = ("loss", "train", "training")
MESSAGE_FIELDS = {"role", "content", "from", "value", "weight", "tool_calls", "function_call", *SWITCHES}
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
OTHER_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
OTHER_ROLES |= {"function": "tool", "model": "assistant"}
PREFERENCE_FIELDS = {"chosen", "rejected"}
USE_TRL = "for preferences or reinforcement learning, run a trl script under `distfuse run`"
NAME_COLUMNS = (
    'give it "text", "messages", or "prompt" and "response", or name its fields, as in --columns '
    "prompt=question,response=answer"
)


class Written(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 is not learnt as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


@dataclass(frozen=True)
class Text:
    parts: Iterable[str]


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    scored: list[int]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Instruction:
    """A chat of one answer, which a model without a chat template gets as paragraphs."""

    messages: list[Message]


Record = Text | Pair | Chat | Instruction


def recognise(value: Any, columns: Mapping[str, str]) -> tuple[Record | None, set[str]]:
    """The record, or None for an empty one, and the fields that it leaves unused. `columns` maps fields to theirs."""
    if _is_blank(value):
        return None, set()
    if not isinstance(value, dict):
        raise BadRecord(f"expected an object, found {_shown(value)}; {NAME_COLUMNS}")
    named = _in_lower_case(value)
    named = {key: field for key, field in named.items() if key not in (*columns, *columns.values())} | {
        key: named[column] for key, column in columns.items() if column in named
    }
    fields = {key: field for key, field in named.items() if not _is_blank(field)}
    forms = forms_for(columns)
    found = [form for form in forms if fields.keys() >= set(form)]
    if not found:
        if not fields or (any(named.keys() >= set(form) for form in forms) and not fields.keys() & DECIDING):
            return None, set()
        keys = json.dumps(list(value), ensure_ascii=False)
        if absent := [column for key, column in columns.items() if key in DECIDING and key not in named]:
            raise BadRecord(f'--columns names "{absent[0]}", but its fields are {keys}')
        raise BadRecord(_why_formless(named, fields, forms, keys))
    if len(rivals := [form for form in found if form in RIVALS]) > 1:
        chosen = ",".join(f"{name}={name}" for name in rivals[0])
        names = " and ".join(f'"{form[-1]}"' for form in rivals)
        raise BadRecord(f"it has {names}, and only one can be learnt; choose, as in --columns {chosen}")
    return _take(found[0], fields), set(fields)


def forms_for(columns: Mapping[str, str]) -> list[tuple[str, ...]]:
    """Those with the most fields that the user has named."""
    most = max(len(columns.keys() & form) for form in FORMS)
    return [form for form in FORMS if len(columns.keys() & form) == most]


def _why_formless(named: dict[str, Any], fields: dict[str, Any], forms: list[tuple[str, ...]], keys: str) -> str:
    if fields.keys() >= PREFERENCE_FIELDS:
        return f'"chosen" and "rejected" are preferences, and this job is supervised; {USE_TRL}'
    if blank := [name for form in forms if named.keys() >= set(form) for name in form if name not in fields]:
        return f'"{blank[0]}" is empty; fill it in or remove the record'
    if fields.keys() & DECIDING == {"prompt"}:
        cure = f"name the answer's field, as in --columns response=answer, or, {USE_TRL}"
        return f'it has no "completion" or "response", only {keys}; {cure}'
    return f"its fields are {keys}; {NAME_COLUMNS}"


def _take(form: tuple[str, ...], fields: dict[str, Any]) -> Record:
    """Removes from `fields` what it uses."""
    if form == ("text",):
        if not isinstance(text := fields.pop("text"), str):
            raise BadRecord(f'"text" is {_shown(text)}; make it a string in quotes')
        return Text([text])
    if len(form) == 1:
        return _chat([], _messages(fields.pop(form[0]), form[0]), fields)
    asked, answer = (fields.pop(name) for name in form)
    if _are_messages(_unquoted(asked)) and _are_messages(_unquoted(answer)):  # One alone may be text about a chat.
        asked, answer = _unquoted(asked), _unquoted(answer)
    if _are_messages(asked) or _are_messages(answer):
        asked = asked if _are_messages(asked) else [{"role": "user", "content": asked}]
        answer = answer if _are_messages(answer) else [{"role": "assistant", "content": answer}]
        return _chat(_messages(asked, form[0]), _messages(answer, form[1]), fields)
    asked, answer = _text(asked, f'"{form[0]}"'), _text(answer, f'"{form[1]}"')
    if _is_blank(answer):
        raise BadRecord(f'"{form[1]}" is empty; fill it in or remove the record')
    if form == ("prompt", "completion") and "system" not in fields:
        return Pair(asked, answer)
    given = [_text(fields.pop(name), f'"{name}"') for name in ("input", "context") if name in fields]
    turns = [{"role": "user", "content": "\n\n".join([asked, *given])}, {"role": "assistant", "content": answer}]
    return Instruction(_system(fields) + turns)


def _in_lower_case(fields: dict[str, Any], only: set[str] | None = None) -> dict[str, Any]:
    """Of "Text" and "text", the second is meant."""
    lowered = {key: key.strip().lower() for key in fields}
    kept = {key: low if (only is None or low in only) and low not in fields else key for key, low in lowered.items()}
    return {kept[key]: field for key, field in fields.items()}


def _is_blank(value: Any) -> bool:
    """Exports of a table fill the columns that a row does not use with null, NaN or nothing."""
    return not value.strip() if isinstance(value, str) else value in (None, [], {}) or value != value


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:40]


def _text(value: Any, what: str) -> str:
    match value:
        case str():
            return value
        case Written():
            return value.spelling
        case bool():
            return json.dumps(value)
        case numbers.Number() if value == value:
            return str(value)
        case [*parts] if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            return "".join(part["text"] for part in parts)
    raise BadRecord(f"{what} is {_shown(value)}; make it a string, a number, or a list of text parts")


def _unquoted(value: Any) -> Any:
    """Tables, and OpenAI's calls, hold nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _system(fields: dict[str, Any]) -> list[Message]:
    return [{"role": "system", "content": _text(fields.pop("system"), '"system"')}] if "system" in fields else []


def _role_of(message: Message) -> Any:
    named = _in_lower_case(message, MESSAGE_FIELDS)
    return named.get("role") or named.get("from")


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and _role_of(item) for item in value)


def _messages(value: Any, key: str) -> list[Message]:
    messages = _unquoted(value)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRecord(f'"{key}" must be a list of objects, each with "role" and "content"')
    return [_message(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _message(given: Message, what: str) -> Message:
    role = str(_role_of(given)).strip().lower()
    if role not in ROLES and role not in OTHER_ROLES:
        raise BadRecord(f"{what} has the role {_shown(_role_of(given))}; use {', '.join(ROLES)}")
    message = {key: field for key, field in _in_lower_case(given, MESSAGE_FIELDS).items() if field is not None}
    message["role"] = ROLES.get(role) or OTHER_ROLES[role]
    content = message.get("content", message.get("value"))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":  # ShareGPT's.
        calls, content = content, None
    if calls := _unquoted(calls):
        message["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if isinstance(content, dict) and message["role"] == "tool":
        content = json.dumps(content, ensure_ascii=False, default=str)
    message["content"] = None if content is None else _text(content, f'in {what}, "content"')
    if not calls and (content is None or (message["role"] == "assistant" and _is_blank(message["content"]))):
        raise BadRecord(f'in {what}, "content" is empty; fill it in or remove the record')
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f'in {what}, "weight" is {_shown(message["weight"])}; make it 0 or 1')
    return message | {"weight": 0} if any(message.get(name) == 0 for name in SWITCHES) else message


def _call(call: Any, what: str) -> dict[str, Any]:
    if not isinstance(call, dict) or "function" not in call:
        call = {"type": "function", "function": call}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f'in {what}, a tool call has no "name"; give it "name" and "arguments"')
    arguments = {} if _is_blank(function.get("arguments")) else function["arguments"]
    if not isinstance(_unquoted(arguments), dict):
        raise BadRecord(f'in {what}, a tool call\'s "arguments" are no JSON object; mend or remove the record')
    return call | {"function": function | {"arguments": arguments}}


def _chat(prompt: list[Message], rest: list[Message], fields: dict[str, Any]) -> Chat:
    if not any(message["role"] == "system" for message in (prompt + rest)[:1]):
        prompt = _system(fields) + prompt
    messages = prompt + rest
    # An opening greeting answers nothing.
    scored = [
        index
        for index, message in enumerate(messages)
        if index >= max(len(prompt), 1) and message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not scored:
        cure = f'end it with an "assistant" message whose "weight" is not 0, or, {USE_TRL}'
        raise BadRecord(f"there is no answer to learn; {cure}")
    tools = _unquoted(fields.pop("tools", None))
    if not isinstance(tools, list | None):
        raise BadRecord(f'"tools" is {_shown(tools)}; make it a list')
    return Chat(messages, scored, tools or None)
