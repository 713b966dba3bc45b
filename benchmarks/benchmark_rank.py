"""One rank of eight at full size, on torch's fake process group: its time and memory, without any communication."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import models
import torch
import transformers
from accelerate.big_modeling import init_empty_weights
from harness import BenchmarkError, positive
from torch.distributed.device_mesh import init_device_mesh

import distfuse
from distfuse.hf.sharding.apply import lay_out
from distfuse.internals import distributed_api
from distfuse.mesh.axes import TALLY

RANKS, WARM_STEPS = 8, 8


@dataclass(frozen=True)
class Workload:
    model: str
    rows: int
    length: int


WORKLOADS = {
    "dp": Workload("meta-llama/Llama-3.1-8B", 2, 2048),
    "tp": Workload("meta-llama/Llama-3.1-8B", 2, 2048),
    "cp": Workload("meta-llama/Llama-3.1-8B", 1, 131072),
    "fsdp": Workload("meta-llama/Llama-3.1-70B", 1, 4096),
    "ep": Workload("Qwen/Qwen3-30B-A3B", 1, 4096),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("axis", choices=WORKLOADS, help="that has all the ranks")
    add("--model", choices=models.KNOWN, help="in place of the axis's own")
    add("--layers", type=positive, help="build the model with this many")
    add("--length", type=positive, help="tokens in a row, in place of the axis's own")
    add("--memory", default="76GiB", help="the budget (default: 76GiB)")
    add("--steps", type=positive, default=5, help="that are timed (default: 5)")
    add("--json", type=Path, help="write the report here")
    return parser.parse_args()


@contextlib.contextmanager
def echoing_exchanges(device: torch.device, axis: str) -> Iterator[None]:
    """The fake group may leave a result unwritten, and a router would send its NaNs to one expert."""

    def counts_of_all(line: torch.Tensor, ranks: int, _group: str) -> torch.Tensor:
        """Each rank sends this one as many rows as it gets from it, however uneven a random router is."""
        counts, layer = line[0, :-1], line[:, -1:]
        rolled = counts.repeat(2).unfold(0, len(counts), len(counts) // ranks)[:ranks]
        return torch.cat([rolled, layer.expand(ranks, 1)], 1)

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_to_all_single", lambda rows, *_: rows.clone(), device.type.upper())
    if axis == "ep":
        library.impl("all_gather_into_tensor", counts_of_all, device.type.upper())
    with mock.patch.object(distributed_api, "start_all_to_all", lambda result, rows, *_: result.copy_(rows)):
        yield


def random_part(slot: tuple[torch.nn.Module, str], index: tuple[slice, ...], device: torch.device) -> torch.Tensor:
    part = torch.empty_like(getattr(*slot)[index], device=device)
    return part.fill_(1) if part.dim() == 1 else part.normal_(0, 0.02)


def benchmark(options: argparse.Namespace) -> dict[str, Any]:
    axis, workload, device = options.axis, WORKLOADS[options.axis], harness.default_device()
    config, dtype = models.known_config(options.model or workload.model, options.layers), torch.bfloat16
    with init_empty_weights():
        model = models.add_lora(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)).train()
    ids = torch.randint(config.vocab_size, (workload.rows, options.length or workload.length), device=device)
    batch = {"input_ids": ids, "labels": ids}
    try:
        planned = distfuse.estimate(model, {axis: RANKS}, batch, memory=options.memory)
    except ValueError as error:
        raise BenchmarkError(str(error)) from None
    if axis == "ep" and "checkpointing" in planned.memory_plan[1]:
        model.gradient_checkpointing_enable()
    mesh = init_device_mesh(device.type, (RANKS,), mesh_dim_names=(axis,))
    lay_out(model, mesh, None, lambda: lambda slot, index: random_part(slot, index, device), inspect_values=True)
    distfuse.jit(model, strict=True, memory=None if axis == "ep" else options.memory)
    optimizer = harness.adamw(model)

    def step(batch: harness.Batch) -> None:
        harness.train_step(model, optimizer, [batch], dtype)

    for _ in range(WARM_STEPS if ids.numel() <= 2**14 else 2):  # A short step is bound and captured in its first ones.
        step(batch)
    harness.reset_peak_memory(device)
    rows_before = TALLY["expert_rows"]
    result = harness.summarize([harness.wall_ms(lambda: step(batch), device) for _ in range(options.steps)])
    result |= harness.peak_memory(device) | {"estimated_gib": planned.peak / 2**30}
    result |= {"expert_rows": TALLY["expert_rows"] - rows_before}
    result |= {"estimated_plan": planned.memory_plan, "plan": distfuse.explain(model).memory}
    return result | (harness.kernels_per_step(step, [batch]) if device.type == "cuda" else {})


def main() -> None:
    options, device = parse_arguments(), harness.default_device()
    try:
        with echoing_exchanges(device, options.axis), distributed_api.imagined_job(0, RANKS):
            result = benchmark(options)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    times, memory = f"{result['median_ms']:.1f} ms a step", f"{result['estimated_gib']:.2f} GiB estimated"
    if device.type == "cuda":
        times += f", {result['kernels_ms']:.1f} in kernels"
        memory += f", {result['allocated_gib']:.2f} allocated, {result['reserved_gib']:.2f} reserved"
    print(f"rank 0 of {options.axis}={RANKS}, without communication: {times}; {memory}")
    if options.json:
        settings = {key: value for key, value in vars(options).items() if key != "json"}
        harness.write_report(options.json, harness.make_report("rank", device, settings=settings, result=result))


if __name__ == "__main__":
    main()
