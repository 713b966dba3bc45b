import pytest
from records import Chat, InputError, Pair, Text
from tokenizing import UNSCORED, Row, collate, in_training_order, split, tokenize

ROLES = ["system", "user", "assistant", "user", "assistant"]
TALK = [{"role": role, "content": content} for role, content in zip(ROLES, ["Be brief", "Hi", "Yo", "Yo?", "Bye"])]


def scored_text(rows, tokenizer):
    return [tokenizer.decode([label for label in row.labels[1:] if label != UNSCORED]) for row in rows]


def test_every_token_of_a_text_but_the_first_is_scored_once(tokenizer):
    rows, notices = tokenize([Text(1, "abcdefghij")], tokenizer, 4)
    assert scored_text(rows, tokenizer) == ["bcd", "efg", "hij", "</s>"]
    assert not notices


def test_only_answers_and_their_ends_are_scored(tokenizer):
    rows, _ = tokenize([Pair(1, "Caf\u00e9?", " Oui"), Chat(2, TALK, 1), Chat(3, TALK, 3)], tokenizer, 200)
    assert scored_text(rows, tokenizer) == [" Oui</s>", "Yo</s>Bye</s>", "Bye</s>"]
    assert tokenizer.decode(rows[0].tokens) == "Caf\u00e9? Oui</s>"
    assert tokenizer.decode(rows[1].tokens) == tokenizer.apply_chat_template(TALK, tokenize=False)


def test_a_template_that_rewrites_earlier_turns_gets_a_row_for_each_answer(tokenizer):
    thinking = "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", thinking)
    rows, _ = tokenize([Chat(1, TALK, 1)], tokenizer, 200)
    assert scored_text(rows, tokenizer) == ["(hm)Yo</s>", "(hm)Bye</s>"]


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('no') }}", "refuses")]
)
def test_a_chat_that_cannot_be_rendered_is_named_by_its_line(tokenizer, template, cause):
    tokenizer.chat_template = template
    with pytest.raises(InputError, match=cause) as caught:
        tokenize([Chat(9, TALK, 1)], tokenizer, 200)
    assert "line 9" in str(caught.value)


def test_records_that_do_not_fit_are_named(tokenizer):
    rows, notices = tokenize([Pair(1, "a", "b"), Pair(2, "a", "bcdefg"), Pair(5, "abcd", "e")], tokenizer, 4)
    assert scored_text(rows, tokenizer) == ["b</s>", "bcd"]
    assert "cut short (line 2)" in notices[0]
    assert "left out (line 5)" in notices[1]


def test_each_epoch_holds_every_training_row_and_no_held_out_one():
    rows = [Row([n, n], [n, n]) for n in range(30)]
    training, held_out = split(rows, 64)
    order = in_training_order(training, 60, seed=3)
    assert len(held_out) == 3
    for epoch in order[:27], order[27:54]:
        assert sorted(row.tokens[0] for row in epoch + held_out) == list(range(30))
    assert order == in_training_order(training, 60, seed=3) != in_training_order(training, 60, seed=4)


def test_padding_is_on_the_right_and_unscored():
    batch = collate([Row([1, 2], [UNSCORED, 2]), Row([3, 4, 5], [3, 4, 5])])
    assert batch["labels"].tolist() == [[UNSCORED, 2, UNSCORED], [3, 4, 5]]
    assert batch["input_ids"][:, :2].tolist() == [[1, 2], [3, 4]]
