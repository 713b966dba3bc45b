import benchmark_fusions
import pytest
import torch
from harness import BenchmarkError


def test_each_fusion_is_checked_and_timed_in_both_directions(run_script):
    report, _ = run_script("benchmark_fusions.py", "--sizes", "tiny", "--systems", "distfuse", "--calls", 2)
    moved = {(row["fusion"], row["direction"]): row["bytes"] for row in report["rows"]}
    hidden, mlp, heads, logits = (16 * width * 2 for width in (64, 96, 64 + 32, 200))
    assert moved == {
        ("norm", "forward"): 2 * hidden + 128,
        ("norm", "backward"): 3 * hidden + 128,
        ("swiglu", "forward"): 3 * mlp,
        ("swiglu", "backward"): 5 * mlp,
        ("rotary", "forward"): 2 * heads + 512,
        ("rotary", "backward"): 2 * heads + 512,
        ("loss", "forward"): logits + 128 + 4,
        ("loss", "backward"): 2 * logits + 128 + 4,
        ("chunked-loss", "both"): logits,
        ("loss-statistics", "forward"): logits // 2,
    }
    for row in report["rows"]:
        assert row["share_of_copy"] == pytest.approx(row["bytes"] / row["ms"] / 1e6 / report["copy_gb_per_s"])


def test_a_fusion_with_a_wrong_gradient_is_not_timed(monkeypatch):
    def loses_the_gate(function):
        return lambda gate, up: function(gate.detach() + 0 * gate, up)

    monkeypatch.setitem(benchmark_fusions.COMPILERS, "wrong", loses_the_gate)
    with pytest.raises(BenchmarkError, match="off fp32"):
        benchmark_fusions.measure("swiglu", "wrong", benchmark_fusions.SIZES["tiny"], 1, torch.device("cpu"))
