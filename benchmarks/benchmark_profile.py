"""Whether a profile's rows add up to what torch's profiler sees, and what recording costs a step."""

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import models
import systems
import torch
from harness import (
    BenchmarkError,
    adamw,
    default_device,
    kernel_times,
    make_report,
    positive,
    train_step,
    wall_ms,
    write_report,
)
from workloads import find_workload, make_batches

import distfuse

WARM_STEPS = 8
MOST_DIFFERENCE, MOST_OVERHEAD = 0.05, 0.10


def measure(name: str, steps: int, directory: str, device: torch.device) -> dict[str, Any]:
    workload = find_workload(name)
    model = systems.build(workload, "distfuse", device, "")
    optimizer = adamw(model)
    batches = make_batches(workload, models.KNOWN[workload.model]["vocab_size"], steps, device)

    def run() -> list[float]:
        return [wall_ms(functools.partial(train_step, model, optimizer, [x], torch.bfloat16), device) for x in batches]

    for _ in range(-(-WARM_STEPS // steps)):
        run()
    times = {"before": run()}
    with distfuse.profile(directory):
        times["recording"] = run()
    times["after"] = run()
    # An optimizer's span also shows on the device, where it covers kernels that are counted already.
    kernels = [x for x in kernel_times(run) if not x["name"].startswith("Optimizer.")] if device.type == "cuda" else []
    command = [sys.executable, "-m", "distfuse", "report", directory, "--json", "--html"]
    summary = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    kinds: dict[str, float] = {}
    for row in summary["rows"]:
        kinds[row["kind"]] = kinds.get(row["kind"], 0) + row["time_ms"]
    medians = {when: statistics.median(found) for when, found in times.items()}
    rows_ms = sum(ms for kind, ms in kinds.items() if kind != "idle")
    torch_ms = sum(kernel["ms"] for kernel in kernels) / steps if kernels else None
    return {
        "workload": name,
        "times_ms": times,
        "step_ms": medians,
        "overhead": medians["recording"] / medians["before"] - 1,
        "overhead_afterwards": medians["after"] / medians["before"] - 1,
        "ms_by_kind": kinds,
        "rows_ms": rows_ms,
        "torch_profiler_ms": torch_ms,
        "difference": torch_ms and rows_ms / torch_ms - 1,
        "findings": summary["findings"],
    }


def show(result: dict[str, Any]) -> None:
    step = result["step_ms"]
    print(f"step: {step['before']:.2f} ms before, {step['recording']:.2f} ms recording, {step['after']:.2f} ms after")
    print(f"recording costs {result['overhead']:+.1%} (goal: at most {MOST_OVERHEAD:.0%})")
    print(f"rows: {result['rows_ms']:.2f} ms; " + ", ".join(f"{k} {ms:.2f}" for k, ms in result["ms_by_kind"].items()))
    if result["torch_profiler_ms"] is None:
        print("torch's profiler: no device time without a GPU")
    else:
        difference = f"{result['difference']:+.1%} (goal: within {MOST_DIFFERENCE:.0%})"
        print(
            f"torch's profiler, in other steps: {result['torch_profiler_ms']:.2f} ms; the rows differ by {difference}"
        )
    print(*result["findings"], sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="llama-1b")
    parser.add_argument("--steps", type=positive, default=8, help="in each of the four measurements")
    parser.add_argument("--keep", metavar="DIRECTORY", help="keep the profile and its page here")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, device = parser.parse_args(), default_device()
    with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as directory:
        try:
            result = measure(options.workload, options.steps, directory, device)
        except BenchmarkError as error:
            sys.exit(f"error: {error}")
    show(result)
    if options.json:
        write_report(options.json, make_report("profile", device, **result))


if __name__ == "__main__":
    main()
