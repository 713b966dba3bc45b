import pytest
import torch
import torch.nn.functional as F

import distfuse
from tests.support import DEVICE, assert_as_eager, indices, leaf

LONG = 8203  # Too long for a generated kernel to hold, and odd, so that rows start anywhere.


def operands(classes, length=4, dtype=torch.float32):
    labels = indices(classes, 2, length)
    labels[0, 1], labels[1, 1], labels[1, 2] = -100, 0, classes - 1
    return leaf(2, length, classes, dtype=dtype, scale=3), labels, torch.rand(classes, device=DEVICE)


def rows(x):
    return x.reshape(-1, x.shape[-1])


def everything(x, labels, w):
    capped = 5 * (x / 4).tanh()
    return F.cross_entropy(rows(capped), labels.flatten().abs() % 7, w, ignore_index=2, label_smoothing=0.2)


def with_logits_read(x, labels, w):
    wide = x.float()
    return F.cross_entropy(rows(wide), labels.flatten(), label_smoothing=0.1), wide.argmax(-1)


SPELLINGS = {
    "shifted": lambda x, labels, w: F.cross_entropy(rows(x.float()[:, 1:]), labels[:, :-1].flatten(), reduction="sum"),
    "classes turned": lambda x, labels, w: F.cross_entropy(x.float().transpose(1, 2), labels, reduction="none"),
    "in two steps": lambda x, labels, w: F.nll_loss(rows(x.log_softmax(2, torch.float32)), labels.flatten(), w),
    "with everything": everything,
    "with logits read": with_logits_read,
}


@pytest.mark.parametrize("classes", [7, LONG])
@pytest.mark.parametrize("name", SPELLINGS)
def test_forward_keeps_nothing_as_large_as_the_logits(name, classes, kernels):
    dtype = torch.bfloat16 if classes == LONG and name in ("shifted", "classes turned") else torch.float32
    explanation = assert_as_eager(SPELLINGS[name], lambda: operands(classes, dtype=dtype))
    (graph,) = explanation.graphs
    assert not graph.declined and ("= softmax_statistics(" in graph.stages["forward"]) == (classes == LONG)
    forward, backward = (
        [line for line in text.splitlines() if "= empty(" in line and f", {classes})" in line.partition("), ")[0] + ")"]
        for text in graph.stages.values()
        if text.startswith("def run(")
    )
    assert not forward and len(backward) == 1 and str(dtype) in backward[0]


def test_lengths_and_classes_may_vary(kernels):
    makers = (lambda sizes=sizes: operands(*sizes) for sizes in [(9, 4), (21, 5), (3, 7)])
    assert assert_as_eager(SPELLINGS["shifted"], *makers).compilations == 2


@pytest.mark.parametrize("classes", [7, LONG])
def test_extreme_logits_and_only_ignored_labels_give_what_eager_gives(classes, kernels):
    def extreme():
        x, labels, w = operands(classes)
        with torch.no_grad():
            x[0, 0] += 1e4
            x[0, 2, 1:], labels[0, 2] = -torch.inf, 0
            x[1, 0], x[1, 3, 3] = torch.finfo(x.dtype).min, torch.nan
        return x, labels, w

    def ignored():
        x, labels, w = operands(classes)
        return x, labels.fill_(-100), w

    def both(x, labels, w):
        return [F.cross_entropy(x.mT, labels, w, reduction=reduction) for reduction in ("none", "mean")]

    assert_as_eager(both, extreme, ignored)


@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assertion would end the process's use of the GPU")
@pytest.mark.parametrize("label", [-1, LONG])
def test_a_label_out_of_range_raises(label):
    x, labels, w = operands(LONG)
    with pytest.raises(IndexError, match="out of range"):
        distfuse.jit(SPELLINGS["classes turned"], strict=True)(x, labels.fill_(label), w)
