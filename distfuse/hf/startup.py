"""Starts the ranks as an accelerate config asks, and so that accelerate and Trainer take them for one job."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from distfuse.hf.accelerate_config import Refusal, Settings, launched_by_accelerate, read_file, take_from_environment
from distfuse.hf.patches import ACCELERATOR, patch, temporarily
from distfuse.mesh import axes
from distfuse.mesh.launchers import find_launcher
from distfuse.mesh.world import ASKS_FOR_CPU, ON_JOINING, init


def follow_init() -> None:
    ASKS_FOR_CPU.append(lambda: os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"))
    ON_JOINING.append(_suit_trainer)


def _suit_trainer(size: int, device: torch.device, exported: bool) -> None:
    if exported and device.type == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"
    if device.type == "cuda" and int(os.environ.get("LOCAL_RANK", device.index)) != device.index:
        patch(f"{ACCELERATOR}.prepare_model", lambda f, self, *a, **k: _by_gpu_index(self.state, f, self, *a, **k))
        patch("accelerate.state:PartialState.wait_for_everyone", lambda f, state: _by_gpu_index(state, f, state))
        patch("accelerate.state:set_numa_affinity", lambda f, _local_rank, *a, **k: f(device.index, *a, **k))
    if size == 1:
        # Trainer takes any process group, even of one rank, for a sign that the job was launched wrongly.
        logging.getLogger("transformers.training_args").addFilter(
            lambda record: "process group is initialized, but parallel_mode" not in str(record.msg)
        )
    elif device.type == "cpu":
        # Resuming, older Trainers ask torch.load for the device "cpu:0", which it does not know.
        torch.serialization.register_package(
            13, lambda storage: None, lambda storage, location: storage if location.startswith("cpu:") else None
        )


def _by_gpu_index(state: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """accelerate takes the local rank for the GPU's index, even where ranks share a GPU or each see only their own."""
    index = state.device.index if state.device.type == "cuda" else None
    with temporarily(state, **{} if index is None else {"local_process_index": index}):
        return original(*args, **kwargs)


def settings_of(config: Path | None) -> Settings:
    if config and launched_by_accelerate(os.environ):
        raise Refusal("accelerate launch has read a config already. Pass it --config_file, and leave out --config.")
    settings = take_from_environment(os.environ)
    return read_file(config) if config else settings


def start(settings: Settings) -> int:
    """Returns the rank. A lone process needs no group, and stays free to choose its GPU."""
    env = os.environ
    launcher = find_launcher(env)
    kept = {"MASTER_ADDR"} if launcher == "torchrun" else set()
    env.update({name: value for name, value in settings.variables.items() if name not in kept})
    on_cpu = env.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if launcher == "python" and launched_by_accelerate(env) and "MASTER_PORT" in env and on_cpu:
        raise Refusal(
            "num_processes is above 1, but for MULTI_CPU accelerate launch starts one process unless the config has "
            "an mpirun_hostfile. Add one, or use `mpirun -np N distfuse run --config FILE`."
        )
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise Refusal("distributed_type is MULTI_GPU, but torch sees no GPU. Use MULTI_CPU, or see `distfuse doctor`.")
    if settings.precision == "fp16" and (on_cpu or not torch.cuda.is_available()):
        raise Refusal("mixed_precision: fp16 needs a GPU for its loss scaling. Use no or bf16 on a CPU.")
    rank, size = 0, 1
    if launcher != "python":
        world = init()
        rank, size = world.rank, world.size
        patch("torch.distributed:init_process_group", _unless_joined)
    if settings.processes not in (None, size):
        raise Refusal(
            f"The config has num_processes: {settings.processes}, but the job has {size}. "
            f"Start it with `mpirun -np {settings.processes}`, or change the config."
            + " distributed_type: NO always means one process."
            * (settings.processes == 1)
        )
    if settings.machines is not None and settings.machines != (hosts := _hosts(size)):
        raise Refusal(f"The config has num_machines: {settings.machines}, but the job has {hosts}. Change one of them.")
    if settings.mesh:
        try:
            axes.fit(settings.mesh, size)
        except ValueError as error:
            raise Refusal(f"parallelism_config does not fit. {error}") from None
    return rank


def _hosts(size: int) -> int:
    if size == 1:
        return 1
    world = init()
    firsts = torch.tensor([int(world.local_rank == 0)], device=world.device)
    dist.all_reduce(firsts)
    return int(firsts)


def _unless_joined(original: Any, *args: Any, **kwargs: Any) -> None:
    """A script written for torchrun may make the group itself."""
    if not dist.is_initialized():
        original(*args, **kwargs)
