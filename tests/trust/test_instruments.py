"""`DISTFUSE_VERIFY`, and the scripts that failures leave."""

import re
import runpy
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distfuse
from distfuse.compile import pipeline
from distfuse.compile.codegen import kernels as kernel_source
from distfuse.compile.pointwise import POINTWISE, Pointwise
from tests.support import assert_as_eager, data, indices, leaf, llama, tokens, train_step


@pytest.fixture
def verifying(kernels, monkeypatch):
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")


@pytest.fixture
def uncached(monkeypatch):
    """Plans made by a compiler that a test has broken must not be found by another."""
    monkeypatch.setattr(pipeline, "cached", lambda _content, make, on_disk: (make(), False))


def two_kernels(x, weight):
    hidden = x.tanh() @ weight
    return hidden.sin()


@pytest.mark.parametrize(
    ("op", "wrong", "line"),
    [
        ("sin", "P.sin({0}) * 1.001", "hidden.sin()"),
        ("cos", "P.cos({0}) * 1.001", "hidden.sin()"),
        ("tanh", "float('nan') * {0}", "x.tanh()"),
    ],
)
def test_verify_names_the_line_of_the_first_kernel_that_is_off(op, wrong, line, verifying, uncached, monkeypatch):
    monkeypatch.setitem(POINTWISE, op, Pointwise(POINTWISE[op].reference, wrong))
    with pytest.raises(ArithmeticError, match=f"kernel fused_{op}") as caught:
        distfuse.jit(two_kernels, strict=True)(leaf(9, 8), data(8, 7)).sum().backward()
    first_line = str(caught.value).splitlines()[1]
    assert Path(__file__).name in first_line and line in first_line


def test_verify_sees_a_wrong_partial_sum(verifying, uncached, monkeypatch):
    monkeypatch.setitem(kernel_source.COMBINE, "sum", "{1} + {0} * 0.5")
    with pytest.raises(ArithmeticError, match="fused_sum"):
        distfuse.jit(lambda x: x.sum(0), strict=True)(data(3000, 9))


def test_verify_accepts_cancellation_overflow_scatters_and_changing_sizes(verifying):
    def function(x, ids):
        return (x + 1e4).var(0), (x * 60).exp(), x.index_add(0, ids, x[ids]), x.sum(), x.argmax(1), x.log()

    assert_as_eager(function, *(lambda n=n: (data(n, 9), indices(5, 11)) for n in (300, 7)))


def test_verify_accepts_a_training_step_with_adapters_and_dropout(verifying):
    model = distfuse.jit(llama(torch.bfloat16, layers=2, lora_dropout=0.1), strict=True)
    assert train_step(model, tokens())[1].isfinite().all()
    launchers = [text for graph in distfuse.explain(model).graphs for text in graph.stages.values() if "run(" in text]
    assert launchers and all(text.count("compare(") == len(re.findall(r"kernel\d+\(", text)) for text in launchers)


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("DISTFUSE_VERIFY", "yes")
    with pytest.raises(Exception, match="DISTFUSE_VERIFY is 'yes': set it to 0 or 1"):
        distfuse.jit(lambda x: x + 1)(data(3))


def varied(x, weight, ids):
    hidden = checkpoint(lambda x: F.gelu(x @ weight).masked_fill(x > 2, -torch.inf), x, use_reentrant=False)
    heads = hidden[1::2].exp().view(1, 1, -1, 8)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True), x[ids].sort(0)[0] * torch.rand_like(
        x[0]
    )


@pytest.mark.parametrize(
    ("broken", "stage"),
    [("distfuse.compile.pipeline.schedule", "scheduled"), ("distfuse.capture.backend.lower_joint", "lowered")],
)
def test_a_failure_leaves_a_script_that_fails_alike_and_holds_no_data(broken, stage, uncached, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x, weight = leaf(11, 8), torch.full_like(data(8, 8), 0.40625).requires_grad_()
    torch._dynamo.mark_dynamic(x, 0)
    with monkeypatch.context() as patch:
        patch.setattr(broken, lambda *_: 1 / 0)
        with pytest.raises(distfuse.CompileError, match=f"stage '{stage}'") as caught:
            distfuse.jit(varied, strict=True)(x, weight, indices(11, 4))
        (script,) = tmp_path.glob("distfuse_*.py")
        assert str(script) in str(caught.value) and "40625" not in script.read_text()
        with pytest.raises(distfuse.CompileError, match=f"stage '{stage}' failed: ZeroDivisionError"):
            runpy.run_path(str(script))
    runpy.run_path(str(script))  # With the fault gone, it compiles.
