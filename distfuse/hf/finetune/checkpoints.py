"""Checkpoints that are whole or absent: Trainer writes into a staging folder, and one rename publishes the result."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from distfuse.hf.finetune.errors import InputError, writing
from distfuse.hf.finetune.options import Options, flag

VERSION = 2
SETTINGS = "settings.json"
KEPT = 2
# What a finished run writes; and a model's config.json, beside which transformers would load the adapter unasked.
RESERVED = ("README.md", "result.json", "adapter_*", "tokenizer*", "chat_template*", "config.json")
# Trainer resumes without most of these, and then starts the optimizer, the schedule or the count of steps over.
NEEDED = ("adapter_config.json", "adapter_model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json")
# What decides the weights at the end, beside the data and the number of steps. The rest may change when a run resumes.
DECISIVE: tuple[str, ...] = ("model", "batch_size", "length", "learning_rate", "rank", "dtype", "seed", "held_out")
DECISIVE += ("warmup", "schedule", "lora_alpha", "lora_dropout", "lora_targets", "lora_routers", "load_in_4bit")
DECISIVE += ("precision",)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    settings: dict[str, Any]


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
    taken += [path for path in staging(output).glob("*") if not re.fullmatch(r"checkpoint-\d+|rows", path.name)]
    taken += [path for path in (staging(output), output / "checkpoints") if path.is_file()]
    if taken:
        raise InputError(f"{taken[0]} is in the way of this run's files. Name a new or an empty folder as --output.")


def resume_point(output: Path, merge: bool = False) -> Checkpoint | None:
    """The last checkpoint. Refuses a damaged one, and a folder that holds other work, rather than overwrite it."""
    _require_writable(output)
    if merge and (output / "merged").exists() and not (output / "merged" / "result.json").exists():
        raise InputError(f"{output / 'merged'} is in the way of --merge, and no run of this job wrote it. Move it.")
    if not (checkpoints := published(output)):
        _require_unused(output)
        return None
    last = checkpoints[-1]

    def read(name: str) -> Any:
        try:
            return _read_whole(last / name)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
            state = f"damaged or cut short ({error})" if (last / name).exists() else "missing"
            after = f"to resume from {checkpoints[-2].name}" if checkpoints[1:] else "and start again in a new --output"
            raise InputError(f"{last / name} is {state}. Restore it from a copy, or remove {last} {after}.") from None

    saved = read(SETTINGS)
    if saved.get("version") not in (1, VERSION):
        raise InputError(
            f"{last} has format version {saved.get('version')}, and this release reads up to {VERSION}. Resume it with "
            "the release that wrote it, or choose another --output."
        )
    random_states = [path.name for path in last.glob("rng_state*.pth")] or ["rng_state.pth"]
    for name in (*NEEDED, *random_states, *["scaler.pt"] * (saved.get("dtype") == "fp16")):
        read(name)
    if saved["version"] == 1:  # It had none of the later options, and adapted routers.
        defaults = {name: getattr(Options, name) for name in DECISIVE}
        saved = defaults | {"lora_alpha": 2 * saved.get("rank", 0), "lora_routers": True} | saved
    return Checkpoint(last, int(last.name.removeprefix("step-")), saved)


def _read_whole(path: Path) -> Any:
    """Raises if the file is not as it was written."""
    if path.suffix == ".json":
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no object")
        return content
    if path.suffix == ".safetensors":
        return safe_open(path, "pt").keys()
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise ValueError(f"the checksum of {member} is wrong")
    return None


def require_same_run(last: Checkpoint, settings: dict[str, Any], output: Path) -> None:
    """Compares the settings that are given. More steps extend a run."""
    saved = last.settings
    changes = [
        f"{key if key in ('model', 'data') else flag(key)} was {saved.get(key)}, now {now}"
        for key, now in settings.items()
        if (now < saved.get(key, 0) if key == "steps" else now != saved.get(key))
    ]
    if not changes:
        return
    cure = "Repeat its settings to resume it, or choose another --output."
    if settings.get("data", saved.get("data")) != saved.get("data"):
        cure += " To go on with these rows, pass --allow-changed-data."
        if saved["version"] == 1:
            cure += (
                ' The same file gives other rows than in the first release if it has "weight", "system" or tool calls.'
            )
    raise InputError(f"{output} holds a run with other settings: {'; '.join(changes)}. {cure}")


@contextlib.contextmanager
def claimed(output: Path) -> Iterator[Path]:
    """Keeps other jobs out of `output`, and gives a folder in it for the rows, which all ranks can read."""
    made = [folder for folder in (output, *output.absolute().parents) if not folder.exists()]
    with contextlib.ExitStack() as stack:
        with writing(staging(output)):
            output.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(output, os.O_RDONLY))
            with contextlib.suppress(OSError):  # Some shared file systems have no locks.
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"Another job is at work in {output}. Choose another --output.") from None
            shutil.rmtree(staging(output), ignore_errors=True)
            (staging(output) / "rows").mkdir(parents=True)
        try:
            yield staging(output) / "rows"
        finally:
            shutil.rmtree(staging(output), ignore_errors=True)
            with contextlib.suppress(OSError):  # It holds the job's work.
                for folder in made:
                    folder.rmdir()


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
    (output / "checkpoints").mkdir(exist_ok=True)
    publish_folder(staged, output / "checkpoints" / f"step-{step}")
    _flush(output)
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


def publish_folder(staged: Path, target: Path) -> None:
    _flush(*staged.rglob("*"), staged)
    if target.exists():
        target.rename(staged.with_name("replaced"))
    staged.rename(target)
    _flush(target.parent)
