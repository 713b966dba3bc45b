"""Fine-tunes a causal language model with LoRA: a transformers Trainer and PEFT script, plus distfuse.

Run it alone, or under mpirun, srun or torchrun. Run the same command again to resume.
"""

import argparse
import hashlib
import json
import math
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import checkpoints
import peft
import torch
import torch.distributed as dist
import transformers
from records import InputError, Text, read_records
from safetensors import SafetensorError
from tokenizing import Row, collate, in_training_order, split, tokenize

import distfuse

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# What decides the weights at the end, beside the data. The rest may change when a run resumes.
DECISIVE = ("model", "steps", "batch_size", "length", "learning_rate", "rank", "dtype", "seed", "held_out")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


def mesh_sizes(text: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"\s*(\w+)=(-?\d+)\s*", part) for part in text.split(",")]
    sizes = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(sizes) != len(pairs):
        raise argparse.ArgumentTypeError("must give each axis once, with its size, as in fsdp=-1,tp=2")
    return sizes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("model", help="a model's name on the Hugging Face hub, or its folder")
    add("data", type=Path, help="plain text, or JSON records with text, prompt and completion, or messages")
    add("--output", type=Path, default=Path("out/adapter"), help="folder for the adapter and its checkpoints")
    add("--steps", type=at_least(1), default=200, help="optimizer steps")
    add("--batch-size", type=at_least(1), default=8, help="rows in a step, over all ranks together")
    add("--accumulate", type=at_least(1), default=1, help="split each rank's rows into this many passes")
    add("--mesh", type=mesh_sizes, default="dp=-1", help="axes from dp, fsdp and tp, such as fsdp=-1,tp=2")
    add("--length", type=at_least(2), default=512, help="most tokens in a row")
    add("--learning-rate", type=float, default=2e-4, help="falls linearly to zero")
    add("--rank", type=at_least(1), default=16, help="LoRA rank; alpha is twice that")
    add("--dtype", choices=["auto", *DTYPES], default="auto", help="auto: bf16 on a GPU that has it, else fp32")
    add("--seed", type=at_least(0), default=0, help="decides the data's order and the initial adapters")
    add("--gradient-checkpointing", action="store_true", help="recompute activations, to save memory")
    add("--compile", choices=["distfuse", "eager"], default="distfuse", help="eager is plain PyTorch")
    add("--held-out", type=at_least(1), default=64, help="rows to hold out; at most a tenth of the data")
    add("--save-every", type=at_least(1), default=100, help="steps between checkpoints")
    add("--data-format", choices=["auto", "text", "json"], default="auto", help="auto goes by suffix and content")
    add("--encoding", help="of the data, if it is not UTF-8, UTF-16 or UTF-32")
    add("--chat-template", type=Path, help="a Jinja file to use in place of the model's chat template")
    options = parser.parse_args()
    if not 0 < options.learning_rate < math.inf:
        parser.error("--learning-rate must be a positive number")
    if options.seed >= 2**32:
        parser.error("--seed must be below 2**32")
    return options


def rows_per_pass(batch_size: int, accumulate: int, ranks: int) -> int:
    passes = accumulate * ranks
    if batch_size % passes:
        raise InputError(
            f"--batch-size {batch_size} does not divide among {ranks} data ranks with --accumulate {accumulate}. "
            f"Use a multiple of {passes}, such as {math.ceil(batch_size / passes) * passes}."
        )
    return batch_size // passes


