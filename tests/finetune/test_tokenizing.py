import json
import random
from datetime import datetime
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
import transformers

from distfuse.hf.finetune import chats, tokenizing
from distfuse.hf.finetune.errors import InputError, printable
from distfuse.hf.finetune.records import Chat, Text
from distfuse.hf.finetune.rows import UNSCORED, Row, Rows, collate, in_training_order, split

THINKING = "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
NUMBERED = "{{ loop.index }}{{ m.content }}"


def talk(answers):
    return [{"role": role, "content": f"{role[0]}{n}"} for n in range(answers) for role in ("user", "assistant")]


def writes(tokenizer, message):
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", message)


def test_every_token_of_a_text_but_the_first_is_scored_once(prepare):
    assert prepare("a.txt", "abcdefghij", length=4) == ["a⟦bcd⟧", "d⟦efg⟧", "g⟦hij⟧", "j⟦</s>⟧"]
    assert len(prepare.said) == 1


@pytest.mark.parametrize("kind", ["words", "one word with a prefix and ends"])
def test_a_long_text_is_tokenized_in_pieces_to_the_tokens_of_the_whole(monkeypatch, kind):
    shuffler, prose = random.Random(0), topics["types"][:20_000]
    text = prose + "".join(shuffler.choices("0123456789", k=1501)) + "=" * 1203 + "\u4e2d\u6587" * 400 + prose[::-1]
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(),
        ]
    )
    if kind != "words":
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], show_progress=False)
    core.train_from_iterator(text.splitlines(True), trainer)
    tokenizer, sizes = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"), []
    whole = tokenizer(text)["input_ids"] + [1] * (kind == "words")

    def counting(piece, **options):
        sizes.append(len(piece))
        return tokenizer(piece, **options)

    counting.eos_token_id = 1
    monkeypatch.setattr(tokenizing, "PIECE", 700)
    monkeypatch.setattr(tokenizing, "OVERLAP", 200)
    rows = list(tokenizing.tokenize(Text([text]), chats.Template(counting, datetime.now()), 50))
    assert rows[0].tokens[:1] + [token for row in rows for token in row.tokens[1:]] == whole
    assert max(sizes) < len(text) / 5 and sum(sizes) < 2 * len(text)


def test_a_template_that_rewrites_earlier_turns_gets_a_row_for_each_answer(prepare, tokenizer):
    writes(tokenizer, THINKING)
    first, second = prepare("a.json", json.dumps({"messages": talk(2)}))
    assert first == "[user]u0</s>[assistant]⟦(hm)a0</s>⟧"
    assert second == "[user]u0</s>[assistant]a0</s>[user]u1</s>[assistant]⟦(hm)a1</s>⟧"


@pytest.mark.parametrize("message", ["{{ m.content }}", THINKING, NUMBERED])
def test_a_long_chat_gives_the_rows_of_rendering_it_up_to_each_answer(prepare, tokenizer, monkeypatch, message):
    writes(tokenizer, message)
    messages = [{"role": "system", "content": "s"}, *talk(20)]
    messages[4]["weight"] = 0
    content = json.dumps({"messages": messages})
    rows, cut = prepare("a.json", content, length=9999), prepare("a.json", content, length=100)
    assert "".join(rows).count("⟦") == 19
    monkeypatch.setattr(chats, "SHORT_CHAT", 99)
    assert prepare("a.json", content, length=9999) == rows
    exact = chats._prefix_by_prefix
    monkeypatch.setattr(chats, "_prefix_by_prefix", lambda *given: exact(*given[:3], lambda text: False))
    assert prepare("a.json", content, length=100) == cut


@pytest.mark.parametrize(("message", "length"), [("{{ m.content }}", 10**6), (THINKING, 200), (NUMBERED, 200)])
def test_the_messages_rendered_grow_linearly_with_a_chats_turns(tokenizer, monkeypatch, message, length):
    writes(tokenizer, message)
    render, counts = tokenizer.apply_chat_template, []
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda chat, **options: counts.append(len(chat)) or render(chat, **options)
    )
    chat = Chat(talk(250), list(range(1, 500, 2)))
    assert list(tokenizing.tokenize(chat, chats.Template(tokenizer, datetime.now()), length))
    assert sum(counts) < 10 * 500


def calling(arguments, **message):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return json.dumps({"messages": [*talk(1)[:1], {"role": "assistant", "tool_calls": [call], **message}]})


def writes_calls(tokenizer, arguments, condition="true"):
    call = f"{{% set f = call.function %}}{{{{ f.name }}}}{{{{ {arguments} }}}}"
    writes(tokenizer, f"{{{{ m.content or '' }}}}{{% for call in m.tool_calls if {condition} %}}{call}{{% endfor %}}")


