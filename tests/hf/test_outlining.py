"""A loop among a method's calls of modules becomes one call, or the method stays as it is."""

import copy

import pytest
import torch
from torch import nn

import distfuse
from distfuse.hf.outlining import with_its_loop_apart
from tests.support import DEVICE


class Chunks(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.decay = nn.Linear(3, 3), nn.Parameter(torch.rand(3))

    def forward(self, x, scale=2.0):
        count = (x.shape[1] + 3) // 4
        y = self.linear(x)
        out, state = torch.zeros_like(y), y.new_zeros(3)
        for n in range(count):
            out[:, 4 * n : 4 * n + 4] = y[:, 4 * n : 4 * n + 4] + state
            state = self.decay * state + y[:, 4 * n, None]
        return self.linear(out) * scale + state


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args)


def test_new_lengths_compile_nothing():
    model, counts = Outer(Chunks()).to(DEVICE), []
    compiled = distfuse.jit(copy.deepcopy(model))
    for length in (5, 9, 14, 30):
        x = torch.randn(2, length, 3, device=DEVICE)
        got, want = ([y := each(x), *torch.autograd.grad(y.sum(), [*each.parameters()])] for each in (compiled, model))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        counts.append(distfuse.explain(compiled).compilations)
    assert counts == [1, 2, 2, 2]


class Others(Chunks):
    def calls_a_module(self, x):
        for _ in range(x.shape[1]):
            x = self.linear(x)
        return x

    def returns_early(self, x):
        for n in range(x.shape[1]):
            if n == 3:
                return x
            x = x * 2
        return self.linear(x)

    def may_lack_a_name(self, x, flag):
        if flag:
            more = 1
        for _ in range(x.shape[1]):
            x = x + more if flag else x
        return self.linear(x)

    def shares_a_name(self, x):
        def result():
            return self.linear(x)

        for _ in range(x.shape[1]):
            x = x * 2
        return result()

    def counts(self, x):
        for _ in range(x.shape[1]):
            self.turns += 1
        return self.linear(x)

    def forward(self, x, seen):
        for n in range(x.shape[1]):
            seen.extend([x[:, n] * 2])
        return self.linear(x)


@pytest.mark.parametrize("name", ["calls_a_module", "returns_early", "may_lack_a_name", "shares_a_name", "counts"])
def test_statements_that_do_more_than_compute_stay_where_they_are(name):
    assert with_its_loop_apart(getattr(Others, name)) is None


def test_a_loop_still_fills_its_callers_list():
    compiled = distfuse.jit(Outer(Others()).to(DEVICE))
    for length in (2, 3):
        compiled(torch.ones(2, length, 3, device=DEVICE), seen := [])
        assert len(seen) == length