def choose_dtype(name: str, device: torch.device) -> str:
    if name == "fp16" and device.type == "cpu":
        raise InputError("--dtype fp16 needs a GPU for its loss scaling. Use fp32 on a CPU.")
    if name != "auto":
        return name
    # Most CPUs emulate bf16, many times slower than fp32.
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def load(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except SafetensorError as error:
        raise InputError(f"The weights of {name} are damaged ({error}). Download or copy them again.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {name}. Give a causal language model's name or folder. {error}") from None


def load_tokenizer(options: argparse.Namespace) -> Any:
    tokenizer = load(transformers.AutoTokenizer, options.model)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # Without files, transformers makes an empty one.
        raise InputError(f"{options.model} has no tokenizer. Save the model's tokenizer into that folder.")
    if options.chat_template:
        try:
            tokenizer.chat_template = options.chat_template.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read --chat-template: {error}. Give a UTF-8 Jinja file.") from None
    return tokenizer


def load_model(options: argparse.Namespace, longest_row: int, mesh: Any) -> Any:
    model = load(transformers.AutoModelForCausalLM, options.model, dtype=DTYPES[options.dtype])
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions and longest_row > positions:
        raise InputError(f"{options.model} reads at most {positions} tokens. Pass --length {positions} or less.")
    model.config.use_cache = False
    if options.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    transformers.set_seed(options.seed)
    lora = peft.LoraConfig(
        r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(model, lora)
    try:
        return distfuse.shard(model, mesh)
    except ValueError as error:
        raise InputError(f"--mesh does not suit {options.model}. {error}") from None


@torch.no_grad()
def held_out_loss(model: Any, rows: list[Row], per_pass: int, dtype: torch.dtype, world: Any, tp: int) -> float:
    """The mean over scored tokens. Trainer's own is a mean over batches, which moves with the number of ranks."""
    model.eval()
    share, shares = world.rank // tp, world.size // tp
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    for start in range(0, len(rows), per_pass * shares):
        part = rows[start + share : start + per_pass * shares : shares]
        # Under fsdp a rank without rows must still run the model, and its loss counts for nothing.
        batch = {name: tensor.to(world.device) for name, tensor in collate(part or rows[:1]).items()}
        with torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32):
            total += model(**batch).loss * sum(row.scored for row in part)
    if world.size > 1:
        dist.all_reduce(total)
    return total.item() / tp / sum(row.scored for row in rows)


def training_arguments(options: argparse.Namespace, per_pass: int, device: torch.device) -> Any:
    return transformers.TrainingArguments(
        output_dir=str(checkpoints.staging(options.output)),
        max_steps=options.steps,
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=options.learning_rate,
        bf16=options.dtype == "bf16",
        fp16=options.dtype == "fp16",
        seed=options.seed,
        train_sampling_strategy="sequential",
        save_steps=options.save_every,
        logging_steps=max(1, min(10, options.steps // 10)),
        logging_nan_inf_filter=False,
        remove_unused_columns=False,
        use_cpu=device.type == "cpu",
        disable_tqdm=not sys.stderr.isatty(),
        report_to="none",
    )


def finetune(options: argparse.Namespace, world: Any) -> None:
    def say(text: object) -> None:
        if world.rank == 0:
            print(text, flush=True)

    try:
        mesh = distfuse.device_mesh(**options.mesh)
    except ValueError as error:
        raise InputError(str(error)) from None
    tp = mesh["tp"].size() if "tp" in options.mesh else 1
    per_pass = rows_per_pass(options.batch_size, options.accumulate, world.size // tp)
    options.dtype = choose_dtype(options.dtype, world.device)
    if Path(options.model).is_dir():
        options.model = str(Path(options.model).resolve())
    records = read_records(options.data, options.data_format, options.encoding)
    tokenizer = load_tokenizer(options)
    rows, notices = tokenize(records, tokenizer, options.length)
    training, held_out = split(rows, options.held_out)
    digest = hashlib.sha256()
    for row in rows:
        digest.update(repr((row.tokens, row.labels)).encode())
    settings = {name: getattr(options, name) for name in DECISIVE} | {"data": digest.hexdigest()[:16]}
    resume = checkpoints.resume_point(options.output, settings)
    plain = len(records) == 1 and isinstance(records[0], Text)
    say(f"Read {options.data} as {'one plain text' if plain else f'{len(records)} records'}")
    for notice in notices:
        say(notice)
    say(f"{len(training)} rows, {len(held_out)} more held out; {world.size} x {world.device.type}, {options.dtype}")

    model = load_model(options, max(len(row.tokens) for row in rows), mesh)
    if options.compile == "distfuse":
        model = distfuse.jit(model)

    staging = checkpoints.staging(options.output)
    if world.rank == 0:
        shutil.rmtree(staging, ignore_errors=True)
    before = held_out_loss(model, held_out, per_pass, DTYPES[options.dtype], world, tp)
    say(f"Held-out loss before: {before:.4f}")
    trainer = transformers.Trainer(
        model=model,
        args=training_arguments(options, per_pass, world.device),
        train_dataset=in_training_order(training, options.steps * options.batch_size, options.seed),
        data_collator=collate,
        callbacks=[checkpoints.PublishCheckpoints(options.output, settings)],
    )
    if resume:
        say(f"Resuming from {resume}")
    trainer.train(resume_from_checkpoint=str(resume) if resume else None)
    after = held_out_loss(model, held_out, per_pass, DTYPES[options.dtype], world, tp)
    say(f"Held-out loss after: {after:.4f}")
    if not math.isfinite(after):
        raise InputError(
            "Training diverged, so no adapter was saved. Start again in a new --output, with a lower --learning-rate "
            "or --dtype fp32."
        )

    result = {"version": 1, **settings, "compile": options.compile, "loss_before": before, "loss_after": after}
    if options.compile == "distfuse":
        explained = distfuse.explain(model)
        result |= {"fusions": len(explained.fusions), "fallbacks": [str(entry) for entry in explained.fallbacks]}
        say(f"distfuse: {len(explained.fusions)} fusions, {len(explained.fallbacks)} fallbacks")
    distfuse.save(model, staging / "adapter")
    if world.rank == 0:
        if options.chat_template:
            tokenizer.save_pretrained(staging / "adapter")
        (staging / "adapter" / "result.json").write_text(json.dumps(result, indent=2) + "\n")
        checkpoints.publish_files(staging / "adapter", options.output)
        shutil.rmtree(staging)
    say(f"Saved the adapter in {options.output}")


def main() -> None:
    options = parse_arguments()
    world = distfuse.init()
    if world.rank or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if world.size == 1 and world.device.type == "cuda" and torch.cuda.device_count() > 1:
        # Trainer would copy the model to every GPU with DataParallel, and multiply the batch.
        sys.exit(
            "error: One process sees several GPUs. Start a rank for each with mpirun, or set CUDA_VISIBLE_DEVICES."
        )
    try:
        finetune(options, world)
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
