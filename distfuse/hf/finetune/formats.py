"""Streams the values of a file of text: prose, JSON or a table.

The loaders of `datasets` change answers: in JSON, "2024-01-01" becomes a time and 4 may become 4.0, and a table's rows
with a cell too many move into other columns. Nor can they name or skip a bad line. So `json` and `csv` parse these.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distfuse.hf.finetune import records
from distfuse.hf.finetune.errors import BadRecord, InputError, Place

# A value is what the file holds, or a `Text` for a whole file of prose, or a `BadRecord` that says why there is none.
Values = Iterator[tuple[Place, Any]]

SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
SEPARATORS = ",;\t|"
HEADER_LINES = 20
BLOCK = 1 << 16
# Files joined with `cat` keep a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
GAP = re.compile(r"[\s,\ufeff\x1a]*")
STARTS_AS_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
GOES_ON_INDENTED = re.compile(r".*\n[ \t]+\S")
# A table in Markdown, or a sentence with commas.
READS_AS_PROSE = re.compile(r"\s*\||[^\t]*(\b\w+ ){3}\w[^\t]*$|.*[.:?!]\s*$")
IF_PROSE = "if the file is plain text, pass --data-format text"


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    encoding: str | None

    def lines(self, whole: bool = False) -> Iterator[str]:
        """A long line comes in parts, unless it is wanted `whole`."""
        limit = -1 if whole else BLOCK
        with self.path.open("rb") as raw:
            # Knows every byte-order mark, and UTF-16 and UTF-32 without one.
            encoding = self.encoding or json.detect_encoding(raw.read(4))
        number = 1
        try:
            with self.path.open(encoding=encoding) as file:
                line = file.readline(limit).removeprefix("\ufeff")
                while line:
                    if "\0" in line:
                        place = Place(self.name, number)
                        raise InputError(f"{place}: a zero byte, so this is not text. Save the file as UTF-8 text.")
                    yield line
                    number += line.endswith("\n")
                    line = file.readline(limit)
        except LookupError:
            raise InputError(f"Unknown --encoding {encoding}. Give one of Python's codecs, such as cp1252.") from None
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object[: error.start].decode(encoding, "replace").count("\n")
            raise InputError(
                f"{Place(self.name, number)}: this is not {encoding} text. Save the file as UTF-8, or name its "
                "encoding, as in --encoding cp1252. A compressed file needs its suffix, such as .gz."
            ) from None


def values(file: TextFile, suffix: str, form: str, columns: Mapping[str, str], notify: Callable[[str], None]) -> Values:
    """`form` is "text", "json", "csv" or "auto", which goes by the suffix and then by how the file starts."""
    form = SUFFIXES.get(suffix, form) if form == "auto" else form
    filled = ((number, line) for number, line in enumerate(file.lines()) if line.strip())
    head = dict(itertools.islice(filled, HEADER_LINES))
    if not head:
        return
    if form == "json" or (form == "auto" and STARTS_AS_RECORDS.match("".join(head.values()))):
        yield from _json_values(file)
    elif form != "text" and (header := _header(head, columns, is_table=form == "csv" or bool(columns))):
        if form == "auto" and not columns:
            notify(f"{file.name} is read as a table, with line {header[0] + 1} as its header; {IF_PROSE}.")
        yield from _table_rows(file, *header)
    else:
        if form == "auto" and len(head) > 2 and all("\t" in line.strip() for line in list(head.values())[-3:]):
            notify(f"{file.name} has tabs in its lines, and is read as prose. If it is a table, pass --columns.")
        yield Place(file.name, 1), records.Text(_stripped(file.lines()))


def _stripped(parts: Iterator[str]) -> Iterator[str]:
    """As `str.strip` would leave the whole."""
    held: list[str] = []
    for part in parts:
        part = part if held else part.lstrip()
        if body := part.rstrip():
            yield "".join(held) + body
            held = [part[len(body) :]]
        elif held:
            held.append(part)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip(' \t\ufeff"').lower() for cell in cells]


def _header(head: dict[int, str], columns: Mapping[str, str], is_table: bool) -> tuple[int, str] | None:
    """The index of the line that names the columns, and its separator. A title may stand above it."""
    forms = [{columns.get(name, name) for name in form} for form in records.forms_for(columns)]
    forms.append(records.PREFERENCE_FIELDS)

    def fit(index: int, separator: str) -> tuple[int, bool, int, int]:
        names = _names(head[index].rstrip("\n").split(separator))
        known = max((len(form) for form in forms if form <= set(names)), default=0)
        several = sum(map(bool, names)) > 1
        # Prose may well have the word "text" alone on a line, between two commas, or before a page's number.
        alone = known == 1 and (separator != "\t" or not several or any(map(str.isdigit, names)))
        if known and not is_table and (alone or READS_AS_PROSE.match(head[index][:1000])):
            known = 0
        return known, several and not known, -index, len(names)

    best = max(itertools.product(head, SEPARATORS), key=lambda candidate: fit(*candidate))
    return best if is_table or fit(*best)[0] else None


def _table_rows(file: TextFile, start: int, separator: str) -> Values:
    csv.field_size_limit(2**31 - 1)
    lines = (line for line in itertools.islice(file.lines(whole=True), start, None) if line != "\x1a")
    first = next(lines)
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in first}
    header = next(csv.reader([first], **dialect))
    names = _names(header)
    if repeated := [name for name in names if name and names.count(name) > 1 and name in records.FIELDS]:
        raise InputError(f'{Place(file.name, start + 1)}: the column "{repeated[0]}" appears twice. Keep one.')
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    reader = csv.reader(lines, strict=True, **dialect)
    quoting = f'put a cell that has {separator!r} or a quote in it between quotes, and write its own quotes as ""'
    while True:
        place = Place(file.name, start + reader.line_num + 2)
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if start + reader.line_num + 1 > place.number:  # It has swallowed the rows after it.
                raise InputError(f"{place}: a quote opens here and does not close its cell; {quoting}.") from None
            yield place, BadRecord(f"a quote opens and does not close its cell; {quoting}")
            continue
        if any(cell.strip() for cell in cells[width:]):
            yield place, BadRecord(f"the row has more cells than the header; {quoting}")
        elif cells and _names(cells) != names:  # Tables joined with `cat` repeat their header.
            yield place, dict(itertools.zip_longest(header, cells[: len(header)]))


def _json_values(file: TextFile) -> Values:
    """Each value with the line that it starts on, whether values follow each other or stand in an array."""
    repeated: list[str] = []

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            repeated.append(next(key for key in keys if keys.count(key) > 1))
        return fields

    decoder = json.JSONDecoder(object_pairs_hook=as_object, parse_float=records.Written)
    window, in_array = _Window(file.lines()), False
    while window.skip_gap():
        place = Place(file.name, window.line)
        if window.text[window.at] == "[]"[in_array]:
            in_array = not in_array
            window.move(window.at + 1)
            continue
        repeated.clear()
        try:
            value, end = decoder.raw_decode(window.text, window.at)
        except (ValueError, RecursionError) as error:
            wrong = getattr(error, "pos", window.at)
            line = window.line + window.text.count("\n", window.at, wrong)
            if window.text.find("\n", wrong) < 0 and window.extend():
                continue
            cause = f"this record is not valid JSON ({getattr(error, 'msg', error)})"
            if in_array or GOES_ON_INDENTED.match(window.text, window.at):  # Nothing tells where the next one starts.
                raise InputError(f"{place}: {cause}. Mend line {line}; {IF_PROSE}.") from None
            value, end = BadRecord(f"{cause}; mend it, or, {IF_PROSE}"), window.text.find("\n", window.at) + 1
        else:
            value = BadRecord(f'"{repeated[0]}" appears twice; keep one') if repeated else value
        yield place, value
        window.move(end or len(window.text))
    if in_array:
        raise InputError(f"{file.name}: the array has no closing ']'. The file may be cut short; save it again.")


class _Window:
    """The part of a file that is in memory, and a position in it."""

    def __init__(self, parts: Iterator[str]) -> None:
        self.parts, self.text, self.at, self.line = parts, "", 0, 1

    def move(self, to: int) -> None:
        self.at, self.line = to, self.line + self.text.count("\n", self.at, to)

    def extend(self) -> bool:
        """At least doubles what is unread, so that a long value is parsed a few times only."""
        parts, missing = [self.text[self.at :]], max(BLOCK, len(self.text) - self.at)
        while missing > 0 and (part := next(self.parts, "")):
            parts.append(part)
            missing -= len(part)
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def skip_gap(self) -> bool:
        """Whether a value follows."""
        while True:
            self.move(gap.end() if (gap := GAP.match(self.text, self.at)) else self.at)
            if self.at < len(self.text):
                return True
            if not self.extend():
                return False
