"""The forms of a record. Rows are compared as text, with what is scored in ⟦ ⟧."""

import json

import pytest

from distfuse.hf.finetune.errors import InputError

ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "4"}
CHAT = "[user]Q</s>[assistant]⟦4</s>⟧"
SYSTEM = "[system]S</s>"


def lines(*values):
    return "\n".join(map(json.dumps, values))


@pytest.mark.parametrize(
    ("value", "row"),
    [
        ({"Prompt": "Q", "COMPLETION": 4}, "Q⟦4</s>⟧"),
        ({"Text": "no", "text": "yes"}, "y⟦es</s>⟧"),
        ({"prompt": "Q", "response": 4}, CHAT),
        ({"system": "S", "prompt": "Q", "completion": "4"}, SYSTEM + CHAT),
        ({"instruction": "Q", "input": "", "output": "4"}, CHAT),
        ({"instruction": "Q", "input": "I", "output": "4", "system": "S"}, SYSTEM + CHAT.replace("Q", "Q\n\nI")),
        ({"instruction": "Q", "context": "I", "response": "4"}, CHAT.replace("Q", "Q\n\nI")),
        (
            {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "4"}]},
            SYSTEM + CHAT,
        ),
        ({"Messages": [{"Role": "User", "Content": "Q"}, ANSWERED | {"content": 4}]}, CHAT),
        (
            {"messages": [ASKED | {"content": [{"type": "text", "text": "Q"}, {"text": "?"}]}, ANSWERED]},
            CHAT.replace("Q", "Q?"),
        ),
        ({"messages": json.dumps([ASKED, ANSWERED]), "prompt": "Q"}, CHAT),
        ({"messages": [{"role": "system", "content": "S"}, ASKED, ANSWERED], "system": "S"}, SYSTEM + CHAT),
        ({"prompt": [ASKED, ANSWERED, ASKED], "completion": [ANSWERED]}, "[user]Q</s>[assistant]4</s>" + CHAT),
        (
            {"messages": [ASKED, ANSWERED | {"weight": 0}, ASKED, ANSWERED | {"weight": 1}]},
            "[user]Q</s>[assistant]4</s>" + CHAT,
        ),
        ({"messages": [ASKED, ANSWERED | {"Loss": False}, ASKED, ANSWERED]}, "[user]Q</s>[assistant]4</s>" + CHAT),
        ({"prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWERED])}, CHAT),
        ({"prompt": "Q", "completion": [ANSWERED]}, CHAT),
        ({"prompt": [ASKED], "completion": [{"type": "text", "text": "4"}]}, CHAT),
        ({"messages": [ANSWERED, ASKED, ANSWERED, ASKED]}, "[assistant]4</s>" + CHAT),
    ],
)
def test_each_form_gives_its_row(prepare, value, row):
    assert prepare("a.jsonl", lines(value)) == [row]


def test_a_model_without_a_template_gets_an_instruction_as_paragraphs_and_no_chat(prepare, tokenizer):
    tokenizer.chat_template = None
    assert prepare("a.jsonl", lines({"instruction": "Q", "input": "I", "output": "4"})) == ["Q\n\nI\n\n⟦4</s>⟧"]
    with pytest.raises(InputError, match="no chat template"):
        prepare("a.jsonl", lines({"messages": [ASKED, ANSWERED]}), skip_bad_records=True)


def test_columns_can_be_named_and_those_left_over_are_listed(prepare):
    content = lines({"Question": "Q", "answer": 4, "text": "other", "prompt": "stale"})
    assert prepare("a.jsonl", content, columns={"prompt": "question", "response": "answer"}) == [CHAT]
    assert prepare.said[1] == "Fields that are not used: text."
    assert prepare("a.jsonl", content, columns={"prompt": "question", "completion": "text"}) == ["Q⟦other</s>⟧"]
    with pytest.raises(InputError, match='--columns names "answers", but its fields are'):
        prepare("a.jsonl", content, columns={"prompt": "question", "response": "answers"})


def test_answers_with_labels_get_a_warning(prepare):
    prepare("a.jsonl", lines({"prompt": "Q", "completion": "5", "label": False}))
    assert "trl" in prepare.said[-1]


def test_empty_records_are_skipped_and_counted(prepare):
    empty = [{"text": ""}, {}, {"id": 3, "prompt": " ", "completion": None}, {"messages": []}]
    assert prepare("a.jsonl", lines({"text": "ab"}, *empty)) == ["a⟦b</s>⟧"]
    assert prepare.said[1].startswith("Skipped 4 empty records")
    assert "lines 2, 3, 4, 5" in prepare.said[1]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"', "not valid JSON"),
        ('"words"', "expected an object"),
        ('{"question": "a"}', '"question".*--columns'),
        ('{"prompt": "a"}', '"completion".*trl'),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', "preferences.*trl script under `distfuse run`"),
        ('{"text": "a", "prompt": "b", "completion": "c"}', "only one"),
        ('{"text": "a", "text": "b"}', "twice"),
        ('{"text": 4}', "make it a string"),
        ('{"prompt": "a", "completion": " "}', '"completion" is empty'),
        ('{"prompt": "a", "completion": NaN}', '"completion" is empty'),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"prompt": "a", "response": "\\ud83d"}', "surrogate"),
        ('{"messages": "a"}', "list of objects"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', '"narrator"'),
        ('{"messages": [{"role": "user"}]}', "message 1"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "text parts"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no answer.*trl"),
        ('{"prompt": "a", "response": [{"type": "text", "text": ""}]}', '"response" is empty'),
        (lines({"messages": [ASKED, ANSWERED | {"weight": 0}]}), "no answer"),
        (lines({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}), "0 or 1"),
        (lines({"messages": [ASKED, ANSWERED | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}), "arguments"),
    ],
)
def test_a_bad_record_is_named_by_its_line_and_can_be_skipped(prepare, record, cause):
    for layout in ('[\n{"text": "ab"},\nBAD\n]', '{"text": "ab"}\r\n\r\nBAD\r\n{"text": "cd"}'):
        with pytest.raises(InputError, match=f"line 3: .*{cause}"):
            prepare("a.json", layout.replace("BAD", record))
    assert prepare("a.json", layout.replace("BAD", record), skip_bad_records=True) == ["a⟦b</s>⟧", "c⟦d</s>⟧"]
    assert prepare.said[1].startswith("Skipped 1 bad record:")


def test_bad_records_are_reported_together_by_cause(prepare):
    content = lines({"text": "ab"}, *[{"text": 1}, {"prompt": "a", "completion": ""}] * 7)
    with pytest.raises(InputError, match="14 bad records") as caught:
        prepare("a.jsonl", content)
    _, first, second, cure = str(caught.value).splitlines()
    assert 'lines 2, 4, 6, 8, 10 and 2 more: "text" is 1' in first
    assert 'lines 3, 5, 7, 9, 11 and 2 more: "completion" is empty' in second
    assert "--skip-bad-records" in cure


def test_a_file_of_nothing_but_bad_records_is_not_read_to_its_end(prepare):
    with pytest.raises(InputError, match="at least 1000 bad records"):
        prepare("a.jsonl", lines(*[{"question": "a" * 200}] * 2000) + "\0")
