"""The one pass over the data: reads it, tokenizes it into a file, and tells the user what became of it."""

import array
import collections
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from distfuse.hf.finetune import records
from distfuse.hf.finetune.chats import Template, shared_start
from distfuse.hf.finetune.errors import BadRecord, InputError, Place, writing
from distfuse.hf.finetune.options import Options
from distfuse.hf.finetune.rows import UNSCORED, Row, Rows
from distfuse.hf.finetune.sources import Reader
from distfuse.hf.finetune.tokenizing import tokenize

MOST_BAD, MOST_CAUSES, MOST_PLACES, MOST_UNUSED = 1000, 10, 5, 12


@dataclass(frozen=True)
class Prepared:
    rows: Rows
    digest: str
    first: Row


@dataclass
class Tally:
    """How many records something holds for, and the first few of them."""

    count: int = 0
    places: list[Place] = field(default_factory=list)

    def add(self, place: Place) -> None:
        self.count += 1
        self.places = [*self.places, place][:MOST_PLACES]

    def __str__(self) -> str:
        first, more = self.places[0], self.count - len(self.places)
        others = [str(place.number if place.source == first.source else place) for place in self.places[1:]]
        start = f"{first.source}, {first.unit}{'s' * bool(others)} {first.number}"
        return ", ".join([start, *others]) + f" and {more} more" * bool(more)


@dataclass
class Findings:
    used: int = 0
    prose: int = 0
    empty: Tally = field(default_factory=Tally)
    cut: Tally = field(default_factory=Tally)
    dropped: Tally = field(default_factory=Tally)
    bad: dict[str, Tally] = field(default_factory=lambda: collections.defaultdict(Tally))
    unused: set[str] = field(default_factory=set)

    @property
    def bad_count(self) -> int:
        return sum(tally.count for tally in self.bad.values())

    def add_bad(self, place: Place, cause: str) -> None:
        self.bad[cause if cause in self.bad or len(self.bad) < MOST_CAUSES else "other causes"].add(place)

    def bad_records(self) -> str:
        return "".join(f"\n  {tally}: {cause}." for cause, tally in self.bad.items())

    def notices(self, length: int) -> Iterator[str]:
        if self.empty.count:
            yield f"Skipped {_counted(self.empty.count, 'empty record')} ({self.empty})."
        if self.bad:
            yield f"Skipped {_counted(self.bad_count, 'bad record')}:{self.bad_records()}"
        for what, tally in [
            ("answers are cut short", self.cut),
            ("prompts that fill a row are left out", self.dropped),
        ]:
            if tally.count:
                yield f"At --length {length}, {what} ({tally}). Raise --length to keep them whole."
        if self.unused:
            yield f"Fields that are not used: {', '.join(sorted(self.unused)[:MOST_UNUSED])}."
        if self.unused & {"label", *records.PREFERENCE_FIELDS}:
            yield f"Every answer is learnt as a good one, whatever its label; {records.USE_TRL}."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def prepare(
    name: str, split: str, options: Options, template: Template, path: Path, say: Callable[[str], None]
) -> Prepared:
    """Writes the rows to `path`, unless this is a dry run. Archives are unpacked beside it."""
    findings, digest, lengths = Findings(), hashlib.sha256(), array.array("q")
    first = None
    with writing(path.parent), open(os.devnull if options.dry_run else path, "wb") as file:
        for row in _rows(Reader(options, split, path.parent, say).values(name), options, template, findings):
            first = first or row
            file.write(bytes(row))
            lengths.append(len(row.tokens))
            digest.update(repr((row.tokens, row.labels)).encode())
    if findings.bad and not (options.skip_bad_records and findings.used):
        count = "at least " * (findings.bad_count == MOST_BAD) + _counted(findings.bad_count, "bad record")
        cure = "\nMend the data, or pass --skip-bad-records to train on the rest." * bool(findings.used)
        raise InputError(f"{name} has {count}:{findings.bad_records()}{cure}")
    if not findings.used:
        raise InputError(f"{name} is empty. Give text or records to train on.")
    kinds = {"plain text": findings.prose, "record": findings.used - findings.prose}
    read = " and ".join(_counted(count, kind) for kind, count in kinds.items() if count)
    say(f"Read {name} as {read}: {_counted(len(lengths), 'row')}, {sum(lengths)} tokens")
    for notice in findings.notices(options.length):
        say(notice)
    if first is None:
        raise InputError(f"{name} gives no rows. Add data, or raise --length.")
    sizes = np.array(lengths)
    return Prepared(Rows(path, sizes.cumsum() - sizes, sizes), digest.hexdigest()[:16], first)


def _rows(values: Iterator[tuple[Place, Any]], options: Options, template: Template, found: Findings) -> Iterator[Row]:
    for place, value in values:
        try:
            if isinstance(value, BadRecord):
                raise value
            is_prose = isinstance(value, records.Text)
            record, unused = (value, set()) if is_prose else records.recognise(value, options.columns or {})
            if record is None:
                found.empty.add(place)
                continue
            lost = None
            for whole in tokenize(record, template, options.length):
                row = Row(whole.tokens[: options.length], whole.labels[: options.length])
                if row.scored:
                    yield row
                if not row.scored or row.scored < whole.scored:
                    lost = lost or (found.cut if row.scored else found.dropped)
        except BadRecord as error:
            found.add_bad(place, str(error))
            if found.bad_count == MOST_BAD and not options.skip_bad_records:
                return
            continue
        if lost:
            lost.add(place)
        found.used, found.prose = found.used + 1, found.prose + is_prose
        if len(found.unused) < 100:
            found.unused |= unused - {""}


def marked(row: Row, tokenizer: Any, most: int | None) -> str:
    """The row's text with its scored parts in ⟦ ⟧. Of a part longer than `most` characters, only the ends."""
    pairs = zip(row.tokens, [UNSCORED, *row.labels[1:]])
    shown: list[str] = []
    before: list[int] = []
    for scored, group in itertools.groupby(pairs, lambda pair: pair[1] != UNSCORED):
        tokens = [token for token, _ in group]
        # Decoded alone, a part could lose its first space.
        context, both = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (before, before + tokens))
        text = both[shared_start(context, both) :]
        if most and len(text) > most:
            text = f"{text[: most // 2]} … {text[-most // 2 :]}"
        shown.append(f"⟦{text}⟧" if scored else text)
        before = tokens
    return "".join(shown)
