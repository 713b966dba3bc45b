"""Run an unmodified Trainer or Accelerator script, with the ranks started and the model compiled."""

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import distfuse
from distfuse.hf.accelerate_config import Refusal, Settings, launched_by_accelerate, read_file, take_from_environment
from distfuse.hf.patches import wrap
from distfuse.hf.unmodified import adopt_models
from distfuse.mesh import axes
from distfuse.mesh.launchers import find_launcher


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="an accelerate config to honour")
    parser.add_argument("--strict", action="store_true", help="fail where a region would run eagerly")
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument("line", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")


def execute(options: argparse.Namespace) -> int:
    try:
        _run(options)
    except Refusal as refusal:
        print(f"distfuse: error: {refusal}", file=sys.stderr)
        return 2
    return 0


def _run(options: argparse.Namespace) -> None:
    line = options.line[1:] if options.line[:1] == ["--"] else options.line
    if not line:
        raise Refusal("Name a script: distfuse run train.py ARGS")
    if not options.module and not Path(line[0]).is_file():
        raise Refusal(f"There is no script {line[0]}. Put distfuse's options before the script, and its own after it.")
    if options.config and launched_by_accelerate(os.environ):
        raise Refusal("accelerate launch has read a config already. Pass it --config_file, and leave out --config.")
    settings = take_from_environment(os.environ)
    if options.config:
        settings = read_file(options.config)
    rank = _start(settings)
    adopted = adopt_models(settings, options.strict, speaks=rank == 0)
    sys.argv = list(line)
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if options.module else str(Path(line[0]).resolve().parent)
    if options.module and not _is_importable(line[0]):
        raise Refusal(f"There is no module {line[0]}. After -m, give a name that Python can import, as for python -m.")
    try:
        if options.module:
            runpy.run_module(line[0], run_name="__main__", alter_sys=True)
        else:
            # As under Python, `__file__` must stay right when the script changes its directory.
            runpy.run_path(os.path.abspath(line[0]), run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    adopted.report()


def _is_importable(module: str) -> bool:
    """Judged by the top package alone, since looking further would run its code."""
    package = module.partition(".")[0]
    return bool(package) and importlib.util.find_spec(package) is not None


def _start(settings: Settings) -> int:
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
        world = distfuse.init()
        rank, size = world.rank, world.size
        wrap(dist, "init_process_group", _unless_joined)
    if settings.processes not in (None, size):
        raise Refusal(
            f"The config has num_processes: {settings.processes}, but the job has {size}. "
            f"Start it with `mpirun -np {settings.processes}`, or change the config."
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
    world = distfuse.init()
    firsts = torch.tensor([int(world.local_rank == 0)], device=world.device)
    dist.all_reduce(firsts)
    return int(firsts)


def _unless_joined(original: Any, *args: Any, **kwargs: Any) -> None:
    """A script written for torchrun may make the group itself."""
    if not dist.is_initialized():
        original(*args, **kwargs)
