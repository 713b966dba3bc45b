"""The scripts that failures leave."""

import runpy
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distfuse
from tests.support import data, indices, leaf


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
