"""What every benchmark shares: the training step, clocks, memory readings and the stored report."""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

VERSION = 1
PACKAGES = ("distfuse", "torch", "triton", "transformers", "peft", "accelerate", "trl", "liger-kernel", "unsloth")
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}

Batch = dict[str, torch.Tensor]


class BenchmarkError(Exception):
    """The message names the cause and the cure."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def clock(device: torch.device) -> float:
    """Seconds, read once the device has finished all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def wall_ms(work: Callable[[], object], device: torch.device) -> float:
    start = clock(device)
    work()
    return 1e3 * (clock(device) - start)


def kernel_times(work: Callable[[], object]) -> list[dict[str, Any]]:
    """The GPU's time in each kernel, the longest first. The host's gaps between launches are not in it."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    kernels = [
        {"name": event.key, "launches": event.count, "ms": event.self_device_time_total / 1e3}
        for event in profile.key_averages()
        if event.self_device_time_total > 0 and "Pinned" not in event.key  # Offloading runs beside the kernels.
    ]
    if not kernels:
        raise BenchmarkError("The profiler saw no kernel. Check that CUPTI is installed and no other profiler runs.")
    return sorted(kernels, key=lambda kernel: -kernel["ms"])


def kernels_per_step(step: Callable[[Batch], object], batches: Sequence[Batch]) -> dict[str, Any]:
    kernels = [
        kernel | {"launches": round(kernel["launches"] / len(batches)), "ms": kernel["ms"] / len(batches)}
        for kernel in kernel_times(lambda: [step(batch) for batch in batches])
    ]
    return {"kernels": kernels, "kernels_ms": sum(kernel["ms"] for kernel in kernels)}


def device_ms(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        return sum(kernel["ms"] for kernel in kernel_times(work))
    return wall_ms(work, device)


def summarize(times_ms: Sequence[float]) -> dict[str, Any]:
    return {"median_ms": statistics.median(times_ms), "mean_ms": statistics.mean(times_ms), "times_ms": list(times_ms)}


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> dict[str, float]:
    if device.type != "cuda":
        return {}
    return {
        "allocated_gib": torch.cuda.max_memory_allocated(device) / 2**30,
        "reserved_gib": torch.cuda.max_memory_reserved(device) / 2**30,
    }


def adamw(model: torch.nn.Module, learning_rate: float = 1e-4) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=learning_rate, fused=True)


def accumulate_gradients(model: Any, batches: Sequence[Batch], dtype: torch.dtype) -> torch.Tensor:
    """Forward and backward over each batch. Returns the mean loss, without waiting for the device."""
    torch.compiler.cudagraph_mark_step_begin()
    losses: list[torch.Tensor] = []
    for batch in batches:
        more_to_come = len(losses) < len(batches) - 1
        with model.no_sync() if more_to_come and hasattr(model, "no_sync") else contextlib.nullcontext():
            with torch.autocast(batch["input_ids"].device.type, dtype, enabled=dtype != torch.float32):
                loss = model(**batch).loss
            if len(batches) > 1:
                loss = loss / len(batches)
            loss.backward()
        # A copy, because a CUDA graph's next replay may overwrite its outputs.
        losses.append(loss.detach().clone())
    return sum(losses[1:], losses[0])


def train_step(
    model: Any, optimizer: torch.optim.Optimizer, batches: Sequence[Batch], dtype: torch.dtype
) -> torch.Tensor:
    loss = accumulate_gradients(model, batches, dtype)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def versions() -> dict[str, str | None]:
    found = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def hardware(device: torch.device) -> dict[str, Any]:
    cpu = platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    found: dict[str, Any] = {"device": cpu, "cpu": cpu, "cores": os.cpu_count()}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        found |= {"device": gpu.name, "memory_gib": gpu.total_memory / 2**30}
    return found


def make_report(benchmark: str, device: torch.device, **content: Any) -> dict[str, Any]:
    return {
        "version": VERSION,
        "benchmark": benchmark,
        "date": datetime.date.today().isoformat(),
        "hardware": hardware(device),
        "versions": versions(),
        **content,
    }


def write_report(path: Path, report: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(path.name + ".unfinished")
    unfinished.write_text(json.dumps(report, indent=1) + "\n")
    unfinished.replace(path)


def read_report(path: Path, benchmark: str) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"Cannot read {path}: {error}. Give a file that --json wrote.") from None
    if not isinstance(report, dict) or (report.get("benchmark"), report.get("version")) != (benchmark, VERSION):
        raise BenchmarkError(f"{path} is no {benchmark} report of version {VERSION}. Run that benchmark with --json.")
    return report
