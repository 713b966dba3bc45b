"""The size limit, and what a plan may be shared by."""

import pytest
import torch

import distfuse
from tests.support import assert_as_eager, data


def test_a_plan_for_integers_that_are_never_negative_is_not_reused_for_others(kernels):
    def roll(x, shift):
        if shift >= 0:
            pass
        return x.roll(-shift) * 2

    explanation = assert_as_eager(roll, *(lambda shift=shift: (data(7), shift) for shift in (2, 3, -3)))
    assert explanation.compilations == 3 and not explanation.graphs[-1].cached


def test_the_branches_of_cond_are_called(kernels):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)) * 2

    compiled, x = distfuse.jit(function, strict=True), data(4).abs()
    torch.testing.assert_close([compiled(x), compiled(-x)], [x.sin() * 2, x.cos() * 2])


def test_too_many_ops_are_refused_before_they_are_traced(monkeypatch):
    def chain(x):
        for _ in range(30):
            x = x.sin()
        return x

    monkeypatch.setattr("distfuse.capture.backend.MOST_CAPTURED_OPS", 20)
    monkeypatch.setattr("distfuse.internals.tracing_api.trace_joint", None)
    with pytest.raises(distfuse.CompileError, match="32 ops, over the limit of 20: compile it in parts"):
        distfuse.jit(chain, strict=True)(data(3))
