"""Reads a data file, as people save them, into checked records."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Message = dict[str, Any]

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
TABLE_SUFFIXES = {".csv", ".tsv", ".xls", ".xlsx", ".parquet", ".arrow"}
ROLES = ("system", "developer", "user", "assistant", "tool")
FORMS = 'give each record "text", or "prompt" and "completion", or "messages"'
# Files joined with `cat` keep a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
GAP = re.compile(r"[\s\ufeff\x1a]*")
STARTS_AS_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')


class InputError(Exception):
    """Something that the user gave is wrong; the message names the cause and the cure."""


@dataclass(frozen=True)
class Text:
    line: int
    text: str


@dataclass(frozen=True)
class Pair:
    line: int
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    line: int
    messages: list[Message]
    first_scored: int = 0
    tools: list[Any] | None = None


Record = Text | Pair | Chat


def read_records(path: Path, form: str = "auto", encoding: str | None = None) -> list[Record]:
    """`form` is "text", "json" or "auto", which goes by the suffix and then by how the file starts."""
    suffix = path.suffix.lower()
    if form == "auto" and suffix in TABLE_SUFFIXES:
        raise InputError(f"{path} is a table. Save it as JSON Lines, and {FORMS}.")
    text = _decode(path, encoding)
    if form == "text" or (form == "auto" and suffix not in JSON_SUFFIXES and not STARTS_AS_RECORDS.match(text)):
        records: list[Record] = [Text(1, text.strip())] if text.strip() else []
    else:
        records = []
        for line, value in _json_values(path, text):
            try:
                records.append(_record(line, value))
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}.") from None
    if not records:
        raise InputError(f"{path} is empty. Give a file with text or records to train on.")
    return records


def _decode(path: Path, encoding: str | None) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a text or JSON Lines file.") from None
    # Knows every byte-order mark, and UTF-16 and UTF-32 without one.
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(f"Unknown --encoding {encoding}. Give one of Python's codecs, such as cp1252.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: this is not {encoding} text. Unpack the file if it is compressed; otherwise save "
            "it as UTF-8, or name its encoding, as in --encoding cp1252."
        ) from None
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a zero byte, so this is not text. Save the file as UTF-8 text.")
    return text


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value with the line that it starts on, whether values follow each other or stand in an array."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def skip(position: int) -> int:
        gap = GAP.match(text, position)
        return gap.end() if gap else position

    at, counted, line = skip(0), 0, 1
    in_array = text.startswith("[", at)
    at = skip(at + in_array)
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if in_array and text[at] == "]":
            in_array, at = False, skip(at + 1)
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {line}: this record is not valid JSON ({error}). Mend or remove it; if the file is "
                "plain text, pass --data-format text."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
        yield line, value
        at = skip(at)
        if text.startswith(",", at):
            at = skip(at + 1)
    if in_array:
        raise InputError(
            f"{path}, line {line}: the array has no closing ']'. The file may be cut short; save it again."
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f'"{key}" appears twice; keep one')
        fields[key] = value
    return fields


def _record(line: int, value: Any) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"expected an object, found {json.dumps(value)[:40]}; {FORMS}")
    # Exports of a table with mixed rows fill the other forms' columns with null.
    fields = {key: field for key, field in value.items() if field is not None}
    found = [key for key in ("text", "prompt", "completion", "messages") if key in fields]
    try:
        json.dumps([fields[key] for key in found], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError(
            "half of a surrogate pair (a cut emoji, say) is no character; remove that \\u escape"
        ) from None
    match found:
        case ["text"]:
            return Text(line, _string(fields, "text"))
        case ["messages"] | ["prompt", "messages"]:  # Public chat sets repeat the first question as "prompt".
            return _chat(line, _messages(fields, "messages"), 0, fields.get("tools"))
        case ["prompt", "completion"] if isinstance(fields["prompt"], list):
            prompt = _messages(fields, "prompt")
            return _chat(line, prompt + _messages(fields, "completion"), len(prompt), fields.get("tools"))
        case ["prompt", "completion"]:
            return Pair(line, _string(fields, "prompt"), _string(fields, "completion"))
    raise ValueError(f"its fields with a value are {json.dumps(list(fields))}; {FORMS}, and only one of these")


def _string(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    if not isinstance(value, str):
        raise ValueError(f'"{key}" is {json.dumps(value)[:40]}; make it a string in quotes')
    if not value.strip():
        raise ValueError(f'"{key}" is empty; fill it in or remove the record')
    return value


def _messages(fields: dict[str, Any], key: str) -> list[Message]:
    messages = fields[key]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f'"{key}" must be a list of objects, each with "role" and "content"')
    for number, message in enumerate(messages, 1):
        if message.get("role") not in ROLES:
            raise ValueError(f"message {number} has the role {json.dumps(message.get('role'))}; use {', '.join(ROLES)}")
        may_be_blank = message["role"] != "assistant" and isinstance(message.get("content"), str)
        if not may_be_blank and not message.get("tool_calls"):
            try:
                _string(message, "content")
            except ValueError as error:
                raise ValueError(f"in message {number}, {error}") from None
    return messages


def _chat(line: int, messages: list[Message], first_scored: int, tools: list[Any] | None) -> Chat:
    # An opening greeting answers nothing.
    first_scored = max(first_scored, 1)
    if not any(message["role"] == "assistant" for message in messages[first_scored:]):
        raise ValueError('there is no answer to learn; end it with a message whose role is "assistant"')
    return Chat(line, messages, first_scored, tools)
