"""Losses other than the model's own: steps of trl's trainers, and a head with a loss by itself."""

import argparse
import gc
import math
import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import models
import torch
import torch.nn.functional as F
import transformers
from harness import BenchmarkError

import distfuse

# Each trainer's name in trl, and the rows that it is given for a step.
TRAINERS = {"sft": ("SFT", 8), "dpo": ("DPO", 4), "grpo": ("GRPO", 8), "distillation": ("Distillation", 8)}
SYSTEMS = dict.fromkeys([*TRAINERS, "picked"], ("distfuse", "stock")) | {"jsd": ("distfuse", "stock", "liger")}
MODELS = {"full": "meta-llama/Llama-3.2-1B", "tiny": "tiny"}
SHORTER = {"full": 1, "tiny": 16}  # Lengths are divided by this.
PAD, END, WARM_UP = 1, 2, 6


def _tokenizer(vocabulary: int) -> Any:
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(vocabulary)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=f"w{PAD}", eos_token=f"w{END}")


def _record(workload: str, text: Callable[[int, int], str]) -> dict[str, str]:
    if workload == "grpo":
        return {"prompt": text(768, 1024)}
    answers = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "distillation": []}[workload]
    return {name: text(32, 384) for name in ("prompt", *answers)}


def _made_up_answers(vocabulary: int, shortest: int, longest: int) -> Callable[..., torch.Tensor]:
    """In place of `generate`, which is not what is measured."""
    generator = torch.Generator().manual_seed(1)

    def generate(input_ids: torch.Tensor, **_options: Any) -> torch.Tensor:
        ends = torch.randint(shortest - 1, longest, (len(input_ids), 1), generator=generator)
        answers = torch.randint(3, vocabulary, (len(input_ids), int(ends.max()) + 1), generator=generator)
        places = torch.arange(answers.shape[1])
        answers = answers.masked_fill(places == ends, END).masked_fill(places > ends, PAD)
        return torch.cat([input_ids, answers.to(input_ids.device)], 1)

    return generate


