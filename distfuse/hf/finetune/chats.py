"""Renders a chat with the model's template, and finds its answers in the text."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import jinja2

from distfuse.hf.finetune.errors import BadRecord, InputError
from distfuse.hf.finetune.records import Chat, Message

Span = tuple[int, int]
Render = Callable[[list[Message], bool], str]
# Up to this many answers, rendering the chat up to each of them costs less than rendering turn by turn.
SHORT_CHAT = 8
TODAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    # Some templates write the date, and a run that resumes on another day must get the same rows.
    date: datetime

    def texts(self, chat: Chat, length: int) -> Iterator[tuple[str, list[Span]]]:
        """The text of each row, and where its answers are. What starts after `length` tokens may be left out."""
        source = self.tokenizer.get_chat_template(tools=chat.tools)
        source = TODAY.sub(lambda call: repr(self.date.strftime(call[2])), source)

        def render(messages: list[Message], asking: bool) -> str:
            try:
                return self.tokenizer.apply_chat_template(
                    messages, tools=chat.tools, chat_template=source, tokenize=False, add_generation_prompt=asking
                )
            except jinja2.TemplateSyntaxError as error:
                raise InputError(f"Mend line {error.lineno} of the chat template: {error.message}") from None
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                raise BadRecord(f"the chat template refuses it: {str(error).rstrip('.')}") from None

        def fills_a_row(text: str) -> bool:
            return len(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]) > length

        messages = chat.messages[: chat.scored[-1] + 1]
        if any(message["role"] == "developer" for message in messages) and not _knows_developers(render):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if any("tool_calls" in message for message in messages):
            messages = _with_calls_as_wanted(messages, render)
        if role := _left_out(messages, render):
            raise BadRecord(
                f'the chat template leaves out its "{role}" message; use a model or a --chat-template that writes it'
            )
        chat = replace(chat, messages=messages)
        if len(chat.scored) > SHORT_CHAT:
            with contextlib.suppress(BadRecord):  # The template may refuse a part of a chat that it takes whole.
                if whole := _turn_by_turn(chat, render):
                    return iter([whole])
        return _prefix_by_prefix(chat, render, length, fills_a_row)


def _answer(messages: list[Message], render: Render) -> tuple[str, int]:
    """The text, and where the last message starts in it: after what a model would be given to go on from."""
    answered, asked = render(messages, False), render(messages[:-1], True)
    start, before = shared_start(asked, answered), (messages[-2]["content"] or "").strip()
    if before and asked.rfind(before) + len(before) > start:  # The template writes earlier turns otherwise by now.
        other = render([*messages[:-1], {"role": "assistant", "content": "\ue000"}], False)
        start = max(start, shared_start(other, answered))
    return answered, start


def _left_out(messages: list[Message], render: Render) -> str | None:
    """The role of a message that the template skips, as many do with one that they do not know."""
    # Some templates take the words beside a call for reasoning, and drop them on purpose.
    marks = {f"mark{at}ed": m for at, m in enumerate(messages) if m["content"] and "tool_calls" not in m}
    marked = [m | {"content": f"mark{at}ed"} if f"mark{at}ed" in marks else m for at, m in enumerate(messages)]
    written = set(re.findall(r"mark\d+ed", render(marked, False)))
    return next((message["role"] for mark, message in marks.items() if mark not in written), None)


def _knows_developers(render: Render) -> bool:
    """That role is OpenAI's newer name for "system"."""
    try:
        return not _left_out([{"role": role, "content": "?"} for role in ("developer", "user")], render)
    except BadRecord:
        return False


def shared_start(a: str, b: str) -> int:
    return len(a) if b.startswith(a) else next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), len(b))


def _turn_by_turn(chat: Chat, render: Render) -> tuple[str, list[Span]] | None:
    """Linear in the turns: each is rendered after the chat's opening and the answer before it, and nothing else.

    Gives None unless those pieces add up to what the template makes of the whole chat.
    """
    answers = [index for index, message in enumerate(chat.messages) if index and message["role"] == "assistant"]
    opening, scored = chat.messages[: answers[0]], set(chat.scored)
    pieces, spans, size = [], [], 0
    for last, index in zip([answers[0], *answers], answers):
        before = render([*opening, chat.messages[last]], False) if last < index else ""
        text, start = _answer(opening + chat.messages[last : index + 1], render)
        if not text.startswith(before):
            return None
        pieces.append(text[len(before) :])
        size += len(pieces[-1])
        spans += [(size - len(text) + start, size)] * (index in scored)
    whole = render(chat.messages, False)
    return (whole, spans) if whole == "".join(pieces) else None


def _prefix_by_prefix(
    chat: Chat, render: Render, length: int, fills_a_row: Callable[[str], bool]
) -> Iterator[tuple[str, list[Span]]]:
    """Right for any template. It stops once a prompt alone fills a row, which bounds its cost."""
    last_question = max((at for at, message in enumerate(chat.messages) if message["role"] == "user"), default=0)
    text, next_look = "", length
    spans: list[Span] = []
    for index in chat.scored:
        answered, start = _answer(chat.messages[: index + 1], render)
        # Some templates rewrite earlier turns (dropping their reasoning, say): those turns need rows of their own.
        if not answered.startswith(text):
            yield text, spans
            spans = []
        text = answered
        spans.append((start, len(answered)))
        # A later question may still shorten the prompt of a turn that follows a tool's result.
        if start > next_look and (index > last_question or chat.messages[index - 1]["role"] == "user"):
            if fills_a_row(text[:start]):
                break
            next_look = 2 * start
    yield text, spans


def _with_calls_as_wanted(messages: list[Message], render: Render) -> list[Message]:
    """Templates want a call's arguments as an object or as JSON, and its missing content as "" or as None.

    Given the other, many write nonsense or nothing, and raise no error. So each way is tried with marked arguments.
    """
    calls = sum(len(message.get("tool_calls", ())) for message in messages)
    refusals = []

    def trial(spell: Callable[[Any], Any], blank: str | None) -> str | None:
        marks = iter(range(calls))
        try:
            text = render(_respelled(messages, lambda _: spell({"marked_key": f"mark{next(marks)}ed"}), blank), False)
        except BadRecord as refusal:
            refusals.append(refusal)
            return None
        at = 0
        for mark in range(calls):
            if (at := text.find(f"mark{mark}ed", at)) < 0:
                return None
        return None if '\\"marked_key' in text or "'marked_key'" in text else text

    # "" comes first, as a template that takes None may write it out as a word.
    for blank in ("", None):
        as_object, as_json = trial(_as_object, blank), trial(_as_json, blank)
        if as_object or as_json:
            spell = (lambda given: given) if as_object == as_json else _as_object if as_object else _as_json
            return _respelled(messages, spell, blank)
    if len(refusals) == 4:
        raise refusals[0]
    raise BadRecord(
        "the chat template leaves out a tool call of it; use a model or a --chat-template that writes such calls"
    )


def _as_object(arguments: Any) -> Any:
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _respelled(messages: list[Message], spell: Callable[[Any], Any], blank: str | None) -> list[Message]:
    """`blank` replaces the content of a call that has none."""

    def respell(message: Message) -> Message:
        calls = [
            call | {"function": call["function"] | {"arguments": spell(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls, "content": message["content"] or blank}

    return [respell(message) if "tool_calls" in message else message for message in messages]
