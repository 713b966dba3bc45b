"""What FP8 and NF4 cost a real fine-tune: each adapter's held-out loss, on the unchanged bf16 base."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import models
import peft
import torch
import transformers
from harness import Batch, BenchmarkError, adamw, default_device, make_report, positive, train_step, write_report

import distfuse

PRECISIONS = ("bf16", "fp8", "nf4")


def adapted(options: argparse.Namespace, seed: int, four_bits: bool = False) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16, use_cache=False)
    base.to(default_device())
    if four_bits:
        models.quantize(base, default_device())
    torch.manual_seed(seed)
    return models.add_lora(base)


def batch_of(rows: torch.Tensor) -> Batch:
    return {"input_ids": rows, "labels": rows}


@torch.no_grad()
def held_out_loss(model: Any, rows: torch.Tensor, size: int) -> float:
    with torch.autocast(rows.device.type, torch.bfloat16):
        return sum(float(model.eval()(**batch_of(part)).loss) * len(part) for part in rows.split(size)) / len(rows)


def trained_adapter(options: argparse.Namespace, rows: torch.Tensor, precision: str, seed: int) -> dict[str, Any]:
    model = distfuse.jit(
        adapted(options, seed, precision == "nf4").train(), strict=True, precision="fp8" if precision == "fp8" else None
    )
    optimizer, generator = adamw(model, options.learning_rate), torch.Generator().manual_seed(seed)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
    for _ in range(options.steps):
        chosen = torch.randint(len(rows), (options.batch_size,), generator=generator)
        train_step(model, optimizer, [batch_of(rows[chosen])], torch.bfloat16)
        schedule.step()
    if precision == "fp8" and not any("fp8_matmul" in str(graph.stages) for graph in distfuse.explain(model).graphs):
        raise BenchmarkError(f"No product of {options.model} is large enough for FP8. Name a wider model.")
    return peft.get_peft_model_state_dict(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="plain text, of which every tenth row of tokens is held out")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    for name, default in [("--steps", 200), ("--seeds", 3), ("--batch-size", 8), ("--length", 256)]:
        parser.add_argument(name, type=positive, default=default)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, device = parser.parse_args(), default_device()
    text = options.text.read_text(encoding="utf-8")
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model)(text).input_ids, device=device)
    rows = ids[: len(ids) // options.length * options.length].view(-1, options.length)
    held_out, training = rows[::10], rows[torch.arange(len(rows)) % 10 > 0]
    judge, results = adapted(options, 0), []
    print(f"before training: {(before := held_out_loss(judge, held_out, options.batch_size)):.4f}", flush=True)
    for precision in options.precisions:
        losses = []
        for seed in range(options.seeds):
            peft.set_peft_model_state_dict(judge, trained_adapter(options, training, precision, seed))
            losses.append(held_out_loss(judge, held_out, options.batch_size))
        print(f"{precision}: {statistics.mean(losses):.4f}, from {', '.join(f'{x:.4f}' for x in losses)}", flush=True)
        results.append({"precision": precision, "losses": losses})
    if options.json:
        write_report(options.json, make_report("precision", device, model=options.model, before=before, rows=results))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        raise SystemExit(f"error: {error}") from None
