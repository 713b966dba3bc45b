import json
import math
from xml.etree import ElementTree

import benchmark_step
import floor
import harness
import models
import pytest
import systems
import torch
from agreement import distance, objection, take_probe
from chart import draw_budgets, draw_chart
from harness import BenchmarkError
from table import make_table
from workloads import find_workload, make_batches

CPU = torch.device("cpu")


def probe(name, system="eager"):
    workload = find_workload(name)
    model = systems.build(workload, system, CPU, tokenizer="")
    dtype = torch.float32 if system == "fp32" else torch.bfloat16
    return take_probe(model, harness.accumulate_gradients(model, make_batches(workload, 512, 1, CPU), dtype))


@pytest.mark.parametrize("budget", ["24GiB", "7.3GiB", "0.5GiB"])
def test_a_budget_may_be_a_fraction(budget):
    workload = find_workload(f"tiny+nf4+{budget}+64")
    assert (workload.memory, workload.longest) == (budget, 64)


@pytest.mark.parametrize("suffix", ["7.3", "0", "0GiB", "0.0GiB", "7.GiB", "1.2.3GiB", "GiB"])
def test_a_suffix_that_is_no_length_or_budget_is_refused(suffix):
    with pytest.raises(harness.BenchmarkError, match="Unknown workload"):
        find_workload(f"tiny+{suffix}")


