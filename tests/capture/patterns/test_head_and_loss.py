import math
import re

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_as_eager, indices, leaf


def head(length, classes=11):
    torch.manual_seed(length)
    hidden, weight = torch.randn(2, length, 8, requires_grad=True), torch.randn(classes, 8, requires_grad=True)
    return hidden, weight, torch.randint(classes, (2, length))


def test_reading_the_logits_sizes_does_not_keep_them(compiled_like_eager):
    def loss(hidden, weight, labels):
        logits = F.linear(hidden, weight).float()
        return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), reduction="sum") / logits.shape[1]

    graph, declined = compiled_like_eager(loss, head(5), head(7, classes=13))
    assert "linear_cross_entropy(" in graph and "matmul(" not in graph and not declined


def test_logits_that_are_read_stay_apart_from_their_loss(compiled_like_eager):
    def loss(hidden, weight, labels):
        logits = F.linear(hidden, weight).flatten(0, 1)
        return F.cross_entropy(logits, labels.view(-1)), logits.max(-1)[0]

    graph, declined = compiled_like_eager(loss, head(5))
    assert "linear_cross_entropy(" not in graph and "used elsewhere" in declined


def adapted(length):
    shapes = (3, 8), (11, 3), (11,), (8, 2), (2, 11)
    return *head(length), *(torch.randn(shape, requires_grad=True) for shape in shapes)


@pytest.mark.long(but=["none"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_sum_of_scaled_linears_is_one_head(compiled_like_eager, reduction):
    def loss(hidden, weight, labels, down, up, bias, other_down, other_up):
        logits = F.linear(F.linear(hidden, down), up, bias) * 0.5 + F.linear(hidden, weight)
        logits = logits + -2 * (hidden @ other_down @ other_up)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1) / 3, labels[:, 1:].flatten(), reduction=reduction)

    graph, declined = compiled_like_eager(loss, adapted(5), adapted(7))
    assert "linear_cross_entropy(" in graph and not re.search(r"= matmul\(.*, 11\]", graph) and "apart" not in declined


@pytest.mark.long
@pytest.mark.parametrize("fault", ["used elsewhere", "other than a scaled linear"])
def test_a_sum_that_is_no_head_stays_apart(compiled_like_eager, fault):
    def loss(hidden, weight, labels, down, up):
        low = F.linear(F.linear(hidden if fault == "used elsewhere" else hidden[:1], down), up)
        loss = F.cross_entropy((F.linear(hidden, weight) + low).flatten(0, 1), labels.flatten())
        return (loss, low) if fault == "used elsewhere" else loss

    graph, declined = compiled_like_eager(loss, adapted(5)[:5])
    assert "linear_cross_entropy(" not in graph and fault in declined


def calls(*settings):
    return [lambda setting=setting: (leaf(6, 8), leaf(5, 8), indices(5, 6), setting) for setting in settings]


def are_fused(explanation):
    return ["= linear_cross_entropy(" in graph.stages["lowered"] for graph in explanation.graphs]


def test_each_smoothing_has_a_fused_graph_of_its_own():
    def loss(hidden, weight, labels, smoothing):
        return F.cross_entropy(F.linear(hidden, weight), labels, label_smoothing=smoothing)

    explanation = assert_as_eager(loss, *calls(0.1, 0.5, 0.0, 0.5, math.nextafter(0.5, 1), 0.1, 0.0))
    assert are_fused(explanation) == [True] * 4


@pytest.mark.parametrize("with_head", [True, False])
def test_an_ignored_index_may_vary_within_one_graph(with_head):
    def loss(hidden, weight, labels, ignored):
        logits = F.linear(hidden, weight) if with_head else hidden + weight[0]
        return F.cross_entropy(logits, labels.masked_fill(labels == 4, ignored), ignore_index=ignored)

    explanation = assert_as_eager(loss, *calls(-100, 2, 3, 9))
    assert are_fused(explanation) == [with_head] * 2 and not explanation.graphs[-1].declined


def test_a_temperature_that_varies_keeps_the_head_apart_and_says_so():
    def loss(hidden, weight, labels, temperature):
        return F.cross_entropy(F.linear(hidden, weight) / temperature, labels)

    explanation = assert_as_eager(loss, *calls(2.0, 3.0, 0.5))
    assert are_fused(explanation) == [True, False] and "changes between calls" in explanation.graphs[1].declined[0]
