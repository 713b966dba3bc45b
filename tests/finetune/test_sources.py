"""Files as people save them. Rows are compared as text, with what is scored in ⟦ ⟧."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import shutil
import threading
import tracemalloc

import datasets
import pytest

from distfuse.hf.finetune import formats
from distfuse.hf.finetune.errors import InputError

TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
VALUES = [{"text": "A caf\u00e9\u2028au lait"}, {"prompt": "2 + 2 =", "completion": " 4", "id": 7}, {"messages": TALK}]
EXPECTED = ["A⟦ caf\u00e9\u2028au lait</s>⟧", "2 + 2 =⟦ 4</s>⟧", "[user]Hi</s>[assistant]⟦Hello</s>⟧"]
LINES = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)
SAVED = {
    "clean": LINES.encode(),
    "byte-order mark": LINES.encode("utf-8-sig"),
    "joined files with marks": b"".join((line + "\n").encode("utf-8-sig") for line in LINES.split("\n")),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank lines": ("\n" + LINES.replace("\n", "\n \n\n")).encode(),
    "array": json.dumps(VALUES, indent=2).encode(),
    "array on a line": json.dumps(VALUES).encode(),
    "indented": "\n".join(json.dumps(value, indent=2) for value in VALUES).encode(),
    "null columns": json.dumps([{"text": None, "messages": None} | value for value in VALUES]).encode(),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 without a mark": LINES.encode("utf-16-be"),
}
# Answers that a reader which infers types would change.
ANSWERS = ["007", "1.50", "None", "2024-01-01", '{"a":1}', 'a, b; "c"\td\n\ne']
CELLS = [["prompt", "completion"], *(["Q", answer] for answer in ANSWERS)]
PAIRS = [{"prompt": "Q", "completion": answer} for answer in ANSWERS]
PAIR_ROWS = [f"Q⟦{answer}</s>⟧" for answer in ANSWERS]


def table(rows=CELLS, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


TABLES = {
    "clean": table(),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "unicode text": table(delimiter="\t").encode("utf-16"),
    "sep line": "sep=;\n" + table(delimiter=";"),
    "title": table([["Text", ""], ["By me, today", ""], ["", ""], *CELLS]),
    "empty rows": table([row for cells in CELLS for row in (cells, ["", ""], [])]),
    "empty columns": table([["", *cells, "", ""] for cells in CELLS]),
    "capitals": table([["Prompt ", "COMPLETION"], *CELLS[1:]]),
    "joined": table(CELLS[:3]) + "\ufeff" + table(CELLS[:1] + CELLS[3:]),
}


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize("form", SAVED)
def test_records_are_the_same_however_they_were_saved(prepare, form, name):
    assert prepare(name, SAVED[form]) == EXPECTED


@pytest.mark.parametrize("form", ["array", "array on a line", "indented", "clean"])
def test_a_record_may_straddle_the_blocks_that_are_read(prepare, monkeypatch, form):
    monkeypatch.setattr(formats, "BLOCK", 3)
    assert prepare("data.json", SAVED[form]) == EXPECTED


@pytest.mark.parametrize("name", ["data.csv", "data.TSV", "data.txt"])
@pytest.mark.parametrize("form", TABLES)
def test_a_table_is_the_same_however_a_spreadsheet_saved_it(prepare, form, name):
    assert prepare(name, TABLES[form]) == PAIR_ROWS


def test_json_answers_stay_as_they_were_written(prepare):
    numbers = "".join(f'\n{{"prompt": "Q", "completion": {number}}}' for number in ("4", "1.50", "0", "false"))
    rows = prepare("a.jsonl", "\n".join(map(json.dumps, PAIRS)) + numbers)
    assert rows == [*PAIR_ROWS, "Q⟦4</s>⟧", "Q⟦1.50</s>⟧", "Q⟦0</s>⟧", "Q⟦false</s>⟧"]


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_any_file_may_be_compressed(prepare, suffix, codec):
    datasets.Dataset.from_list(PAIRS).to_parquet(parquet := io.BytesIO())
    assert prepare(f"a[1].parquet{suffix}", codec.compress(parquet.getvalue())) == PAIR_ROWS
    assert prepare(f"a.csv{suffix}", codec.compress(TABLES["unicode text"])) == PAIR_ROWS
    assert prepare(f"a.jsonl{suffix}", codec.compress(SAVED["clean"])) == EXPECTED
    with pytest.raises(InputError, match=f"Cannot read .*a.jsonl{suffix}.*cut short"):
        prepare(f"a.jsonl{suffix}", codec.compress(SAVED["clean"])[:-20])


def test_parquet_does_not_give_a_call_the_arguments_of_others(prepare, tokenizer, tmp_path):
    tokenizer.chat_template = "{% for m in messages %}{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}"
    tokenizer.chat_template += "{{ m.content }}{% endfor %}"
    calls = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]} for key in "ab"]
    blank = {"content": None, "tool_calls": None}
    chats = [{"messages": [blank | TALK[0], blank | call]} for call in calls]
    datasets.Dataset.from_list(chats).to_parquet(tmp_path / "a[1].parquet")
    assert prepare(tmp_path / "a[1].parquet") == ['Hi⟦{"a": 1}⟧', 'Hi⟦{"b": 1}⟧']


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_a_folder_gives_the_files_of_a_split_and_names_the_others(prepare, tmp_path, archive):
    folder = tmp_path / "set [1]"
    folder.mkdir()
    files = {"train-1.csv": table(), "train-2.jsonl": LINES, "test.txt": "Tests", "train.png": "?", "README.md": "!"}
    for name, content in files.items():
        (folder / name).write_text(content)
    source = shutil.make_archive(tmp_path / "set", archive, folder) if archive else folder
    assert prepare(source) == PAIR_ROWS + EXPECTED
    assert prepare.said[0].endswith("test.txt, train.png.")
    assert prepare(source, split="test") == ["T⟦ests</s>⟧"]
    assert len(prepare(source, split="all")) == 10
    with pytest.raises(InputError, match=r"no split dev. .*train, test"):
        prepare(source, split="dev")


def test_a_folder_without_splits_is_read_whole_and_cannot_hold_the_output(prepare, tmp_path):
    prepare("notes/b/c.json", LINES)
    prepare("notes/a.md", "Notes")
    assert prepare(tmp_path / "notes") == ["N⟦otes</s>⟧", *EXPECTED]
    with pytest.raises(InputError, match="would be read as data"):
        prepare(tmp_path / "notes", output=tmp_path / "notes/out")


def test_what_datasets_saved_to_disk_opens(prepare, tmp_path):
    splits = {"train": datasets.Dataset.from_list(PAIRS), "test": datasets.Dataset.from_list(PAIRS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert prepare(tmp_path / "saved") == prepare(next(tmp_path.glob("saved/train/*.arrow"))) == PAIR_ROWS
    assert prepare(tmp_path / "saved", split="test") == prepare(tmp_path / "saved/test") == PAIR_ROWS[:1]


def test_a_name_goes_to_the_hub_with_its_subset_and_split(prepare, monkeypatch):
    with pytest.raises(InputError, match=r"Cannot read someone/sums: .*--subset and --split"):
        prepare("someone/sums")  # The tests are offline.
    hub = {("someone/sums", "easy", "test[:6]"): datasets.Dataset.from_list(PAIRS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    assert prepare("someone/sums", subset="easy", split="test[:6]") == PAIR_ROWS
    with pytest.raises(InputError, match="no such file"):
        prepare("someone/sums.jsonl")


def test_a_subset_is_what_a_datasets_card_says(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "sums").mkdir()
    for name, pairs in {"easy": PAIRS[:2], "hard": PAIRS[2:]}.items():
        datasets.Dataset.from_list(pairs).to_parquet(folder / f"{name}.parquet")
    configs = [{"config_name": name, "data_files": f"{name}.parquet"} for name in ("easy", "hard")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert prepare(folder, subset="hard", split="train[:3]") == PAIR_ROWS[2:5]


def test_a_pipe_opens(prepare, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[LINES], daemon=True).start()
    assert prepare(pipe) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_plain_text_keeps_its_paragraphs_and_loses_its_wrapping(prepare, encoding):
    content = "\r\n[1] Na\u00efve \r\n\r\ntext\r\nSo, text, then\r\n\r\n".encode(encoding)
    assert prepare("notes.txt", content) == ["[⟦1] Na\u00efve \n\ntext\nSo, text, then</s>⟧"]


@pytest.mark.parametrize(
    "prose",
    [
        "# Data\n\n| prompt | response |\n|---|---|\n| a | b |\n\nMore",
        "Each row has an id, prompt, response, and label\nand more, and more, and more",
        "Contents\nText\t3\nIndex\t4",
    ],
)
def test_prose_that_names_the_columns_is_no_table(prepare, prose):
    assert prepare("a.txt", prose) == [f"{prose[0]}⟦{prose[1:]}</s>⟧"]


@pytest.mark.parametrize("options", [{"split": "train[:1]"}, {"split": "test"}, {"subset": "easy"}])
def test_a_part_of_one_file_is_refused_and_not_taken_for_the_whole(prepare, options):
    with pytest.raises(InputError, match="is one file"):
        prepare("a.csv", table(), **options)


def test_the_datas_subset_is_not_asked_of_the_evaluation_data(prepare, tmp_path):
    prepare("held/a.csv", table())
    assert prepare(tmp_path / "held", data="someone/sums", subset="easy") == PAIR_ROWS


def test_the_format_can_be_named(prepare):
    assert prepare("a.csv", "prompt,completion", data_format="text") == ["p⟦rompt,completion</s>⟧"]
    assert prepare("a.txt", "text\nab", data_format="csv") == ["a⟦b</s>⟧"]
    assert prepare("a.txt", "Q\tA\nb\tc", columns={"prompt": "q", "completion": "a"}) == ["b⟦c</s>⟧"]


def test_a_text_that_may_be_a_table_with_other_columns_gets_a_warning(prepare):
    prepare("a.txt", "Prompt,Response\nb,c")
    assert "read as a table" in prepare.said[0]
    prepare("a.txt", "Q\tA\nb\tc\nd\te")
    assert "read as prose. If it is a table, pass --columns" in prepare.said[0]


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "empty"),
        ("a.json", b"[]", "empty"),
        ("a.csv", b"prompt,completion\n,\n", "empty"),
        ("a.json", b'[{"text": "a"},', "cut short"),
        ("a.json", b'{\n "text": a,\n "b": [\n{"text": "c"}]}', "line 1: .* Mend line 2"),
        ("a.xlsx", b"PK", "workbook"),
        ("a.parquet", b"PAR1", "damaged"),
        ("a.txt", b"some\ntext\0", "line 2: a zero byte"),
        ("a.txt", LFS, "git lfs pull"),
        ("a.parquet", LFS, "git lfs pull"),
        ("a.csv", b"Title;\nquestion;answer\na;b", r'line 3: its fields are \["question", "answer"\].*--columns'),
        ("a.csv", b"Text,text\na,b", "twice"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\ne,f\n', "line 2: a quote opens"),
    ],
)
def test_a_file_without_usable_data_is_refused_even_if_bad_records_may_be_skipped(prepare, name, content, cause):
    with pytest.raises(InputError, match=cause):
        prepare(name, content, skip_bad_records=True)


def test_a_row_whose_cells_are_in_doubt_is_a_bad_record(prepare):
    content = 'prompt,completion\na,b,c\n"Hi" he said,d\ne,f\n'
    with pytest.raises(InputError, match=r"(?s)line 2: the row has more cells.*line 3: a quote opens"):
        prepare("a.csv", content)
    assert prepare("a.csv", content, skip_bad_records=True) == ["e⟦f</s>⟧"]


def test_a_legacy_encoding_is_asked_for_and_not_guessed(prepare):
    content = ("a\n" * 9000 + "caf\u00e9").encode("cp1252")
    with pytest.raises(InputError, match=r"line 9001: .*--encoding"):
        prepare("a.txt", content)
    assert prepare("a.txt", content, encoding="cp1252")[-1].endswith("caf\u00e9</s>⟧")


@pytest.mark.parametrize("suffix", [".json", ".csv", ".txt"])
def test_a_file_is_never_held_whole(tmp_path, suffix):
    texts = ["word " * 200] * 8000
    contents = {".json": json.dumps([{"text": text} for text in texts]), ".csv": "\n".join(["text", *texts])}
    (tmp_path / "a").write_text(contents.get(suffix, "".join(texts)))
    tracemalloc.start()
    values = formats.values(formats.TextFile(tmp_path / "a", "a", None), suffix, "auto", {}, print)
    size = sum(len(value["text"]) if isinstance(value, dict) else sum(map(len, value.parts)) for _, value in values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size >= 7_999_999 and peak < size / 2