def test_rows_are_checked_and_timed_bare_and_under_a_stock_trainer(run_script):
    report, printed = run_script("benchmark_step.py", "trainer", "tiny", "--jobs", 2, "--steps", 2)
    eager, ours = report["rows"]
    assert (eager["system"], ours["system"]) == ("eager", "distfuse")
    assert ours["fusions"] and not ours["fallbacks"]
    assert ours["from_eager"]["overall"] < 0.03
    assert len(ours["times_ms"]) == 2
    assert ours["tokens_per_s"] == pytest.approx(64e3 / ours["mean_ms"])
    assert f"Trainer keeps {ours['trainer_tokens_per_s'] / ours['tokens_per_s']:.1%}" in printed
    assert report["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert "distfuse" in draw_chart([report])
    assert f"| `tiny` | {eager['step_ms']:.1f} | {ours['step_ms']:.1f} |" in make_table([report])


@pytest.mark.long
def test_an_untimed_eager_row_still_checks_a_four_bit_one_under_a_budget(run_script):
    report, _ = run_script("benchmark_step.py", "time", "tiny+nf4+4GiB:distfuse", "--untimed-eager", "--steps", 1)
    eager, ours = report["rows"]
    assert "step_ms" not in eager and "error" not in eager
    assert ours["step_ms"] > 0 and ours["from_eager"]["overall"] < 0.03 and not ours["fallbacks"]


def test_the_floor_is_the_gemms_and_the_fastest_attention():
    found = floor.measure_floor(models.known_config("tiny"), find_workload("tiny"), harness.default_device())
    assert found["step_ms"] == found["gemm_ms"] + min(found["attention_ms"].values()) > found["gemm_ms"] > 0


@pytest.mark.parametrize(
    "name", ["tiny", "tiny-ragged", "tiny+r64", "tiny+qv", "tiny+checkpoint", "tiny+full+48", "tiny-vision"]
)
def test_bf16_rounding_passes_the_check_and_no_gradient_is_zero(name):
    reference = probe(name, "fp32")
    found = distance(probe(name), reference)
    assert 0 < found.overall < 0.03 and objection(found) is None
    assert all(gradient.any() for gradient in reference["gradients"].values())


@pytest.mark.parametrize("factor", [0, 0.5, 2, math.nan, None])
def test_one_wrong_or_missing_gradient_fails_its_row(tmp_path, factor):
    right = probe("tiny")
    gradients = dict(right["gradients"])
    name = next(name for name in gradients if "k_proj.lora_A" in name)
    gradient = gradients.pop(name)
    if factor is not None:
        gradients[name] = gradient * factor
    torch.save([right], benchmark_step.probe_path(tmp_path, "tiny", "eager"))
    torch.save([right | {"gradients": gradients}], benchmark_step.probe_path(tmp_path, "tiny", "liger"))
    row = {"workload": "tiny", "system": "liger"}
    benchmark_step.check(row, "time", tmp_path)
    assert benchmark_step.failed(row) and name in row["disagreement"]


def test_a_wrong_loss_fails_the_check():
    right = probe("tiny")
    assert "the loss" in objection(distance(right | {"loss": 1.02 * right["loss"]}, right))


def test_ragged_rows_score_their_second_half_and_no_padding():
    for batch in make_batches(find_workload("tiny-ragged"), 512, 3, CPU):
        for labels, length in zip(batch["labels"], batch["attention_mask"].sum(1).tolist()):
            assert (labels != -100).nonzero().flatten().tolist() == list(range(length // 2, length))


def test_the_floor_multiplies_every_weight_of_the_model_once():
    config = models.known_config("Qwen/Qwen2.5-0.5B")
    model = models.random_model(config, torch.bfloat16, "sdpa", torch.device("meta"))
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    assert sum(n * k for n, k in floor.weight_shapes(config)) == weights


def test_accuracy_compares_eager_and_distfuse_with_fp32():
    assert [row["system"] for row in benchmark_step.list_rows("accuracy", ["tiny"], None)] == [
        "fp32",
        "eager",
        "distfuse",
    ]


@pytest.mark.parametrize("request_", ["llama-2b", "tiny+r8", "tiny:fast", "tiny-ragged:floor", "tiny+qv:unsloth"])
def test_a_row_that_cannot_run_is_refused_before_any_starts(request_):
    with pytest.raises(BenchmarkError):
        benchmark_step.list_rows("time", [request_], None)


def test_the_chart_is_to_scale_keeps_text_as_text_and_leaves_out_wrong_rows():
    rows = [{"system": "eager", "step_ms": 100}, {"system": "distfuse", "step_ms": 25}]
    rows.append({"system": "liger", "step_ms": 1, "disagreement": "the loss"})
    report = {"hardware": {"device": "<b>A & B"}, "rows": [row | {"workload": "w"} for row in rows]}
    svg = ElementTree.fromstring(draw_chart([report]))
    _, ours, eager = (bar.get("width") for bar in svg.findall("{*}rect"))
    assert float(eager) == 4 * float(ours)
    assert "<b>A & B" in svg.find("{*}title").text


def test_a_chart_can_be_of_some_workloads_only():
    rows = [{"workload": name, "system": "eager", "step_ms": 1} for name in ("first", "second")]
    report = {"hardware": {"device": "H100"}, "rows": rows}
    svg = draw_chart([report], only=["second"])
    assert "second" in svg and "first" not in svg
    with pytest.raises(BenchmarkError, match="no time for third"):
        draw_chart([report], only=["third"])


def test_the_chart_by_memory_puts_budgets_and_reserved_memory_on_one_scale():
    points = [
        ("tiny+20GiB", "distfuse", 100, 3),
        ("tiny+10GiB", "distfuse", 150, 3),
        ("tiny+checkpoint", "unsloth", 200, 15),
    ]
    rows = [dict(zip(("workload", "system", "step_ms", "reserved_gib"), point)) for point in points]
    report = {"hardware": {"device": "H100"}, "rows": rows}
    svg = draw_budgets([report])
    xs, ys = ([float(x.get(axis)) for x in ElementTree.fromstring(svg).findall("{*}circle")] for axis in ("cx", "cy"))
    assert xs[1] < xs[2] == pytest.approx((xs[0] + xs[1]) / 2, abs=0.1)
    assert ys[2] < ys[1] == pytest.approx((ys[0] + ys[2]) / 2, abs=0.1)
    assert "unsloth, checkpointing" in svg
    with pytest.raises(BenchmarkError, match="some with a budget"):
        draw_budgets([report], only=["tiny+checkpoint"])


def test_the_table_has_the_fastest_right_set_up_of_each_workloads_last_run():
    def report(workload, **rows):
        rows = [row | {"workload": workload, "system": system} for system, row in rows.items()]
        return {"hardware": {"device": "H100"}, "versions": {"torch": "2.11"}, "rows": rows}

    set_ups = {
        "inductor": {"step_ms": 9, "reserved_gib": 1},
        "inductor-blocks": {"step_ms": 8, "reserved_gib": 2},
        "inductor-tuned": {"step_ms": 1, "disagreement": "the loss"},
    }
    reports = [
        report("a", eager={"step_ms": 50}, distfuse={"step_ms": 40}),
        report("a", distfuse={"step_ms": 5, "kernels_ms": 4, "reserved_gib": 3}, **set_ups),
        report("b", distfuse={"step_ms": 7}),
    ]
    assert make_table(reports).splitlines()[2:] == [
        "| workload | torch.compile | distfuse | its kernels | its GiB | torch.compile's GiB |",
        "|---|---|---|---|---|---|",
        "| `a` | 8.0 | 5.0 | 4.0 | 3.0 | 2.0 |",
        "| `b` | | 7.0 | | | |",
    ]


def test_kernel_time_is_that_of_one_step_however_many_were_profiled(monkeypatch):
    def profile(work):
        work()
        return [{"name": name, "launches": 2 * len(seen), "ms": sum(seen)} for name in ("gemm", "fusion")]

    seen = []
    monkeypatch.setattr(harness, "kernel_times", profile)
    row = {"workload": "tiny", "system": "distfuse"} | harness.kernels_per_step(seen.append, [1, 2, 6])
    assert "its kernels 6.00 ms in 4 launches" in benchmark_step.describe(row, [])


def test_a_report_of_another_version_is_refused(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps({"version": 2, "benchmark": "step"}))
    with pytest.raises(BenchmarkError, match="version 1"):
        harness.read_report(tmp_path / "report.json", "step")
