import json
from dataclasses import replace

import pytest
from records import Chat, InputError, Pair, Text, read_records

TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
VALUES = [{"text": "Caf\u00e9\u2028au lait"}, {"prompt": "2 + 2 =", "completion": " 4", "id": 7}, {"messages": TALK}]
EXPECTED = [Text(0, "Caf\u00e9\u2028au lait"), Pair(0, "2 + 2 =", " 4"), Chat(0, TALK, 1)]
LINES = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)
SAVED = {
    "clean": LINES.encode(),
    "byte-order mark": LINES.encode("utf-8-sig"),
    "joined files with marks": b"".join((line + "\n").encode("utf-8-sig") for line in LINES.split("\n")),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank lines": ("\n" + LINES.replace("\n", "\n \n\n")).encode(),
    "array": json.dumps(VALUES, indent=2).encode(),
    "indented": "\n".join(json.dumps(value, indent=2) for value in VALUES).encode(),
    "null columns": json.dumps([{"text": None, "messages": None} | value for value in VALUES]).encode(),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 without a mark": LINES.encode("utf-16-be"),
}


def read(folder, content, name="data.jsonl", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(folder / name, **options)


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize("form", SAVED)
def test_records_are_the_same_however_they_were_saved(tmp_path, form, name):
    assert [replace(record, line=0) for record in read(tmp_path, SAVED[form], name)] == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_plain_text_keeps_its_paragraphs_and_loses_its_wrapping(tmp_path, encoding):
    content = "\r\n[1] Na\u00efve\r\n\r\nsecond\r\n".encode(encoding)
    assert read(tmp_path, content, "notes.txt") == [Text(1, "[1] Na\u00efve\n\nsecond")]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"', "not valid JSON"),
        ('"words"', "expected an object"),
        ('{"question": "a"}', '"question"'),
        ('{"prompt": "a"}', '"completion"'),
        ('{"text": "a", "prompt": "b", "completion": "c"}', "only one"),
        ('{"text": "a", "text": "b"}', "twice"),
        ('{"text": 4}', "make it a string"),
        ('{"prompt": "a", "completion": " "}', "empty"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"messages": "a"}', "list of objects"),
        ('{"messages": [{"role": "human", "content": "a"}]}', '"human"'),
        ('{"messages": [{"role": "user"}]}', "message 1"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no answer"),
    ],
)
@pytest.mark.parametrize("layout", ['{"text": "a"}\r\n\r\nBAD\r\n{"text": "b"}', '[\n{"text": "a"},\nBAD\n]'])
def test_a_bad_record_is_named_by_its_line(tmp_path, layout, record, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read(tmp_path, layout.replace("BAD", record))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "empty"),
        ("a.json", b"[]", "empty"),
        ("a.json", b'[{"text": "a"},', "cut short"),
        ("a.csv", b"text\na", "table"),
        ("a.txt", b"some\ntext\0", "line 2: a zero byte"),
    ],
)
def test_a_file_without_usable_data_is_refused(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, name)


def test_a_legacy_encoding_is_asked_for_and_not_guessed(tmp_path):
    content = "first\ncaf\u00e9".encode("cp1252")
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        read(tmp_path, content, "a.txt")
    assert read(tmp_path, content, "a.txt", encoding="cp1252") == [Text(1, "first\ncaf\u00e9")]


def test_in_a_conversational_pair_only_the_completion_is_an_answer(tmp_path):
    content = json.dumps({"prompt": [*TALK, TALK[0]], "completion": TALK[1:]})
    assert read(tmp_path, content) == [Chat(1, TALK * 2, first_scored=3)]
