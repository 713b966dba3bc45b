"""Whether host and device memory stay flat over thousands of training steps whose lengths change."""

import argparse
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import models
import systems
import torch
from harness import BenchmarkError, adamw, default_device, make_report, positive, train_step, write_report
from workloads import find_workload, make_batches

READINGS = 10
COLUMNS = ("step", "graphs", "objects", "host_mib", "allocated_mib", "reserved_mib")


def reading(device: torch.device) -> dict[str, float]:
    """The device's figures are the peaks since the last reading."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    found = {"graphs": systems.graphs_captured(), "objects": len(gc.get_objects()), "host_mib": resident / 2**20}
    if device.type == "cuda":
        found["allocated_mib"] = torch.cuda.max_memory_allocated(device) / 2**20
        found["reserved_mib"] = torch.cuda.max_memory_reserved(device) / 2**20
        torch.cuda.reset_peak_memory_stats(device)
    return found


def measure(name: str, system: str, steps: int, device: torch.device) -> Iterator[dict[str, Any]]:
    workload = find_workload(name)
    if workload.shortest is None:
        raise BenchmarkError(f"The lengths of {name} never change. Choose ragged-1b or tiny-ragged.")
    model = systems.build(workload, system, device, "")
    optimizer, vocabulary = adamw(model), models.KNOWN[workload.model]["vocab_size"]
    batches = make_batches(workload, vocabulary, steps, torch.device("cpu"))
    for step, batch in enumerate(batches, 1):
        loss = train_step(model, optimizer, [{key: x.to(device) for key, x in batch.items()}], torch.bfloat16)
        if step == steps or step % -(-steps // READINGS) == 0:
            if not loss.isfinite():
                raise BenchmarkError(f"The loss is {loss.item()} at step {step}. Compare with --system eager.")
            yield {"step": step, **reading(device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="ragged-1b")
    parser.add_argument("--steps", type=positive, default=5000)
    parser.add_argument("--system", choices=["distfuse", "eager"], default="distfuse")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, device = parser.parse_args(), default_device()
    readings = []
    print("".join(f"{name:>15}" for name in COLUMNS))
    try:
        for found in measure(options.workload, options.system, options.steps, device):
            readings.append(found)
            print("".join(f"{found[name]:15.0f}" for name in COLUMNS if name in found), flush=True)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    growth = {name: readings[-1][name] - readings[0][name] for name in COLUMNS[1:] if name in readings[0]}
    print(f"since step {readings[0]['step']}: " + ", ".join(f"{name} {x:+.0f}" for name, x in growth.items()))
    if options.json:
        content = {"workload": options.workload, "system": options.system, "readings": readings, "growth": growth}
        write_report(options.json, make_report("long run", device, **content))


if __name__ == "__main__":
    main()
