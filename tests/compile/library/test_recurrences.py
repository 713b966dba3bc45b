"""The delta rule and the short convolution, against their definitions token by token in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from distfuse.compile.library.convolution import causal_convolution
from distfuse.compile.library.delta_rule import delta_rule, delta_rule_backward
from tests.support import DEVICE, distance

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
ERROR = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def token_by_token(q, k, v, log_decay, beta, initial):
    shape = *k.shape[:2], k.shape[3], v.shape[3]
    state, outs = v.new_zeros(shape) if initial is None else initial.view(shape), []
    for query, key, value, log, rate in zip(*(x.unbind(2) for x in (q, k, v, log_decay.mT, beta.mT))):
        state = state * log.exp()[..., None, None]
        missing = rate[..., None] * (value - (key[..., None] * state).sum(2))
        state = state + key[..., None] * missing[:, :, None]
        outs.append((query[..., None] * state).sum(2))
    return torch.stack(outs, 2), state.flatten(2)


def check_delta_rule(shape, dtype, kernels=True, states=False, decay=0.03, starts=(), likeness=0):
    torch.manual_seed(0)
    rows, length, heads, size, size_v = shape
    with torch.device(DEVICE):
        q, k = (F.normalize(torch.randn(rows, length, heads, size) + likeness, dim=3) for _ in range(2))
        v, grad = torch.randn(2, rows, length, heads, size_v)
        logs, beta = -decay * torch.randn(rows, length, heads).exp(), torch.rand(rows, length, heads)
        initial, d_final = torch.randn(2, rows, heads, size * size_v) if states else (None, None)
    logs[:, list(starts)] = -math.inf
    q, k, v, grad = (x.to(dtype).transpose(1, 2) for x in (q, k, v, grad))
    operands = q, k, v, logs, beta, initial
    got = (
        *delta_rule(*operands, final=states, kernels=kernels),
        *delta_rule_backward(grad, d_final, *operands, kernels=kernels),
    )

    leaves = [None if x is None else x.double().requires_grad_() for x in operands]
    out, final = token_by_token(*leaves)
    ((out * grad).sum() + ((final * d_final).sum() if states else 0)).backward()
    expected = out.detach(), final.detach() if states else None, *(x if x is None else x.grad for x in leaves)
    for name, a, b in zip(("out", "final", "q", "k", "v", "log_decay", "beta", "initial"), got, expected, strict=True):
        assert (a is None) == (b is None), name
        if b is not None:
            assert distance(a, b) < ERROR[dtype] * (1 + likeness), name


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 70, 2, 24, 40), torch.float32, {"states": True}),
        ((2, 70, 2, 24, 40), torch.float32, {"states": True, "starts": (1, 31, 32, 50), "decay": 8}),
        ((1, 100, 1, 16, 16), torch.bfloat16, {"starts": (0, 70)}),
        ((1, 100, 1, 16, 16), torch.bfloat16, {"likeness": 2, "decay": 1e-4}),
    ],
)
def test_chunks_give_the_results_and_gradients_of_the_recurrence(shape, dtype, options, kernels):
    check_delta_rule(shape, dtype, kernels, **options)


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 1000, 4, 128, 128), torch.bfloat16, {}),
        ((2, 300, 3, 128, 128), torch.bfloat16, {"decay": 3, "starts": (0, 64, 99)}),
        ((1, 200, 2, 96, 192), torch.float16, {"states": True}),
    ],
)
def test_the_delta_rule_is_right_at_real_sizes(shape, dtype, options):
    check_delta_rule(shape, dtype, **options)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(("lengths", "channels"), [((2,), 5), ((37,), 136), ((1, 33, 2, 9), 136)])
def test_a_convolution_stays_within_its_rows_and_segments(lengths, channels, kernels):
    """Small integers, whose sums bfloat16 holds exactly."""
    torch.manual_seed(0)
    x, grad = torch.randint(-4, 5, (2, 2, sum(lengths), channels), device=DEVICE).double()
    taps = torch.randint(-4, 5, (4, channels), device=DEVICE).double()
    pieces = x.requires_grad_().mT.split(lengths, 2)
    out = torch.cat([F.conv1d(F.pad(piece, (3, 0)), taps.T[:, None], groups=channels) for piece in pieces], 2).mT
    segments = torch.repeat_interleave(torch.tensor(lengths, device=DEVICE)).repeat(2, 1) if lengths[1:] else None
    for given, expected, reverse in (x.detach(), out, False), (grad, torch.autograd.grad(out, x, grad)[0], True):
        (got,) = causal_convolution(given.bfloat16(), taps.bfloat16(), segments, reverse=reverse, kernels=kernels)
        assert torch.equal(got.double(), expected)
