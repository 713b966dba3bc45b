import pytest


@pytest.mark.long
@pytest.mark.parametrize(("axis", "model"), [("cp", "tiny"), ("fsdp", "tiny"), ("ep", "tiny-experts")])
def test_one_rank_of_eight_runs_the_plan_that_was_estimated(run_script, axis, model):
    report, printed = run_script("benchmark_rank.py", axis, "--model", model, "--length", "64", "--steps", "2")
    result = report["result"]
    assert len(result["times_ms"]) == 2 and result["estimated_gib"] > 0 and "without communication" in printed
    assert axis == "ep" or result["plan"][1].split(":")[0] == result["estimated_plan"][1].split(":")[0]
    assert result["expert_rows"] == (2 * 2 * 64 * 2 if axis == "ep" else 0)  # Steps, layers, tokens and choices.
