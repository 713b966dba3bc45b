"""Attention with a cap, sinks, a bias or dropout, against the whole matrix of scores in float64."""

import math

import pytest
import torch

from distfuse.compile.library.modified_attention import modified_attention, modified_attention_backward
from distfuse.kernels.hashing import uniform_in_torch
from tests.support import DEVICE, distance

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
ERROR = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
LEAST = torch.finfo(torch.float32).min


def written(q, k, v, sinks, added, seed, mask, causal, scale, cap, dropout):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    scores = (cap * (scores / cap).tanh() if cap else scores) + (0 if added is None else added)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    if causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
    weights = scores.softmax(3) if sinks is None else torch.cat([scores, sinks[..., None]], 3).softmax(3)[..., :-1]
    if dropout:
        draws = uniform_in_torch(seed, torch.arange(weights.numel(), device=DEVICE)).view(weights.shape)
        weights = weights * (draws >= dropout) / (1 - dropout)
    return weights @ v


def check(length, size, dtype, kernels=True, *, sinks=False, added=None, mask=None, cap=0.0, dropout=0.0):
    """Under an additive mask, the first three queries of the first sequence see no key."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        q, grad, k, v = (torch.randn(2, length, n, size).to(dtype).transpose(1, 2) for n in (2, 2, 1, 1))
        sinks = torch.randn(2, 2, length) + 2 if sinks else None
        bias = None if added is None else torch.randn([length if n == -1 else n for n in added]).to(dtype)
        seen = torch.ones(2, 1, length, length, dtype=torch.bool).tril().triu(-length // 2)
        seed = torch.tensor(-(2**62) + 12345) if dropout else None
    if mask in ("additive", "in the bias"):
        seen[0, :, :, :3] = False
        seen = torch.where(seen, 0, LEAST)
    bias, seen = (bias + seen, None) if mask == "in the bias" else (bias, seen if mask else None)
    options = {"causal": mask is None, "scale": 2 * size**-0.5, "cap": cap, "dropout": dropout}
    others, learnt = (sinks, bias, seed, seen), added is not None
    results = modified_attention(q, k, v, *others, kernels=kernels, **options)
    gradients = modified_attention_backward(grad, q, k, v, *results, *others, learnt=learnt, kernels=kernels, **options)

    leaves = [x.double().requires_grad_() for x in (q, k, v, *[bias] * learnt)]
    out = written(*leaves[:3], sinks, leaves[3] if learnt else None, seed, seen, **options)
    expected = out.detach(), *torch.autograd.grad(out, leaves, grad.double())
    for name, a, b in zip(("out", "q", "k", "v", "added"), (results[0], *gradients), expected):
        assert distance(a, b) < ERROR[dtype], name


CASES = {
    "sinks": {"sinks": True, "mask": "additive"},
    "cap": {"cap": 3.0, "mask": "additive"},
    "alibi": {"added": (2, 2, 1, -1), "mask": "additive"},
    "learnt": {"added": (1, 2, -1, -1), "mask": "bool", "dropout": 0.25},
    "hiding": {"added": (2, 2, -1, -1), "mask": "in the bias"},
    "all": {"sinks": True, "added": (1, 1, -1, -1), "cap": 2.0, "dropout": 0.5},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "kernels"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)])
@pytest.mark.long(but=["dtype0-False-*", "dtype2-True-all", "dtype1-True-alibi"])
def test_modified_scores_give_the_written_results_and_gradients(case, dtype, kernels):
    check(70, 12, dtype, kernels, **CASES[case])


@needs_gpu
@pytest.mark.parametrize(("case", "size"), [("sinks", 64), ("cap", 256), ("cap", 128), ("alibi", 128), ("learnt", 64)])
def test_modified_scores_are_right_at_real_sizes(case, size):
    check(700, size, torch.bfloat16, **CASES[case])
