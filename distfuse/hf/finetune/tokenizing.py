"""Turns a record into rows of tokens in which only the answers are scored."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from distfuse.hf.finetune.chats import Span, Template
from distfuse.hf.finetune.errors import BadRecord, InputError
from distfuse.hf.finetune.records import Chat, Instruction, Pair, Record, Text
from distfuse.hf.finetune.rows import UNSCORED, Row

# A tokenizer needs some 250 bytes for each character that it is given at once.
PIECE, OVERLAP = 1 << 17, 1 << 12


def tokenize(record: Record, template: Template, length: int) -> Iterable[Row]:
    """Text is cut into rows of `length` tokens. The rows of the other records may be longer."""
    tokenizer = template.tokenizer
    match record:
        case Text(parts):
            return _windows(_tokens_of_text(parts, tokenizer), length)
        case Pair(prompt, completion):
            return [_pair(prompt, completion, tokenizer)]
        case Instruction([*asked, answer]) if not tokenizer.chat_template:
            return [_pair("".join(message["content"] + "\n\n" for message in asked), answer["content"], tokenizer)]
    if not tokenizer.chat_template:
        raise InputError(
            "The data has chats, but the model has no chat template. Use its instruction-tuned variant, or pass "
            "--chat-template FILE."
        )
    chat = record if isinstance(record, Chat) else Chat(record.messages, [len(record.messages) - 1])
    return [_scoring(text, spans, tokenizer, add_special_tokens=False) for text, spans in template.texts(chat, length)]


def _require_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRecord("half of a surrogate pair (a cut emoji, say) is no character; remove that \\u escape") from None


def _ended(tokens: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]


def _tokens_of_text(parts: Iterable[str], tokenizer: Any) -> Iterator[list[int]]:
    """The tokens that the text would get in one piece, from overlapping pieces.

    A piece's first and last tokens are off, as its neighbours are missing. So pieces are joined in the middle of their
    overlap, and only if they agree from there on. If not, the first one grows.
    """

    def encode(text: str) -> list[int]:
        return tokenizer(text, verbose=False)["input_ids"]

    held: list[str] = []
    size, enough, given = 0, PIECE, 0
    for part in parts:
        _require_characters(part)
        for start in range(0, len(part), PIECE):
            if size >= enough:
                piece = "".join(held)
                tokens, overlap = encode(piece), encode(piece[-OVERLAP:])
                shared = len(overlap) // 2
                if shared > 8 and tokens[-shared:] == overlap[-shared:]:
                    yield tokens[given:-shared]
                    held, size, enough, given = [piece[-OVERLAP:]], OVERLAP, PIECE, len(overlap) - shared
                else:
                    enough = 2 * size
            held.append(part[start : start + PIECE])
            size += len(held[-1])
    yield _ended(encode("".join(held)), tokenizer)[given:]


def _windows(pieces: Iterator[list[int]], length: int) -> Iterator[Row]:
    tokens = itertools.chain.from_iterable(pieces)
    window = list(itertools.islice(tokens, 1))
    # Neighbours share one token, so that the first new token of each window is scored too.
    while len(window := window[-1:] + list(itertools.islice(tokens, length - 1))) > 1:
        yield Row(window, window)


def _scoring(text: str, spans: list[Span], tokenizer: Any, add_special_tokens: bool) -> Row:
    """Tokenizes the text in one piece, as inference will, and scores the tokens that reach into a span."""
    _require_characters(text)
    encoded = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise InputError("Finding the answers needs a tokenizer with offsets. Use a model that has a tokenizer.json.")
    starts, stops = [start for start, _ in spans] + [len(text)], [stop for _, stop in spans]
    labels = [
        token if last > starts[bisect.bisect_right(stops, first)] else UNSCORED
        for token, (first, last) in zip(encoded["input_ids"], encoded["offset_mapping"])
    ]
    return Row(encoded["input_ids"], labels)


def _pair(prompt: str, completion: str, tokenizer: Any) -> Row:
    text = prompt + completion
    row = _scoring(text, [(len(prompt), len(text))], tokenizer, add_special_tokens=True)
    tokens = _ended(row.tokens, tokenizer)
    return Row(tokens, row.labels[: len(tokens) - 1] + tokens[-1:])
