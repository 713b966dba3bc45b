"""Turns records into rows of tokens in which only the answers are scored, and rows into batches."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import torch
from records import Chat, InputError, Pair, Record, Text

UNSCORED = -100


@dataclass(frozen=True)
class Row:
    tokens: list[int]
    labels: list[int]

    @property
    def scored(self) -> int:
        """Nothing predicts the first token, so its label never counts."""
        return sum(label != UNSCORED for label in self.labels[1:])


def tokenize(records: Sequence[Record], tokenizer: Any, length: int) -> tuple[list[Row], list[str]]:
    """The rows, and a notice for each way in which records did not fit into `length` tokens."""
    rows: list[Row] = []
    cut, dropped = [], []
    for record in records:
        if isinstance(record, Text):
            rows += _windows(record, tokenizer, length)
            continue
        for whole in [_pair(record, tokenizer)] if isinstance(record, Pair) else _chat(record, tokenizer):
            row = Row(whole.tokens[:length], whole.labels[:length])
            if not row.scored:
                dropped.append(record.line)
                continue
            if row.scored < whole.scored:
                cut.append(record.line)
            rows.append(row)
    notices = [
        f"At --length {length}, {what} ({_name_lines(lines)}). Raise --length to keep them whole."
        for what, lines in [("answers are cut short", cut), ("prompts that fill a row are left out", dropped)]
        if lines
    ]
    if len(rows) < 2:
        problem = f"The data gives {len(rows)} rows, but training and holding out need one each."
        raise InputError(" ".join([problem, *(notices or ["Add data, or lower --length."])]))
    return rows, notices


def _name_lines(lines: list[int]) -> str:
    lines = sorted(set(lines))
    more = f" and {len(lines) - 5} more" if len(lines) > 5 else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}{more}"


def _ended(tokens: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]


def _windows(record: Text, tokenizer: Any, length: int) -> list[Row]:
    tokens = _ended(tokenizer(record.text, verbose=False)["input_ids"], tokenizer)
    # Neighbours share one token, so that the first new token of each window is scored too.
    windows = (tokens[start : start + length] for start in range(0, len(tokens) - 1, length - 1))
    return [Row(window, window) for window in windows]


def _scoring(text: str, spans: list[tuple[int, int]], tokenizer: Any, add_special_tokens: bool) -> Row:
    """Tokenizes the text in one piece, as inference will, and scores the tokens that reach into a span."""
    encoded = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise InputError("Finding the answers needs a tokenizer with offsets. Use a model that has a tokenizer.json.")
    labels = [
        token if any(last > start and first < stop for start, stop in spans) else UNSCORED
        for token, (first, last) in zip(encoded["input_ids"], encoded["offset_mapping"])
    ]
    return Row(encoded["input_ids"], labels)


def _pair(record: Pair, tokenizer: Any) -> Row:
    text = record.prompt + record.completion
    row = _scoring(text, [(len(record.prompt), len(text))], tokenizer, add_special_tokens=True)
    tokens = _ended(row.tokens, tokenizer)
    return Row(tokens, row.labels[: len(tokens) - 1] + tokens[-1:])


def _chat(record: Chat, tokenizer: Any) -> Iterator[Row]:
    if not tokenizer.chat_template:
        raise InputError(
            f"The record on line {record.line} is a chat, but the model has no chat template. Use its instruction-"
            "tuned variant, or pass --chat-template FILE."
        )

    def render(count: int, asking: bool) -> str:
        try:
            return tokenizer.apply_chat_template(
                record.messages[:count], tools=record.tools, tokenize=False, add_generation_prompt=asking
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template refuses the record on line {record.line}: {error}") from None

    text = ""
    spans: list[tuple[int, int]] = []
    for index, message in enumerate(record.messages):
        if index < record.first_scored or message["role"] != "assistant":
            continue
        answered = render(index + 1, asking=False)
        asked = render(index, asking=True)
        start = next((at for at, (a, b) in enumerate(zip(asked, answered)) if a != b), len(asked))
        # Some templates rewrite earlier turns (dropping their reasoning, say): those turns need rows of their own.
        if not answered.startswith(text):
            yield _scoring(text, spans, tokenizer, add_special_tokens=False)
            spans = []
        text, spans = answered, [*spans, (start, len(answered))]
    yield _scoring(text, spans, tokenizer, add_special_tokens=False)


def split(rows: list[Row], held_out: int) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows. No seed of the user's moves the split, so that runs can be compared."""
    shuffled = random.Random(0).sample(rows, len(rows))
    count = max(1, min(held_out, len(rows) // 10))
    return shuffled[count:], shuffled[:count]


def in_training_order(rows: list[Row], count: int, seed: int) -> list[Row]:
    """All rows of a run, epoch after epoch. Each step takes the next batch of them, however many ranks share it."""
    shuffler = random.Random(seed)
    order: list[Row] = []
    while len(order) < count:
        order += shuffler.sample(rows, len(rows))
    return order[:count]


def collate(rows: Sequence[Row]) -> dict[str, torch.Tensor]:
    """Pads on the right. Causal attention never shows that padding to a scored token, so there is no mask."""
    width = max(len(row.tokens) for row in rows)
    return {
        "input_ids": torch.tensor([row.tokens + row.tokens[-1:] * (width - len(row.tokens)) for row in rows]),
        "labels": torch.tensor([row.labels + [UNSCORED] * (width - len(row.labels)) for row in rows]),
    }