def time_trainer(workload: str, system: str, sizes: str, steps: int, device: torch.device) -> dict[str, Any]:
    """A step lasts from the batch's being ready, with any answers in it, to the optimizer's being done."""
    import datasets
    import trl

    (kind, rows), config, shorter = TRAINERS[workload], models.known_config(MODELS[sizes]), SHORTER[sizes]
    config.pad_token_id, config.eos_token_id, on_gpu = PAD, END, device.type == "cuda"
    model = models.random_model(config, torch.bfloat16 if on_gpu else torch.float32, "sdpa", device)
    given: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    if workload == "distillation":
        given["teacher_model"] = models.random_model(config, model.dtype, "sdpa", device)
        settings["beta"] = 0.5
    if workload == "grpo":
        given["reward_funcs"] = lambda completions, **_: [float(len(answer) % 7) for answer in completions]
        settings["num_generations"] = rows
    if workload in ("grpo", "distillation"):
        model.generate = _made_up_answers(config.vocab_size, 32 // shorter, 256 // shorter)
        settings["max_completion_length"] = 256 // shorter
    model = models.add_lora(model)
    models.randomize_adapters(model)
    words = random.Random(0)

    def text(shortest: int, longest: int) -> str:
        return "".join(
            f"w{words.randrange(3, config.vocab_size)} " for _ in range(words.randint(shortest, longest) // shorter)
        )

    marks: list[float] = []

    class Timed(getattr(trl, f"{kind}Trainer")):  # type: ignore[misc]
        def _prepare_inputs(self, inputs: Any) -> Any:
            inputs = super()._prepare_inputs(inputs)
            if self.state.global_step == WARM_UP:
                harness.reset_peak_memory(device)
            marks[2 * self.state.global_step :] = [harness.clock(device)]
            return inputs

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
            marks.append(harness.clock(device))

    with tempfile.TemporaryDirectory() as folder:
        settings |= dict(per_device_train_batch_size=rows, max_steps=WARM_UP + steps, learning_rate=1e-4, bf16=on_gpu)
        settings |= dict(report_to="none", save_strategy="no", disable_tqdm=True, use_cpu=not on_gpu, logging_steps=1)
        data = datasets.Dataset.from_list([_record(workload, text) for _ in range(rows * (WARM_UP + steps))])
        given |= dict(train_dataset=data, processing_class=_tokenizer(config.vocab_size), callbacks=[Clock()])
        trainer = Timed(model=model, args=getattr(trl, f"{kind}Config")(folder, **settings), **given)
        trainer.remove_callback(transformers.PrinterCallback)
        if system == "distfuse":
            distfuse.jit(trainer.model)
        trainer.train()
    times = [1e3 * (end - start) for start, end in zip(marks[::2], marks[1::2])]
    first = trainer.state.log_history[0]
    return _row(times[WARM_UP:], first["loss"], first["grad_norm"], trainer.model if system == "distfuse" else None)


def _picked(logits: torch.Tensor, _teacher: Any, labels: torch.Tensor) -> torch.Tensor:
    return -logits.float().log_softmax(-1).gather(-1, labels[:, None]).mean()


def _jsd(logits: torch.Tensor, teacher: torch.Tensor, _labels: Any) -> torch.Tensor:
    ours, theirs = F.log_softmax(logits.float(), -1), F.log_softmax(teacher.float(), -1)
    mixed = torch.logaddexp(ours, theirs) - math.log(2)
    return (ours.exp() * (ours - mixed) + theirs.exp() * (theirs - mixed)).sum(-1).mean() / 2


def time_head(workload: str, system: str, sizes: str, steps: int, device: torch.device) -> dict[str, Any]:
    """Forward and backward of a frozen head and a loss in plain PyTorch, on 4096 tokens."""
    config, tokens = models.known_config(MODELS[sizes], layers=1), 4096 // SHORTER[sizes]
    model = models.random_model(config, torch.bfloat16, "sdpa", device).requires_grad_(False)
    head = (distfuse.jit(model) if system == "distfuse" else model).get_output_embeddings()
    hidden, other = torch.randn(2, tokens, config.hidden_size, dtype=torch.bfloat16, device=device)
    hidden, labels = hidden.clone().requires_grad_(), torch.randint(config.vocab_size, (tokens,), device=device)
    losses = []

    def step() -> None:
        hidden.grad = None
        if system == "liger":
            from liger_kernel.transformers import LigerFusedLinearJSD

            loss = LigerFusedLinearJSD(jsd_beta=0.5)(hidden, head.weight, other, head.weight, None)
        elif workload == "jsd":
            loss = _jsd(head(hidden), head(other), labels)
        else:
            loss = _picked(head(hidden), None, labels)
        loss.backward()
        losses.append(loss.detach())

    step()
    harness.reset_peak_memory(device)
    times = [harness.wall_ms(step, device) for _ in range(steps)]
    assert hidden.grad is not None
    return _row(times, float(losses[0]), float(hidden.grad.float().norm()), model if system == "distfuse" else None)


def _row(times: list[float], loss: float, gradient_norm: float, compiled: Any) -> dict[str, Any]:
    row = harness.summarize(times) | {"first_loss": loss, "first_gradient_norm": gradient_norm}
    if compiled is not None:
        explained = distfuse.explain(compiled)
        row |= {"fallbacks": [*map(str, explained.fallbacks)], "declined": explained.declined}
    return row


def _rows(names: list[str]) -> list[tuple[str, str]]:
    rows = []
    for workload, _, asked in (name.partition(":") for name in names):
        if workload not in SYSTEMS:
            raise BenchmarkError(f"Unknown workload {workload}. Choose from {', '.join(SYSTEMS)}.")
        systems = asked.split(",") if asked else SYSTEMS[workload][:2]
        if not set(systems) <= set(SYSTEMS[workload]):
            raise BenchmarkError(
                f"Unknown system in {asked}. For {workload}, choose from {', '.join(SYSTEMS[workload])}."
            )
        rows += [(workload, system) for system in systems]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", metavar="WORKLOAD[:SYSTEM,...]", help=", ".join(SYSTEMS))
    parser.add_argument("--sizes", choices=MODELS, default="full")
    parser.add_argument("--steps", type=harness.positive, default=20)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, device, results = parser.parse_args(), harness.default_device(), []
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for workload, system in _rows(options.rows):
        gc.collect()
        torch.cuda.empty_cache()
        measure = time_trainer if workload in TRAINERS else time_head
        row: dict[str, Any] = measure(workload, system, options.sizes, options.steps, device) | harness.peak_memory(
            device
        )
        results.append({"workload": workload, "system": system} | row)
        memory = f", {row['allocated_gib']:.1f} GiB" if "allocated_gib" in row else ""
        numbers = f"first loss {row['first_loss']:.5g}, gradient norm {row['first_gradient_norm']:.5g}"
        print(f"{workload} {system}: {row['mean_ms']:.1f} ms{memory}; {numbers}", flush=True)
        for note in (*row.get("fallbacks", ()), *row.get("declined", ())):
            print(f"  {note}")
    if options.json:
        harness.write_report(options.json, harness.make_report("losses", device, sizes=options.sizes, rows=results))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
