"""The job from start to end: check, tokenize, train, save."""

import concurrent.futures
import contextlib
import json
import math
import sys
import tempfile
import threading
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers
import transformers.integrations

from distfuse.capture.explanation import explain, fp8_report
from distfuse.hf.finetune import checkpoints, models, preparing, rows, training
from distfuse.hf.finetune.chats import Template
from distfuse.hf.finetune.errors import InputError, printable, writing
from distfuse.hf.finetune.options import DEFAULT_STEPS, Options
from distfuse.hf.finetune.rows import Rows
from distfuse.hf.four_bits import nf4
from distfuse.hf.sharding.checkpoint import save
from distfuse.hf.sharding.shard import shard
from distfuse.mesh.axes import device_mesh, sharing_a_batch
from distfuse.mesh.world import init

T = TypeVar("T")
RESULT_VERSION = 1


def say(text: str) -> None:
    if init().rank == 0:
        print(printable(text), flush=True)


def on_first_rank(work: Callable[[], T]) -> T:
    """Every rank gets the result. The others hear from the first meanwhile, so it may take longer than the timeout."""
    world = init()
    if world.size == 1:
        return work()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    if world.rank == 0:
        threading.Thread(target=run, daemon=True).start()
    news: list[Any] = ["working", None]
    while news[0] == "working":
        if world.rank == 0 and concurrent.futures.wait([outcome], min(1, world.timeout / 4)).done:
            news = ["failed", None] if outcome.exception() else ["done", outcome.result()]
        dist.broadcast_object_list(news)
    if news[0] == "failed":
        raise outcome.exception() if world.rank == 0 else SystemExit(1)  # type: ignore[misc]
    return news[1]


def require_even_batches(batch_size: int, accumulate: int, ranks: int) -> None:
    passes = accumulate * ranks
    if batch_size % passes:
        raise InputError(
            f"--batch-size {batch_size} does not divide among {ranks} data ranks with --accumulate {accumulate}. "
            f"Use a multiple of {passes}, such as {math.ceil(batch_size / passes) * passes}."
        )


