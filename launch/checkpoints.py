"""Checkpoints that are whole or absent: Trainer writes into a staging folder, and one rename publishes the result."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist
from records import InputError
from transformers import TrainerCallback

VERSION = 1
SETTINGS = "settings.json"
KEPT = 2
# What a finished run writes; and a model's config.json, beside which transformers would load the adapter unasked.
RESERVED = ("README.md", "result.json", "adapter_*", "tokenizer*", "chat_template*", "config.json")


def staging(output: Path) -> Path:
    return output / "unfinished"


def published(output: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in (output / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def _require_writable(output: Path) -> None:
    nearest = next(path for path in (output, *output.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write into {nearest} ({error.strerror}). Name a writable folder as --output."
        ) from None


def _require_unused(output: Path) -> None:
    """For a run without a checkpoint, which may still have been killed in the middle of its first one."""
    if (output / "adapter_config.json").exists():
        raise InputError(f"{output} already holds an adapter. Choose another --output, or remove that folder.")
    taken = [path for pattern in RESERVED for path in output.glob(pattern)]
    taken += [path for path in staging(output).glob("*") if not re.fullmatch(r"checkpoint-\d+", path.name)]
    taken += [path for path in (staging(output), output / "checkpoints") if path.is_file()]
    if taken:
        raise InputError(f"{taken[0]} is in the way of this run's files. Name a new or an empty folder as --output.")


def resume_point(output: Path, settings: dict[str, Any]) -> Path | None:
    """The last whole checkpoint. Refuses a folder that holds other work, rather than overwrite it."""
    _require_writable(output)
    if not (checkpoints := published(output)):
        _require_unused(output)
        return None
    last = checkpoints[-1]
    try:
        saved = json.loads((last / SETTINGS).read_text())
    except (OSError, ValueError) as error:
        raise InputError(f"{last} is damaged ({error}). Remove it to resume from the one before.") from None
    if saved.get("version") != VERSION:
        raise InputError(
            f"{last} has format version {saved.get('version')}, and this script reads {VERSION}. Resume it with the "
            "release that wrote it, or choose another --output."
        )
    changes = [f"{key} was {saved.get(key)}, now {now}" for key, now in settings.items() if saved.get(key) != now]
    if changes:
        raise InputError(
            f"{output} holds a run with other settings: {'; '.join(changes)}. Repeat its settings to resume it, or "
            "choose another --output."
        )
    return last


def _flush(*paths: Path) -> None:
    """Without this, a power cut could keep a rename and lose the bytes."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish_checkpoint(output: Path, step: int, settings: dict[str, Any]) -> None:
    staged = staging(output) / f"checkpoint-{step}"
    (staged / SETTINGS).write_text(json.dumps({"version": VERSION, **settings}, indent=2))
    _flush(*staged.rglob("*"), staged)
    (output / "checkpoints").mkdir(exist_ok=True)
    staged.rename(output / "checkpoints" / f"step-{step}")
    _flush(output / "checkpoints", output)
    for old in published(output)[:-KEPT]:
        # Moved out first, so that a kill cannot leave half of it under a checkpoint's name.
        shutil.rmtree(old.rename(staging(output) / old.name))


def publish_files(staged: Path, output: Path) -> None:
    """PEFT recognises an adapter by its configuration, so that goes last."""
    files = sorted(staged.iterdir(), key=lambda path: path.name == "adapter_config.json")
    _flush(*files)
    for path in files:
        path.replace(output / path.name)
    _flush(output)


class PublishCheckpoints(TrainerCallback):
    def __init__(self, output: Path, settings: dict[str, Any]) -> None:
        self.output, self.settings = output, settings

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Every rank writes its random state into the folder.
        if dist.is_initialized():
            dist.barrier()
        if state.is_world_process_zero:
            publish_checkpoint(self.output, state.global_step, self.settings)
