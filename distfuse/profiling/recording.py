"""`distfuse.profile` and `DISTFUSE_PROFILE`: when to record, and what a rank adds to its file."""

from __future__ import annotations

import atexit
import os
import platform
import re
import resource
import socket
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfuse.compile.runtime.executable import LIVING
from distfuse.profiling import files, limits
from distfuse.profiling.recorder import Recorder, mark

# A launcher's variables for the rank and the number of ranks, for jobs without a process group.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class _Recording:
    """A recording on its way to a file. It starts at once."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = _writable(directory)
        self.recorder = Recorder()
        self.rank_and_size = _rank_and_size()
        self.recorder.prepare()
        self.recorder.start()

    def finish(self) -> None:
        self.recorder.stop()
        found = self.recorder.result()
        device, name = torch.device("cpu"), f"{platform.machine()} CPU"
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if found.on_gpu:
            device = torch.device("cuda", torch.cuda.current_device())
            name, memory = torch.cuda.get_device_name(device), torch.cuda.max_memory_allocated(device)
        bandwidth, rates = limits.measure(device, {row.subject.dtype for row in found.rows})
        notes = ["No memory was free to measure the device's limits: record a smaller batch."] * (not bandwidth)
        # The group may have been made, or destroyed, while recording.
        rank, ranks = max(self.rank_and_size, _rank_and_size(), key=lambda pair: pair[1])
        job = os.environ.get("MASTER_PORT", "")
        found = replace(found, rank=rank, ranks=ranks, job=job, host=socket.gethostname(), device=name)
        found = replace(found, bandwidth=bandwidth, matrix_rates=rates, peak_memory=memory, notes=found.notes + notes)
        files.write(self.directory, found)


class _Steps:
    """Counts the steps of the first optimizer that takes one: a program may have several."""

    def __init__(self) -> None:
        self.count, self._optimizer = 0, 0

    def counts(self, optimizer: torch.optim.Optimizer) -> bool:
        self._optimizer = self._optimizer or id(optimizer)
        self.count += self._optimizer == id(optimizer)
        return self._optimizer == id(optimizer)


class profile:
    """Records the block, and writes this rank's file into `directory`. Read it with `distfuse report`.

    An optimizer's step ends a step of the profile. Without an optimizer, call `step()` on the context's value.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = directory

    def __enter__(self) -> profile:
        self._recording, steps = _Recording(self._directory), _Steps()
        self._hook = register_optimizer_step_post_hook(
            lambda optimizer, *_: mark("optimizer_step") if steps.counts(optimizer) else None
        )
        return self

    def step(self) -> None:
        """Ends a step. Once this is used, optimizers end none."""
        mark("end_of_step")

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        self._hook.remove()
        try:
            vars(self).pop("_recording").finish()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"distfuse could not write its profile either: {failure}")


class _Schedule:
    """Skips some optimizer steps and records the next ones."""

    def __init__(self, directory: str, skipped: int, recorded: int) -> None:
        self.directory, self.skipped, self.last = directory, skipped, skipped + recorded
        self.steps, self.pid = _Steps(), os.getpid()
        self.recording: _Recording | None = None

    def after_step(self, optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
        if not self.steps.counts(optimizer):
            return
        try:
            if self.steps.count == self.skipped:
                self.recording = _Recording(self.directory)
            elif self.recording:
                mark("optimizer_step")
                if self.steps.count == self.last:
                    self.finish()
        except (OSError, RuntimeError) as error:  # A profile is not worth the training run.
            warnings.warn(f"DISTFUSE_PROFILE records nothing. {error}", stacklevel=1)

    def finish(self) -> None:
        recording, self.recording = self.recording, None
        if recording:
            recording.finish()
            if recording.rank_and_size[0] == 0:
                print(f"distfuse: profile written. See `distfuse report {self.directory}`.", file=sys.stderr)

    def at_exit(self) -> None:
        if os.getpid() != self.pid:
            return
        if self.steps.count > self.skipped:
            self.finish()
            return
        if self.recording:
            self.recording.recorder.stop()
        if self.steps.count or LIVING:
            print(
                f"distfuse: DISTFUSE_PROFILE recorded nothing: it skips {self.skipped} optimizer steps, and there were "
                f"{self.steps.count}. Set DISTFUSE_PROFILE_STEPS=SKIPPED,RECORDED, or use distfuse.profile.",
                file=sys.stderr,
            )


def obey_environment() -> None:
    """Called once, on import."""
    if not (directory := os.environ.get("DISTFUSE_PROFILE")):
        return
    # A small model's backward is captured as a CUDA graph in its sixth step.
    setting = os.environ.get("DISTFUSE_PROFILE_STEPS", "8,3")
    if not (counts := re.fullmatch(r"([1-9]\d*),([1-9]\d*)", setting)):
        raise ValueError(
            f"DISTFUSE_PROFILE_STEPS is {setting!r}: give the steps to skip and to record, each at least 1, as in 8,3"
        )
    schedule = _Schedule(os.path.abspath(directory), int(counts[1]), int(counts[2]))
    register_optimizer_step_post_hook(schedule.after_step)
    atexit.register(schedule.at_exit)


def _writable(directory: str | os.PathLike[str]) -> Path:
    path = Path(directory).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise OSError(f"Cannot write a profile into {path} ({error.strerror}): name a writable directory.") from None
    return path


def _rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    from distfuse.mesh.launchers import find_launcher

    if find_launcher(os.environ) == "python":  # Any such variables are another process's.
        return 0, 1
    found = ((os.environ.get(rank, ""), os.environ.get(ranks, "")) for rank, ranks in RANK_VARIABLES)
    return next(((int(rank), int(ranks)) for rank, ranks in found if rank.isdigit() and ranks.isdigit()), (0, 1))
