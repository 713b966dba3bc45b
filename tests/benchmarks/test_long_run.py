import mmap
import sys

import benchmark_long_run
import harness
import pytest
import torch

MIB_PER_STEP, OBJECTS_PER_STEP = 64, 20_000


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(step):
        monkeypatch.setattr(benchmark_long_run, "train_step", step)
        arguments = ["tiny-ragged", "--steps", "3", "--system", "eager", "--json", str(tmp_path / "report.json")]
        monkeypatch.setattr(sys, "argv", ["benchmark_long_run.py", *arguments])
        benchmark_long_run.main()
        return harness.read_report(tmp_path / "report.json", "long run"), capsys.readouterr().out

    return run


@pytest.mark.parametrize("leaks", [False, True])
def test_the_long_run_reports_what_each_step_leaks(run, leaks):
    kept = []

    def leak(*_):
        # Mapped anew, since malloc may hand out pages that are resident already.
        pages = mmap.mmap(-1, MIB_PER_STEP * 2**20, mmap.MAP_PRIVATE)
        torch.frombuffer(pages, dtype=torch.uint8).fill_(1)
        kept.append((pages, [[] for _ in range(OBJECTS_PER_STEP)]) if leaks else None)
        return torch.ones(())

    report, printed = run(leak)
    growth = report["growth"]
    assert [reading["step"] for reading in report["readings"]] == [1, 2, 3]
    assert (round(growth["host_mib"] / MIB_PER_STEP), round(growth["objects"] / OBJECTS_PER_STEP)) == (2 * leaks,) * 2
    assert f"since step 1: graphs +0, objects {growth['objects']:+}" in printed


def test_it_trains_on_changing_lengths_and_ends_at_a_loss_that_is_not_finite(run):
    lengths = []

    def step(model, optimizer, batches, dtype):
        lengths.append(batches[0]["input_ids"].shape[1])
        return harness.train_step(model, optimizer, batches, dtype) * (torch.nan if len(lengths) == 3 else 1)

    with pytest.raises(SystemExit, match="The loss is nan at step 3"):
        run(step)
    assert len(set(lengths)) > 1
