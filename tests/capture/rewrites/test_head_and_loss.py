import torch
import torch.nn.functional as F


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