@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, '{"city": "Oslo"}'])
@pytest.mark.parametrize(
    ("spelling", "condition"),
    [("f.arguments | tojson", "true"), ("'' + f.arguments", "not m.content is string"), ("f.arguments", "true")],
)
def test_a_calls_arguments_are_written_once_as_json_whichever_way_the_template_wants_them(
    prepare, tokenizer, arguments, spelling, condition
):
    writes_calls(tokenizer, spelling, condition)
    assert prepare("a.json", calling(arguments, content="")) == ['[user]u0</s>[assistant]⟦f{"city": "Oslo"}</s>⟧']


def test_sharegpts_calls_are_tool_calls(prepare, tokenizer):
    writes_calls(tokenizer, "f.arguments | tojson")
    turns = {"human": "u", "function_call": '{"name": "f", "arguments": {"a": 1}}', "observation": "o", "gpt": "a"}
    content = json.dumps({"conversations": [{"from": role, "value": value} for role, value in turns.items()]})
    assert prepare("a.json", content) == ['[user]u</s>[assistant]⟦f{"a": 1}</s>⟧[tool]o</s>[assistant]⟦a</s>⟧']


@pytest.mark.parametrize("content", ["", None, "Let me see"])
def test_a_call_that_the_template_leaves_out_is_a_bad_record(prepare, content):
    with pytest.raises(InputError, match="line 1: the chat template leaves out a tool call"):
        prepare("a.json", calling({}, content=content))


def chat_of(*turns):
    return json.dumps({"messages": [{"role": role, "content": content} for role, content in turns]})


@pytest.mark.parametrize("known", ["system", "developer"])
def test_a_message_that_the_template_would_skip_is_renamed_or_refused(prepare, tokenizer, known):
    loop = f"for m in messages if m.role in ('{known}', 'user', 'assistant')"
    tokenizer.chat_template = tokenizer.chat_template.replace("for m in messages", loop)
    rows = prepare("a.json", chat_of(("developer", "d"), ("user", "u"), ("assistant", "a")))
    assert rows == [f"[{known}]d</s>[user]u</s>[assistant]⟦a</s>⟧"]
    with pytest.raises(InputError, match='leaves out its "tool" message'):
        prepare("a.json", chat_of(("user", "u"), ("tool", "t"), ("assistant", "a")))


def test_a_question_is_not_scored_when_the_template_writes_the_last_turn_otherwise(prepare, tokenizer):
    writes(tokenizer, "{{ '!' if loop.last }}{{ m.content }}")
    rows = prepare("a.json", chat_of(("user", "Why"), ("assistant", "So")))
    assert rows == ["[user]Why</s>[assistant]!⟦So</s>⟧"]


def test_a_chat_that_the_template_refuses_is_named_by_its_line(prepare, tokenizer):
    tokenizer.chat_template = "{{ raise_exception('no') }}"
    with pytest.raises(InputError, match="lines 2, 3: the chat template refuses it: no"):
        prepare("a.json", "\n".join(["", json.dumps({"messages": talk(12)}), calling({})]))


def test_a_broken_template_is_not_blamed_on_the_records(prepare, tokenizer):
    tokenizer.chat_template = "{% for m in messages %}"
    with pytest.raises(InputError, match=r"^Mend line 1 of the chat template"):
        prepare("a.json", json.dumps({"messages": talk(1)}), skip_bad_records=True)


def test_a_template_writes_the_date_on_which_the_run_started(prepare, tokenizer):
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + tokenizer.chat_template
    assert prepare("a.json", json.dumps({"messages": talk(1)}))[0].startswith("04 Mar 2026[user]")


def test_records_that_do_not_fit_are_named(prepare):
    assert prepare("a.csv", "prompt,completion\na,b\na,bcdefg\nabcd,e", length=4) == ["a⟦b</s>⟧", "a⟦bcd⟧"]
    assert "cut short" in prepare.said[1] and "line 3)" in prepare.said[1]
    assert "left out" in prepare.said[2] and "line 4)" in prepare.said[2]


def test_data_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\r\n\tb") == "a\\x1b[2J\\r\n\tb"


def test_each_epoch_holds_every_training_row_and_no_held_out_one():
    training, held_out = split(Rows(None, np.arange(30), np.ones(30)), 64)
    order, again, other = (in_training_order(training, 60, seed).starts.tolist() for seed in (3, 3, 4))
    assert len(held_out) == 3
    for epoch in order[:27], order[27:54]:
        assert sorted([*epoch, *held_out.starts]) == list(range(30))
    assert order == again != other


def test_padding_is_on_the_right_and_unscored():
    batch = collate([Row([1, 2], [UNSCORED, 2]), Row([3, 4, 5], [3, 4, 5])], masked=True)
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert batch["labels"].tolist() == [[UNSCORED, 2, UNSCORED], [3, 4, 5]]
    assert batch["input_ids"][:, :2].tolist() == [[1, 2], [3, 4]]
