"""Programs that look like what a rewrite before autodiff matches. Each gives eager's results, and a decline says why.

The names begin with a word of the reason that is given; "silent" ones are no match at all, and "taken" ones are.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, view_as_complex, view_as_real

from tests.support import DEVICE, assert_as_eager, data, indices, leaf

BF16 = torch.bfloat16
sdpa = F.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@torch.library.custom_op("near_miss::softmax", mutates_args=())
def other_softmax(x: Tensor, dim: int) -> Tensor:
    return x.sigmoid()


@torch.library.custom_op("near_miss::linear", mutates_args=())
def other_linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T * 2


@torch.library.custom_op("near_miss::halve", mutates_args=["x"])
def halve(x: Tensor) -> None:
    x /= 2


other_softmax.register_fake(lambda x, dim: torch.empty_like(x))
other_linear.register_fake(lambda x, weight: x @ weight.T)
halve.register_fake(lambda x: None)


def check(name, function, make):
    explanation = assert_as_eager(function, make, fallbacks=None)
    declined = " ".join(note for note in explanation.graphs[0].declined if "thin products" not in note)
    reason = name.partition(":")[0]
    assert not declined if reason in ("silent", "taken") else reason in declined


def heads():
    return leaf(2, 4, 6, 6), leaf(2, 4, 6, 6), leaf(2, 4, 6, 6), data(2, 1, 6, 6) > 1


def repeated(x, mode=torch.enable_grad):
    with mode():
        expanded = x[:, :2, None].expand(2, 2, 2, 6, 6)
    return expanded.reshape(2, 4, 6, 6)


def tiled(x):
    return x[:, None, :2].expand(2, 2, 2, 6, 6).reshape(2, 4, 6, 6)


def with_repeats_written(q, k, v, hidden):
    k, v = repeated(k), repeated(v)
    k[:, 0] = 0
    return sdpa(q, k, v)


def with_float32_mask(q, k, v, hidden):
    mask = torch.where(hidden, 0, 300 + v.detach()[:, :1])
    return sdpa(q.to(BF16), k.to(BF16), v.to(BF16), mask)


ATTENTION = {
    "taken: heads tiled and not repeated": lambda q, k, v, hidden: sdpa(q, tiled(k), tiled(v)),
    "taken: only the keys repeated": lambda q, k, v, hidden: sdpa(q, repeated(k), v),
    "taken: repeats written to": with_repeats_written,
    "taken: repeated without gradients": lambda q, k, v, hidden: sdpa(q, repeated(k, torch.no_grad), repeated(v)),
    "taken: a float32 mask on halves": with_float32_mask,
    "taken: causal with more keys": lambda q, k, v, hidden: sdpa(q[:, :, :2], k, v, is_causal=True, scale=0.5),
    "taken: viewed as torch laid it out": lambda q, k, v, hidden: sdpa(q, k, v).view(8, 36),
    "could skip no tile" if torch.cuda.is_available() else "taken: a learnt mask": lambda q, k, v, hidden: sdpa(
        q, k, v, q[:, :1]
    ),
    "broadcast": lambda q, k, v, hidden: sdpa(q, k[:1], v[:1]),
    "not plain: five dimensions": lambda q, k, v, hidden: sdpa(q[None], k[None], v[None]),
    "not plain: inside grad": lambda q, k, v, hidden: torch.func.grad(lambda q: sdpa(q, k.detach(), v.detach()).sum())(
        q.detach()
    ),
}


def with_a_write(write):
    def attention(q, k, v, hidden):
        hidden, bias = hidden.triu(1), v.detach()[:, :1].clone()
        weights = (q.detach() @ k.detach().mT + bias).masked_fill(hidden, -math.inf).softmax(-1)
        write(hidden, bias)
        return weights @ v

    return attention


def narrow_mask(hidden, _bias):
    hidden &= hidden.roll(1, -1)


def widen_mask(hidden, _bias):
    hidden |= hidden.roll(1, -2).triu(1)


def set_bias(_hidden, bias):
    bias[..., 0] = 5


def with_scores_as_values(q, k, v, hidden):
    scores = (q @ k.mT).detach()
    scores = scores @ k.detach()
    return scores.masked_fill_(hidden.triu(1), -1e9).softmax(-1) @ scores, v * 1


def with_coarse_biases(q, k, v, hidden):
    small = v.detach()[:, :1].to(BF16)
    return (q @ k.mT + torch.full_like(small, 256) + small).softmax(-1) @ v


ATTENTION |= {
    "written in place: by an operator": with_a_write(narrow_mask),
    "written in place: by another operator": with_a_write(widen_mask),
    "written in place: by an operator's method": with_a_write(lambda hidden, _: hidden.__iand__(hidden.mT.clone())),
    "written in place: by an index": with_a_write(set_bias),
    "written in place: as a result": with_a_write(lambda hidden, _: torch.logical_not(hidden, out=hidden)),
    "written in place: as one of two results": with_a_write(
        lambda _, bias: torch.ops.aten.frexp.Tensor_out(bias * 3, mantissa=bias, exponent=bias.int())
    ),
    "written in place: by a flag's name": with_a_write(lambda _, bias: F.relu(bias, inplace=True)),
    "taken: operators that only read": with_a_write(lambda x, _: (~(x & x.mT) | x).__xor__(x).__and__(x)),
    "written in place: by a flag": with_a_write(lambda _, bias: F.leaky_relu(bias, 0.5, True)),
    "written in place: by an overload": with_a_write(lambda _, bias: torch.ops.aten.mul_.Tensor(bias, 2)),
    "written in place: by another library": with_a_write(lambda _, bias: torch.ops.near_miss.halve(bias)),
    "used elsewhere: scores as values": with_scores_as_values,
    "silent: another library's softmax": lambda q, k, v, hidden: (
        torch.ops.near_miss.softmax(q.detach() @ k.detach().mT, -1) @ v
    ),
    "pass through add: a factor by position": lambda q, k, v, hidden: (
        torch.add(hidden.float(), 3, q @ k.mT).softmax(-1) @ v
    ),
    "not over the keys: axis": lambda q, k, v, hidden: (q @ k.mT).softmax(axis=2) @ v,
    "taken: two biases in half precision": with_coarse_biases,
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    check(name, ATTENTION[name], heads)


def head():
    return leaf(6, 8), leaf(6, 8), indices(6, 6)


def with_weight_renormed(x, w, labels):
    w = w.detach().clone()
    logits = F.linear(x.detach(), w)
    return F.embedding(labels, w, max_norm=0.5), F.cross_entropy(logits, labels)


def with_logits_written(x, w, labels):
    logits = x.detach() * 1
    scaled = logits * 2
    logits += 1 + w.detach()
    return F.cross_entropy(scaled, labels), logits


def with_probabilities_read(x, w, labels):
    log_p = F.linear(x, w).log_softmax(-1)
    return F.nll_loss(log_p, labels) + (log_p.exp() * log_p).sum()


def scored(change, **options):
    return lambda x, w, labels: F.cross_entropy(change(F.linear(x, w)), labels, **options)


LOSSES = {
    "silent: another library's linear": lambda x, w, labels: F.cross_entropy(
        torch.ops.near_miss.linear(x.detach(), w.detach()), labels
    ),
    "silent: no log-softmax": lambda x, w, labels: F.nll_loss(x.softmax(-1), labels),
    "silent: scaled log-probabilities": lambda x, w, labels: F.nll_loss(x.log_softmax(-1) * 2, labels),
    "silent: logits transposed": scored(lambda z: z.transpose(0, 1)),
    "silent: a number over the logits": scored(lambda z: 2 / (z.abs() + 1)),
    "silent: a division that rounds": scored(lambda z: z.div(2, rounding_mode="floor")),
    "silent: an operand by keyword": scored(lambda z: torch.reshape(input=torch.tanh(input=z), shape=(6, 6))),
    "unknown way: a negative factor": scored(lambda z: z * -2),
    "unknown way: capped twice": scored(lambda z: (z.tanh() * 3).tanh()),
    "unknown way: rows reordered": scored(lambda z: z[[1, 0, 2, 3, 5, 4]]),
    "unknown way: sliced after a reshape": lambda x, w, labels: F.cross_entropy(
        F.linear(x, w).view(2, 3, 6)[:, 1:].flatten(0, 1), labels[:4]
    ),
    "precision: rounded on the way": scored(lambda z: (z * 8).to(BF16).float()),
    "precision: a head of integers": lambda x, w, labels: F.cross_entropy(
        (x.long().cpu() @ w.long().cpu().T) * 0.5, labels.cpu()
    ).to(DEVICE),
    "float64": lambda x, w, labels: F.cross_entropy(x.double(), labels),
    "one vector: a bias of one element": lambda x, w, labels: F.cross_entropy(F.linear(x, w, w[0, :1]), labels),
    "written in place: a tied embedding": with_weight_renormed,
    "taken: logits written after their scaling": with_logits_written,
    "deprecated: a reduction's old name": scored(lambda z: z, reduction="elementwise_mean"),
    "deprecated: size_average": scored(lambda z: z, size_average=False),
    "class index: probabilities": lambda x, w, labels: F.cross_entropy(x, w.softmax(1)),
    "class index: classes in the middle": lambda x, w, labels: F.cross_entropy(x.view(3, 8, 2), labels.view(3, 2)),
    "last dimension": lambda x, w, labels: F.nll_loss(x.log_softmax(0), labels),
    "used elsewhere: an entropy term": with_probabilities_read,
    "torch.func": lambda x, w, labels: torch.func.grad(lambda x: F.cross_entropy(x, labels))(x.detach()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    if "integers" in name and DEVICE != "cpu":
        pytest.skip("a GPU has no product of int64 matrices")
    check(name, LOSSES[name], head)


def test_a_head_is_fused_with_each_spelling_of_its_loss():
    def spelled(x, w, labels):
        log_p = F.log_softmax(F.linear(x.view(2, 3, 8), w) / 2, dim=-1)
        return F.nll_loss(log_p.permute(0, 2, 1), labels.view(2, 3), reduction="none")

    assert "= linear_cross_entropy(" in assert_as_eager(spelled, head).graphs[0].stages["lowered"]


def experts():
    """Small integers, whose products bfloat16 holds exactly."""
    shapes = [(8, 16), (2, 16, 8), (2, 16, 2), (2, 2, 8)]
    tensors = [(indices(3, *shape) - 1).to(BF16).requires_grad_() for shape in shapes]
    return *tensors, leaf(8, 8)


def grouped(x, weights, ends=(3, 8)):
    out = F.grouped_mm(x, weights, offs=torch.tensor(ends, dtype=torch.int32, device=x.device))
    return out * torch.ones_like(out)  # torch's own backward wants a dense gradient.


def routed(choose):
    def route(x, weights, left, right, scores):
        best, chosen = choose(scores)
        return best, chosen, grouped(x * (chosen.flatten()[:8, None] % 2), weights)

    return route


def with_frozen_transpose(x, weights, left, right, _scores):
    total = torch.baddbmm(weights.mT.contiguous(), right.mT, left.mT)
    with torch.no_grad():
        turned = total.mT
    return grouped(x, turned)


EXPERTS = {
    "silent: a scaled base": lambda x, w, left, right, _: grouped(x, torch.baddbmm(w, left, right, beta=2)),
    "silent: one base for all": lambda x, w, left, right, _: grouped(x, torch.baddbmm(w[:1], left, right)),
    "mode switched": with_frozen_transpose,
    "stack of matrices": lambda x, w, *_: grouped(x.T.contiguous().T, w[0].T.contiguous().T, (8, 16)),
    "largest of a short row: the smallest": routed(lambda s: s.topk(2, largest=False)),
    "largest of a short row: of columns": routed(lambda s: s.topk(2, 0)),
    "largest of a short row: along an axis": routed(lambda s: torch.topk(s, 2, axis=0)),
    "largest of a short row: integers": routed(lambda s: s.argsort(-1).topk(2)),
    "largest of a short row: one score": routed(lambda s: [x.expand(8) for x in s[0, 0].topk(1)]),
}


@pytest.mark.parametrize("name", EXPERTS)
def test_experts_and_routers(name):
    check(name, EXPERTS[name], experts)


def test_rows_of_no_expert_stay_zeros_where_the_product_promises_it(kernels, monkeypatch):
    import transformers.integrations.moe  # noqa: F401  Registers the op.

    def product(x, weights):
        ends = torch.tensor([2, 5], device=x.device)
        return torch.ops.transformers.grouped_mm_fallback(x, weights, offs=ends)

    monkeypatch.setattr(Tensor, "new_empty", lambda x, *args, **kwargs: x.new_ones(*args, **kwargs))
    assert_as_eager(product, lambda: (leaf(8, 16), leaf(2, 16, 8)))


COMPLEX = {
    "plain sum: a factor by keyword": lambda z, w: torch.add(z, w, alpha=2),
    "plain sum: a factor by position": lambda z, w: torch.add(z, 2, w),
    "plain sum: a complex number": lambda z, w: z * 2j,
    "plain sum: a wider operand": lambda z, w: z * w.to(torch.complex128),
    "used elsewhere": lambda z, w: (product := z * w, product.mul_(2))[0],
    "taken: a quotient inside": lambda z, w: z / (w + 9) * w,
    "taken: a view as its own dtype": lambda z, w: z.view(torch.complex64) * w,
    "taken: an operand by keyword": lambda z, w: torch.unsqueeze(input=z, dim=0) * torch.conj(input=w),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers(name):
    def function(a, b):
        return view_as_real(COMPLEX[name](view_as_complex(a), view_as_complex(b)))

    check(name, function, lambda: (leaf(5, 3, 2), leaf(5, 3, 2)))