def _lay_out_ranks(options: Options) -> tuple[Any, int]:
    """The mesh, and how many ranks share a batch."""
    world, sizes = init(), options.mesh or {"dp": -1}
    if world.size == 1 and world.device.type == "cuda" and torch.cuda.device_count() > 1 and not options.dry_run:
        # Trainer would copy the model to every GPU with DataParallel, and multiply the batch.
        raise InputError(
            "One process sees several GPUs. Start a rank for each with mpirun, or set CUDA_VISIBLE_DEVICES."
        )
    try:
        mesh = device_mesh(**sizes)
    except ValueError as error:
        raise InputError(str(error)) from None
    sharing = sharing_a_batch({axis: mesh[axis].size() for axis in sizes})
    require_even_batches(options.batch_size, options.accumulate, world.size // sharing)
    return mesh, sharing


def _prepare(options: Options, template: Template, scratch: Path) -> tuple[Rows, Rows, str]:
    """The training rows, the held-out rows, and the data's digest."""
    data = preparing.prepare(options.data, options.split, options, template, scratch / "training", say)
    if options.held_out and len(data.rows) < 2:
        raise InputError(
            "The data gives 1 row, but training and holding out need one each. Add data, or lower --length."
        )
    kept, held_out = rows.split(data.rows, options.held_out)
    if not options.held_out:
        name, split = options.eval_data or options.data, options.eval_split or "all"
        held_out = preparing.prepare(name, split, options, template, scratch / "evaluation", say).rows
    shown = preparing.marked(data.first, template.tokenizer, None if options.dry_run else 400)
    say(f"The first row, with what is scored in ⟦ ⟧:\n\n{shown}\n")
    return kept, held_out, data.digest


def finetune(options: Options, jit: Callable[..., Any]) -> None:
    world = init()
    if world.rank or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    mesh, sharing = _lay_out_ranks(options)
    for tracker in options.report_to or ():
        if not getattr(transformers.integrations, f"is_{tracker}_available")():
            raise InputError(f"--report-to {tracker} needs that package. Install it with: pip install {tracker}")
    options.dtype = models.choose_dtype(options.dtype, world.device)
    if options.eval_data or options.eval_split:
        options.held_out = 0
    last = None if options.dry_run else on_first_rank(lambda: checkpoints.resume_point(options.output, options.merge))
    saved = last.settings if last else {}
    options.lora_routers |= saved.get("lora_routers", False)
    settings = {name: getattr(options, name) for name in checkpoints.DECISIVE}
    if last:
        checkpoints.require_same_run(last, settings, options.output)
    tokenizer, config = models.load_tokenizer(options), models.load_config(options)
    started = saved.get("started") or datetime.now().isoformat(timespec="seconds")

    with contextlib.ExitStack() as stack:
        folder: Any = tempfile.TemporaryDirectory if options.dry_run else lambda: checkpoints.claimed(options.output)
        scratch = on_first_rank(lambda: Path(stack.enter_context(folder())))
        template = Template(tokenizer, datetime.fromisoformat(started))
        kept, held_out, digest = on_first_rank(lambda: _prepare(options, template, scratch))
        positions = getattr(config, "max_position_embeddings", None)
        if positions and max(kept.lengths.max(), held_out.lengths.max()) > positions:
            raise InputError(f"{options.model} reads at most {positions} tokens. Pass --length {positions} or less.")
        by_epochs = math.ceil(round((options.epochs or 0) * len(kept) / options.batch_size, 6))
        options.steps = options.steps or (max(1, by_epochs) if options.epochs else DEFAULT_STEPS)
        settings |= {"steps": options.steps, "data": digest, "started": started}
        if last:
            compared = ["steps"] if options.allow_changed_data else ["steps", "data"]
            checkpoints.require_same_run(last, {name: settings[name] for name in compared}, options.output)
        epochs = options.steps * options.batch_size / len(kept)
        say(f"{len(kept)} rows, {len(held_out)} more held out; {world.size} x {world.device.type}, {options.dtype}")
        say(f"{options.steps} steps of {options.batch_size} rows, which is {epochs:.2f} epochs")
        if options.dry_run:
            return
        if not kept.path.exists():
            raise InputError(f"Rank {world.rank} does not see {kept.path}. Put --output on a shared file system.")

        model = models.load_adapted(options, world.device)
        try:
            model = shard(
                model,
                mesh,
                quantization_config=nf4(models.DTYPES[options.dtype]) if models.splits_nf4(options) else None,
            )
        except ValueError as error:
            raise InputError(f"--mesh does not suit {options.model}. {error}") from None
        if options.compile == "distfuse":
            # Only the loss is read. Under ep, `jit` skips padding only if it is told so.
            padding = "skip" if options.padding == "auto" and "ep" in (options.mesh or ()) else options.padding
            model = jit(model, padding=padding, memory=options.memory, precision=options.precision)
        before = training.held_out_loss(model, held_out, options, world, sharing)
        say(f"Held-out loss before: {before:.4f}")
        trainer = training.Trainer(model, kept, held_out, options, settings, world, sharing)
        result = {"version": RESULT_VERSION, **settings, "compile": options.compile, "loss_before": before}
        result |= _train(trainer, last)
        _save(model, tokenizer, result, options)


def _train(trainer: training.Trainer, last: checkpoints.Checkpoint | None) -> dict[str, Any]:
    """What result.json says of the run."""
    options, world = trainer.options, trainer.world
    if last:
        say(f"Resuming from {last.path}")
    trainer.train(resume_from_checkpoint=str(last.path) if last else None)
    after = training.held_out_loss(trainer.model, trainer.held_out, options, world, trainer.sharing)
    say(f"Held-out loss after: {after:.4f}")
    if not math.isfinite(after):
        raise InputError(
            "Training diverged, so no adapter was saved. Start again in a new --output, with a lower --learning-rate "
            "or --dtype fp32."
        )
    speed, peak = trainer.tokens_per_second(), training.peak_memory(world)
    result: dict[str, Any] = {"loss_after": after, "tokens_per_second": speed, "peak_memory": peak}
    if options.compile == "distfuse":
        explained = explain(trainer.model)
        result |= {"fusions": len(explained.fusions), "fallbacks": [str(entry) for entry in explained.fallbacks]}
        result |= {"tokens_given": explained.tokens_given, "tokens_computed": explained.tokens_computed}
        say(f"distfuse: {len(explained.fusions)} fusions, {len(explained.fallbacks)} fallbacks")
        for line in fp8_report(trainer.model):
            say(f"distfuse: {line}")
    rate = f"{speed:.0f} tokens per second" if speed else "Too few steps to count tokens per second"
    say(f"{rate}; peak memory {peak / 2**30:.2f} GiB on the {'CPU' if world.device.type == 'cpu' else 'GPU'}")
    return result


def _save(model: Any, tokenizer: Any, result: dict[str, Any], options: Options) -> None:
    staging, merged = checkpoints.staging(options.output), options.output / "merged"

    def write_result(folder: Path) -> None:
        (folder / "result.json").write_text(json.dumps(result, indent=2) + "\n")

    def publish() -> None:
        with writing(staging / "adapter"):
            if options.chat_template:
                tokenizer.save_pretrained(staging / "adapter")
            write_result(staging / "adapter")
            checkpoints.publish_files(staging / "adapter", options.output)
        say(f"Saved the adapter in {options.output}")
        if options.merge:
            models.merge(options, tokenizer, staging / "merged")
            with writing(staging / "merged"):
                write_result(staging / "merged")
                checkpoints.publish_folder(staging / "merged", merged)
            say(f"Saved the merged model in {merged}")
        elif merged.exists():
            say(f"{merged} is from an earlier run. Pass --merge to replace it.")

    with writing(staging / "adapter"):
        save(model, staging / "adapter")
    on_first_rank(publish)
