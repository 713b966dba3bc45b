"""Checkpoints that are whole or absent: Trainer writes into a staging folder, and one rename publishes the result."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
from records import InputError
from transformers import TrainerCallback

VERSION = 1
SETTINGS = "settings.json"
KEPT = 2


def staging(output: Path) -> Path:
    return output / "unfinished"


def published(output: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in (output / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def resume_point(output: Path, settings: dict[str, Any]) -> Path | None:
    """The last whole checkpoint. Refuses a folder that holds the work of another run, rather than overwrite it."""
    if output.exists() and not output.is_dir():
        raise InputError(f"--output {output} is a file. Name a folder.")
    if not (checkpoints := published(output)):
        if (output / "adapter_config.json").exists():
            raise InputError(f"{output} already holds an adapter. Choose another --output, or remove that folder.")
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
