"""The `Trainer`, with a held-out loss that no mesh changes, and checkpoints that are published whole."""

import functools
import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import transformers

from distfuse.hf.finetune import checkpoints
from distfuse.hf.finetune.errors import writing
from distfuse.hf.finetune.models import DTYPES
from distfuse.hf.finetune.options import Options
from distfuse.hf.finetune.rows import Row, Rows, collate, in_training_order
from distfuse.mesh.world import World

SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant_with_warmup"}


def _collator(rows: Rows, options: Options) -> Callable[[Sequence[Row]], dict[str, torch.Tensor]]:
    """A mask lets `jit` skip the padding. It would only cost time on plain text and fsdp, and memory on cp."""
    ragged = bool(rows.lengths.mean() < 0.98 * rows.lengths.max())
    wanted = options.padding == "skip" or (options.padding == "auto" and set(options.mesh or ()) <= {"dp", "ep", "tp"})
    return functools.partial(collate, masked=ragged and wanted and options.compile == "distfuse")


@torch.no_grad()
def held_out_loss(model: Any, rows: Rows, options: Options, world: World, sharing: int) -> float:
    """The mean over scored tokens. Trainer's own is a mean over batches, which moves with the number of ranks."""
    model.eval()
    batch_of = _collator(rows, options)
    share, shares = world.rank // sharing, world.size // sharing
    together, dtype = options.batch_size // options.accumulate, DTYPES[options.dtype]
    total, scored = torch.zeros(2, dtype=torch.float64, device=world.device)
    for start in range(0, len(rows), together):
        part = [rows[index] for index in range(start + share, min(start + together, len(rows)), shares)]
        # Under fsdp a rank without rows must still run the model, and its loss counts for nothing.
        batch = {name: tensor.to(world.device) for name, tensor in batch_of(part or [rows[0]]).items()}
        count = sum(row.scored for row in part)
        with torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32):
            total += model(**batch).loss * count
        scored += count
    sums = torch.stack([total, scored])
    if world.size > 1:
        dist.all_reduce(sums)
    return (sums[0] / sums[1]).item()


def _arguments(options: Options, per_pass: int, device: torch.device) -> Any:
    if "tensorboard" in (options.report_to or ()):  # Its default lies in the staging folder.
        os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(options.output / "runs"))
    return transformers.TrainingArguments(
        output_dir=str(checkpoints.staging(options.output)),
        run_name=options.output.resolve().name,
        max_steps=options.steps,
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=options.learning_rate,
        warmup_steps=options.warmup,
        lr_scheduler_type=SCHEDULES[options.schedule],
        bf16=options.dtype == "bf16",
        fp16=options.dtype == "fp16",
        seed=options.seed,
        train_sampling_strategy="sequential",
        save_steps=options.save_every,
        eval_strategy="steps" if options.eval_every else "no",
        eval_steps=options.eval_every,
        logging_steps=max(1, min(10, options.steps // 10)),
        logging_nan_inf_filter=False,
        remove_unused_columns=False,
        use_cpu=device.type == "cpu",
        disable_tqdm=not sys.stderr.isatty(),
        report_to=options.report_to or "none",
    )


class Progress(transformers.TrainerCallback):
    """Takes a resumed run to this command's intervals and schedule, counts epochs, and times the steps."""

    def __init__(self, epochs_per_step: float, device: torch.device) -> None:
        self.epochs_per_step, self.device = epochs_per_step, device
        self.times: dict[int, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any = None, **_: Any) -> None:
        state.compute_steps(args, args.max_steps)
        # A finished run has saved a learning rate of zero, which would waste the first step of its extension.
        rates = [rate * at(state.global_step) for rate, at in zip(lr_scheduler.base_lrs, lr_scheduler.lr_lambdas)]
        for group, rate in zip(lr_scheduler.optimizer.param_groups, rates):
            group["lr"] = rate
        lr_scheduler.load_state_dict(lr_scheduler.state_dict() | {"_last_lr": rates})

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = state.global_step * self.epochs_per_step  # To Trainer, the whole run is one epoch.
        if not self.times or state.global_step == args.max_steps:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            self.times[state.global_step] = time.perf_counter()


class Trainer(transformers.Trainer):
    def __init__(
        self,
        model: Any,
        rows: Rows,
        held_out: Rows,
        options: Options,
        settings: dict[str, Any],
        world: World,
        sharing: int,
    ) -> None:
        self.options, self.settings, self.world, self.sharing = options, settings, world, sharing
        self.rows = in_training_order(rows, options.steps * options.batch_size, options.seed)
        self.held_out, self.progress = held_out, Progress(options.batch_size / len(rows), world.device)
        per_pass = options.batch_size // options.accumulate // (world.size // sharing)
        arguments = _arguments(options, per_pass, world.device)
        super().__init__(model, arguments, _collator(rows, options), self.rows, held_out, callbacks=[self.progress])

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        metrics = {"eval_loss": held_out_loss(self.model, self.held_out, self.options, self.world, self.sharing)}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        step, output = self.state.global_step, self.options.output
        with writing(checkpoints.staging(output) / f"checkpoint-{step}"):
            super()._save_checkpoint(*args, **kwargs)
            if self.world.size > 1:  # Every rank writes its random state into the folder.
                dist.barrier()
            if self.world.rank == 0:
                checkpoints.publish_checkpoint(output, step, self.settings)

    def tokens_per_second(self) -> float | None:
        """Without padding, over all ranks, from the end of the first step, which compiles."""
        if len(self.progress.times) < 2:
            return None
        (first, start), (_, end) = self.progress.times.items()
        return int(self.rows.lengths[first * self.options.batch_size :].sum()) / (end - start)


def peak_memory(world: World) -> int:
    """In bytes, of the rank that needed most: what torch reserved on a GPU, or else the resident size."""
    on_gpu = world.device.type == "cuda"
    size = torch.cuda.max_memory_reserved() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.tensor(size, device=world.device)
    if world.size > 1:
        dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)
