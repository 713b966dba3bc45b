"""The process of one row of benchmark_step.py: one workload under one system.

It warms up, reports, and waits for its turn. Then it times its steps and reports again.
"""

import fcntl
import functools
import importlib
import os
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import torch
from agreement import take_probe
from harness import (
    Batch,
    accumulate_gradients,
    adamw,
    clock,
    default_device,
    kernels_per_step,
    peak_memory,
    reset_peak_memory,
    summarize,
    train_step,
    versions,
    wall_ms,
)
from workloads import count_tokens, find_workload, make_batches

WARM_STEPS = 5


def time_trainer(model: Any, batches: list[Batch], device: torch.device) -> float:
    """Tokens per second of a Trainer with its defaults, clipping and data loading included, after its warm steps."""
    import transformers

    stamps = []

    class Stamp(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step in (WARM_STEPS, len(batches)):
                stamps.append(clock(device))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=len(batches),
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            learning_rate=1e-4,
            bf16=True,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to="none",
        )
        # Each item of the data set is a whole batch, so that Trainer sees just what the bare loop saw.
        items = [{name: tensor.cpu() for name, tensor in batch.items()} for batch in batches]
        transformers.Trainer(
            model, arguments, data_collator=lambda chosen: chosen[0], train_dataset=items, callbacks=[Stamp()]
        ).train()
    return count_tokens(batches[WARM_STEPS:]) / (stamps[1] - stamps[0])


def run_floor(order: dict[str, Any], driver: Connection) -> None:
    import models
    from floor import measure_floor

    workload = find_workload(order["workload"])
    config = models.known_config(workload.model, workload.layers)
    driver.send({})
    driver.recv()
    driver.send(measure_floor(config, workload, default_device()))


def run_system(order: dict[str, Any], driver: Connection) -> None:
    system, workload, device = order["system"], find_workload(order["workload"]), default_device()
    if system == "unsloth":
        # It must come before transformers and PEFT, which is why this file imports those so late.
        importlib.import_module("unsloth")
    import models
    import systems

    if order["lock"]:  # It is held until the process ends, and has given back its memory.
        fcntl.flock(os.open(order["lock"], os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    dtype = torch.float32 if system == "fp32" else torch.bfloat16
    model = systems.build(workload, system, device, order["tokenizer"])
    optimizer = adamw(model)
    batches = make_batches(workload, models.KNOWN[workload.model]["vocab_size"], WARM_STEPS + order["steps"], device)

    def step(batch: Batch) -> torch.Tensor:
        return train_step(model, optimizer, [batch], dtype)

    start = clock(device)
    loss = accumulate_gradients(model, batches[:1], dtype)
    first_s = clock(device) - start
    probes = [take_probe(model, loss)]
    if system == "eager" and "dropout" in workload.variants:
        optimizer.zero_grad()
        probes.append(take_probe(model, accumulate_gradients(model, batches[:1], dtype)))
    torch.save(probes, order["probe"])
    first_s += wall_ms(optimizer.step, device) / 1e3
    optimizer.zero_grad()
    if order["steps"]:
        for batch in batches[1:WARM_STEPS]:
            step(batch)
    clock(device)
    torch.cuda.empty_cache()
    explain = functools.partial(systems.explanation, model) if system == "distfuse" else dict
    driver.send({"first_step_s": first_s, "first_loss": probes[0]["loss"], "versions": versions(), **explain()})
    if order["lock"]:
        os._exit(0)

    driver.recv()
    step(batches[0])
    reset_peak_memory(device)
    graphs = systems.graphs_captured()
    timed = batches[WARM_STEPS:]
    times = []
    for batch in timed:
        start = clock(device)
        loss = step(batch)
        times.append(1e3 * (clock(device) - start))
    result = summarize(times) | peak_memory(device) | explain()
    result |= {
        # Where shapes change, stalls are part of the cost, and a median would hide them.
        "step_ms": result["mean_ms" if workload.shortest else "median_ms"],
        "tokens_per_s": 1e3 * count_tokens(timed) / sum(times),
        "last_loss": float(loss),
        "graphs_captured_while_timed": systems.graphs_captured() - graphs,
    }
    if order["trainer"]:
        optimizer.state.clear()
        result["trainer_tokens_per_s"] = time_trainer(model, batches, device)
        result |= explain()
    if order["profile"] and device.type == "cuda":  # Last, as the host stays slower once a profiler has run.
        # Where shapes change, the step's time is a mean over all batches, and so is its kernels'.
        result |= kernels_per_step(step, timed if workload.shortest else timed[:1])
    driver.send(result)


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    received = connection.recv()
    (run_floor if received["system"] == "floor" else run_system)(received, connection)
