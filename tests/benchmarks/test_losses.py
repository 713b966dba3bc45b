import pytest

pytest.importorskip("trl")


@pytest.mark.long
@pytest.mark.parametrize("workload", ["sft", "dpo", "grpo", "distillation", "picked", "jsd"])
def test_both_systems_take_the_same_steps(workload, run_script):
    report, printed = run_script("benchmark_losses.py", workload, "--sizes", "tiny", "--steps", "2")
    ours, stock = report["rows"]
    assert len(ours["times_ms"]) == len(stock["times_ms"]) == 2 and f"{workload} stock: " in printed
    assert ours["fallbacks"] == ours["declined"] == [] and stock["first_gradient_norm"] > 0
    for name in ("first_loss", "first_gradient_norm"):
        assert ours[name] == pytest.approx(stock[name], rel=1e-2, abs=1e-5)
