"""List the meshes on which a LoRA step of a model fits, best first. It needs no GPU and no weights."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from distfuse.capture.budget.sizes import BudgetError, spell
from distfuse.estimating.estimate import budget_of
from distfuse.hf.finetune.errors import printable
from distfuse.hf.four_bits import nf4
from distfuse.mesh import axes

if TYPE_CHECKING:
    from distfuse.estimating.compiled import Forecast

MOST_GPUS, MOST_TOKENS, MOST_SHOWN = 1024, 2**24, 12
GPUS_ON_A_HOST, MEMORY_SPEED = 8, 2500  # GB/s.


def _from_one_to(most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"give a whole number from 1 to {most}")
        return int(text)

    return number


def declare(parser: argparse.ArgumentParser) -> None:
    add, large = parser.add_argument, _from_one_to(MOST_TOKENS)
    add("model", help="a causal language model's name or folder, of which only config.json is read")
    add("--gpus", type=_from_one_to(MOST_GPUS), default=1, help="how many (default: 1)")
    add("--memory", metavar="SIZE", required=True, help="of each GPU, such as 80GiB")
    add("--length", type=large, default=2048, help="tokens in a row (default: 2048)")
    add("--rows", type=_from_one_to(1024), default=1, help="in each rank's batch (default: 1)")
    add("--rank", type=_from_one_to(1024), default=16, help="of the adapters (default: 16)")
    add("--load-in-4bit", action="store_true", help="with the frozen linear layers in NF4")
    add("--tflops", type=large, default=600, help="that a GPU sustains in bf16 (default: 600, an H100)")
    add("--link", type=large, default=300, metavar="GB/S", help="that a GPU sends within its host (default: 300)")
    add("--network", type=large, default=40, metavar="GB/S", help="that it sends to other hosts (default: 40)")


@dataclass(frozen=True)
class _Row:
    forecast: Forecast
    sent: float
    seconds: float
    tokens_a_second: float


def _predict(forecast: Forecast, options: argparse.Namespace) -> _Row:
    """Collectives go round a ring. Those of dp and fsdp run behind the kernels, and the others in between."""
    sizes: Mapping[str, int] = forecast.estimate.mesh
    sent, hidden, exposed = 0.0, 0.0, 0.0
    for traffic in forecast.estimate.collectives:
        ranks, inner = sizes[traffic.axis], axes.AXES[axes.AXES.index(traffic.axis) :]
        own = traffic.bytes * (ranks - 1) / ranks * (1 + (traffic.op == "all_reduce"))
        is_near = math.prod(sizes.get(axis, 1) for axis in inner) <= GPUS_ON_A_HOST
        seconds, overlaps = own / 1e9 / (options.link if is_near else options.network), traffic.axis in ("dp", "fsdp")
        sent, hidden, exposed = sent + own, hidden + seconds * overlaps, exposed + seconds * (not overlaps)
    seconds = max(forecast.flops / options.tflops / 1e12 + forecast.moved / MEMORY_SPEED / 1e9 + exposed, hidden)
    tokens = options.rows * options.length * options.gpus / axes.sharing_a_batch(sizes)
    return _Row(forecast, sent, seconds, tokens / seconds)


def _table(rows: list[_Row]) -> list[str]:
    from distfuse.capture.budget.planner import KEEP

    lines = [("mesh", "GiB", "recomputing", "offloading", "GiB sent", "ms a step", "tokens/s")]
    for row in rows:
        estimate, policies = row.forecast.estimate, row.forecast.policies
        counts = sum(x is not KEEP for x in policies), sum(x.offloads for x in policies)
        memory, sent = f"{estimate.peak / 2**30:.1f}", f"{row.sent / 2**30:.1f}"
        recomputing, offloading = (f"{count} of {len(policies)}" for count in counts)
        speed = f"{1e3 * row.seconds:,.0f}", f"{row.tokens_a_second:,.0f}"
        lines.append((axes.spell(estimate.mesh).replace(" ", ""), memory, recomputing, offloading, sent, *speed))
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    return ["  ".join([mesh.ljust(first), *map(str.rjust, cells, widths)]) for mesh, *cells in lines]


def _report(options: argparse.Namespace) -> str:
    budget = budget_of(options.memory)
    from distfuse.estimating.compiled import HOST_MEMORY, CompiledStep
    from distfuse.hf.sharding.imagined import with_adapters

    try:
        model = with_adapters(options.model, options.rank)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load {options.model}. Give a causal language model's name or folder. {error}"
        ) from None
    ids = torch.empty(options.rows, options.length, dtype=torch.long, device="meta")
    step = CompiledStep(model, {"input_ids": ids}, quantization=nf4(torch.bfloat16) if options.load_in_4bit else None)
    rows, refusals = list[_Row](), list[tuple[BudgetError, str]]()
    for shape in axes.shapes(list(axes.AXES), options.gpus):
        sizes = {axis: size for axis, size in shape.items() if size > 1} or {"dp": 1}
        with contextlib.suppress(ValueError):  # The model cannot take it.
            try:
                rows.append(_predict(step.on(sizes, budget), options))
            except BudgetError as error:
                refusals.append((error, axes.spell(sizes)))
    if not rows:
        refusal, mesh = min(refusals, key=lambda pair: pair[0].least)
        raise ValueError(f"No mesh of {options.gpus} fits. On the nearest, {mesh}, {refusal} More GPUs would do too.")
    rows.sort(key=lambda row: (-round(row.tokens_a_second), row.sent))
    return "\n".join(
        [
            *_table(rows[:MOST_SHOWN]),
            "",
            f"{len(rows)} of {len(rows) + len(refusals)} meshes fit in {spell(budget)}. Figures are for one rank, on "
            f"{options.rows} x {options.length} tokens. None is measured:",
            "- Memory and work come from the compiler's plans of the whole blocks, divided among the ranks. Blocks",
            "  recompute and offload as under jit(memory=...), or with ep as under activation checkpointing.",
            f"- Assumed of the job: bf16, LoRA of rank {options.rank} on all linears, AdamW, no padding, even routing.",
            f"- Assumed of a GPU: {options.tflops} TFLOP/s, memory at {MEMORY_SPEED} GB/s, and {spell(HOST_MEMORY)} on "
            "its host to offload to.",
            f"- Assumed of the links: {options.link} GB/s among the {GPUS_ON_A_HOST} GPUs of a host, {options.network} "
            "GB/s beyond, and no latency.",
            "- Assumed to take no time: the host's work, and offloading. dp and fsdp send behind the kernels.",
        ]
    )


def execute(options: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about running the model, and meshes nobody chose.
            print(_report(options))
    except ModuleNotFoundError as error:
        print(f"distfuse: error: An estimate needs {error.name}. Install distfuse[train,qlora].", file=sys.stderr)
        return 1
    except ValueError as error:
        print(f"distfuse: error: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0
